"""Both kinds of `Update`, with clipping, against plain PyTorch."""

import functools
import pickle
import warnings

import pytest
import torch
from partition_cases import CUDA, DEFERRED, SHARED, STAGES, Pair, on_ranks, weights_of, whole
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_

import simulated_cuda
from shardwise_precision import FusedAdam, FusedSGD, Muon
from shardwise_zero_partition import FusedUpdate, OptimizerState, ShardedModule, TorchUpdate, update_traits

UPDATES = (FusedUpdate, TorchUpdate)
# With a small eps, Adam would take nearly the same step from a gradient that was not clipped.
ADAMW = functools.partial(optim.AdamW, lr=0.1, eps=0.05, weight_decay=0.1)


def updates(pair, kind, make=ADAMW):
    return kind(pair.sharded, make(pair.model.parameters())), make(pair.plain.parameters())


def train(pair, update, plain, routes=(None, None)):
    for each in routes:
        pair.backward(each)
        update.step(), update.zero_grad()
        plain.step(), plain.zero_grad()
    pair.assert_same_weights()


@on_ranks(SHARED, kind=UPDATES, stage=STAGES, clip=("in the step", "by torch"))
@on_ranks(SHARED, DEFERRED, kind=UPDATES, stage=(1, 3), clip=["both"])
@on_ranks(CUDA, kind=[FusedUpdate], stage=STAGES, clip=["both"])
def test_clipped_training_follows_plain_pytorch(kind, stage, clip):
    pair = Pair(stage, resident_size=10)
    update, plain = updates(pair, kind)
    for max_norm, clips in ((0.2, True), (100.0, False), (0.1, True)):
        pair.backward()
        if clip == "both":
            for model in (pair.model, pair.plain):
                clip_grad_norm_(model.parameters(), 2 * max_norm)
        if clip == "by torch":
            norm = float(clip_grad_norm_(pair.model.parameters(), max_norm))
            assert update.step() is None
        else:
            norm = update.step(max_norm=max_norm)
        torch.testing.assert_close(torch.tensor(norm), clip_grad_norm_(pair.plain.parameters(), max_norm))
        assert (norm > max_norm) == clips
        plain.step(), plain.zero_grad(), update.zero_grad()
    pair.assert_same_weights()


@on_ranks(SHARED, kind=UPDATES, stage=STAGES)
@on_ranks(CUDA, kind=UPDATES, stage=[3])
def test_bf16_weights_follow_float32_masters(kind, stage):
    model = nn.ParameterList(torch.randn(shape).bfloat16().float() for shape in ((5, 9), (3,)))
    pair = Pair(stage, model, dtype=torch.bfloat16)
    update, plain = updates(pair, kind, functools.partial(ADAMW, lr=1e-3))  # Most steps are too small for bf16.
    state = OptimizerState(pair.sharded, update)
    for _ in range(3):
        gradients = [torch.randint(-8, 9, (2, *p.shape)).float() for p in pair.plain]  # Their means are exact in bf16.
        mine = [gradient[pair.group.rank].to(pair.group.device) for gradient in gradients]
        sum((p * gradient).sum() for p, gradient in zip(model, mine, strict=True)).backward()
        for p, gradient in zip(pair.plain, gradients, strict=True):
            p.grad = gradient.mean(0)
        update.step(max_norm=1.0), update.zero_grad()
        clip_grad_norm_(pair.plain.parameters(), 1.0), plain.step()
    masters = {name: whole(state.master(p)) for name, p in model.named_parameters()}
    torch.testing.assert_close(masters, weights_of(pair.plain), rtol=1e-6, atol=1e-7)
    torch.testing.assert_close(weights_of(model), {name: m.bfloat16() for name, m in masters.items()}, rtol=0, atol=0)


@on_ranks(CUDA, stage=[2])
def test_a_replayed_graph_follows_the_rate_and_the_clipping(stage):
    pair = Pair(stage, fixed_gradients=True)
    optimizer, plain = ADAMW(pair.model.parameters()), ADAMW(pair.plain.parameters())
    update = FusedUpdate(pair.sharded, optimizer, graphs=True)
    assert update.graph_obstacle is None
    with simulated_cuda.counting() as counts:
        for step in (1, 2, 3):
            optimizer.param_groups[0]["lr"] = plain.param_groups[0]["lr"] = 0.1 / step
            pair.backward()
            update.step(max_norm=0.1 * step), update.zero_grad()
            clip_grad_norm_(pair.plain.parameters(), 0.1 * step), plain.step(), plain.zero_grad()
    assert counts["graph replays"] == 2
    pair.assert_same_weights()


@on_ranks(SHARED, kind=UPDATES, stage=STAGES)
def test_a_parameter_without_a_gradient_is_not_stepped(kind, stage):
    pair = Pair(stage)
    update, plain = updates(pair, kind)
    train(pair, update, plain, [None, [(0, 2), (0,)], None])
    assert [update.saved_state(segment)["step"] for segment in update.segments()] == [3, 3, 2, 2, 3, 3]


@on_ranks(SHARED, kind=UPDATES, stage=(0, 3))
def test_gradients_stay_unclipped_until_zero_grad(kind, stage):
    pair = Pair(stage)
    update, _ = updates(pair, kind)
    pair.backward()
    assert update.step(max_norm=0.01) > 0.01
    pair.assert_same_gradients()
    for set_to_none in (False, True):
        update.zero_grad(set_to_none), pair.plain.zero_grad(set_to_none)
        pair.assert_same_gradients()


@on_ranks(SHARED, kind=UPDATES, stage=(1, 3))
def test_earlier_state_is_taken_over_and_a_later_group_joins(kind, stage):
    def make(model):
        optimizer = ADAMW(model.layers[:2].parameters())
        model(torch.ones(1, 7)).backward()
        optimizer.step(), model.zero_grad()
        return optimizer

    made = []
    pair = Pair(stage, kind=lambda model, options: made.append(make(model)) or ShardedModule(model, options))
    optimizer, plain = made[0], make(pair.plain)
    update = kind(pair.sharded, optimizer)
    for each, model in ((optimizer, pair.model), (plain, pair.plain)):
        each.add_param_group({"params": model.layers[2].parameters(), "lr": 0.02})
    train(pair, update, plain)
    assert [[segment.name[:8] for segment in group] for group in update.groups()][1] == ["layers.2"] * 2


@on_ranks(SHARED, kind=UPDATES, stage=(1, 3))
def test_state_is_sharded_and_another_update_resumes_from_it(kind, stage):
    pair = Pair(stage)
    first, plain = updates(pair, kind)
    assert first.has_flat_state and not any(map(first.saved_state, first.segments()))
    train(pair, first, plain)
    second, _ = updates(pair, TorchUpdate if kind is FusedUpdate else FusedUpdate)
    for segment, param in zip(first.segments(), pair.plain.parameters(), strict=True):
        state = first.saved_state(segment)
        torch.testing.assert_close(state["exp_avg"], segment.part_of(plain.state[param]["exp_avg"]))
        assert any(tensor is state["exp_avg"] for tensor in first.state_tensors(segment.unit))
        for name, target in second.replace_state(segment, {"step": state["step"]}, ["exp_avg", "exp_avg_sq"]).items():
            target.copy_(state[name])
    train(pair, second, plain)


@on_ranks(SHARED, stage=(1, 3))
def test_fused_sgd_follows_torchs(stage):
    pair = Pair(stage)
    update = FusedUpdate(pair.sharded, FusedSGD(pair.model.parameters(), lr=0.1, momentum=0.9))
    train(pair, update, optim.SGD(pair.plain.parameters(), lr=0.1, momentum=0.9))


@on_ranks(SHARED, stage=(1, 3))
def test_muon_orthogonalises_whole_matrices(stage):
    pair = Pair(stage)
    muon = Muon(list(pair.model.parameters()), pair.model, muon_lr=0.1, adam_lr=0.0)
    pair.backward()
    FusedUpdate(pair.sharded, muon).step()
    for layer in pair.plain.layers:  # The first momentum is a multiple of the gradient, and its size does not matter.
        layer.weight.data -= 0.1 * muon.direction(layer.weight.grad, muon.param_groups[0])
    torch.testing.assert_close(weights_of(pair.model), weights_of(pair.plain), rtol=0, atol=1e-4)


@on_ranks(SHARED, stage=STAGES)
def test_the_optimizer_of_a_fused_update_has_a_state_dict_and_a_quiet_scheduler(stage):
    pair = Pair(stage)
    optimizer, plain = ADAMW(pair.model.parameters()), ADAMW(pair.plain.parameters())
    update = FusedUpdate(pair.sharded, optimizer)
    schedulers = [optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (optimizer, plain)]
    train(pair, update, plain)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for scheduler in schedulers:
            scheduler.step()
    saved = pickle.loads(pickle.dumps([optimizer.state_dict(), plain.state_dict()]))
    train(pair, update, plain)
    optimizer.load_state_dict(saved[1]), plain.load_state_dict(saved[0])
    train(pair, update, plain)
    optimizer.load_state_dict(optimizer.state_dict())
    train(pair, update, plain)


@on_ranks(SHARED, stage=(1, 3))
def test_an_optimizer_that_is_not_element_wise_gets_whole_tensors(stage):
    pair = Pair(stage)
    update, plain = updates(pair, TorchUpdate, optim.Adafactor)
    assert not update.has_flat_state and not update_traits(plain, fused=False, element_wise=False).shards_state
    train(pair, update, plain)


@on_ranks(SHARED, kind=UPDATES)
def test_mistakes_are_named(kind):
    pair = Pair(3)
    with pytest.raises(ValueError, match="did not have when it was sharded"):
        kind(pair.sharded, ADAMW(pair.plain.parameters()))
    with pytest.raises(ValueError, match="max_norm must be positive"):
        updates(pair, kind)[0].step(max_norm=-1)
    error, words = (TypeError, "Use TorchUpdate") if kind is FusedUpdate else (ValueError, "first-order")
    with pytest.raises(error, match=words):
        updates(pair, kind, optim.LBFGS)


def test_only_optimizers_that_the_kernels_equal_are_fused():
    class Mine(optim.AdamW):
        pass

    params = [nn.Parameter(torch.zeros(1))]
    assert all(FusedUpdate.accepts(kind(params)) for kind in (optim.Adam, optim.AdamW, FusedAdam))
    assert not any(map(FusedUpdate.accepts, (Mine(params), optim.Adam(params, amsgrad=True), optim.SGD(params))))
