"""The tape planner, the pool and the streams' twin."""

import contextlib
import os
import random
import sys
import threading

import pytest
import torch

from shardwise_comm import Event, Events, _trimmer
from shardwise_comm._collectives.shared_memory import new_offer, open_offer
from shardwise_comm._memory import Pool
from shardwise_comm._ordering.tape import Entry, plan
from shardwise_comm._streams import DeferredStreams


def test_a_gather_moves_ahead_of_the_reduction_before_it():
    gather, reduce = [Entry(op, 10, 1, 100) for op in range(3)], [Entry(op) for op in (7, 8)]
    tape = plan([gather[0], reduce[0], gather[1], reduce[1], gather[2]])
    assert tape.starts == ((0, 2), (1,), (4,), (3,), ())


@pytest.mark.parametrize(("prefetch", "starts"), [(50_000_000, ((0, 1), (2,), ())), (0, ((0,), (1,), (2,)))])
def test_one_gather_ahead_is_allowed_however_large_unless_prefetch_is_off(prefetch, starts):
    matrix_of_405b = 16_384 * 53_248
    assert plan([Entry(op, matrix_of_405b, prefetch, 1_000_000_000) for op in range(3)]).starts == starts


@pytest.mark.parametrize("seed", range(50))
def test_a_plan_starts_everything_once_in_time_and_within_its_limits(seed):
    dice = random.Random(seed)
    sizes, prefetch, max_live = [dice.choice([0, 1, 5, 20]) for _ in range(8)], dice.randrange(30), dice.randrange(60)
    entries = [Entry(op, sizes[op], prefetch, max_live) for op in dice.choices(range(8), k=30)]
    started = []
    for position, batch in enumerate(plan(entries).starts):
        started += batch
        early = [entries[index] for index in started if index > position]
        assert position in started
        assert all(entry.size for entry in early)
        assert len({entry.op for entry in [entries[position], *early]}) == 1 + len(early)
        if any(index > position for index in batch):
            assert sum(entry.size for entry in early[:-1]) < prefetch
            assert len(early) == 1 or sum(entry.size for entry in [entries[position], *early]) <= max_live
    assert sorted(started) == list(range(30))


def test_the_pool_reuses_memory_only_when_no_view_is_left():
    pool = Pool(torch.device("cpu"), poison=True)
    view = pool.take(1 << 18, torch.float32).fill_(1)[5:].detach()
    address = view.untyped_storage().data_ptr()
    other = pool.take(1 << 18, torch.float32)
    assert other.data_ptr() != address
    assert view.eq(1).all()
    del view
    again = pool.take(1 << 19, torch.bfloat16)
    assert again.data_ptr() == address
    assert again.isnan().all()


@pytest.mark.skipif(sys.platform != "linux", reason="Only there is the heap trimmed.")
@pytest.mark.parametrize("has_proc", [True, False])
def test_the_trimmer_runs_until_the_pool_may_hoard_again(has_proc, monkeypatch, tmp_path):
    trimming, has_trimmed = [], threading.Event()

    def trim():
        if threading.current_thread() not in earlier:
            trimming.append(threading.current_thread())
            has_trimmed.set()

    earlier = threading.enumerate()
    monkeypatch.setattr(_trimmer, "trim", trim)
    if not has_proc:
        monkeypatch.setattr(_trimmer, "_PAGE_COUNTS", tmp_path / "absent")
    pool = Pool(torch.device("cpu"))
    pool.stop_hoarding(1e15)
    pool.stop_hoarding()
    assert has_trimmed.wait(30)
    pool.hoard()
    trimming[0].join(30)
    assert len(set(trimming)) == 1 and not trimming[0].is_alive()


def doubling(reads, writes):
    return lambda: writes[0].copy_(reads[0] * 2)


def test_the_twin_shows_nan_until_the_wait():
    target = torch.zeros(3)
    work = DeferredStreams(Events(torch.device("cpu"))).launch(doubling, [torch.ones(3)], [target], Event("copy"))
    assert target.isnan().all()
    work.wait()
    assert target.tolist() == [2, 2, 2]


@pytest.mark.parametrize("which", [0, 1])
def test_the_twin_notices_a_buffer_that_changes_in_flight(which):
    buffers = [torch.ones(3), torch.zeros(3)]
    work = DeferredStreams(Events(torch.device("cpu"))).launch(doubling, buffers[:1], buffers[1:], Event("copy"))
    buffers[which].zero_()
    with pytest.raises(RuntimeError, match="a wait is missing"):
        work.wait()


def test_memory_is_shared_under_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with contextlib.ExitStack() as files:
        offer = new_offer(8, files)
        os.pwrite(offer[1], b"shared", 0)
        assert os.pread(open_offer(offer, files), 9, 0) == b"shared\0\0"
        assert not os.get_inheritable(offer[1])
