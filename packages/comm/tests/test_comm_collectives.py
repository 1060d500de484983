"""Every transport against sums that each rank can work out alone, and the sequencer under random needs."""

import contextlib
import os
import random

import pytest
import torch

from multirank import MODES, run_ranks
from shardwise_comm import Phase, RankError, Transport, connect
from shardwise_comm._watchdog import patrol


def data(rank, numel, dtype):
    return torch.randint(-64, 64, (numel,), generator=torch.Generator().manual_seed(rank)).mul(3).to(dtype)


def pieces_cut_differently_and_mostly_zeros(transport):
    rank, world, size = transport.rank, transport.world_size, 2**19 + 3  # gloo trades ranges from this size on.
    everyone = torch.stack([data(other, size * world, torch.float32) for other in range(world)])
    kept = torch.arange(size * world) % 40_001 < 300
    everyone[0].mul_(kept)  # This leaves many a -0.0.
    everyone[0, : size + 99] = 0
    everyone[-1] = everyone[-1].where(kept, 0)
    everyone[-1, size - 1 :: size] = 3  # In the odd tail of each range.
    pieces = everyone[rank].clone().tensor_split([1, 7, 50 * world][rank % 3])
    own, sumsq = torch.ones(size), torch.zeros(1, dtype=torch.float64)
    transport.reduce_scatter_pieces(own, pieces, accumulate=False, sumsq=sumsq).wait()
    mean = transport.shard_of(everyone.mean(0))
    torch.testing.assert_close(own, mean)
    assert sumsq.item() == pytest.approx(mean.double().square().sum().item())


def collectives():
    group = connect()
    transport, rank, world = group.transport, group.rank, group.world_size
    # The largest size goes round the shared ring more than once.
    for size, dtype in [(1, torch.float64), (1000, torch.bfloat16), (4_500_001, torch.float32)]:
        everyone = torch.stack([data(other, size * world, dtype) for other in range(world)])
        mean = everyone.double().mean(0)
        own = torch.ones(size, dtype=torch.promote_types(dtype, torch.float32))
        sumsq, whole = torch.zeros(1, dtype=torch.float64), torch.empty(size * world, dtype=dtype)
        works = [
            transport.reduce_scatter(own, everyone[rank].clone(), accumulate=True, sumsq=sumsq),
            transport.all_gather(whole, everyone[rank, :size].clone()),
            transport.all_reduce_mean(averaged := everyone[rank].clone()),
            transport.all_to_all(exchanged := torch.empty_like(whole), everyone[rank].clone()),
        ]
        for work in reversed(works):
            work.wait()
        torch.testing.assert_close(own.double(), transport.shard_of(mean) + 1, atol=1e-4, rtol=0)
        torch.testing.assert_close(averaged, mean.to(dtype))
        assert torch.equal(whole, everyone[:, :size].flatten())
        assert torch.equal(exchanged, everyone.view(world, world, size)[:, rank].flatten())
        assert transport.all_reduce_item(sumsq) == pytest.approx((mean + 1).square().sum().item())
        transport.broadcast(copy := everyone[rank].clone(), world - 1)
        assert torch.equal(copy, everyone[-1])
    pieces_cut_differently_and_mostly_zeros(transport)
    for numel in (1, 2 * world + 1):  # Neither can be cut into equal ranges.
        everyone = torch.stack([data(other, numel, torch.float32) for other in range(world)])
        transport.all_reduce_mean(averaged := everyone[rank].clone()).wait()
        torch.testing.assert_close(averaged, everyone.mean(0))
    sizes = [[(sender + 2 * receiver + 1) % 4 for receiver in range(world)] for sender in range(world)]
    sent = [data(sender, sum(row), torch.int16) for sender, row in enumerate(sizes)]
    expected = torch.cat([values.split(row)[rank] for values, row in zip(sent, sizes, strict=True)])
    for all_to_all in (type(transport).all_to_all, Transport.all_to_all):  # A released subclass has the latter.
        all_to_all(transport, exchanged := torch.empty_like(expected), sent[rank], sizes).wait()
        assert torch.equal(exchanged, expected)
    assert transport.vote([rank * i - 5 for i in range(-3, 1200)]) == [
        max(0, (world - 1) * i) - 5 for i in range(-3, 1200)
    ]
    return transport.name


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("mode", MODES)
def test_collectives(mode, world):
    expected = "gloo" if mode != "shared" else "shared memory" if world > 1 else "one rank"
    assert run_ranks(collectives, world=world, mode=mode) == [expected] * world


def one_rank_cannot_share():
    if os.environ["RANK"] == "1":
        os.environ["SHARDWISE_KERNELS"] = "torch"
    return collectives()


def test_all_ranks_fall_back_if_one_cannot_share_memory():
    assert run_ranks(one_rank_cannot_share) == ["gloo", "gloo"]


def shared_ranges():
    group = connect()
    (buffer,) = group.transport.share([(4, torch.float32)])
    seen = []
    for change in (
        lambda: buffer.shard.fill_(group.rank + 1),
        lambda: buffer.unsharded[group.rank :: 2].fill_(9),
        buffer.discard_edits,
        buffer.shard.neg_,
    ):
        change()
        group.sequencer.meet("written")
        seen.append(buffer.unsharded.tolist())
        group.sequencer.meet("read")
    return seen


def test_a_shared_range_shows_all_ranks_and_keeps_edits_private():
    first, second = run_ranks(shared_ranges)
    assert first == [[1, 1, 2, 2], [9, 1, 9, 2], [1, 1, 2, 2], [-1, -1, -2, -2]]
    assert second[1] == [1, 9, 2, 9]


class Logged:
    label, useful = "an operation", False

    def __init__(self, name, log):
        self.name, self.log = name, log

    def start(self):
        self.log.append(self.name)
        return self

    def discard(self):
        pass


def random_needs():
    group, log = connect(), []
    owner = group.sequencer.register(prefetch=2, max_live=9)
    ops = [owner.add(Logged(name, log), name % 2) for name in range(6)]
    dice = random.Random(group.rank)

    def phase(kind, names):
        for name in names:
            assert group.sequencer.need(ops[name], kind).name == name
        group.sequencer.finish(kind)

    for _ in range(60):
        for _ in range(dice.randrange(3)):
            phase(dice.choice([Phase.FORWARD, Phase.BACKWARD]), dice.choices(range(6), k=dice.randrange(7)))
        group.sequencer.meet("a step")
    for _ in range(3):
        group.transport.traffic.clear()
        played = len(log)
        phase(Phase.FORWARD, range(6))
    steady = sorted(log[played:]), group.transport.traffic["vote"]

    # An owner that one rank drops leaves its tapes on all, and takes no other tape with it.
    other = group.sequencer.register()
    ops.append(other.add(Logged(6, log)))
    group.sequencer.forget_tapes()
    phase(Phase.FORWARD, range(6))
    phase(Phase.BACKWARD, [0, 6])
    if group.rank == 1:
        del other
    group.sequencer.meet("a step")
    group.transport.traffic.clear()
    phase(Phase.FORWARD, range(6))
    votes, played = group.transport.traffic["vote"], len(log)
    phase(Phase.BACKWARD, [0])
    return log, steady, (votes, log[played:])


@pytest.mark.parametrize("mode", ["shared", "torch"])
def test_ranks_play_one_order_and_return_to_a_tape_without_waste(mode):
    first, *others = run_ranks(random_needs, world=3, mode=mode)
    assert others == [first, first]
    assert first[1:] == (([0, 1, 2, 3, 4, 5], 2), (2, [0]))


class Failing(Logged):
    failures = 0

    def start(self):
        self.failures -= 1
        if self.failures >= 0:
            raise MemoryError
        return super().start()


def failing_starts():
    sequencer, log = connect().sequencer, []
    owner = sequencer.register(prefetch=9, max_live=9)
    failing = Failing(1, log)
    ops = [owner.add(op, 1) for op in (Logged(0, log), failing, Logged(2, log))]

    def played(failures):
        log.clear()
        failing.failures = failures
        with contextlib.suppress(MemoryError):
            for op in ops:
                sequencer.need(op, Phase.FORWARD)
            sequencer.finish(Phase.FORWARD)
        sequencer.meet("a step")
        return log.copy()

    rank = connect().rank
    assert played(0) == played(rank) == [0, 1, 2]  # A rank that has failed once catches up.
    assert played(9) == [0]
    assert played(0) == [0, 1, 2]
    with pytest.raises(RankError, match="could not start a collective that others have begun"):
        played(9 * rank)
    if rank:  # The other never comes to vote, as when it waits for that collective.
        patrol._GIVE_UP_SECONDS = 0
        with pytest.raises(RankError, match="could not start a collective: MemoryError"):
            sequencer.meet("a save")


def test_a_start_that_fails_is_made_up_for_or_given_up_by_all():
    run_ranks(failing_starts)


def test_a_misspelt_variable_is_named():
    with pytest.raises(AssertionError, match=r"SHARDWISE_TRANSPORT is 'troch'\. Set it to auto or torch"):
        run_ranks(collectives, world=1, env={"SHARDWISE_TRANSPORT": "troch"})
