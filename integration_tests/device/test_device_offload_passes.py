"""The offload passes keep to their budget on simulated GPUs, by the allocator's own count over whole steps."""

import contextlib
import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from device_runs import (
    ADAM,
    CLIP,
    MICRO_BATCHES,
    PINNED,
    PRECISIONS,
    Layer,
    Model,
    assert_follows_plain_pytorch,
    batch,
    build,
    config,
    flat,
    masters,
    plain_weights,
    start,
    train,
)
from torch import nn

import shardwise
import simulated_cuda
from scenario import common_folder, logged
from shardwise.compile import compile_pass
from shardwise.runtime.zero.offload_config import OffloadStateTypeEnum
from shardwise.runtime.zero.offload_states import get_state_devices
from shardwise.settings import Compile
from shardwise.utils import (
    safe_get_full_fp32_param,
    safe_get_full_grad,
    safe_get_full_optimizer_state,
    safe_set_full_fp32_param,
)
from together import Together

ranks, more = Together([("cuda", 2)]), Together([("cuda", 2)])
GATHER, STATES, SYNC = "zero3_compile", "offload_adam_states", "offload_adam_states_sync"
ACTIVATIONS, PARAMETERS = "offload_activation", "offload_parameters"
FLOORS = [GATHER, "offload_adam_states_for_init", "offload_activation_floor", PARAMETERS]
OPTIMIZERS = {
    "fused": lambda params: None,
    "torch": lambda params: torch.optim.AdamW(params, **ADAM),
    "on_device": lambda params: torch.optim.AdamW(params, **ADAM, fused=True),
}


class Deep(Model):
    """Most of its memory is state."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(8))


class Long(Deep):
    """Most of its memory is activations."""

    def forward(self, ids):
        return super().forward(ids.repeat(1, 8))


def compiled(make, schedule, optimizer="fused", stage=3, zero=None, budget=0, keys=None, **settings):
    torch.compiler.reset()
    gc.collect()
    model = build(make)
    settings |= {"compile": {"deepcompile": True, **(keys or {})}, "shardwise": {"compile_memory_budget": budget}}
    engine = start(config(stage, zero, **settings), model, OPTIMIZERS[optimizer](model.parameters()))
    engine.compile(backend="eager", schedule=schedule)
    return engine


@contextlib.contextmanager
def measuring():
    """The counts, with the peak and the bytes copied. A profile resets the peak, so it is noted before that."""
    reset, peaks = torch.accelerator.reset_peak_memory_stats, []

    def note(device=None):
        peaks.append(torch.cuda.max_memory_allocated())
        reset(device)

    reset()
    with mock.patch.object(torch.accelerator, "reset_peak_memory_stats", note), simulated_cuda.counting() as counts:
        yield counts
    counts["peak"] = max([*peaks, torch.cuda.max_memory_allocated()])
    counts["copied"] = counts["bytes to host"] + counts["bytes to device"]


def step(engine):
    with measuring() as counts:
        train(engine, range(engine.global_steps, engine.global_steps + 1))
    return counts


def sweep(make, entries, precision="fp32", **settings):
    """Each entry is (passes, the share of the step's need that is its budget). One engine takes them in turn."""
    budgets = []

    @compile_pass(needs="profile")
    def set_budget(plan):
        return plan.replace(budget=budgets[-1], offload_threshold=0)

    later = [(4 + 2 * index, [GATHER, set_budget, *passes]) for index, (passes, _) in enumerate(entries)]
    engine = compiled(make, [(0, FLOORS), (1, [GATHER]), *later], **PRECISIONS[precision], **settings)
    need = torch.tensor(step(train(engine, range(2)))["peak"], device=engine.device)
    dist.all_reduce(need, dist.ReduceOp.MAX)
    for passes, share in entries:
        budgets.append(int(share * need.item()))
        with logged() as lines:
            step(engine)
        ratio = step(engine)["peak"] / budgets[-1]
        assert 0.8 < ratio <= 1.05 and ratio * share < 1 and not lines, (passes, share, ratio, lines)
    assert_follows_plain_pytorch(engine, precision, make)


@ranks.case()
def each_pass_keeps_to_its_budget():
    sweep(Long, [([STATES], 0.9), ([ACTIVATIONS], 0.7), ([STATES, ACTIVATIONS, PARAMETERS, "prefetch"], 0.45)])


test_budgets = ranks.test()


@more.case(case=("fused-bf16", "torch-fp32", "on_device-bf16"))
def state_and_weights_keep_to_their_budget(case):
    optimizer, precision = case.split("-")
    entries = [([STATES], 0.8), ([PARAMETERS], 0.97), ([SYNC], 0.7), ([SYNC, PARAMETERS], 0.65)]
    sweep(Deep, entries, precision, optimizer=optimizer)


@more.case()
def state_that_is_updated_on_the_device_travels():
    sweep(Long, [([STATES], 0.9), ([SYNC], 0.9), ([STATES, ACTIVATIONS], 0.6)], optimizer="on_device")


@more.case()
def room_for_three_quarters_of_the_state_halves_the_copies():
    def less_a_quarter(plan):
        return plan.replace(budget=plan.peak() - sum(plan.states.values()) // 4)

    passes = ["zero2_compile", compile_pass(needs="profile")(less_a_quarter), STATES]
    engine = train(compiled(Long, [(0, passes)], stage=2, **PRECISIONS["bf16"]))
    other = train(start(config(2, {"offload_optimizer": PINNED}, **PRECISIONS["bf16"]), build(Long)))
    counts = step(engine)
    assert 0 < counts["copied"] <= step(other)["copied"] / 2 and counts["pageable bytes"] < counts["copied"] / 4
    other.destroy()
    assert_follows_plain_pytorch(engine, "bf16", Long)


@more.case(optimizer=("fused", "torch"))
def what_lives_on_the_host_is_read_written_saved_and_offloaded(optimizer):
    @compile_pass(gives="homes")
    def some(plan):
        return plan.replace(
            host_shards=frozenset(list(plan.shards)[::2]), host_states=frozenset(list(plan.masters)[:3])
        )

    def observed(engine):
        params = list(engine.module.parameters())
        engine.backward(engine(batch(99, dist.get_rank()).to(engine.device)))
        values = [safe_get_full_grad(p) for p in params] + [safe_get_full_optimizer_state(p, "exp_avg") for p in params]
        engine.zero_grad()
        return [masters(engine), *(value.cpu() for value in values)]

    engine = train(compiled(Model, [(0, [GATHER, some])], optimizer, **PRECISIONS["bf16"]))
    other = compiled(Model, [(0, [GATHER])], optimizer, **PRECISIONS["bf16"])
    train(other)
    both = {torch.device("cpu"), engine.device}
    with common_folder() as folder:
        engine.save_checkpoint(folder)
        for each in (engine, other):
            weight = each.module.layers[1].up.weight
            safe_set_full_fp32_param(weight, 2 * safe_get_full_fp32_param(weight))
            each.offload_states()
            assert get_state_devices(each, OffloadStateTypeEnum.optim_states) == {torch.device("cpu")}
            each.reload_states()
            train(each, range(3, 4))
        for kind in (OffloadStateTypeEnum.optim_states, OffloadStateTypeEnum.hp_params, OffloadStateTypeEnum.lp_params):
            assert get_state_devices(engine, kind) == both
        torch.testing.assert_close(observed(engine), observed(other))
        for each in (engine, other):
            each.load_checkpoint(folder)
            assert_follows_plain_pytorch(train(each, range(3, 4)), "bf16")


@more.case(budget=(0, 1, 1 << 30))
def the_config_key_keeps_all_shards_on_the_host_unless_a_budget_has_room(budget):
    schedule = [(0, [GATHER, PARAMETERS])]
    engine = compiled(
        Model, schedule, zero={"stage3_param_persistence_threshold": 0}, budget=budget, keys={PARAMETERS: True}
    )
    with logged() as lines:
        counts = step(train(engine))
    plan = engine.get_compile_plan()
    away = budget < 2
    assert get_state_devices(engine, OffloadStateTypeEnum.lp_params) == {torch.device("cpu") if away else engine.device}
    assert any("over its budget" in line for line in lines) == (budget == 1 and dist.get_rank() == 0)
    fetched = MICRO_BATCHES * sum(plan.shards[name] for op in plan.ops if op.kind == "fetch" for name in op.items)
    # Nothing is copied but what the plan fetches, and what the update stages. The rest is the batches.
    assert 0 <= counts["bytes to device"] - fetched - away * sum(plan.shards.values()) < 1024
    assert_follows_plain_pytorch(engine)


@more.case()
def a_plain_loop_with_no_room():
    torch.compiler.reset()
    model = build().cuda()
    wanted = Compile(memory_budget=1, offload_optimizer=True, offload_activations=True, offload_parameters=True)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    options = {"compile": wanted, "compile_options": {"backend": "eager"}, "min_shard_size": 0}
    model, optimizer = shardwise.shard(model, optimizer, stage=3, **options)
    for index in range(7 * MICRO_BATCHES):
        (model(batch(index, dist.get_rank()).cuda()) / MICRO_BATCHES).backward()
        if (index + 1) % MICRO_BATCHES == 0:
            nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            with simulated_cuda.counting() as counts:
                optimizer.step()
            optimizer.zero_grad()
    before, expected = plain_weights(Model, 7)
    assert counts["bytes to host"] >= before.nbytes / 2  # The gradients, for the host's update.
    assert torch.dist(flat(model), expected) < 1e-4 * torch.dist(before, expected)


test_more_budgets_and_habits = pytest.mark.slow(more.test())
