"""Each element of a gradient counts once in the global norm."""

import math

import torch
from partition_cases import SHARED, STAGES, Pair, on_ranks

from shardwise_zero_partition import ShardedModule, segment_of


def global_sum_of_squares(pair, params):
    pair.sharded.finish_gradients()
    return pair.group.transport.all_reduce_item(pair.sharded.sum_of_squares([segment_of(p) for p in params]))


def assert_counts(pair, params, counted):
    expected = sum(p.grad.double().square().sum().item() for p in counted if p.grad is not None)
    torch.testing.assert_close(global_sum_of_squares(pair, params), expected, rtol=1e-5, atol=0)


@on_ranks(SHARED, stage=STAGES)
def test_of_all_parameters_and_of_some(stage):
    pair = Pair(stage)
    pair.backward([(0, 2), (2,)]), pair.backward([(0,), (0, 2)])
    ours, theirs = list(pair.model.parameters()), list(pair.plain.parameters())
    assert_counts(pair, ours, theirs)
    assert_counts(pair, ours[1::2], theirs[1::2])


@on_ranks(SHARED, stage=STAGES)
def test_an_edit_outdates_the_sum_that_the_reduction_took(stage):
    pair = Pair(stage)
    pair.backward()
    for model in (pair.model, pair.plain):
        model.layers[0].weight.grad.add_(1)
    assert_counts(pair, pair.model.parameters(), pair.plain.parameters())


@on_ranks(SHARED, stage=STAGES)
def test_what_another_rank_counts_is_left_out_unless_it_overflows(stage):
    pair = Pair(stage, kind=lambda model, options: ShardedModule(model, options, uncounted=[model.layers[0].weight]))
    pair.backward()
    assert_counts(pair, pair.model.parameters(), list(pair.plain.parameters())[1:])
    pair.model.layers[0].weight.grad.fill_(math.inf)
    assert not math.isfinite(global_sum_of_squares(pair, pair.model.parameters()))


@on_ranks(SHARED, stage=STAGES, order=(1, 2, math.inf))
def test_torch_takes_the_norm_of_grad(stage, order):
    pair = Pair(stage)
    pair.backward()
    norms = [torch.nn.utils.get_total_norm([p.grad for p in m.parameters()], order) for m in (pair.model, pair.plain)]
    torch.testing.assert_close(*norms)
