"""The small all-reduce on the host: its result, its depth, and a caller that leaves it."""

import math
import signal

import pytest
import torch

from multirank import run_ranks
from shardwise_comm import connect
from shardwise_comm._collectives.butterfly import Butterfly, depth, rounds_of
from shardwise_comm.simulation import SimulatedGroup


@pytest.mark.parametrize("world", [1, 2, 3, 6, 7, 32, 1000, 1024])
def test_every_send_has_its_receive_and_the_depth_is_logarithmic(world):
    rounds = [rounds_of(rank, world) for rank in range(world)]
    sent = sorted((rank, each.peer) for rank in range(world) for each in rounds[rank] if each.sends)
    received = sorted((each.peer, rank) for rank in range(world) for each in rounds[rank] if each.receives)
    assert sent == received
    assert max(map(len, rounds)) == depth(world) <= math.ceil(math.log2(world)) + 1


def interrupt(*_):
    raise KeyboardInterrupt


def exchanges():
    group = connect()
    transport = group.transport
    values = torch.rand(50, dtype=torch.float64, generator=torch.Generator().manual_seed(group.rank))
    total = values.clone()
    transport.all_reduce_sum(total)
    butterfly = Butterfly(group.host_group, group._process.watchdog)
    additions = butterfly.all_reduce(torch.zeros(1), lambda ours, theirs: torch.maximum(ours, theirs) + 1).item()
    assert group.all_gather_object("x" * 999 * group.rank) == ["x" * 999 * rank for rank in range(5)]

    if group.rank == 0:
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        with pytest.raises(KeyboardInterrupt):
            transport.vote([7])
        torch.distributed.barrier()
    else:
        torch.distributed.barrier()
        assert transport.vote([0]) == [7]
    return values, total, additions, transport.vote([group.rank, -group.rank])


def test_five_ranks_get_the_same_bits_and_survive_an_interrupt():
    values, totals, additions, votes = zip(*run_ranks(exchanges, world=5, mode="torch"), strict=True)
    torch.testing.assert_close(totals[0], sum(values))
    assert all(torch.equal(total, totals[0]) for total in totals)
    assert set(additions) == {3}  # In a ring there would be 4 in a row.
    assert set(map(tuple, votes)) == {(4, 0)}


def test_the_simulation_counts_hops():
    group = SimulatedGroup(1024, lambda _: None)
    group.transport.vote([0])
    group.parts([range(8)])[0].transport.all_reduce_item(torch.ones(1))
    assert group.hops == 10 + 3
