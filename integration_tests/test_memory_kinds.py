"""Memory by kind, against arithmetic, the system's own count and the plan. And what follows an out-of-memory error."""

import ctypes
import gc
import pickle
import platform
import re
import resource
import sys
import tempfile
import traceback
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from torch import nn

import shardwise
import shardwise_comm
import simulated_cuda
from memory_advice import following
from shardwise._core import trainers
from shardwise._core.telemetry.memory_kinds import MemoryMeter
from shardwise._planner.cure import Cure
from shardwise._planner.live import predict
from together import Together

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs /proc and glibc")
measured = Together((("shared", 2), ("torch", 2), ("cuda", 2)))
limited = Together((("cuda", 2),))
on_host = Together((("shared", 1),))
MIB = 2**20


def stack(side, layers=8):
    def layer():
        return nn.Sequential(nn.Linear(side, side, bias=False), nn.Tanh(), nn.Linear(side, side, bias=False), nn.Tanh())

    while gc.collect():
        pass
    return nn.Sequential(*(layer() for _ in range(layers)))


def device():
    return shardwise_comm.connect().device


def in_use():
    """The device's count, or the kernel's, in which shared pages are shared out among the ranks."""
    if device().type == "cuda":
        return torch.cuda.memory_allocated()
    ctypes.CDLL(None).malloc_trim(0)
    torch.distributed.barrier()
    found = re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", Path("/proc/self/smaps_rollup").read_text())
    torch.distributed.barrier()
    return 1024 * sum(map(int, found))


def start(model, face, settings):
    """Gives the trainer's holder, and a function that makes a step. `settings` are in the words of the face."""
    if face == "shard":
        model, optimizer = shardwise.shard(model, torch.optim.AdamW(model.parameters()), **settings)
        holder, call, backward = optimizer, model, torch.Tensor.backward
    else:
        config = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "AdamW"}, **settings}
        holder = call = shardwise.initialize(model=model, config=config)[0]
        backward = holder.backward

    def step(*shape, between=lambda: None):
        loss = call(torch.ones(shape, device=device())).sum()
        between()
        backward(loss)
        between()
        holder.step()
        holder.zero_grad()

    return holder, step


@measured.case(setup=("stage 1", "stage 3", "on disk"))
def the_kinds_are_what_arithmetic_and_the_system_say(setup):
    side = 1024 if device().type == "cpu" else 128  # A process's own size is noisy.
    disk = {"offload_optimizer": "nvme", "offload_params": "nvme", "offload_path": tempfile.gettempdir()}
    keeps_some = {"max_reuse_distance": 4 * side * side, "min_shard_size": 1}
    settings = {"stage 1": {"stage": 1}, "stage 3": keeps_some, "on disk": keeps_some | disk}[setup]
    start(stack(side, 2), "shard", settings)[1](64, side)  # Touches torch's code, and the transport's own buffers.
    gc.collect()
    shardwise_comm.connect().pool.clear()
    before = in_use()
    holder, step = start(stack(side), "shard", settings)
    trainer = trainers.find(holder)
    step(64, side)
    meter, readings = MemoryMeter(trainer.model, trainer.module), []
    meter.settle()
    step(64, side, between=lambda: readings.append((meter.read(), in_use() - before)))

    size = 16 * side * side * 4
    whole = 0 if setup == "on disk" else size
    (after_forward, _), (after_backward, _) = readings
    assert after_forward.weights == (whole if setup == "stage 1" else whole // 2)
    assert (after_backward.gradients, after_forward.state) == (whole // 2, whole)
    assert meter.offloaded == ({} if whole else {"nvme": 3 * size // 2})
    kept = 17 * 64 * side * 4  # The input, and each tanh's output.
    assert after_forward.activations == pytest.approx(kept, rel=0.1), after_forward
    assert after_backward.activations < kept / 10, after_backward
    for kinds, grown in readings if whole or device().type == "cuda" else ():  # The disk's own buffers are in no kind.
        assert sum(kinds.of_training().values()) == pytest.approx(grown, rel=0.1, abs=1024), (kinds, grown)


@limited.case(zero=({"stage": 2, "offload_optimizer": {"device": "cpu"}}, {"stage": 3}))
def reading_waits_for_nothing_and_the_plan_has_the_same_kinds(zero):
    model = stack(256)
    before = torch.cuda.memory_allocated()
    holder, step = start(model, "engine", {"zero_optimization": {**zero, "stage3_param_persistence_threshold": 0}})
    trainer = trainers.find(holder)
    assert predict(trainer, 1).startswith("The inputs of the model's forward were not seen")
    step(512, 256)
    meter, readings = MemoryMeter(trainer.model, trainer.module), []

    def read():
        with simulated_cuda.counting() as counts:
            readings.append(meter.read())
            MemoryMeter(trainer.model, trainer.module).settle()
        assert not counts.total(), counts

    meter.settle()
    torch.cuda.reset_peak_memory_stats()
    step(512, 256, between=read)
    planned, peak = predict(trainer, 1).by_kind, torch.cuda.max_memory_allocated() - before
    assert sum(planned.values()) == pytest.approx(peak, rel=0.05)
    for kind in ("weights", "state", "activations"):  # The peak is early in backward, with gradients in transit.
        assert planned[kind] == pytest.approx(getattr(readings[0], kind), rel=0.15), (kind, planned)


@contextmanager
def at_most(nbytes):
    simulated_cuda.skip_if_replaced()  # Torch's allocator counts whole segments, of up to 20 MiB.
    while gc.collect():
        pass
    torch.cuda.set_per_process_memory_fraction((nbytes + torch.cuda.memory_allocated()) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def output_of(run):
    """What the process would print if nobody caught the error."""
    with pytest.raises(RuntimeError) as caught:
        run()
    with redirect_stderr(StringIO()) as printed:
        sys.excepthook(caught.type, caught.value, caught.tb)
    return printed.getvalue()


# The face, the model's side, the rows of its input, the device's MiB, the stage, and a word of the cure.
SHORTAGES = {
    "in __init__": ("engine", 512, 8, 13, 1, "offload_param"),
    "in forward": ("shard", 64, 4096, 14, 2, "memory_budget"),
    "in backward": ("shard", 512, 8, 30, 0, "offload_optimizer"),
    "in _update": ("engine", 512, 8, 58, 0, "'stage': 1"),
}


@limited.case(where=SHORTAGES)
def the_error_is_followed_by_a_change_that_fits(where):
    face, side, rows, size, stage, cure = SHORTAGES[where]

    def train(settings):
        step = start(stack(side), face, settings)[1]
        step(rows, side)
        step(rows, side)

    settings = {"stage": stage, "prefetch": 0, "reduce_bucket": side * side}
    if face == "engine":
        settings = {"zero_optimization": {"stage": stage, "prefetch_bucket_size": 0, "reduce_bucket_size": side * side}}
    with at_most(size * MIB):
        printed = output_of(lambda: train(settings))
        error, _, advice = printed.partition("Shardwise: ")
        assert re.search(r"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate \d+ bytes.\s*$", error)
        assert where in error
        assert where == "in __init__" or re.match(r"Rank \d held .*weights \d", advice)
        changed = following(advice, settings)
        assert cure in str(changed)
        while gc.collect():
            pass
        train(changed)


@limited.case()
def the_advice_counts_the_scripts_own_tensors_and_names_a_batch_that_fits():
    with at_most(44 * MIB):
        step = start(stack(64), "engine", {})[1]
        hog = torch.empty(30 * MIB, dtype=torch.uint8, device=device())
        advice = output_of(lambda: step(4096, 64))
        assert float(re.search(r"less ([\d.]+) MB of other tensors", advice)[1]) >= hog.nbytes / 1e6 - 0.1
        gc.collect()
        step(int(re.search(r"a micro-batch of (\d+) fits", advice)[1]), 64)


@limited.case()
def a_retry_runs_no_planner_and_keeps_no_memory():
    accelerate = pytest.importorskip("accelerate")
    with at_most(14 * MIB), mock.patch.object(Cure, "lines", side_effect=KeyError("broken")) as lines:
        step = start(stack(64), "engine", {})[1]
        step(8, 64)
        resting, kept = torch.cuda.memory_allocated(), []

        @accelerate.find_executable_batch_size(starting_batch_size=4096)
        def train(batch_size):
            assert torch.cuda.memory_allocated() < resting + MIB / 2  # A failed backward leaves gradients.
            try:
                step(batch_size, 64)
            except torch.OutOfMemoryError as error:
                kept.extend(error.__notes__)
                raise
            return batch_size

        assert 1024 < train() < 4096
        assert not lines.called
        assert pickle.loads(pickle.dumps(kept[0])).endswith("The planner raises KeyError('broken').")


@on_host.case()
def an_evaluation_and_zero_init_get_no_plan_of_a_step():
    engine = start(nn.Sequential(nn.Linear(1, 1), nn.ConstantPad1d((0, 1 << 58), 0)), "engine", {})[0]
    with torch.no_grad():
        assert output_of(lambda: engine(torch.ones(1, 1))).endswith("with a higher stage or offload.\n")
    assert "ran out in zero.Init" in output_of(shardwise.zero.Init()(lambda: nn.Linear(1 << 29, 1 << 29)))


@on_host.case()
def the_arguments_of_a_method_in_the_place_of_forward_are_not_planned():
    engine, step = start(stack(8, 1), "engine", {})
    step(2, 8)

    def redirection(batch):
        del engine.module.forward
        return batch

    engine.module.forward = redirection
    engine(torch.ones(3))
    assert "were not seen" in predict(trainers.find(engine), 1)


@on_host.case()
def the_hosts_allocator_is_heard_too():
    step = start(stack(64), "engine", {})[1]
    step(8, 64)
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 520 * MIB, limits[1]))
    try:
        with pytest.raises(RuntimeError, match="DefaultCPUAllocator") as caught:
            step(1 << 17, 64)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert re.search(r"Shardwise: Rank 0 held .*activations [45]\d\d", caught.value.__notes__[0])
    if sys.version_info >= (3, 11):
        assert re.search(r'fits: shardwise.memory_budget="5', "".join(traceback.format_exception(caught.value)))


test_kinds = pytest.mark.slow(measured.test())
test_on_the_device = pytest.mark.slow(limited.test())
test_on_the_host = on_host.test()
