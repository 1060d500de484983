"""How many votes a step, a load and a token take, and that a wrong guess of the next pass changes nothing."""

import functools
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise
from scenario import WIDTH, Scenario, batch, build, config, rank_and_world, shard, start, train, train_native, weights
from shardwise_comm import RankError, connect
from shardwise_zero_partition import gathering_in_batches
from together import STAGES, Together

ranks = Together((("shared", 2), ("torch", 2)))
on_one_transport = Together((("shared", 2),))  # The others vote as often.


def votes(call, *args):
    events = []
    unsubscribe = connect().events.subscribe(events.append, ["vote"], timed=False)
    call(*args)
    unsubscribe()
    return len(events)


class Clipped(Scenario):
    clip = 0.05


class Accumulated(Scenario):
    accumulate = 3


class Partly(Scenario):
    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(WIDTH, WIDTH)
        self.layers[1].bias.requires_grad_(False)


@functools.cache
def skip_imports_in_collections():
    """They would take most of this file's time."""
    gc.collect()
    gc.freeze()


def collect():
    """A model that dies costs a vote."""
    skip_imports_in_collections()
    gc.collect()


def stepper(face, kind, stage):
    """The model, and a function that runs the steps with these numbers."""
    collect()
    if face == "engine":
        engine = start(stage, kind)
        return engine, lambda steps: train(engine, steps)
    model, optimizer = shard(build(kind), stage=stage)
    return model, lambda steps: train_native(model, optimizer, steps)


@on_one_transport.case(face=["engine", "shard"], stage=STAGES)
def a_steady_step_takes_three_votes(face, stage):
    counts = {}
    for kind in (Scenario, Clipped, Partly, Accumulated):
        run = stepper(face, kind, stage)[1]
        run(range(6))
        counts[kind.__name__] = votes(run, [6])
    # A plain loop that clips meets twice: for the gradients, and for the step.
    further = 2 if stage >= 2 else 0
    assert counts == {"Scenario": 3, "Clipped": 3 + (face == "shard"), "Partly": 3, "Accumulated": 3 + 2 * further}
    if face == "shard":
        clipped_by_step = shard(build(), stage=stage, max_norm=0.05)
        train_native(*clipped_by_step, range(6))
        assert votes(train_native, *clipped_by_step, [6]) == 3


def read_on_one_rank(model, x):
    if rank_and_world()[0] == 0:
        next(model.parameters()).sum().item()
    connect().sequencer.meet("the end of the read")


def forward_in_vain(model, x):
    model(x)
    dist.barrier()
    if rank_and_world()[0] == 0:
        model.zero_grad()
    read_on_one_rank(model, x)


def forward_twice(model, x):
    model(x)


def evaluate_on_one_rank(model, x):
    with torch.no_grad():
        for _ in range(2 * rank_and_world()[0]):
            getattr(model, "module", model).layers[1](x)


@ranks.case(face=["engine", "shard"])
def a_wrong_guess_changes_no_bit(face):
    model, run = stepper(face, Accumulated, 3)
    run(range(8))
    expected = weights(model)
    for interrupt in (read_on_one_rank, forward_in_vain, forward_twice, evaluate_on_one_rank):
        model, run = stepper(face, Accumulated, 3)
        run(range(6))
        interrupt(model, batch(0, 0))
        assert all(p.grad is None for p in model.parameters())
        run(range(6, 8))
        torch.testing.assert_close(weights(model), expected, atol=0, rtol=0, msg=interrupt.__name__)


class Evaluated(Accumulated):
    """It evaluates between the last forward and backward pass of one step."""

    accumulate = 2

    def learn(self, call, backward, x, rank, step):
        loss = self.loss(call, x, rank, step)
        if self.is_due and torch.equal(x, batch(rank, 2 * 4 + 1)):
            with torch.no_grad():
                call(x)
        backward(loss)


@ranks.case()
def a_wrong_guess_regroups_no_local_sum():
    results = []
    for is_due in (False, True):
        model, optimizer = shard(build(Evaluated), stage=3, memory_budget="1GB")
        model.is_due = is_due
        results.append(weights(train_native(model, optimizer, range(5))))
    torch.testing.assert_close(*results, atol=0, rtol=0)


@ranks.case(face=["engine", "shard"])
def a_guessed_pass_sees_edits_and_lets_the_model_go(face):
    model, run = stepper(face, Scenario, 3)
    run(range(6))
    with torch.no_grad():
        for param in model.parameters():
            param.zero_()
        assert not model(batch(0, 0)).any()
    run(range(6))
    if rank_and_world()[0] == 0:  # The other rank still has its own in the next vote.
        gone = weakref.ref(next(model.parameters()))
        del model, run, param
        while gc.collect():
            pass
        assert gone() is None
    stepper(face, Scenario, 3)[1]([0])


@on_one_transport.case(stage=[2, 3])
def no_pass_is_guessed_of_a_model_that_has_been_taken_over(stage):
    def step(engine):
        train(engine, [0])
        connect().sequencer.meet("a log")  # A habit, so that the next `initialize` is no surprise.

    def sent(engine):
        connect().transport.traffic.clear()
        step(engine)
        return connect().transport.traffic["reduce"]

    old = start(stage)
    usual = [sent(old) for _ in range(5)][-1]
    assert sent(shardwise.initialize(model=old.module, config=config(stage))[0]) == usual > 0


@on_one_transport.case()
def a_tape_of_two_models_ends_when_one_is_sharded_anew():
    def run(anew):
        pairs = [shard(build(seed=seed), stage=3) for seed in range(2)]
        for step in range(4):
            if step == 3 and anew:
                kept, pairs[1] = pairs[1], shard(pairs[1][0], stage=3)
            pairs[0][0](pairs[1][0](batch(0, step))).sum().backward()
            pairs[0][1].step()
            for model, _ in pairs:
                model.zero_grad()
        return weights(pairs[0][0]), anew and kept

    torch.testing.assert_close(run(anew=True)[0], run(anew=False)[0])


@on_one_transport.case()
def a_meeting_in_every_second_step_leaves_the_other_guesses():
    run = stepper("engine", Accumulated, 3)[1]
    collect()
    counts = []
    for step in range(8):
        counts.append(votes(run, [step]))
        if step % 2:
            connect().sequencer.meet("a log")
    assert max(counts[-2:]) <= 8


@ranks.case(through_numpy=[False, True])
def a_read_on_one_rank_does_not_hide_its_next_edit(through_numpy):
    engine, run = stepper("engine", Scenario, 3)
    last = engine.module.layers[2]
    shards = [param.ds_tensor.numpy() if through_numpy else param.ds_tensor for param in last.parameters()]
    run(range(5))
    if rank_and_world()[0] == 0:
        assert engine.module.layers[0].weight.any()
    for values in shards:
        values[:] = 0
    assert not engine(batch(0, 0)).any()
    # The other rank still has this edit in its copy when it comes to the meeting.
    (last.bias.detach().numpy() if through_numpy else last.bias.data)[:] = 100
    if rank_and_world()[0] == 0:
        with torch.no_grad():
            assert engine.module(batch(0, 0)).eq(1).all()
    weights(engine)


@on_one_transport.case()
def loading_and_generating_do_not_vote_for_each_layer():
    counts = []
    for depth in (8, 32):
        collect()
        connect().sequencer.meet("the next depth")
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(depth)))
        state = {name: torch.full_like(value, index) for index, (name, value) in enumerate(model.state_dict().items())}
        building = votes(lambda model: shardwise.zero.Init(module=model), model)
        loading = votes(model.load_state_dict, state)
        torch.testing.assert_close(weights(model), state, atol=0, rtol=0)
        assert votes(weights, model) == 2
        model, _ = shard(model, torch.optim.AdamW(model.parameters()), stage=3)
        with torch.inference_mode():
            tokens = [votes(model, batch(0, 0)) for _ in range(3)]
        counts.append((building, loading))
        assert tokens[1:] == [2, 2]
    assert counts[1] == (counts[0][0], counts[0][1] + 2)


def stack(depth, width=WIDTH):
    """Each layer is initialised again as it is added, and the first once more at the end."""
    model = nn.Sequential()
    for _ in range(depth):
        nn.init.orthogonal_(model.append(nn.Linear(width, width))[-1].weight)
    nn.init.normal_(model[0].bias)
    return model


@on_one_transport.case()
def a_lazy_module_is_sharded_once_it_has_run():
    def lazy():
        model = nn.Sequential(nn.LazyLinear(WIDTH))
        model(batch(0, 0))
        return model

    with shardwise.zero.Init():
        model = build(lazy, seed=rank_and_world()[0])
    torch.testing.assert_close(weights(shard(model, torch.optim.SGD(model.parameters()))[0]), weights(build(lazy)))


def build_and_load(depth):
    """With the walk of Transformers' `from_pretrained`."""
    rank = rank_and_world()[0]
    with shardwise.zero.Init():
        model = build(lambda: stack(depth), seed=rank)
    plain = build(lambda: stack(depth))
    with gathering_in_batches(model.parameters(), source=0):
        for layer in (*model[2::2], *model[1::2]):
            with shardwise.zero.GatheredParameters(layer.bias, modifier_rank=0):
                layer.bias.data.fill_(rank + 1)
    for layer in plain[1:]:
        layer.bias.data.fill_(1)
    torch.testing.assert_close(weights(model), weights(plain), atol=0, rtol=0)
    with torch.device("meta"):
        model = stack(depth)
    shardwise.shard(model, stage=3, min_shard_size=0)


@ranks.case()
def building_votes_by_size_and_not_for_each_layer():
    counts = []
    for depth in (3, 12):
        collect()
        connect().sequencer.meet("the next depth")
        connect().sequencer.forget_tapes()  # Or a model that dies meanwhile would cost a vote.
        counts.append(votes(build_and_load, depth))
    assert counts[0] == counts[1]
    with mock.patch("shardwise_zero_partition._params.unsettled._LEAST_BATCH", 16 * WIDTH):
        assert votes(build_and_load, 12) > counts[1]


@ranks.case()
def ranks_that_build_or_load_differently_are_told():
    rank = rank_and_world()[0]
    for depth, width in ((1 + rank, WIDTH), (1, WIDTH + rank)):
        with pytest.raises(RankError, match="different calls"), shardwise.zero.Init():
            nn.Sequential(nn.Linear(2, 2), stack(depth, width))
    with shardwise.zero.Init():
        model = nn.Linear(2, 2)
    with pytest.raises(RankError, match="different calls"), gathering_in_batches(model.parameters(), source=0):
        with shardwise.zero.GatheredParameters(model.bias, modifier_rank=0):
            pass
        with shardwise.zero.GatheredParameters(model.weight, modifier_rank=0, enabled=rank == 0):
            pass


test_votes = ranks.test()
test_counts = on_one_transport.test()
