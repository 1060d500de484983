"""The simulated device can fail: each kind of fault is planted, alone and in the engine, and must be found."""

import copy
import ctypes
import io
import mmap
import sys
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import scenario
import shardwise_kernels as kernels
import simulated_cuda
from multirank import RankError, run_ranks
from simulated_cuda import _build
from together import Together

pytestmark = pytest.mark.skipif(simulated_cuda.is_replaced(), reason="these faults must not reach a real GPU")
ranks = Together(layouts=[("cuda", 2)])


def kinds_of_faults():
    return {fault.partition(":")[0] for fault in simulated_cuda.take_faults()}


def ones():
    return torch.ones(64, device="cuda")


@ranks.case(waits=(True, False), writer=("operator", "kernel"))
def a_read_must_wait_for_a_write_on_another_stream(waits, writer):
    values, source, side = ones(), ones(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        if writer == "kernel":
            kernels.reduce(values, [source], scale=1.0, accumulate=True)
        else:
            values.add_(source)
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    assert values.sum().item() == 128
    torch.cuda.synchronize()
    assert kinds_of_faults() == (set() if waits else {"race"})


@ranks.case(cure=(None, "record_stream", "wait_stream"))
def memory_must_not_be_reused_while_another_stream_reads_it(cure):
    values, side = ones(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sum()
    if cure == "record_stream":
        values.record_stream(side)
    del values
    if cure == "wait_stream":
        torch.cuda.current_stream().wait_stream(side)
    ones()
    assert kinds_of_faults() == (set() if cure else {"freed in flight"})


@ranks.case()
def another_stream_must_wait_before_it_writes_new_memory():
    ones()  # Its kernel may still be running when the memory is handed out again.
    fresh = torch.empty(64, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        fresh.zero_()
    torch.cuda.synchronize()
    assert kinds_of_faults() == {"race"}


@ranks.case()
def a_copy_to_pinned_memory_shows_only_after_a_wait():
    host, values = torch.zeros(64, pin_memory=True), ones()
    host.copy_(values, non_blocking=True)
    assert host.isnan().all()
    back = host.to("cuda", non_blocking=True)  # The stream's own later work does see it.
    done = torch.cuda.current_stream().record_event()
    assert not done.query()
    done.synchronize()
    assert host.sum() == back.sum().item() == 64


@ranks.case(direction=("to host", "to device"))
def the_host_must_not_change_pinned_memory_under_a_copy(direction):
    host, values = torch.zeros(64, pin_memory=True), ones()
    target, source = (host, values) if direction == "to host" else (values, host)
    target.copy_(source, non_blocking=True)
    host[3] = 7
    torch.cuda.synchronize()
    assert kinds_of_faults() == {"race"}


@ranks.case()
def registered_memory_is_pinned_at_its_size_and_must_outlive_its_copies():
    before, runtime = simulated_cuda.pinned_bytes(), torch.cuda.cudart()
    rounded = torch.empty(5000, dtype=torch.uint8, pin_memory=True)
    host = torch.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), dtype=torch.float32)
    assert not host.is_pinned()
    torch.cuda.check_error(runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0))
    assert host.is_pinned() and rounded.is_pinned()
    assert simulated_cuda.pinned_bytes() - before == 8192 + host.nbytes
    host[:64].copy_(ones(), non_blocking=True)
    runtime.cudaHostUnregister(host.data_ptr())
    assert kinds_of_faults() == {"freed in flight"}


@ranks.case()
def devices_do_not_mix():
    with pytest.raises(RuntimeError, match="on the same device"):
        ones() + torch.ones(64)
    with pytest.raises(RuntimeError, match="for generator"):
        ones().normal_(generator=torch.Generator())
    with pytest.raises(RuntimeError, match="got state_steps on cpu"):
        options = {"lr": 0.1, "beta1": 0.9, "beta2": 0.9, "weight_decay": 0, "eps": 0.1}
        torch._fused_adam_(
            *([ones()] for _ in range(4)), [], [torch.ones(())], **options, amsgrad=False, maximize=False
        )
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(2))
    assert (ones() * torch.tensor(2.0))[torch.tensor([0])].item() == 2  # As on a GPU, scalars and indices may.


@ranks.case(waits=(True, False))
def an_asynchronous_collective_must_be_waited_for(waits):
    values = ones() * (dist.get_rank() + 1)
    work = dist.all_reduce(values, async_op=True)
    if waits:
        work.wait()
    assert values[0].item() == 3
    work.wait()
    assert kinds_of_faults() == (set() if waits else {"race"})


@ranks.case()
def backward_runs_on_a_thread_of_its_own():
    values, threads = ones().requires_grad_(), []
    values.register_hook(lambda _: threads.append(threading.get_ident()))
    (values * 2).sum().backward()
    assert threads and threads != [threading.get_ident()]


@ranks.case()
def the_device_has_random_numbers_of_its_own():
    torch.manual_seed(0)
    state = torch.cuda.get_rng_state()
    drawn = torch.rand(4, device="cuda").cpu()
    assert torch.equal(torch.rand(4), drawn)  # The host's have not moved.
    assert not torch.equal(torch.rand(4, device="cuda").cpu(), drawn)
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.rand(4, device="cuda").cpu(), drawn)


@ranks.case()
def tensors_can_be_copied_and_saved():
    file = io.BytesIO()
    torch.save(copy.deepcopy(ones()), file)
    file.seek(0)
    assert torch.equal(torch.load(file), ones())


@ranks.case()
def work_is_counted():
    values, total = ones(), torch.zeros(1, dtype=torch.float64, device="cuda")
    with simulated_cuda.counting() as counts:
        torch._foreach_mul_([values, values.clone()], 2)
        kernels.sum_of_squares(values, total)
        dist.broadcast(values, 0)
        values.cpu()
    expected = {"launches": 1, "device copies": 1, "kernels": 2, "nccl broadcast": 1, "host waits": 1}
    assert counts == expected | {"bytes to host": 256, "pageable bytes": 256}


OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": True}}
# The method of a stream that does nothing when this package calls it, and a config under which that matters.
MISSING_WAITS = {
    "transfers_do_not_wait": ("wait_stream", "shardwise_comm", None),
    "computation_does_not_wait": ("wait_event", "shardwise_comm", None),
    "offload_does_not_wait": ("wait_stream", "shardwise_offload", OFFLOAD | {"offload_param": {"device": "cpu"}}),
    "gradients_leave_too_early": ("wait_event", "shardwise_offload", OFFLOAD),
}


@ranks.case(mistake=MISSING_WAITS)
def a_wait_that_is_taken_out_of_the_engine_is_missed(mistake):
    method, package, zero = MISSING_WAITS[mistake]
    wait = getattr(torch.cuda.Stream, method)

    def sometimes_wait(stream, other):
        if not sys._getframe(1).f_globals["__name__"].startswith(package):
            wait(stream, other)

    with mock.patch.object(torch.cuda.Stream, method, sometimes_wait):
        scenario.train(scenario.start(3, zero=zero), steps=range(2)).destroy()
    torch.cuda.synchronize()
    assert "race" in kinds_of_faults()


test_device = ranks.test()


def touch_two_gpus():
    torch.ones(1, device="cuda:1")
    torch.cuda.synchronize(0)


def read_device_memory_on_the_host():
    values = ones()
    ctypes.string_at(values.data_ptr(), 4)


def share_a_gpu_under_nccl():
    dist.init_process_group("nccl")
    dist.all_reduce(ones())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (touch_two_gpus, "cuda:0 was touched by a process that uses cuda:1"),
        (read_device_memory_on_the_host, "died"),
        (share_a_gpu_under_nccl, "Duplicate GPU"),
    ],
)
def test_a_fault_fails_the_test(mistake, message):
    with pytest.raises(RankError, match=message):
        run_ranks(mistake, mode="cuda")


def test_a_fault_fails_a_command_that_ends_well():
    script = "import os, torch; [torch.ones(1, device=index) for index in (0, 1)]; os._exit(0)"
    with pytest.raises(AssertionError, match="another GPU"):
        simulated_cuda.run([sys.executable, "-c", script])


@pytest.mark.parametrize(("setting", "outcome"), [("", pytest.skip.Exception), ("required", pytest.fail.Exception)])
def test_without_the_tools_it_says_why(monkeypatch, tmp_path, setting, outcome):
    monkeypatch.setattr(_build, "libraries", _build.libraries.__wrapped__)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SHARDWISE_SIMULATED_CUDA", setting)
    with pytest.raises(outcome, match="The simulated CUDA device needs"):
        simulated_cuda.environment()
