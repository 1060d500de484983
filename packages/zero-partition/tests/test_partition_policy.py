"""What a stage means, and that the parts of a policy that may change alter the traffic but not the result."""

import itertools

import pytest
import torch
from partition_cases import DEFERRED, SHARED, STAGES, Pair, events, on_ranks

from shardwise_zero_partition import Options, Policy, TorchUpdate
from shardwise_zero_partition._layout.policy import Release


def test_each_stage_shards_one_thing_more():
    policies = [Policy.of_stage(stage) for stage in STAGES]
    assert [p.shards_state for p in policies] == [False, True, True, True]
    assert [p.shards_gradients for p in policies] == [False, False, True, True]
    assert [p.shards_parameters for p in policies] == [False, False, False, True]
    assert [p.accumulates_locally for p in policies] == [True, True, False, False]
    assert [p.gathers_after_update for p in policies] == [False, True, True, False]


def test_the_mesh_is_cut_only_at_a_stage_that_shards():
    assert [Options(stage=stage, shard_size=2).mesh_shard_size for stage in range(4)] == [0, 2, 2, 2]


def test_another_stage_is_refused():
    with pytest.raises(ValueError, match="Choose 0, 1, 2 or 3"):
        Options(stage=4)


@on_ranks(SHARED)
def test_small_parameters_of_a_stage_3_model_have_the_policy_of_stage_2():
    units = Pair(3, resident_size=10).sharded.units
    assert [unit.policy for unit in units] == [Policy.of_stage(stage) for stage in (2, 3, 3, 3)]
    assert len({id(unit.policy) for unit in units}) == len(units)


@on_ranks(SHARED, stage=STAGES)
@on_ranks(DEFERRED, stage=[3])
def test_changing_policies_between_passes_keeps_the_result(stage):
    pair = Pair(stage, reduce_bucket=60)
    update = TorchUpdate(pair.sharded, torch.optim.SGD(pair.model.parameters(), 0.1))
    plain = torch.optim.SGD(pair.plain.parameters(), 0.1)
    choices = list(itertools.product(Release, (True, False)))
    for turn in range(len(choices)):
        for index, unit in enumerate(pair.sharded.units):
            unit.policy.release, unit.policy.reduces_in_backward = choices[(turn + index) % len(choices)]
        pair.backward()
        if turn % 2:
            update.step(), update.zero_grad()
            plain.step(), plain.zero_grad()
    pair.assert_same_weights()


@on_ranks(DEFERRED)
def test_blocks_that_are_released_after_the_update_are_gathered_once():
    counts = {}
    for release in (Release.AFTER_USE, Release.AFTER_UPDATE):
        pair = Pair(3, prefetch=0)
        for unit in pair.sharded.units:
            unit.policy.release = release
        with events("all_gather") as gathers:
            pair.backward(), pair.backward()
        counts[release] = len(gathers)
    assert counts[Release.AFTER_UPDATE] == 3 and counts[Release.AFTER_USE] > 6, counts


@on_ranks(DEFERRED, early=(True, False))
def test_a_reduction_waits_for_the_end_of_backward_if_told_to(early):
    pair = Pair(2, reduce_bucket=60)
    for unit in pair.sharded.units:
        unit.policy.reduces_in_backward = early
    counts = []
    with events("reduce_scatter") as reductions:
        pair.model.layers[0].bias.register_hook(lambda _: counts.append(len(reductions)))
        pair.backward()
    assert (counts, len(reductions)) == ([2 if early else 0], 3), (counts, reductions)
