"""The NCCL transport's means, and its waits when a rank is lost."""

import multiprocessing.util
import os
import signal
import threading
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import simulated_cuda
from multirank import run_ranks
from scenario import logged, rank_and_world, start, train
from shardwise_comm import RankError, connect
from shardwise_comm._collectives import nccl as nccl_transport
from together import Together

ranks = Together([("cuda", 3)])


@ranks.case(dtype=[torch.float32, torch.bfloat16, torch.float16])
def nccl_sums_unless_that_could_overflow(dtype):
    group = connect()
    unit = 8192.0  # The ranks hold 3, 4 and 5 of these, whose sum is too large for fp16.
    whole = torch.full((6,), unit * (3 + group.rank), dtype=dtype, device=group.device)
    own, sumsq = torch.ones(2, device=group.device), torch.zeros(1, dtype=torch.float64, device=group.device)
    with (
        mock.patch.object(nccl_transport, "_reduce_scatter", wraps=nccl_transport._reduce_scatter) as scatter,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
    ):
        group.transport.reduce_scatter(own, whole, accumulate=True, sumsq=sumsq, scale=0.5).wait()
        group.transport.all_reduce_mean(whole).wait()
    expected = dist.ReduceOp.AVG if dtype == torch.float16 else dist.ReduceOp.SUM
    assert scatter.call_args.args[2] == all_reduce.call_args.args[1] == expected
    assert own.tolist() == pytest.approx([1 + 2 * unit] * 2, rel=1e-3)
    assert sumsq.item() == pytest.approx(own.double().square().sum().item())
    assert whole.tolist() == pytest.approx([4 * unit] * 6, rel=1e-3)


@ranks.case()
def buffers_of_work_that_is_dropped_are_not_reused_too_early():
    """The simulated device would report them as freed in flight."""
    group = connect()
    whole, own = torch.ones(6, device=group.device), torch.zeros(2, device=group.device)
    sumsq = torch.zeros(1, dtype=torch.float64, device=group.device)
    work = group.transport.reduce_scatter(own, whole, accumulate=False, sumsq=sumsq)
    alive = weakref.ref(own)
    del whole, own, sumsq
    assert alive() is not None
    del work
    assert alive() is None


@ranks.case()
def a_wait_on_autograds_thread_is_placed_in_the_users_code():
    def meet_elsewhere(_):
        connect().sequencer.meet(f"call {rank_and_world()[0]}")

    leaf = torch.ones(1, device=connect().device, requires_grad=True)
    leaf.register_hook(meet_elsewhere)
    with pytest.raises(RankError) as error:
        leaf.sum().backward()
    assert str(error.value).count(f"at {__file__}:{meet_elsewhere.__code__.co_firstlineno + 1}") == 3, str(error.value)


test_on_three_gpus = ranks.test()


def exit_in_good_order(_):
    multiprocessing.util._exit_function()
    os._exit(0)


def rank_1_leaves_a_kernel_waiting(how):
    """The simulated NCCL has no pending work, so `item` stands for a wait that only an abort ends."""
    engine = train(start(1), [0])
    ours, users = (group._get_backend(engine.device) for group in (connect().transport._data, dist.group.WORLD))
    began = time.monotonic()
    if rank_and_world()[0] == 1:
        torch.Tensor.item = exit_in_good_order if how == "exit" else lambda _: os.kill(os.getpid(), signal.SIGKILL)
        if how == "in the script":
            torch.ones(1).item()
    elif how == "in the script":
        with logged() as lines, pytest.raises(RankError, match="Another rank died"):
            ours.aborted.wait(30)  # What it waited for is garbage by now.
        assert ours.aborted.wait(5)
        assert lines[0].startswith("Training cannot go on: rank 1 does not answer")
    else:
        torch.Tensor.item = lambda _: float(ours.aborted.wait(30))  # A plausible norm.
    with pytest.raises(RankError, match="rank 1 has exited" if how == "exit" else "failed: rank 1 does not answer"):
        train(engine, [1])
    assert engine.global_steps == 1
    assert time.monotonic() - began < 15
    return users.aborted.is_set()


@pytest.mark.parametrize("how", ["in the step", "in the script", pytest.param("exit", marks=pytest.mark.slow)])
def test_a_lost_rank_ends_a_wait_for_the_device(how):
    simulated_cuda.skip_if_replaced()  # The GPU check loses a rank of real NCCL.
    results = run_ranks(rank_1_leaves_a_kernel_waiting, how, mode="cuda", may_die=True)
    assert results == [how != "in the script", None]


def launches_after(cause):
    """The class of each call's error."""
    train(start(1), [0])
    group, errors = connect(), []
    whole, sumsq = torch.ones(4, device=group.device), torch.zeros(1, dtype=torch.float64, device=group.device)
    refusal = mock.Mock(side_effect=dist.DistBackendError(f"NCCL error\n{cause}: A call failed"))
    calls = [
        lambda: group.transport.all_gather(whole, whole[:2]),
        lambda: group.transport.reduce_scatter(whole[:2].clone(), whole, accumulate=False, sumsq=sumsq),
        lambda: group.transport.all_to_all(whole.clone(), whole),
        lambda: group.transport.all_reduce_mean(whole),
        lambda: group.transport.all_reduce_sum(sumsq),
        lambda: group.transport.broadcast(whole, 0),
    ]
    with (
        mock.patch.multiple(nccl_transport, _all_gather=refusal, _reduce_scatter=refusal),
        mock.patch.multiple(dist, all_to_all_single=refusal, all_reduce=refusal, broadcast=refusal),
    ):
        for call in calls:
            with pytest.raises(RuntimeError) as error:
                call()
            errors.append(error.type)
    return errors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cause", "kind"), [("ncclRemoteError", RankError), ("ncclInvalidUsage", dist.DistBackendError)]
)
def test_a_refused_launch_blames_another_rank_only_if_nccl_does(cause, kind):
    assert run_ranks(launches_after, cause, mode="cuda") == [[kind] * 6] * 2


def rank_1_hangs_before_its_kernel():
    engine = train(start(1), [0])
    ours = connect().transport._data._get_backend(engine.device)
    watchdog = connect().transport._watchdog
    patrol = next(thread for thread in threading.enumerate() if thread.name == "shardwise")._target.__self__
    watchdog.timeout = patrol._timeout = 2  # Only now, since a busy machine may need longer to start.
    if rank_and_world()[0] == 1:
        connect().transport._item = lambda _: time.sleep(5) or os._exit(0)
    torch.Tensor.item = lambda _: float(ours.aborted.wait(30))
    with pytest.raises(RankError, match=r"timed out after \d s: rank 0 waits in the .* rank 1 is busy or stuck"):
        train(engine, [1])
    return engine.global_steps


@pytest.mark.slow
def test_the_time_limit_ends_a_wait_for_the_device():
    simulated_cuda.skip_if_replaced()
    assert run_ranks(rank_1_hangs_before_its_kernel, mode="cuda", may_die=True) == [1, None]
