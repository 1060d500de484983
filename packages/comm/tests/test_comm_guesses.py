"""Passes that no vote begins: what they save, what a wrong guess costs, and that ranks may still do as they like."""

import random
import weakref
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

from shardwise_comm import Phase, RankError, connect
from together import Together

ranks = Together([("shared", 2), ("deferred", 3)])
LAYERS = range(3)


@dataclass
class Gather:
    """Every rank sends the operation's number, so a rank that plays another one shows."""

    number: int
    log: list
    label, useful = "a gather", False

    def start(self):
        transport = connect().transport
        self.whole = torch.empty(transport.world_size * (1 + self.number))
        self.work = transport.all_gather(self.whole, torch.full((1 + self.number,), float(self.number)))
        self.log.append(self.number)
        return self

    def discard(self):
        self.work.wait()


class Sum(Gather):
    def start(self):
        self.work = connect().transport.all_reduce_mean(whole := torch.full((6,), float(self.number)))
        self.whole = whole
        self.log.append(self.number)
        return self

    def undo(self):
        self.log.append("undone")


class Model:
    def __init__(self, name):
        self.name, self.log, self.sequencer = name, [], connect().sequencer
        self.owner = self.sequencer.register(prefetch=2, max_live=9)
        self.ops = [self.owner.add(Gather(number, self.log), 1) for number in LAYERS]
        self.ops += [self.owner.add(Sum(3 + number, self.log)) for number in LAYERS]
        self.owner.reads_in_place = [connect().transport] * (connect().transport.name == "shared memory")

    def need(self, number, phase):
        ticket = self.sequencer.need(self.ops[number], phase)
        ticket.work.wait()
        return ticket.whole.eq(number).all()

    def run(self, phase, numbers, *, is_training=True):
        are_right = [self.need(number, phase) for number in numbers]
        self.sequencer.finish(phase, is_training=is_training)
        assert all(are_right)

    def forward(self, **options):
        self.run(Phase.FORWARD, LAYERS, **options)

    def backward(self):
        self.run(Phase.BACKWARD, [2, 5, 1, 4, 0, 3])

    def step(self, micro_batches=1):
        for _ in range(micro_batches):
            self.forward()
            self.backward()
        return self.sequencer.meet(self.name, ballot=lambda: [connect().rank, -connect().rank], is_step=True)

    def count(self, call, *args, **options):
        """The votes and the operations of a call."""
        traffic = connect().transport.traffic
        traffic.clear()
        self.log.clear()
        call(*args, **options)
        return traffic["vote"], len(self.log)


@ranks.case()
def a_steady_pass_takes_one_vote_and_a_periodic_save_is_learned():
    model = Model("a periodic step")
    assert model.step() == [connect().world_size - 1, 0]
    assert [model.count(model.step, 2) for _ in range(6)][-2:] == [(5, 18)] * 2
    wasted = []
    for _ in range(5):
        for _ in range(5):
            model.step(2)
        wasted.append(model.count(model.sequencer.meet, "a save")[1])
    assert wasted == [3, 3, 0, 0, 0]
    assert [model.count(model.forward, is_training=False) for _ in range(3)][1:] == [(2, 3)] * 2


@ranks.case()
def guesses_grow_rare_if_interruptions_have_no_period():
    model, dice, wasted = Model("an irregular step"), random.Random(0), 0
    for _ in range(25):
        for _ in range(dice.randrange(3, 9)):
            model.step()
        wasted += model.count(model.sequencer.meet, "a save")[1]
    assert 0 < wasted <= 4 * len(LAYERS)


@ranks.case(wants_backward=[False, True])
def a_guess_is_undone_only_if_no_rank_wanted_it(wants_backward):
    model = Model(f"a step, {wants_backward}")
    for _ in range(5):
        model.step()
    model.forward()
    model.log.clear()
    if wants_backward and connect().rank == 1:
        model.backward()
    model.sequencer.meet("the end")
    assert len(model.log) - model.log.count("undone") == 6
    assert model.log.count("undone") == (0 if wants_backward else 3)


@ranks.case(others=["drop it", "keep it", "use it"])
def a_guess_does_not_keep_a_dropped_model(others):
    model, sequencer = Model(f"a step before others {others}"), connect().sequencer
    for _ in range(5):
        model.step()
    if connect().rank == 0 or others == "drop it":
        owner = weakref.ref(model.owner)
        del model
        assert owner() is None
    if others != "use it":
        sequencer.meet("the next model")
        return
    with pytest.raises(RankError, match="that others have dropped"):
        model.forward() if connect().rank else sequencer.meet("the next model")


@ranks.case()
def ranks_that_mostly_agree_play_one_order():
    group = connect()
    common, own = random.Random(0), random.Random(1 + group.rank)
    for number in range(12):
        model = Model(f"step {number}")  # Each has habits of its own, so that guesses stay frequent.
        for step in range(9):
            if step < 4 or common.random() < 0.6:
                model.forward()
                dist.all_reduce(torch.ones(1))
                model.backward()
                dist.barrier()
            else:
                for _ in range(own.randrange(4)):
                    phase, numbers = own.choice(list(Phase)), own.choices(range(6), k=own.randrange(5))
                    if phase == Phase.OUTSIDE:
                        assert all([model.need(number, phase) for number in numbers])  # noqa: C419
                    else:
                        model.run(phase, numbers, is_training=own.random() < 0.8)
            group.sequencer.meet(model.name, is_step=True)
        group.sequencer.meet("the comparison")
        assert group.all_gather_object(model.log) == [model.log] * group.world_size


@ranks.case()
def a_retired_owner_may_still_serve_and_then_die():
    model, retired = Model("live"), Model("retired")
    retired.owner.is_retired = True
    model.sequencer.meet("after retiring")
    assert model.need(0, Phase.FORWARD) and retired.need(1, Phase.FORWARD)
    model.sequencer.finish(Phase.FORWARD)
    del retired
    model.sequencer.meet("after dying")
    model.forward()


test_guesses = ranks.test()
