"""The loss scaler and the step guard."""

import json
import math

import pytest
import torch

from shardwise_precision import LossScaler, NonFiniteGradients, StepGuard


def scales(scaler, steps):
    """The scale after each step, where 'x' overflows and '.' is clean."""
    seen = []
    for step in steps:
        scaler.update(step == "x")
        seen.append(scaler.scale)
    return seen


# The expected sequences are those of DeepSpeed 0.20.3's DynamicLossScaler.
@pytest.mark.parametrize(
    ("settings", "steps", "expected"),
    [
        ({"hysteresis": 1}, ".....", [16, 16, 32, 32, 64]),
        ({"hysteresis": 1}, "x..x...", [8, 8, 8, 4, 4, 4, 8]),
        ({"hysteresis": 2}, "x.x.x...xx", [16, 16, 8, 8, 4, 4, 4, 8, 8, 4]),
        ({"hysteresis": 2, "consecutive_hysteresis": True}, "x.x.xxx", [16, 16, 16, 16, 16, 8, 4]),
        ({"hysteresis": 1, "min_scale": 5}, "xx", [8, 5]),
    ],
)
def test_dynamic_sequence(settings, steps, expected):
    assert scales(LossScaler(16, dynamic=True, window=2, **settings), steps) == expected


def test_a_static_scale_never_moves():
    scaler = LossScaler(128, window=1)
    assert scales(scaler, "xxx...") == [128] * 6
    assert not scaler.can_fall


def test_an_overflow_at_the_minimum_is_an_error_once_the_hysteresis_is_spent():
    scaler = LossScaler(1, dynamic=True, hysteresis=2)
    assert not scaler.can_fall
    scaler.update(True)
    with pytest.raises(NonFiniteGradients, match=r"minimum loss scale of 1.*bfloat16"):
        scaler.update(True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: LossScaler(0),
        lambda: LossScaler(math.nan),
        lambda: LossScaler(2, dynamic=True, window=0),
        lambda: LossScaler(2, dynamic=True, hysteresis=0),
        lambda: LossScaler(2, dynamic=True, min_scale=4),
        lambda: StepGuard(LossScaler(), max_norm=-1),
        lambda: StepGuard(LossScaler(), max_skips=0),
    ],
)
def test_impossible_settings_are_refused(make):
    with pytest.raises(ValueError, match="must be"):
        make()


@pytest.mark.parametrize("max_norm", [0.0, 1e-5, 0.5, 100.0])
@pytest.mark.parametrize("size", [1e-5, 1.0])
def test_one_factor_unscales_and_clips_as_torch_does(max_norm, size):
    parameter = torch.zeros(50, dtype=torch.float64)
    parameter.grad = torch.linspace(-size, size, 50, dtype=torch.float64)
    scaled = parameter.grad * 1024
    norm = torch.nn.utils.clip_grad_norm_([parameter], max_norm or math.inf)
    verdict = StepGuard(LossScaler(1024), max_norm=max_norm).judge(scaled.square().sum().item())
    assert (verdict.skip, verdict.message) == (False, None)
    assert verdict.norm == pytest.approx(norm.item(), rel=1e-12)
    torch.testing.assert_close(scaled * verdict.grad_scale, parameter.grad, rtol=1e-12, atol=0)


def test_a_step_that_doubles_the_scale_is_unscaled_by_the_old_one():
    guard = StepGuard(LossScaler(4, dynamic=True, window=1))
    assert [guard.judge(16.0).grad_scale for _ in range(3)] == [1 / 4, 1 / 4, 1 / 8]


@pytest.mark.parametrize(("sumsq", "word", "other"), [(math.nan, "NaN", "inf"), (math.inf, "inf", "NaN")])
@pytest.mark.parametrize(("scale", "dynamic"), [(1, False), (8, False), (8, True)])
def test_a_skip_says_what_was_found(sumsq, word, other, scale, dynamic):
    guard = StepGuard(LossScaler(scale, dynamic=dynamic, hysteresis=1))
    verdict = guard.judge(sumsq)
    assert verdict.skip and guard.skipped_steps == 1 and str(verdict.norm) == str(sumsq)
    assert word in verdict.message and other not in verdict.message
    assert ("loss scale" in verdict.message) == (scale != 1)
    assert ("from 8 to 4" in verdict.message) == dynamic


@pytest.mark.parametrize("scale", [1, 8])
def test_only_an_unbroken_run_of_skips_is_an_error(scale):
    guard = StepGuard(LossScaler(scale), max_skips=3)
    for sumsq in (math.nan, math.nan, 1.0, math.nan, math.nan):
        guard.judge(sumsq)
    with pytest.raises(NonFiniteGradients, match="3 steps in a row") as error:
        guard.judge(math.nan)
    assert ("loss scale" in str(error.value)) == (scale != 1)


def test_the_search_for_a_scale_does_not_count_as_a_run_of_skips():
    guard = StepGuard(LossScaler(2**10, dynamic=True, hysteresis=1), max_skips=1)
    assert all(guard.judge(math.inf).skip for _ in range(10))
    with pytest.raises(NonFiniteGradients, match="minimum loss scale"):
        guard.judge(math.inf)


def test_a_run_resumes_from_any_step():
    def make():
        return StepGuard(LossScaler(64, dynamic=True, window=2, hysteresis=3))

    original, resumed = make(), make()
    for step in "x..xx.x.....xx..x":
        sumsq = math.inf if step == "x" else 9.0
        state, resumed = json.dumps(resumed.state_dict()), make()
        resumed.load_state_dict(json.loads(state))
        assert resumed.judge(sumsq) == original.judge(sumsq)
    assert resumed.skipped_steps == 7


def test_a_run_of_skips_continues_after_loading():
    first, second = StepGuard(LossScaler(), max_skips=2), StepGuard(LossScaler(), max_skips=2)
    first.judge(math.nan)
    second.load_state_dict(first.state_dict())
    with pytest.raises(NonFiniteGradients):
        second.judge(math.nan)


def test_a_change_of_precision_keeps_the_configured_scale():
    static, dynamic = LossScaler(), LossScaler(65536, dynamic=True)
    static.load_state_dict(dynamic.state_dict())
    dynamic.load_state_dict(static.state_dict())
    assert (static.scale, dynamic.scale) == (1, 65536)
