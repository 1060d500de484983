"""Many ranks' gossip in one process, over real sockets."""

import concurrent.futures
import json
import socket
import threading
import time

import psutil
import pytest
import torch.distributed as dist

from shardwise_comm._watchdog.gossip import Gossip, State

WORLD = 32


def eventually(condition):
    deadline = time.monotonic() + 15
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def job():
    """The ranks, the set of those that hang in their next answer, and how many files they have opened."""
    stuck, release, store = set(), threading.Event(), dist.HashStore()

    def describe(rank):
        if rank in stuck:
            release.wait()
        return f"place {rank}"

    before = psutil.Process().num_fds()
    ranks = [Gossip(rank, WORLD, lambda rank=rank: describe(rank)) for rank in range(WORLD)]
    with concurrent.futures.ThreadPoolExecutor(WORLD) as pool:
        list(pool.map(lambda rank: rank.connect(store, "127.0.0.1"), ranks))
    eventually(lambda: all(rank._listener is None for rank in ranks))
    yield ranks, stuck, psutil.Process().num_fds() - before
    release.set()
    for rank in ranks:
        rank.close()


def test_a_death_reaches_all_around_stuck_and_finished_ranks(job):
    ranks, stuck, files = job
    assert files <= WORLD * (2 * 5 + 2)  # Two links for each power of two, and the thread's bell.
    stuck.update([1, 2, 6, 8])
    ranks[0].close()
    ranks[20].call_roll()
    living = [rank for rank in range(1, WORLD) if rank not in stuck]
    eventually(lambda: sorted(ranks[20].statuses.copy()) == [0, *living])
    assert [ranks[20].statuses[rank].text for rank in living] == [f"place {rank}" for rank in living]
    assert ranks[20].statuses[0].state == State.EXITED
    assert not any(rank.failure for rank in ranks)

    (link,) = [connection for connection, link in ranks[7]._links.items() if link.peer == 9]
    link.shutdown(socket.SHUT_WR)  # Only rank 9 sees what a killed process leaves.
    others = [ranks[rank] for rank in living if rank != 7]
    eventually(lambda: all(rank.statuses[7].state == State.DIED for rank in others))


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="needs Linux")
def test_the_time_that_a_host_may_be_silent_can_be_set(monkeypatch, request):
    monkeypatch.setenv("SHARDWISE_HOST_TIMEOUT", "two minutes")
    with pytest.raises(ValueError, match="whole number of seconds"):
        Gossip(0, 2, str)
    monkeypatch.setenv("SHARDWISE_HOST_TIMEOUT", "120")
    ranks, _, _ = request.getfixturevalue("job")
    assert {link.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) for link in ranks[0]._links} == {120_000}


def test_a_stray_connection_is_no_rank():
    store, ranks = dist.HashStore(), [Gossip(rank, 2, str) for rank in range(2)]
    first = threading.Thread(target=ranks[0].connect, args=(store, "127.0.0.1"))
    first.start()
    address, port, _ = json.loads(store.get("address/1/0"))
    for text in (b"GET / HTTP/1.0\r\n\r\n", b"x" * 1000):
        with socket.create_connection((address, port), 15) as stray:
            stray.sendall(text)
            assert stray.recv(1) == b""
    ranks[1].connect(store, "127.0.0.1")
    first.join()
    eventually(lambda: all(rank._listener is None for rank in ranks))  # A link says goodbye only once it is accepted.
    ranks[1].close()
    eventually(lambda: 1 in ranks[0].statuses)
    assert ranks[0].failure is None
    ranks[0].close()
