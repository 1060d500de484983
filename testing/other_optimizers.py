"""Checks for any optimizer that is not ours, under both APIs, against one plain process."""

import copy
import io
import tempfile

import torch
from torch import nn

import shardwise
from scenario import WIDTH, assert_same_weights, batch, common_folder, config, logged, rank_and_world, shard, weights

APIS = ("initialize", "shard")


def wide_model(seed=0):
    """Its middle weights are large enough for low-bit state. The size of one is no multiple of a block."""
    torch.manual_seed(seed)
    sizes = (WIDTH, 96, 96, 43, WIDTH)
    return nn.Sequential(*(nn.Sequential(nn.Linear(*sizes[index : index + 2]), nn.Tanh()) for index in range(4)))


class Run:
    """With `api` None it is plain PyTorch, with fp32 masters for a 16-bit `dtype`.

    All ranks have the same batches. On two of them the mean gradient is then exact, so no code can round otherwise.
    """

    def __init__(self, api, make, *, stage=2, dtype=torch.float32, offload=None, seed=0, vouch=False, before=None):
        self.dtype, self.engine = dtype, None
        self.model = self.masters = wide_model(seed)
        if api is None and dtype != torch.float32:
            self.masters = copy.deepcopy(self.model.to(dtype)).float()
        self.own = self.optimizer = make(self.masters.parameters())
        if before:
            before(self)
        path = tempfile.gettempdir() if offload == "nvme" else None
        with logged() as self.lines:
            if api == "shard":
                keywords = {"offload_optimizer": offload, "offload_path": path, "element_wise": vouch}
                shard(self.model, self.own, stage=stage, dtype=dtype, reduce_bucket=20_000, **keywords)
            elif api == "initialize":
                zero = {"reduce_bucket_size": 20_000}
                if offload:
                    zero["offload_optimizer"] = {"device": offload, "nvme_path": path}
                settings = config(stage, zero, bf16={"enabled": dtype == torch.bfloat16})
                del settings["optimizer"]
                settings["zero_allow_untested_optimizer"] = vouch
                self.engine, self.optimizer, *_ = shardwise.initialize(
                    model=self.model, optimizer=self.own, config=settings
                )

    def train(self, steps):
        for step in steps:
            x = batch(0, step).to(next(self.model.parameters()).device, self.dtype)
            loss = (self.model(x) - x).float().square().mean()
            if self.engine:
                self.engine.backward(loss)
                self.engine.step()
                continue
            loss.backward()
            if self.masters is not self.model:
                for master, param in zip(self.masters.parameters(), self.model.parameters(), strict=True):
                    master.grad, param.grad = param.grad.float(), None
            self.call("step").optimizer.zero_grad()
        return self

    def call(self, method):
        getattr(self.optimizer, method)()
        if self.masters is not self.model:
            self.model.load_state_dict(self.masters.state_dict())
        return self

    def started(self):
        return self.call("train") if hasattr(self.optimizer, "train") else self

    def save(self, folder):
        self.engine.save_checkpoint(folder) if self.engine else shardwise.save(self.model, folder)

    def load(self, folder):
        self.engine.load_checkpoint(folder) if self.engine else shardwise.load(self.model, folder)
        return self

    def assert_like(self, other, tolerance=1e-6):
        assert_same_weights(self.model, other.model, tolerance)


def state_bytes(optimizer):
    def size(value):
        if hasattr(value, "__tensor_flatten__"):
            return sum(size(getattr(value, name)) for name in value.__tensor_flatten__()[0])
        return value.nbytes if isinstance(value, torch.Tensor) and value.numel() > 256 else 0  # Not the code books.

    return sum(size(value) for state in optimizer.state.values() for value in state.values())


def check_training(api, make, tolerance=1e-6, **options):
    plain = Run(None, make, dtype=options.get("dtype", torch.float32)).started().train(range(4))
    run = Run(api, make, **options).started().train(range(4))
    run.assert_like(plain, tolerance)
    assert not [line for line in run.lines if "whole tensors" in line]
    if run.engine and run.engine.zero_optimization_stage():
        shares = [None] * rank_and_world()[1]
        torch.distributed.all_gather_object(shares, state_bytes(run.own) / state_bytes(plain.own))
        assert max(shares) < 0.9 and sum(shares) < 1.1


def check_resume(make, first, second, tolerance=0, **options):
    """`first` and `second` are an API and a stage each."""
    unbroken = Run(first[0], make, stage=first[1], **options).started().train(range(3))
    with common_folder() as folder:
        unbroken.save(folder)
        resumed = Run(second[0], make, stage=second[1], seed=1, **options).load(folder)
    resumed.train(range(3, 5)).assert_like(unbroken.train(range(3, 5)), tolerance)


def check_state_dicts(api, make, **options):
    """Its own loads, and so does a plain optimizer's. That of `shard` loads into a plain optimizer too."""

    def reloaded(state):
        torch.save(state, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    expected = Run(None, make).started().train(range(5))
    for source, target in [(api, api), (None, api), *[(api, None)] * (api == "shard")]:
        saved = Run(source, make, **options).started().train(range(3))
        values = weights(saved.model)
        resumed = Run(target, make, **options, before=lambda run, values=values: run.model.load_state_dict(values))
        resumed.optimizer.load_state_dict(reloaded(saved.optimizer.state_dict()))
        resumed.train(range(3, 5)).assert_like(expected)


def check_earlier_state(api, make, **options):
    def train_plainly(run):
        run.started().train(range(2))

    Run(api, make, before=train_plainly, **options).train(range(2, 4)).assert_like(
        Run(None, make).started().train(range(4))
    )


def check_modes(api, make, tolerance=1e-6, **options):
    """A schedule-free optimizer evaluates at its average, goes back, and resumes from either mode."""
    plain = Run(None, make, dtype=options.get("dtype", torch.float32)).call("train").train(range(3))
    run = Run(api, make, **options).call("train").train(range(3))
    trained = weights(run.model)
    run.own.eval()
    run.assert_like(plain.call("eval"), tolerance)
    assert not any(torch.equal(trained[name], value) for name, value in weights(run.model).items())
    with common_folder() as folder:
        run.save(folder)
        resumed = Run(api, make, seed=1, **options).load(folder)
    for each in (plain, run, resumed):
        each.call("train").train(range(3, 5))
    run.assert_like(plain, tolerance)
    resumed.assert_like(run, 0)
