"""Every rule of the update kernel against its fallback. The precision package compares them with plain PyTorch."""

from unittest import mock

import pytest
import torch

import shardwise_kernels as kernels
from shardwise_kernels import AdagradRow, AdamRow, LambRow, LionRow, SgdRow, _native

# How many state buffers, and the i-th row.
RULES = {
    "adam": (2, lambda i: AdamRow(0, 0, i + 1, 1e-3 * i, 0.8, 0.9, 1e-6, 0.2, i % 2 == 0, True)),
    "lamb": (2, lambda i: LambRow(0, 0, i + 1, 1e-3 * i, 0.8, 0.9, i % 3 * 0.1, 0.2, i < 90, i % 2 == 0, 0.3, 0.9)),
    "lion": (1, lambda i: LionRow(0, 0, 1, 1e-3 * i, 0.8, 0.9, 0.2)),
    "adagrad": (1, lambda i: AdagradRow(0, 0, i + 1, 1e-3 * i, 1e-3, i % 2 * 0.2, 0.1)),
    "momentum": (1, lambda i: SgdRow(0, 0, i % 5 + 1, 1e-3 * i, 0.2, i % 3 * 0.4, 0.1, i % 2 == 0)),
    "sgd": (0, lambda i: SgdRow(0, 0, 1, 1e-3 * i, 0.2, decoupled=i % 2 == 0)),
}


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    return request.param


def problem(rule, dtype, device):
    """More rows than one native table holds, some empty, one across several tiles, with gaps and in no order."""
    torch.manual_seed(0)
    (states, make), rows, size = RULES[rule], [], 0
    for index in range(110):
        start = size + index % 3
        size = start + (140_003 if index == 60 else index % 19)
        rows.append(make(index)._replace(start=start, stop=size))
    precise, grad, *state = torch.randn(states + 2, size + 9, device=device)
    tensors = {"weights": precise.to(dtype, copy=True), "state": [s.abs() + 0.1 for s in state]}
    tensors["weights"][::7] = 2.0  # Edits, which must win over the master.
    tensors["master"] = None if dtype is torch.float32 else precise
    return rows[1::2] + rows[::2], grad.to(dtype), tensors


def step(rows, grad, tensors, **options):
    norms = None
    if isinstance(rows[0], LambRow):
        norms = grad.new_zeros(len(rows), 2, dtype=torch.float64)
        kernels.lamb_moments(grad=grad, rows=rows, grad_scale=0.5, norms=norms, **tensors)
    kernels.update(grad=grad, rows=rows, norms=norms, **tensors, **(options or {"grad_scale": 0.5}))
    return tensors, norms


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rule", RULES)
def test_each_row_gets_its_own_settings_and_the_gaps_stay(device, rule, dtype):
    rows, grad, before = problem(rule, dtype, device)
    actual, norms = step(*problem(rule, dtype, device))
    with mock.patch.object(_native, "library_for", lambda tensor: None):
        expected, expected_norms = step(*problem(rule, dtype, device))
    gaps = torch.ones_like(grad, dtype=torch.bool)
    for row in rows:
        gaps[row.start : row.stop] = False
    torch.testing.assert_close(norms, expected_norms, rtol=1e-5, atol=0)
    torch.testing.assert_close([actual["weights"], actual["state"]], [expected["weights"], expected["state"]])
    assert not torch.equal(actual["weights"], before["weights"])
    for after, old in zip([actual["weights"], *actual["state"]], [before["weights"], *before["state"]], strict=True):
        assert torch.equal(after[gaps], old[gaps])
    if actual["master"] is not None:
        torch.testing.assert_close(actual["master"][~gaps], expected["master"][~gaps])
        assert torch.equal(actual["master"][gaps], before["master"][gaps])


@pytest.mark.parametrize("rule", [rule for rule in RULES if rule != "lamb"])
def test_a_table_of_factors_replaces_the_rows_settings(device, rule):
    rows, grad, tensors = problem(rule, torch.bfloat16, device)
    stale = [row._replace(lr=9.0, step=1) for row in rows]
    actual = step(stale, grad, tensors, factors=kernels.pack_factors(rows, 0.5).to(device))
    torch.testing.assert_close(actual, step(*problem(rule, torch.bfloat16, device)))


LAMB, MOMENTUM, LION = (RULES[rule][1](1)._replace(stop=4) for rule in ("lamb", "momentum", "lion"))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: kernels.update(x, x, [], [MOMENTUM]), ValueError, "momentum_buffer"),
        (lambda x: kernels.update(x, x, [x, x], [LION]), ValueError, "2 tensor"),
        (lambda x: kernels.update(x, x, [x], [LION, MOMENTUM]), TypeError, "LionRow, SgdRow"),
        (lambda x: kernels.update(x, x, [x, x], [LAMB]), ValueError, "lamb_moments first"),
        (lambda x: kernels.update(x, x, [x, x], [LAMB], norms=x.double()), ValueError, "norms must have 2"),
        (lambda x: kernels.update(x, x, [x], [LION], factors=x), ValueError, "factors must have"),
        (lambda x: kernels.lamb_moments(x, x, [x], [LION], norms=x[:2].double()), TypeError, "needs LambRow"),
    ],
)
def test_bad_arguments_are_refused(device, call, error, words):
    with pytest.raises(error, match=words):
        call(torch.ones(4, device=device))
