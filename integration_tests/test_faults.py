"""A dead, stuck or different rank ends in a message that says who is where."""

import concurrent.futures
import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

import shardwise
from multirank import run_ranks
from scenario import build, config, logged, rank_and_world, start, train
from shardwise_checkpoint import CheckpointError
from shardwise_comm import RankError, connect
from shardwise_parallel import Axis, all_gather
from together import Together

on_both_transports = pytest.mark.parametrize("mode", ["shared", "torch"])


def one_is_killed(stage):
    engine = train(start(stage), range(2))
    if rank_and_world()[0] == 1:
        engine.layers[1].register_forward_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(RuntimeError) as error:
        train(engine)
    return str(error.value)


@on_both_transports
@pytest.mark.parametrize(("stage", "world"), [(1, 2), (3, 3)])
def test_a_dead_rank_stops_the_others(mode, stage, world):
    # The ranks' own limit is ten minutes, so finishing at all shows that they did not wait for it.
    messages = run_ranks(one_is_killed, stage, world=world, mode=mode, may_die=True, seconds=60)
    assert messages.pop(1) is None
    assert all("rank 1 does not answer" in message for message in messages)


def wait_for_file(path):
    deadline = time.monotonic() + 40
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.05)


def pair_without(rank):
    """The group of the two other ranks of three. Its waits never touch a connection to `rank`."""
    others = [other for other in range(3) if other != rank]
    return others, connect().parts([others] if connect().rank != rank else [])


def one_dies_while_a_living_one_is_waited_for(victim, done):
    (waiter, _), groups = pair_without(victim)
    rank = connect().rank
    if rank == victim:
        if os.fork() == 0:  # Like a data loader's worker, the child outlives its parent and has its sockets.
            wait_for_file(done)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    if rank != waiter:
        return wait_for_file(done)
    began = time.monotonic()
    try:
        with pytest.raises(RankError) as error:
            groups[0].sequencer.meet("a test")
    finally:
        done.touch()
    return str(error.value), time.monotonic() - began


@pytest.mark.parametrize(("mode", "victim"), [("torch", 0), ("torch", 1), ("shared", 0)])
def test_a_death_ends_a_wait_for_a_living_rank(tmp_path, mode, victim):
    arguments = (one_dies_while_a_living_one_is_waited_for, victim, tmp_path / "done")
    ((message, seconds),) = filter(None, run_ranks(*arguments, world=3, mode=mode, may_die=True, seconds=60))
    assert message.startswith(f"Waiting for other ranks failed: rank {victim} does not answer (it died")
    assert f"rank 2 is busy or stuck at {__file__}:" in message  # Also when the store has died with rank 0.
    assert "same number of steps" not in message
    assert seconds < 15


def one_dies_while_an_exchange_waits_for_a_living_one(done):
    axis = Axis.among([[0, 1], [2]])
    options = axis.process_group._get_backend(torch.device("cpu")).options
    assert options._timeout.total_seconds() == 600
    if connect().rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    if connect().rank == 1:
        return wait_for_file(done)
    with pytest.raises(RankError) as error:
        all_gather(torch.ones(1), 0, 2, axis)
    done.touch()
    return str(error.value)


def test_a_death_ends_an_exchange_of_a_split_model(tmp_path):
    arguments = (one_dies_while_an_exchange_waits_for_a_living_one, tmp_path / "done")
    assert "rank 2 does not answer" in run_ranks(*arguments, world=3, mode="shared", may_die=True, seconds=35)[0]


def one_dies_while_a_slow_one_saves(folder):
    engine, rank = start(1), rank_and_world()[0]
    if rank:
        fault = (lambda: wait_for_file(folder / "done")) if rank == 1 else lambda: os.kill(os.getpid(), signal.SIGKILL)
        os.fsync = lambda _: fault()
    began = time.monotonic()
    with pytest.raises(CheckpointError) as error:
        engine.save_checkpoint(folder)
    (folder / "done").touch()
    return str(error.value), time.monotonic() - began


def test_a_death_ends_a_save_that_waits_for_a_living_rank(tmp_path):
    *survivors, _ = run_ranks(one_dies_while_a_slow_one_saves, tmp_path, world=3, may_die=True, seconds=60)
    assert all("rank 2 does not answer" in message and seconds < 15 for message, seconds in survivors)


def script(folder):
    """Four ranks, where 0 ends at once, 1 waits twice for 2, and 3 fails in the second wait but does not end."""
    rank = connect().rank
    groups = connect().parts([[1, 2]] if rank in (1, 2) else [])
    if rank == 2:
        ctypes.PyDLL(None).sleep(4)  # It holds the GIL.
    if rank in (1, 2):
        groups[0].sequencer.meet("the first wait")
        (folder / f"met{rank}").touch()
    if rank == 1:
        groups[0].sequencer.meet("the second wait")
    if rank == 2:
        wait_for_file(folder / "never")
    if rank == 3:
        wait_for_file(folder / "met1")
        concurrent.futures.ThreadPoolExecutor().submit(wait_for_file, folder / "never")
        raise KeyError("a bad batch")


@pytest.mark.slow
def test_an_error_ends_the_other_processes_but_slowness_and_a_normal_exit_do_not(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "SHARDWISE_TRANSPORT": "torch"}
    env |= {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4", "CUDA_VISIBLE_DEVICES": ""}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(4):
            options = {"env": env | {"RANK": str(rank)}, "stderr": subprocess.PIPE, "text": True}
            processes.append(stack.enter_context(subprocess.Popen([sys.executable, __file__, tmp_path], **options)))
            stack.callback(processes[-1].kill)
        errors = processes[1].communicate(timeout=120)[1]
        assert (tmp_path / "met1").exists(), errors
        assert time.time() - (tmp_path / "met1").stat().st_mtime < 15
        assert "rank 3 failed with [KeyError: 'a bad batch']; rank 0 has exited; rank 1 waits in the second" in errors
        assert [process.poll() for process in processes] == [0, 1, None, None]


def the_device_fails_at_the_steps_wait():
    engine = train(start(1), [0])
    if rank_and_world()[0] == 0:
        with pytest.raises(RankError) as error:
            train(engine, [1, 2])
        return str(error.value)
    fault = torch.AcceleratorError("CUDA error: an illegal memory access was encountered\nCompile with ...")
    with mock.patch.object(torch.Tensor, "item", side_effect=fault), pytest.raises(torch.AcceleratorError) as error:
        train(engine, [1])
    return error.value is fault


def test_a_device_error_is_raised_as_it_is_and_named_on_the_other_ranks():
    message, unchanged = run_ranks(the_device_fails_at_the_steps_wait, mode="torch", seconds=60)
    assert unchanged
    assert message.startswith("Waiting for other ranks failed: rank 1 failed with [AcceleratorError: CUDA error: an ")
    assert "same number of steps" not in message


def prints_an_error_and_goes_on():
    engine = train(start(1), [0])
    if rank_and_world()[0]:
        sys.excepthook(KeyError, KeyError("a bad batch"), None)
        ctypes.pythonapi.PyRun_SimpleString(b"raise KeyError('one that C code prints')")
        time.sleep(2.5)
    return train(engine, [1]).global_steps


def test_an_error_that_is_only_printed_ends_nothing():
    assert run_ranks(prints_an_error_and_goes_on, mode="torch") == [2, 2]


def trains_on_after_a_save(folder):
    torch.distributed.set_debug_level(torch.distributed.DebugLevel.DETAIL)
    engine = train(start(1), [0])
    engine.save_checkpoint(folder)
    return train(engine, [1]).global_steps


def test_a_save_is_no_mismatch_to_torchs_debug_mode(tmp_path):
    assert run_ranks(trains_on_after_a_save, tmp_path, world=3, mode="torch") == [2, 2, 2]


def waits_elsewhere():
    time.sleep(14)


def one_has_a_batch_fewer():
    engine = train(start(3), range(2))
    if rank_and_world()[0] == 1:
        return waits_elsewhere()
    with logged() as lines, pytest.raises(RuntimeError, match="timed out") as error:
        train(engine, [2])
    return [*lines, str(error.value)]


@on_both_transports
def test_an_absent_rank_gives_a_warning_and_then_an_error(mode):
    warning, error = run_ranks(one_has_a_batch_fewer, mode=mode, env={"DEEPSPEED_TIMEOUT": "0.15"})[0]
    for message in (warning, error):
        assert "rank 0 waits in the gather of model.layers.0 at " in message
        assert f"rank 1 is busy or stuck at {__file__}:{waits_elsewhere.__code__.co_firstlineno + 1}" in message


ranks = Together((("shared", 2), ("torch", 2)))


@ranks.case()
def a_call_on_rank_0_only_is_named_at_once():
    engine = train(start(3), [0])
    with pytest.raises(RuntimeError, match=r"rank 0 waits in GatheredParameters .* rank 1 waits in the optimizer step"):
        if rank_and_world()[0] == 0:
            with shardwise.zero.GatheredParameters(engine.parameters()):
                pass
        train(engine, [1])


@ranks.case()
def a_place_is_in_the_users_code_when_another_thread_waits():
    """As autograd's thread does on a GPU. Both threads' innermost frames are in the standard library or ours."""
    call = f"call {rank_and_world()[0]}"
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        line, error = sys._getframe().f_lineno, pool.submit(connect().sequencer.meet, call).exception()
    assert f"rank 0 waits in call 0 at {__file__}:{line}; rank 1 waits in call 1 at {__file__}:{line}." in str(error)


@ranks.case()
def zero_grad_on_one_rank_only_is_refused():
    engine = start(2)
    engine.backward(engine(torch.ones(1, 8)).sum())
    if rank_and_world()[0] == 0:
        engine.zero_grad()
    with pytest.raises(RuntimeError, match="Only some ranks called zero_grad"):
        engine.step()


@ranks.case()
def different_models_and_configs_are_named_at_start_up():
    rank, model = rank_and_world()[0], build()
    with pytest.raises(RuntimeError, match=r"rank 0 has .*stage=1, but rank 1 has .*stage=2"):
        start(1 + rank)
    with pytest.raises(RuntimeError, match=r"rank 0 has gradient_clipping=0.0, but rank 1 has gradient_clipping=1.0"):
        start(1, gradient_clipping=rank)
    model.layers[1] = torch.nn.Linear(8, 8 + rank)
    with pytest.raises(RuntimeError, match=r"0 has layers.1.weight \(8, 8\).* rank 1 has layers.1.weight \(9, 8\)"):
        shardwise.initialize(model=model, config=config(3))


test_disagreements = ranks.test()


if __name__ == "__main__":
    script(Path(sys.argv[1]))
