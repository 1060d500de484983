"""Remainders, stochastic rounding and 8-bit state: what each promises, and that every path agrees."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from kernel_paths import on_path
from test_kernels_update import RULES

import shardwise_kernels as kernels
from shardwise_kernels import BLOCK, AdamRow, LambRow, SgdRow

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# The weights' dtype, the master's and the state's.
FORMS = {
    "remainder": (BF16, torch.int16, FP32),
    "8bit": (BF16, torch.int16, torch.uint8),
    "all_bf16": (BF16, None, BF16),
    "fp16_alone": (FP16, None, FP32),
    "fp16_8bit": (FP16, FP32, torch.uint8),
    "fp32_bf16": (FP32, None, BF16),
}


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    return request.param


def bits(tensor):
    return tensor.view(torch.uint8)


def values(state):
    return kernels.unpack_state(state) if state.dtype is torch.uint8 else state.float()


def stepped(rule, form, device):
    """Rows in no order, with gaps, an empty one, and one across tiles."""
    torch.manual_seed(0)
    (states, make), (dtype, master_dtype, state_dtype) = RULES[rule], FORMS[form]
    spans = [(384, 1500 if device == "cuda" else 140_003), (0, 5), (130, 130), (256, 384)]
    rows = [make(i + 1)._replace(start=start, stop=stop) for i, (start, stop) in enumerate(spans)]
    precise, grad, *state = torch.randn(states + 2, spans[0][1] + 200, device=device)
    state = [each.square() if i or rule == "adagrad" else each for i, each in enumerate(state)]
    state = [kernels.pack_state(each) if state_dtype is torch.uint8 else each.to(state_dtype) for each in state]
    weights = precise.to(dtype, copy=True)
    weights[::7] = 2.0
    master = kernels.split_master(precise) if master_dtype is torch.int16 else master_dtype and precise
    arguments = (weights, grad.to(dtype), state, rows)
    options = {"master": master, "keys": [5, 2**32 - 2, 0, -7], "grad_scale": 0.5}
    if isinstance(rows[0], LambRow):
        options["norms"] = grad.new_zeros(len(rows), 2, dtype=torch.float64)
        kernels.lamb_moments(*arguments, **options)
    kernels.update(*arguments, **options)
    if master_dtype is torch.int16:
        master = kernels.join_master(weights, master)
    return [weights.float() if master is None else master, *map(values, state)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rule", RULES)
def test_every_path_draws_the_same_noise(device, rule, form):
    with on_path("reference"):
        expected = stepped(rule, form, device)
    for path in ("native", "foreach"):
        with on_path(path):
            actual = stepped(rule, form, device)
        for ours, theirs in zip(actual, expected, strict=True):
            # Where the last bit of float32 differs, a rounding or a block's grid may rarely be another.
            differing = (~torch.isclose(ours, theirs, rtol=1e-5, atol=1e-6)).sum()
            assert differing <= (1 + len(ours) // 2000 if path == "native" else BLOCK + len(ours) // 20)


@pytest.mark.parametrize("path", ["native", "reference"])
@pytest.mark.parametrize("form", FORMS)
def test_an_update_from_origins_has_the_bits_of_one_in_place(device, form, path):
    update, checked = kernels.update, []

    def both_ways(weights, grad, state, rows, *, master, **options):
        origins = [weights, *state, *([] if master is None else [master])]
        first, *rest = targets = [torch.full_like(each, 3) for each in origins]
        options |= {"master": None if master is None else rest.pop()}
        update(first, grad, rest, rows, origins=origins, **options)
        with pytest.raises(ValueError, match="overlap"):
            update(first, grad, rest, rows, origins=targets, **options)
        update(weights, grad, state, rows, **options | {"master": master})
        checked.extend(bits(ours).equal(bits(theirs)) for ours, theirs in zip(targets, origins, strict=True))

    with on_path(path), mock.patch.object(kernels, "update", both_ways):
        for rule in RULES if path == "native" else ["lion"]:
            stepped(rule, form, device)
    assert checked and all(checked)


def test_a_remainder_gives_back_every_master_but_one_tie():
    low = torch.arange(1 << 16, dtype=torch.int32)
    highs = torch.tensor([0x3F80, 0x3F81, 0x7F7F, 0x0001, -0x4080, -0x407F], dtype=torch.int32)
    master = (highs[:, None] << 16 | low).view(-1).view(FP32)
    joined = kernels.join_master(master.bfloat16(), kernels.split_master(master))
    moved = master.view(torch.int32) - joined.view(torch.int32)
    assert torch.equal(joined.bfloat16(), master.bfloat16())
    assert master[moved != 0].tolist() == [1 + 2**-8, -1 - 2**-8] and moved.max() == 1


@pytest.mark.parametrize("path", ["native", "reference"])
def test_a_stale_remainder_changes_no_weight(device, path):
    special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, 1.0, 1 + 2**-7, 1e-40, 3.38e38, torch.nan], device=device)
    before = special.bfloat16().repeat_interleave(5)
    remainder = torch.tensor([-32768, -1, 0, 1, 32767], dtype=torch.int16, device=device).repeat(len(special))
    weights = before.clone()
    with on_path(path):
        kernels.update(weights, torch.zeros_like(weights), [], [SgdRow(0, len(weights), 1, 0.0, 0.0)], master=remainder)
    assert torch.equal(bits(weights[:-5]), bits(before[:-5])) and weights[-5:].isnan().all()
    assert not kernels.join_master(weights, remainder)[:10].any()


@pytest.mark.parametrize("path", ["native", "reference"])
def test_a_splittable_master_is_what_a_remainder_holds(device, path):
    weights = torch.ones(2, 9, dtype=BF16, device=device)
    master, remainder = weights[0].float(), torch.zeros(9, dtype=torch.int16, device=device)
    grad, rows = -torch.arange(9.0, device=device), [SgdRow(0, 9, 1, 2**-8, 0.0)]  # Every other one is a tie.
    with on_path(path):
        kernels.update(weights[0], grad, [], rows, master=master, splittable=True)
        kernels.update(weights[1], grad, [], rows, master=remainder)
    assert torch.equal(master, kernels.join_master(weights[1], remainder))
    assert torch.equal(weights[0], (1 - grad * 2**-8).bfloat16())


@pytest.mark.parametrize(("dtype", "start", "lr"), [(BF16, 1.0, 1e-4), (FP16, -1.0, 1e-5), (FP16, 1e-6, 1e-9)])
def test_updates_below_half_a_step_add_up_without_a_master(dtype, start, lr):
    weights = torch.full((20_000,), start, dtype=dtype)
    first = weights[0].item()
    for step in range(1, 101):
        kernels.update(weights, torch.ones_like(weights), [], [SgdRow(0, len(weights), step, lr, 0.0)], keys=[0])
    assert first - weights.double().mean().item() == pytest.approx(100 * lr, rel=0.03)


def test_packing_what_was_unpacked_changes_no_value():
    torch.manual_seed(0)
    spread = torch.randn(600, BLOCK).mul(torch.linspace(0, 12, 600)[:, None]).exp() * torch.randn(600, 1).mul(20).exp()
    spread[::2] *= torch.randn(300, BLOCK).sign()
    spread[::5, ::3] = 0
    spread[7], spread[9, 0], spread[11, 0], spread[13] = 0, torch.inf, torch.nan, 1e-42
    once = kernels.unpack_state(kernels.pack_state(spread.view(-1)))
    assert torch.equal(bits(kernels.unpack_state(kernels.pack_state(once))), bits(once))
    torch.testing.assert_close(once.view(600, -1)[20:50], spread[20:50], rtol=1 / 16, atol=0)
    assert torch.equal(once.view(600, -1)[1::2] == 0, spread[1::2] == 0)


@pytest.mark.parametrize("narrow", [kernels.pack_state, torch.Tensor.bfloat16])
def test_a_slow_decay_does_not_stall(narrow):
    size = 64 * BLOCK
    second = torch.logspace(-6, 0, BLOCK).repeat(64)
    state = [narrow(torch.zeros(size)), narrow(second)]
    before = values(state[1])
    for step in range(1, 701):
        row = AdamRow(0, size, step, 0.0, 0.9, 0.999, 1e-8, 0.0, True, True)
        kernels.update(torch.zeros(size), torch.zeros(size), state, [row], keys=[0])
    assert (values(state[1]) / before).mean().item() == pytest.approx(0.999**700, rel=0.02)


def test_a_small_gradient_beside_a_large_one_takes_no_large_step():
    torch.manual_seed(0)
    scales = torch.logspace(-12, 0, BLOCK)
    state = [kernels.pack_state(torch.zeros(BLOCK)) for _ in range(2)]
    for step in range(1, 301):
        weights, grad = torch.zeros(BLOCK), torch.randn(BLOCK) * scales * (torch.rand(BLOCK) < 0.1)
        kernels.update(weights, grad, state, [AdamRow(0, BLOCK, step, 1, 0.9, 0.999, 1e-30, 0, True, True)], keys=[0])
        assert weights.abs().max() < 3


def test_the_smaller_forms_are_checked():
    weights, state = torch.zeros(256), [kernels.pack_state(torch.zeros(256))]
    row = SgdRow(0, 256, 1, 0.1, 0.0, 0.9)
    with pytest.raises(ValueError, match="multiples of 128"):
        kernels.update(weights, weights, state, [row._replace(start=3)], keys=[0])
    with pytest.raises(ValueError, match="264 element"):
        kernels.update(weights, weights, [state[0][:256]], [row], keys=[0])
    with pytest.raises(ValueError, match="2 key"):
        kernels.update(weights, weights, state, [row], keys=[0, 1])
    with pytest.raises(TypeError, match=r"master must be torch\.float32"):
        kernels.update(weights.half(), weights, state, [row], keys=[0], master=weights.short())


def digest():
    """Of every rule in every form, on the CPU."""
    tensors = [tensor for rule in RULES for form in FORMS for tensor in stepped(rule, form, "cpu")]
    return hashlib.sha256(torch.cat(tensors).numpy().tobytes()).hexdigest()


@pytest.mark.slow
def test_every_instruction_set_gives_the_same_bits():
    command = [sys.executable, "-c", "import test_kernels_forms as forms; print(forms.digest())"]
    variables = os.environ | {"SHARDWISE_KERNELS": "baseline"}
    printed = subprocess.check_output(command, cwd=Path(__file__).parent, env=variables, text=True)
    with on_path("native"):
        assert printed.strip() == digest()
