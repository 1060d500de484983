"""Train one scenario with the engine and with plain PyTorch, and compare the weights."""

import contextlib
import copy
import logging
import os
import shutil
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import shardwise

WIDTH = 8
# With a large eps the update follows the gradient's size, so that a wrong scale shows.
ADAM = {"lr": 0.02, "eps": 0.05, "weight_decay": 0.1}


class Scenario(nn.Module):
    """A stack of three layers. Subclasses change the model, or how it is called."""

    steps, accumulate, clip, tolerance = 4, 1, 0.0, 2e-5

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, rank=0, step=0):
        for layer in self.layers:
            x = layer(x).tanh()
        return x

    def groups(self):
        return list(self.parameters())

    def loss(self, call, x, rank, step):
        return (call(x, rank, step) - x).square().mean()

    def learn(self, call, backward, x, rank, step):
        """One micro-batch. `call` is the engine or the bare model."""
        backward(self.loss(call, x, rank, step))

    def after_step(self, step):
        pass


def rank_and_world():
    return int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


def batch(rank, index):
    return torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(97 * index + rank))


def config(stage, zero=None, **settings):
    """Nothing stays resident, and limits are so small that even tiny models have several units."""
    limits = {"stage3_param_persistence_threshold": 0, "reduce_bucket_size": 200, "stage3_max_reuse_distance": 0}
    return {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0.0,
        "optimizer": {"type": "AdamW", "params": ADAM},
        "zero_optimization": {"stage": stage, **limits, **(zero or {})},
        **settings,
    }


def build(kind=Scenario, seed=0):
    torch.manual_seed(seed)
    return kind()


def start(stage, kind=Scenario, zero=None, **settings):
    model = build(kind)
    settings = {"gradient_accumulation_steps": model.accumulate, "gradient_clipping": model.clip, **settings}
    return shardwise.initialize(model=model, model_parameters=model.groups(), config=config(stage, zero, **settings))[0]


def train(engine, steps=None, dtype=torch.float32):
    model, (rank, _) = engine.module, rank_and_world()
    for step in range(model.steps) if steps is None else steps:
        for index in range(step * model.accumulate, (step + 1) * model.accumulate):
            model.learn(engine, engine.backward, batch(rank, index).to(engine.device, dtype), rank, step)
            engine.step()
        model.after_step(step)
    return engine


def train_plain(model, optimizer=None, steps=None, scheduler=None):
    """One process does the work of every rank."""
    optimizer, (_, world) = optimizer or torch.optim.AdamW(model.groups(), **ADAM), rank_and_world()

    def backward(loss, **options):
        (loss / (world * model.accumulate)).backward(**options)

    return _loop(model, optimizer, backward, range(world), "cpu", steps, scheduler)


def _loop(model, optimizer, backward, ranks, device, steps, scheduler):
    """A plain PyTorch loop over the batches of these ranks."""
    for step in range(model.steps) if steps is None else steps:
        for index in range(step * model.accumulate, (step + 1) * model.accumulate):
            for rank in ranks:
                model.learn(model, backward, batch(rank, index).to(device), rank, step)
        if model.clip:
            nn.utils.clip_grad_norm_(model.parameters(), model.clip)
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
        model.after_step(step)
    return model


def shard(model, optimizer=None, **keywords):
    """With limits as small as those of `config`. By default the optimizer is that of `train_plain`."""
    optimizer = optimizer or torch.optim.AdamW(model.groups(), **ADAM)
    limits = {"min_shard_size": 0, "reduce_bucket": 200, "max_reuse_distance": 0}
    return shardwise.shard(model, optimizer, **limits | keywords)


def train_native(model, optimizer, steps=None, scheduler=None):
    """The loop of `train_plain` with this rank's batches alone, for what `shard` returned."""
    (rank, _), device = rank_and_world(), next(model.parameters()).device

    def backward(loss, **options):
        shardwise.scale_loss(model, loss / model.accumulate).backward(**options)

    return _loop(model, optimizer, backward, [rank], device, steps, scheduler)


def weights(model):
    with shardwise.zero.GatheredParameters(model.parameters()):
        named = getattr(model, "module", model).named_parameters()
        return {name: p.detach().to("cpu", copy=True) for name, p in named}


def assert_same_weights(model, reference, tolerance=2e-5):
    torch.testing.assert_close(weights(model), weights(reference), atol=tolerance, rtol=0)


def check(kind, stage, zero=None):
    plain = build(kind)
    before = copy.deepcopy(weights(plain))
    train_plain(plain)
    assert any(not torch.equal(before[name], p) for name, p in plain.named_parameters()), "nothing was learnt"
    assert_same_weights(train(start(stage, kind, zero)), plain, plain.tolerance)


def check_native(kind, stage, **keywords):
    plain = train_plain(build(kind))
    assert_same_weights(train_native(*shard(build(kind), stage=stage, **keywords)), plain, plain.tolerance)


@contextlib.contextmanager
def common_folder():
    """A temporary folder that all ranks share."""
    names = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(names)
    yield Path(names[0])
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(names[0])


@contextlib.contextmanager
def logged(level=logging.WARNING):
    """Collect the lines that the engine logs."""
    lines, logger = [], shardwise.utils.logger
    handler, before = logging.Handler(), logger.level
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(level)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before)
