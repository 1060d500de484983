"""Low-bit and schedule-free optimizers in outline, the state as scripts edit it, and batches that change."""

import contextlib
from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F
from torch import optim

import shardwise
from multirank import run_ranks
from other_optimizers import (
    APIS,
    Run,
    check_earlier_state,
    check_modes,
    check_resume,
    check_state_dicts,
    check_training,
)
from scenario import ADAM, assert_same_weights, batch, build, common_folder, logged, rank_and_world, start, train_plain
from shardwise.ops.adam import FusedAdam
from together import Together

ranks = Together((("shared", 2), ("deferred", 2)))
on_device = Together((("cuda", 2),))


class Coded(torch.Tensor):
    """Looks like floats, and holds a byte for each and a scale for each block."""

    def __new__(cls, codes, scales):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape, device=codes.device)
        self.codes, self.scales = codes, scales
        return self

    def __tensor_flatten__(self):
        return ["codes", "scales"], []

    @classmethod
    def __tensor_unflatten__(cls, inner, *_):
        return cls(**inner)

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


class EightBit(optim.Optimizer):
    """Momentum in blocks. As in the real ones, a small tensor gets floats, and an empty one cannot be stepped."""

    block = 64

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    def load_state_dict(self, state_dict):
        for param, state in zip(self.param_groups[0]["params"], state_dict["state"].values(), strict=True):
            self.state[param] = state

    @torch.no_grad()
    def step(self):
        for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            state, size = self.state[p], p.numel()
            assert size
            if not state:
                coded = Coded(torch.zeros_like(p, dtype=torch.int8), p.new_zeros(-(-size // self.block)))
                state.update(count=0, momentum=coded if size >= 4096 else torch.zeros_like(p))
            state["count"] += 1
            p.sub_(self.advance(state["momentum"], p.grad), alpha=self.param_groups[0]["lr"] / state["count"])

    def advance(self, momentum, gradient):
        if not isinstance(momentum, Coded):
            return momentum.mul_(0.9).add_(gradient)

        def spread():
            return momentum.scales.repeat_interleave(self.block)[: gradient.numel()].view_as(gradient)

        values = 0.9 * momentum.codes * spread() + gradient
        blocks = F.pad(values.flatten(), (0, -values.numel() % self.block)).view(-1, self.block)
        momentum.scales.copy_(blocks.abs().amax(1).clamp(min=1e-12) / 7)
        momentum.codes.copy_((values / spread()).round())
        return values


class Averaging(optim.Optimizer):
    """It trains at a blend of two points, and evaluates at their average."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.5, "count": 0, "training": False})
        self.switches = 0

    @torch.no_grad()
    def switch(self, training):
        group = self.param_groups[0]
        if group["training"] != training:
            group["training"] = training
            self.switches += 1
            for p in (p for p in group["params"] if "fast" in self.state[p]):
                p.lerp_(self.state[p]["fast"], 0.5 if training else -1.0)

    def train(self):
        self.switch(True)

    def eval(self):
        self.switch(False)

    @contextlib.contextmanager
    def averaged(self):
        self.eval()
        yield
        self.train()

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        assert group["training"]
        group["count"] += 1
        for p in (p for p in group["params"] if p.grad is not None):
            fast = self.state[p].setdefault("fast", p.clone())
            average = (2 * p - fast).lerp(fast.sub_(p.grad, alpha=group["lr"]), 1 / group["count"])
            p.copy_((average + fast) / 2)


@ranks.case(api=APIS, stage=[2, 3])
def state_in_blocks_is_sharded(api, stage):
    check_training(api, EightBit, stage=stage, vouch=True)


@ranks.case(stages=[(2, 3), (0, 2), (3, 0)])
def state_in_blocks_resumes(stages):
    check_resume(EightBit, ("initialize", stages[0]), ("shard", stages[1]), vouch=True)


@ranks.case()
def state_in_blocks_is_taken_over():
    check_state_dicts("initialize", EightBit, stage=3, vouch=True)
    check_earlier_state("shard", EightBit, stage=3, vouch=True)


@ranks.case()
def other_blocks_are_refused():
    run = Run("initialize", EightBit, vouch=True).train([0])
    with pytest.raises(ValueError, match="kept in blocks"):
        shardwise.utils.safe_get_full_optimizer_state(run.model[1][0].weight, "momentum")
    with common_folder() as folder:
        run.save(folder)
        with pytest.raises(Exception, match=r"every 64 elements.*same bits and block size"):
            Run("initialize", type("EightBit", (EightBit,), {"block": 128}), vouch=True).load(folder)


@ranks.case(api=APIS)
def state_in_blocks_is_read_and_edited_as_a_whole(api):
    runs = [Run(each, EightBit, stage=3, vouch=True).train(range(2)) for each in (api, None)]
    got, expected = (run.optimizer.state[run.model[2][0].weight]["momentum"] for run in runs)
    assert torch.equal(got.codes, expected.codes) and torch.equal(got.scales, expected.scales)
    for momentum in (got, expected):
        momentum.scales[::2] = 0
    runs[0].train([2]).assert_like(runs[1].train([2]))


@on_device.case(offload=[None, "cpu"])
def both_kinds_run_on_a_device(offload):
    check_resume(EightBit, ("initialize", 3), ("shard", 2), offload=offload, vouch=True)
    check_training("initialize", EightBit, 1e-3, stage=3, offload=offload, vouch=True)
    check_modes("initialize", Averaging, 1e-5, stage=3, offload=offload, vouch=True)


@ranks.case(api=APIS, stage=[2, 3], vouch=[True])
@ranks.case(api=["initialize"], stage=[0, 2], vouch=[False])
def modes_reach_the_weights_and_masters(api, stage, vouch):
    check_modes(api, Averaging, stage=stage, vouch=vouch, dtype=torch.bfloat16 if stage == 3 else torch.float32)


@ranks.case()
def the_returned_optimizer_has_the_callers_methods_and_attributes():
    run, plain = (
        Run(api, Averaging, stage=3, vouch=True).call("train").train(range(3)) for api in ("initialize", None)
    )
    if rank_and_world()[0] == 0:
        run.optimizer.train()  # It has nothing to do, so it needs no other rank.
    with run.optimizer.averaged(), plain.optimizer.averaged():
        run.assert_like(plain)
    run.call("eval").assert_like(plain.call("eval"))
    assert run.optimizer.switches == plain.optimizer.switches == 4
    run.optimizer.switches = 0
    assert run.own.switches == 0
    assert not hasattr(Run("initialize", optim.SGD).optimizer, "eval")


class WithoutRate(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    def step(self):
        for p in self.param_groups[0]["params"]:
            p.data.sub_(p.grad, alpha=0.1)


@ranks.case(api=APIS)
def groups_need_no_rate(api):
    run = Run(api, WithoutRate).train(range(2))
    run.assert_like(Run(None, WithoutRate).train(range(2)))
    assert not run.engine or run.engine.get_lr() == [0.0]


def zeroed(run):
    for state in run.optimizer.state.values():
        state["exp_avg"].zero_()


def popped(run):
    assert run.own.state.pop(run.model[1][0].weight)
    del run.optimizer.state[run.model[0][0].bias]


def pruned(run):
    for param in run.model.parameters():
        moment = run.own.state[param]["exp_avg"]
        moment.mul_(torch.arange(moment.numel()).view(moment.shape) % 2)


def cleared(run):
    run.optimizer.state.clear()


def assigned(run):
    run.optimizer.state = defaultdict(dict)


def assigned_to_the_callers(run):
    run.own.state = defaultdict(dict)


@ranks.case(edit=[zeroed, popped, pruned, cleared, assigned, assigned_to_the_callers], kind=[FusedAdam, optim.AdamW])
def edits_of_the_state_take_effect(edit, kind):
    run = Run("initialize", lambda params: kind(params, **ADAM), stage=3).train(range(2))
    plain = Run(None, lambda params: optim.AdamW(params, **ADAM)).train(range(2))
    edit(run), edit(plain)
    run.train(range(2, 4)).assert_like(plain.train(range(2, 4)))


def micro_steps(engine, indices):
    for index in indices:
        engine.backward(engine.module.loss(engine, batch(rank_and_world()[0], index), 0, 0))
        engine.step()


@ranks.case()
def updates_count_from_the_last_one():
    engine, plain = start(2, gradient_accumulation_steps=2), build()
    optimizer = optim.AdamW(plain.parameters(), **ADAM)
    for update, size in [(0, 2), (1, 3), (2, 5)]:
        plain.accumulate = size
        train_plain(plain, optimizer, [update])
        engine.set_train_batch_size(size * 4 * rank_and_world()[1])
        micro_steps(engine, range(update * size, (update + 1) * size - 1))
        with common_folder() as folder:
            engine.save_checkpoint(folder)
            engine = start(2, gradient_accumulation_steps=size)
            engine.load_checkpoint(folder)
        micro_steps(engine, [(update + 1) * size - 1])
        assert engine.was_step_applied()
    assert_same_weights(engine, plain)
    assert (engine.global_steps, engine.micro_steps) == (3, 10)


@ranks.case()
def a_forced_update_restarts_the_count_and_a_late_change_warns():
    engine = start(2, gradient_accumulation_steps=3)
    engine.set_gradient_accumulation_boundary(True)
    micro_steps(engine, [0])
    engine.set_gradient_accumulation_boundary(None)
    micro_steps(engine, [1, 2])
    assert engine.global_steps == 1
    with logged() as lines:
        engine.set_train_batch_size(4 * rank_and_world()[1])
    assert engine.is_gradient_accumulation_boundary()
    assert ["middle of accumulation" in line for line in lines] == [True] * (rank_and_world()[0] == 0)


test_other_optimizers = ranks.test()
test_other_optimizers_on_a_device = on_device.test()


def save_or_resume(folder, saves):
    shardwise.init_distributed()
    run = Run("shard", EightBit, stage=3, vouch=True, seed=0 if saves else 1)
    run.train(range(2)).save(folder) if saves else run.load(folder)
    plain = Run(None, EightBit).train(range(2))
    for index in (1, 2):
        got, expected = (each.optimizer.state[each.model[index][0].weight]["momentum"] for each in (run, plain))
        assert torch.equal(got.codes, expected.codes) and torch.equal(got.scales, expected.scales)
    run.train([2]).assert_like(plain.train([2]))


@pytest.mark.slow
def test_state_in_blocks_resumes_on_other_ranks(tmp_path):
    for world in (2, 3, 1):
        run_ranks(save_or_resume, tmp_path, world == 2, world=world)
