"""What stays in memory, and what travels. Memory is the process's own resident set."""

import copy
import ctypes
import gc
import platform
from pathlib import Path

import pytest
import torch
from torch import nn

import shardwise
import shardwise_comm
from scenario import ADAM, logged, rank_and_world
from together import STAGES, Together

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs /proc and glibc")
ranks = Together((("shared", 2), ("torch", 2)))
SIDE = 1024
LAYER = SIDE * SIDE  # Elements; 4 MiB.


def mebibytes(field, file="status"):
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def resident(collect=True):
    """The mean over ranks, so that all pass or fail together, less the free memory that malloc holds."""
    if collect:
        gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    torch.distributed.barrier()
    own = torch.tensor(mebibytes("Pss_Anon", "smaps_rollup") + mebibytes("Pss_Shmem", "smaps_rollup"))
    torch.distributed.all_reduce(own)
    return own.item() / 2


def stack(layers, side=SIDE):
    return nn.Sequential(*(nn.Linear(side, side, bias=False) for _ in range(layers)))


def start(model, stage, accumulate=1, **zero):
    while gc.collect():  # The death of an earlier model clears the tapes, which would change the counts.
        pass
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": accumulate}
    config |= {"optimizer": {"type": "AdamW", "params": ADAM}, "zero_optimization": {"stage": stage, **zero}}
    return shardwise.initialize(model=model, config=config)[0]


def train(engine, steps, side=SIDE):
    for _ in range(steps):
        engine.backward(engine(torch.ones(1, side, requires_grad=True)).square().mean())
        engine.step()
    return engine


@ranks.case()
def each_stage_holds_what_zero_says():
    train(start(stack(16), 2), 2).destroy()  # Touches the transport's own buffers and torch's code.
    for stage, copies in zip(STAGES, (4, 2.5, 2.5, 2), strict=True):
        before = resident()
        engine = train(start(stack(32), stage, stage3_max_reuse_distance=0, stage3_prefetch_bucket_size=1), 3)
        held = resident() - before
        assert copies * 128 - 16 < held < copies * 128 + 56
        engine.destroy()
        del engine


@ranks.case()
def frozen_weights_have_no_master_gradient_or_state():
    model = stack(32)
    model[1:].requires_grad_(False)
    engine = start(model, 3, stage3_max_reuse_distance=0, stage3_prefetch_bucket_size=1)
    before = resident()
    train(engine, 3)
    assert resident() - before < 40


@ranks.case(stage=(0, 3))
def memory_is_flat_over_300_steps(stage):
    with shardwise.zero.Init(), shardwise.zero.Init():
        model = stack(3, 256)
    engine = train(start(model, stage, stage3_param_persistence_threshold=0), 30, 256)
    before, objects = resident(), len(gc.get_objects())
    train(engine, 300, 256)
    grown, new_objects = resident() - before, len(gc.get_objects()) - objects
    assert grown < 2
    assert new_objects < 100


@ranks.case(destroy=(False, True))
def ten_rounds_return_all_memory(destroy):
    levels = []
    for round_ in range(10):
        engine = train(start(stack(6), round_ % 4), 2)
        if destroy:
            engine.destroy()
        del engine
        levels.append(resident())
    assert max(levels[2:]) - levels[1] < 12  # One round's state is at least 48 MiB.


@ranks.case()
def dropping_the_engine_frees_its_state_at_once_and_leaves_the_model():
    engine = train(start(model := stack(16), 3), 2)
    expected, before = engine(torch.ones(SIDE)), resident()
    gc.disable()
    del engine
    freed = before - resident(collect=False)
    gc.enable()
    assert freed > 90, freed  # Gradients and two moments of half of 64 MiB.
    assert torch.equal(model(torch.ones(SIDE)), expected)


@ranks.case(way=("init", "clones", "meta"))
def building_takes_the_shard_and_a_few_layers(way):
    resident()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = mebibytes("VmHWM")
    with torch.device("meta") if way == "meta" else shardwise.zero.Init():
        first = stack(1)
        model = nn.Sequential(*(copy.deepcopy(first) for _ in range(48))) if way == "clones" else stack(48)
    start(model, 3)
    peak = mebibytes("VmHWM") - before
    assert peak < 192 / 2 + 40, peak


def gathered_ahead(**zero):
    """For each layer of a steady forward pass, how many gathers had been started by the time that it ran."""
    engine, counts = train(start(stack(12), 3, **zero), 3), []
    traffic = shardwise_comm.connect().transport.traffic
    traffic.clear()
    for layer in engine.module:
        layer.register_forward_pre_hook(lambda *_: counts.append(traffic["gather"]))
    train(engine, 1)
    return [count - done for done, count in enumerate(counts, 1)], traffic


counted = Together((("torch", 2),))


@counted.case()
def prefetch_and_max_live_bound_what_is_gathered_ahead():
    assert max(gathered_ahead(stage3_prefetch_bucket_size=0)[0]) == 0
    assert gathered_ahead(stage3_prefetch_bucket_size=3 * LAYER)[0] == [3] * 9 + [2, 1, 0]
    assert max(gathered_ahead(stage3_max_live_parameters=3 * LAYER)[0]) == 2
    assert gathered_ahead(stage3_max_live_parameters=LAYER)[0] == [1] * 11 + [0]


@counted.case()
def reuse_distance_persistence_and_max_live_decide_what_is_gathered_again():
    def gathers(**zero):
        return gathered_ahead(stage3_prefetch_bucket_size=0, **zero)[1]["gather bytes"] / (4 * LAYER)

    assert gathers(stage3_max_reuse_distance=0) == 24
    assert gathers(stage3_max_reuse_distance=5 * LAYER) == 21
    assert gathers(stage3_max_live_parameters=6 * LAYER) == 20
    assert gathers() == 12
    assert gathers(stage3_max_reuse_distance=0, stage3_param_persistence_threshold=LAYER) == 12
    resident_two = {"stage3_param_persistence_threshold": LAYER, "stage3_model_persistence_threshold": 2 * LAYER}
    assert gathers(stage3_max_reuse_distance=0, **resident_two) == 22


@counted.case(stage=STAGES)
def a_step_moves_the_least_that_zero_can(stage):
    engine = train(start(stack(8), stage, accumulate=4, stage3_max_reuse_distance=0), 16)
    traffic = shardwise_comm.connect().transport.traffic
    traffic.clear()
    train(engine, 4)
    moved = [traffic[f"{kind} bytes"] / (8 * 4 * LAYER) for kind in ("average", "reduce", "gather")]
    assert moved == [[1, 0, 0], [0, 1, 1], [0, 4, 1], [0, 4, 8]][stage]
    assert traffic["total"] == 1  # The one wait for the device.
    assert traffic["vote"] == [3, 3, 9, 9][stage]


@counted.case(stage=STAGES)
def reduction_overlaps_backward_in_buckets_of_the_given_size(stage):
    engine = train(start(stack(8, 64), stage, reduce_bucket_size=2 * 64 * 64), 2, 64)
    traffic, x = shardwise_comm.connect().transport.traffic, torch.ones(1, 64, requires_grad=True)
    traffic.clear()
    seen = []
    x.register_hook(lambda _: seen.append(traffic["reduce"] + traffic["average"]))
    engine.backward(engine(x).sum())
    assert (seen[0] >= 3, traffic["reduce"] + traffic["average"]) == (True, 4)


@counted.case()
def buckets_that_never_fill_are_not_kept_to_the_end_of_backward():
    model = stack(16, 64)
    for layer in model:
        layer.unused = nn.Parameter(torch.ones(4))
    engine = start(model, 2, reduce_bucket_size=64 * 64 + 4)
    traffic, x, seen = shardwise_comm.connect().transport.traffic, torch.ones(1, 64, requires_grad=True), []
    traffic.clear()
    x.register_hook(lambda _: seen.append(traffic["reduce"]))
    engine.backward(engine(x).sum())
    assert (seen[0] >= 13, traffic["reduce"]) == (True, 16)


@counted.case()
def no_sync_sends_nothing_and_needs_no_other_rank():
    engine, traffic = start(stack(2, 64), 1), shardwise_comm.connect().transport.traffic
    traffic.clear()
    with logged() as lines, engine.no_sync():
        for _ in range(3 * rank_and_world()[0]):
            engine.backward(engine(torch.ones(64)).sum())
    assert (traffic.total(), lines) == (0, [])


test_memory = ranks.test()
test_traffic = counted.test()
