"""CPU ranks on several hosts, which are pretended: integration_tests/test_link_bytes.py has real ones."""

import logging.handlers
import os
import resource
import signal
import time

import pytest
import torch
import torch.distributed as dist

from multirank import run_ranks
from shardwise_comm import RankError, connect
from shardwise_comm._collectives import hierarchical


def on_hosts(function, layout, *args, **options):
    return run_ranks(function, *args, world=len(layout), env={"PRETEND_HOSTS": layout}, **options)


def data(rank, numel, dtype):
    """A host's sum has at most 8 bits, so it is exact. In float16 it would overflow."""
    return torch.randint(-63, 63, (numel,), generator=torch.Generator().manual_seed(rank)).mul(1024).to(dtype)


@torch.inference_mode()  # The transport's thread must be able to write such tensors.
def check_collectives(group):
    transport, rank, world = group.transport, group.rank, group.world_size
    for size, dtype in [(1, torch.float64), (50_001, torch.float16), (1000, torch.bfloat16), (1000, torch.float32)]:
        everyone = torch.stack([data(other, size * world, dtype) for other in range(world)])
        mine, total = everyone[rank], everyone.double().sum(0)
        shard = torch.ones(size, dtype=torch.promote_types(dtype, torch.float32))
        sumsq, mean = torch.zeros(1, dtype=torch.float64), torch.empty_like(shard)
        gathered, exchanged, averaged = torch.empty_like(mine), torch.empty_like(mine), mine[1:].clone()
        works = [
            transport.reduce_scatter(shard, mine, accumulate=True, sumsq=sumsq, scale=world),
            transport.all_gather(gathered, mine[:size]),
            transport.reduce_scatter_pieces(mean, mine.split(999 + rank), accumulate=False, sumsq=sumsq),
            transport.all_reduce_mean(averaged),
            transport.all_to_all(exchanged, mine),
        ]
        # One rank has all its results while the others have yet to wait for any, and then do so in another order.
        if rank == 0:
            for work in works:
                work.wait()
        dist.barrier(group.host_group)
        for work in reversed(works):
            work.wait()
        assert torch.equal(shard.double(), transport.shard_of(total) + 1)
        torch.testing.assert_close(mean, transport.shard_of(total / world).to(mean))
        squares = (total + 1).square().sum() + (total / world).square().sum()
        assert transport.all_reduce_item(sumsq) == pytest.approx(squares.item())
        assert torch.equal(gathered, everyone[:, :size].flatten())
        assert torch.equal(exchanged, everyone.view(world, world, size)[:, rank].flatten())
        torch.testing.assert_close(averaged.double(), total[1:] / world, rtol=0, atol=2**16 * torch.finfo(dtype).eps)
        assert all(torch.equal(averaged, other) for other in group.all_gather_object(averaged))
    for source in range(world):
        transport.broadcast(copy := mine.clone(), source)
        assert torch.equal(copy, everyone[source])
    sizes = [[(sender + 2 * receiver + 1) % 4 for receiver in range(world)] for sender in range(world)]
    sent = [data(sender, sum(row), torch.int32) for sender, row in enumerate(sizes)]
    expected = torch.cat([values.split(row)[rank] for values, row in zip(sent, sizes, strict=True)])
    transport.all_to_all(exchanged := torch.empty_like(expected), sent[rank], sizes).wait()
    assert torch.equal(exchanged, expected)
    assert transport.vote([rank * i - 5 for i in range(-3, 600)]) == [
        max(0, (world - 1) * i) - 5 for i in range(-3, 600)
    ]
    return transport.name


def interrupt(*_):
    raise KeyboardInterrupt


def check_interrupted_vote(group):
    """The vote is completed for the others, and the next does not mix with it."""
    if group.rank == group.world_size - 1:
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            group.transport.vote([77])
        dist.barrier()
    else:
        dist.barrier()
        assert group.transport.vote([0]) == [77]
    assert group.transport.vote([group.rank]) == [group.world_size - 1]


def check_transfers_start_no_threads(transport):
    before = len(os.listdir("/proc/self/task"))
    transport.all_reduce_mean(torch.empty(1 << 20)).wait()
    assert len(os.listdir("/proc/self/task")) <= before
    assert torch.get_num_threads() == 3


def collectives_and_then_a_death(parts):
    hierarchical._SCRATCH_BYTES = hierarchical._LEAST_ROW_BYTES = 1 << 16  # So that a reduction takes several passes.
    torch.set_num_threads(3)
    everyone = connect()
    check_transfers_start_no_threads(everyone.transport)
    torch.set_num_threads(1)
    check_interrupted_vote(everyone)
    groups = [everyone, *everyone.parts([ranks for ranks in parts if everyone.rank in ranks])]
    names = [check_collectives(group) for group in groups]
    everyone.transport.vote([0])
    if everyone.rank == 1:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RankError, match="rank 1 does not answer"):
        everyone.transport.all_gather(torch.empty(everyone.world_size), torch.ones(1)).wait()
    return names


def test_uneven_hosts_their_subgroups_and_a_death():
    first, dead, *others = on_hosts(collectives_and_then_a_death, "abaa", [(0, 1), (0, 2), (1, 2, 3)], may_die=True)
    assert dead is None
    assert None not in others
    name = os.uname().nodename[:32]
    assert first == [
        f"shared memory within 2 hosts (ranks: 3 on {name}, 1 on {name}) and gloo between them",
        "gloo",
        "shared memory",
    ]


@pytest.mark.slow
def test_three_hosts():
    results = on_hosts(collectives_and_then_a_death, "abcabc", [(0, 1, 2, 3, 4)], may_die=True)
    assert [names and "within 3 hosts" in names[-1] for names in results] == [True, None, True, True, True, True]


def one_host_has_no_room():
    if os.environ["RANK"] != "0":
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 24, 1 << 24))
    logging.getLogger("shardwise").addHandler(log := logging.handlers.BufferingHandler(9))
    return connect().transport.name, [record.getMessage() for record in log.buffer]


def test_all_ranks_fall_back_if_one_host_has_no_room():
    (name, (message,)), *others = on_hosts(one_host_has_no_room, "abb")
    assert [name, *others] == ["gloo", ("gloo", []), ("gloo", [])]
    assert "rank 1 cannot use shared memory: File too large. A host needs 16 MiB" in message
