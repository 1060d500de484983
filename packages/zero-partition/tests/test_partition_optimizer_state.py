"""Sharded state, read and changed as a torch optimizer's `state` is."""

import pickle

import pytest
import torch
from partition_cases import SHARED, Pair, on_ranks, whole

from shardwise_zero_partition import FusedUpdate, OptimizerState, TorchUpdate

GRID = {"kind": (FusedUpdate, TorchUpdate), "stage": (0, 1, 3)}


def start(kind, stage):
    """The pair, the two states, and a function that steps both."""
    pair = Pair(stage)
    optimizer, plain = (torch.optim.Adam(model.parameters(), 0.1, eps=0.05) for model in (pair.model, pair.plain))
    update = kind(pair.sharded, optimizer)

    def step():
        pair.backward()
        update.step(), update.zero_grad()
        plain.step(), plain.zero_grad()

    return pair, OptimizerState(pair.sharded, update), plain.state, step


@on_ranks(SHARED, **GRID)
def test_it_reads_as_the_plain_state(kind, stage):
    pair, state, expected, step = start(kind, stage)
    assert len(state) == 0 and state.get(pair.model.layers[0].weight) is None
    step(), step()
    assert list(map(id, state)) == list(map(id, pair.model.parameters()))
    copies = pickle.loads(pickle.dumps(state)).values()
    for entries, copy, plain in zip(state.values(), copies, expected.values(), strict=True):
        assert entries.keys() == plain.keys() and entries["step"].item() == 2
        for name in ("exp_avg", "exp_avg_sq"):
            torch.testing.assert_close([whole(entries[name]), copy[name]], [plain[name]] * 2)
    with pytest.raises(KeyError, match="does not have this parameter"):
        state[pair.plain.layers[0].weight]
    pair.sharded.join()


@on_ranks(SHARED, **GRID)
def test_changes_reach_the_next_step(kind, stage):
    pair, state, expected, step = start(kind, stage)
    step()
    for each, model in ((state, pair.model), (expected, pair.plain)):
        first, second, third = (layer.weight for layer in model.layers)
        each[first]["exp_avg"].mul_(-3)
        each[second]["exp_avg_sq"] = torch.arange(49.0).view(7, 7) / 1000
        del each[third]
    assert len(state) == 5
    step()
    pair.assert_same_weights()


@on_ranks(SHARED, **GRID)
def test_a_popped_entry_keeps_its_values(kind, stage):
    pair, state, expected, step = start(kind, stage)
    step()
    ours, theirs = state.pop(pair.model.layers[1].weight), expected.pop(pair.plain.layers[1].weight)
    step()
    torch.testing.assert_close(whole(ours["exp_avg"]), theirs["exp_avg"])


@on_ranks(SHARED)
def test_a_fused_optimizer_refuses_entries_that_it_would_lose():
    pair, state, _, step = start(FusedUpdate, 2)
    step()
    with pytest.raises(KeyError, match=r"no place for .*mine"):
        state[pair.model.layers[0].weight]["mine"] = 1
