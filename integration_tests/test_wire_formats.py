"""Weights and gradients that travel quantised, against plain PyTorch that rounds them by the documented rule."""

import copy
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise
from scenario import WIDTH, Scenario, batch, build, common_folder, logged, rank_and_world, shard, start, train, weights
from shardwise.settings import Quantise
from shardwise_comm import connect
from shardwise_zero_partition import segment_of
from together import Together

ranks = Together((("shared", 2), ("deferred", 3), ("cuda", 2)))
BOTH = {"zero_quantized_weights": True, "zero_quantized_gradients": True}
FEEDBACK = {**BOTH, "zeropp_loco_param": {"err_beta": 0.5, "reset_T": 3}}


class Uneven(Scenario):
    """No size is a multiple of a block, and a norm's large weight lies between small ones."""

    def __init__(self):
        nn.Module.__init__(self)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 23), nn.LayerNorm(23), nn.Linear(23, WIDTH)) for _ in range(2)
        )
        nn.init.normal_(self.layers[0][1].weight, std=30)


def rounded(values, levels=127):
    flat = values.detach().float().flatten()
    blocks = nn.functional.pad(flat, (0, -len(flat) % 64)).view(-1, 64)
    step = blocks.abs().amax(1, keepdim=True) * (1 / levels)
    result = (blocks * step.reciprocal()).round().nan_to_num() * step
    return result.flatten()[: len(flat)].view_as(values)


def plain_copy(model, dtype=torch.float32, change=rounded):
    plain = build(Uneven).to(dtype)
    plain.load_state_dict({name: change(value) for name, value in weights(model).items()})
    return plain


def loss_of(model, rank, index):
    first = next(model.parameters())
    return model.loss(model, batch(rank, index).to(first.device, first.dtype), rank, 0)


def owners(param):
    segment = segment_of(param)
    return ((torch.arange(param.numel()) + segment.slot.offset) // len(segment.unit.weights)).view(param.shape)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def check_steps(model, optimizer, dtype=torch.float32):
    """A rank rounds its gradient, except where it owns the shard."""
    rank, world = rank_and_world()
    for step in range(3):
        plain, before = plain_copy(model, dtype).to(connect().device), weights(model)
        expected = {name: torch.zeros(value.shape) for name, value in before.items()}
        for sender in range(world):
            gradients = [g.cpu() for g in torch.autograd.grad(loss_of(plain, sender, step), list(plain.parameters()))]
            for (name, param), gradient in zip(model.named_parameters(), gradients, strict=True):
                expected[name] += torch.where(owners(param) == sender, gradient, rounded(gradient, 7)) / world
        loss = loss_of(model, rank, step)
        torch.testing.assert_close(loss, loss_of(plain, rank, step))
        loss.backward()
        assert_equal(weights(model), before)
        found = {name: param.grad.clone().cpu() for name, param in model.named_parameters()}
        torch.testing.assert_close(found, {name: value.to(dtype) for name, value in expected.items()})
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1e9).item()
        assert norm == pytest.approx(torch.cat([each.flatten() for each in expected.values()]).norm().item(), rel=0.01)
        optimizer.step(), optimizer.zero_grad()


@ranks.case(form=("fp32", "bf16", "offloaded"))
def passes_see_rounded_values_and_everything_else_exact_ones(form):
    dtype = torch.bfloat16 if form == "bf16" else torch.float32
    offload = {"offload_params": "cpu", "offload_optimizer": "cpu"} if form == "offloaded" else {}
    model, optimizer = shard(build(Uneven), quantise=True, dtype=dtype, **offload)
    exact = build(Uneven).to(dtype).state_dict()
    loss_of(model, 0, 0)
    assert_equal({name: value.clone().cpu() for name, value in model.state_dict().items()}, exact)
    check_steps(model, optimizer, dtype)


@ranks.case()
def events_count_the_bytes_that_travel():
    engine, sent = train(start(3, Uneven, BOTH), range(2)), Counter()
    kinds = ["all_gather", "reduce_scatter", "all_to_all"]
    stop = connect().events.subscribe(lambda event: sent.update({event.kind: event.bytes}), kinds, timed=False)
    train(engine, [2])
    stop()
    blocks = sum(unit.numel for unit in {segment_of(param).unit for param in engine.parameters()}) // 64
    assert sent == {"all_gather": 2 * 68 * blocks, "all_to_all": 36 * blocks}


@ranks.case()
def only_frozen_weights_are_rounded_if_so_asked():
    model = build(Uneven)
    model.layers[0][0].requires_grad_(False)
    plain = copy.deepcopy(model)
    for param in plain.layers[0][0].parameters():
        param.copy_(rounded(param))
    shard(model, quantise=Quantise(frozen_weights=True))
    torch.testing.assert_close(model(batch(0, 0).to(connect().device)).cpu(), plain(batch(0, 0)))


@ranks.case()
def parameters_that_need_their_bits_keep_them():
    class Reader(nn.Module):
        def forward(self):
            return {name: param.detach().cpu().clone() for name, param in self.named_parameters()}

    torch.manual_seed(0)
    exact = {"weight": torch.randn(99).bfloat16(), "small": torch.randn(9).bfloat16()}
    exact |= {"fp32": torch.randn(20), "codes": torch.arange(300)}
    for name, hidden in {"mask": -torch.inf, "finite_mask": -1e4}.items():
        exact[name] = torch.randn(99).bfloat16().index_fill(0, torch.tensor(70), hidden)
    model = Reader()
    for name, values in exact.items():
        model.register_parameter(name, nn.Parameter(values.clone(), requires_grad=False))
    if dist.get_rank():
        model.mask.zero_()  # The first rank's values count.
    seen = shardwise.shard(model, quantise=True, min_shard_size=10)[0]()
    assert {name for name in exact if not torch.equal(seen[name], exact[name])} == {"weight"}


@ranks.case()
def an_edit_in_a_pass_moves_the_exact_weights():
    model, _ = shard(build(Uneven), quantise=True, max_reuse_distance=10**9)
    expected, layer = weights(model), model.layers[0]

    @torch.no_grad()
    def edit(*_):
        layer[0].weight[0].add_(0.25)
        layer[0].weight[1].zero_()
        with shardwise.zero.GatheredParameters(layer[2].bias, modifier_rank=0):
            if dist.get_rank() == 0:
                layer[2].bias.fill_(0.5)

    layer[1].register_forward_hook(edit)
    for _ in range(2):
        loss_of(model, 0, 0)
    found = weights(model)
    moved = found["layers.0.0.weight"][0]
    torch.testing.assert_close(moved, expected["layers.0.0.weight"][0] + 0.5, rtol=0, atol=1e-6)
    expected["layers.0.0.weight"][0], expected["layers.0.0.weight"][1] = moved, 0
    expected["layers.0.2.bias"].fill_(0.5)
    assert_equal(found, expected)


@ranks.case()
def an_edit_that_shrinks_weights_shrinks_their_rounding_error():
    model, _ = shard(build(Uneven), quantise=True)
    expected = weights(model)
    small = torch.linspace(1e-4, 2e-4, 23 * WIDTH).view(23, WIDTH)
    edits = {
        "layers.0.0.weight": lambda weight: weight.div_(32),
        "layers.0.1.weight": lambda weight: weight.zero_(),
        "layers.0.2.weight": lambda weight: weight.mul_(-8),
        "layers.1.0.weight": lambda weight: weight.copy_(small),
    }

    @torch.no_grad()
    def edit(*_):
        for name, change in edits.items():
            change(model.get_parameter(name)), change(expected[name])

    model.layers[0].register_forward_pre_hook(edit)
    loss_of(model, 0, 0)
    torch.testing.assert_close(weights(model), expected, rtol=1e-5, atol=0)


@ranks.case()
def error_feedback_makes_the_sum_of_gradients_right():
    rank, world = rank_and_world()
    plain = build(Uneven)
    sum(loss_of(plain, each, 0) / world for each in range(world)).backward()
    errors = []
    for feedback in (None, 0.5):
        model, _ = shard(build(Uneven), quantise=Quantise(gradients=True, error_feedback=feedback))
        for _ in range(12):
            (loss_of(model, rank, 0) / 12).backward()
        pairs = zip(model.parameters(), plain.parameters(), strict=True)
        errors.append(sum(torch.dist(ours.grad.clone().cpu(), theirs.grad) for ours, theirs in pairs))
    assert errors[1] < errors[0] / 4


@ranks.case()
def an_overflow_skips_the_step_and_leaves_no_trace():
    def run(overflows):
        engine = start(3, Uneven, FEEDBACK, fp16={"enabled": True, "loss_scale": 4})
        if overflows:  # On one rank, and in one layer. The other's gradients are finite, and have an error.
            factor = torch.inf if dist.get_rank() == 1 else 1
            hook = engine.module.layers[1].register_full_backward_hook(lambda _, inputs, __: (inputs[0] * factor,))
            train(engine, [7], torch.float16)
            hook.remove()
        train(engine, range(2), torch.float16)
        assert engine.skipped_steps == overflows
        return weights(engine)

    assert_equal(run(True), run(False))


@ranks.case()
def a_run_with_error_feedback_resumes_to_the_bit():
    first = train(start(3, Uneven, FEEDBACK), range(2))
    with common_folder() as folder:
        first.save_checkpoint(folder)
        resumed, exact = train(start(3, Uneven, FEEDBACK), [9]), start(2, Uneven)
        resumed.load_checkpoint(folder), exact.load_checkpoint(folder)
    assert_equal(weights(exact), weights(first))
    assert_equal(weights(train(resumed, range(2, 5))), weights(train(first, range(2, 5))))


@ranks.case()
def what_cannot_be_quantised_is_named():
    with logged() as lines:
        shard(build(), stage=2, quantise=True)
        start(2, zero={"zero_quantized_weights": True, "zeropp_loco_param": {"reset_T": -1}})
        late = start(3, zero={"zero_quantized_nontrainable_weights": True, "zero_quantized_weights": "auto"})
        late.module.layers[1].requires_grad_(False)
        late.optimizer.quantize_nontrainable_params()
        masked, _ = shard(build(), quantise=True)
        masked.load_state_dict({"layers.0.weight": torch.full((WIDTH, WIDTH), -torch.inf)}, strict=False)
        loss_of(masked, 0, 0)
    said = ["quantise has no effect", "zero_quantized_weights has no effect", "without zero_quantized_gradients"]
    said += ["no parameter is frozen", "unrounded, such as layers.1.weight", "layers.0.weight has an inf", "-1 is no"]
    for words in said:
        assert any(words in line for line in lines) == (dist.get_rank() == 0), words
    with pytest.raises(ValueError, match="gradients=True"):
        shard(build(), quantise=Quantise(error_feedback=0.8))


test_wire_formats = ranks.test()
