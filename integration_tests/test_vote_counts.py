"""How many votes a step, a load and a token take, and that a wrong guess of the next pass changes nothing."""

import gc
import weakref

import torch
import torch.distributed as dist
from torch import nn

import shardwise
from scenario import WIDTH, Scenario, batch, build, rank_and_world, shard, start, train, train_native, weights
from shardwise_comm import connect
from together import STAGES, Together

ranks = Together((("shared", 2), ("deferred", 2)))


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


def stepper(face, kind, stage):
    """The model, and a function that runs the steps with these numbers."""
    gc.collect()  # A model that dies costs a vote.
    if face == "engine":
        engine = start(stage, kind)
        return engine, lambda steps: train(engine, steps)
    model, optimizer = shard(build(kind), stage=stage)
    return model, lambda steps: train_native(model, optimizer, steps)


@ranks.case(face=["engine", "shard"], stage=STAGES)
def a_steady_step_takes_three_votes(face, stage):
    counts = {}
    for kind in (Scenario, Clipped, Partly, Accumulated):
        run = stepper(face, kind, stage)[1]
        run(range(6))
        counts[kind.__name__] = votes(run, [6])
    # A plain loop that clips meets twice: for the gradients, and for the step.
    further = 2 if stage >= 2 else 0
    assert counts == {"Scenario": 3, "Clipped": 3 + (face == "shard"), "Partly": 3, "Accumulated": 3 + 2 * further}


def read_on_one_rank(model, x):
    if rank_and_world()[0] == 0:
        float(next(model.parameters()).sum())
    shardwise.join(model) if not hasattr(model, "module") else model.join()


def forward_in_vain(model, x):
    model(x)
    dist.barrier()
    model.zero_grad() if rank_and_world()[0] == 0 and hasattr(model, "module") else None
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


test_votes = ranks.test()
