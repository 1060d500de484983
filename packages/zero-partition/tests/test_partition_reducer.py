"""Gradients become the mean over ranks, whichever arrive, however often, and whoever is ahead."""

import torch
import torch.utils.checkpoint
from partition_cases import DEFERRED, SHARED, STAGES, WIDTH, Pair, events, on_ranks

ROUTES = {
    "alike": [(0, 1, 2), (0, 1, 2)],
    "unused": [(0, 2), (0, 2)],
    "unused on one rank": [(0, 1, 2), (2,)],
    "repeated": [(0, 1, 0, 1, 2), (2, 2, 1, 0)],
}


@on_ranks(SHARED, stage=STAGES, routes=ROUTES)
@on_ranks(DEFERRED, stage=STAGES, routes=["unused on one rank"])
def test_gradients_add_up_to_the_mean(stage, routes):
    pair = Pair(stage, reduce_bucket=120)
    for _ in range(2):
        pair.backward(ROUTES[routes]), pair.backward(ROUTES[routes][::-1])
        pair.assert_same_gradients()
        pair.model.zero_grad(), pair.plain.zero_grad()


@on_ranks(SHARED, stage=STAGES)
def test_a_gradient_that_comes_after_its_units_reduction_is_added(stage):
    pair = Pair(stage, reduce_bucket=60)
    batches = torch.randn(2, 4, WIDTH, requires_grad=True)

    def loss(model, x):  # Each reentrant checkpoint gives its layer a gradient of its own.
        for index in (0, 1, 1, 1):
            x = torch.utils.checkpoint.checkpoint(model.layers[index], x, use_reentrant=True)
        return x.square().mean()

    for _ in range(2):
        loss(pair.model, batches[pair.group.rank]).backward()
        loss(pair.plain, batches).backward()
        pair.assert_same_gradients()


@on_ranks(SHARED, DEFERRED, stage=(2, 3))
def test_a_sealed_reducer_keeps_apart_what_a_rank_ahead_reduces(stage):
    pair = Pair(stage)
    pair.backward()
    pair.assert_same_gradients()
    finished = [unit.gradient.clone() for unit in pair.sharded.units]
    if pair.group.rank == 1:
        with events("reduce_scatter") as served:
            pair.group.sequencer.meet("the first rank's next backward")
        assert served and pair.sharded.parts.reducer.is_sealed
        torch.testing.assert_close([unit.gradient for unit in pair.sharded.units], finished, rtol=0, atol=0)
    pair.model.zero_grad(), pair.plain.zero_grad()
    pair.backward()
    if pair.group.rank == 0:
        pair.group.sequencer.meet("the first rank's next backward")
    pair.assert_same_gradients()


@on_ranks(SHARED, stage=STAGES)
def test_clearing_one_layer_keeps_its_neighbours_in_the_unit(stage):
    pair = Pair(stage)
    pair.backward()
    pair.model.layers[1].zero_grad(), pair.plain.layers[1].zero_grad()
    pair.assert_same_gradients()
    pair.backward()
    pair.assert_same_gradients()


@on_ranks(DEFERRED, stage=STAGES)
def test_below_stage_2_accumulated_passes_are_reduced_once(stage):
    pair = Pair(stage)
    for _ in range(2):  # The first time shows how many passes there are.
        with events("reduce_scatter", "all_reduce_mean") as reductions:
            for _ in range(3):
                pair.backward()
            pair.sharded.finish_gradients()
        pair.model.zero_grad()
    assert len(reductions) == len(pair.sharded.units) * (1 if stage < 2 else 3), reductions
