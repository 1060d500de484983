import math

import pytest
import torch

from shardwise._deepspeed.config import ConfigError
from shardwise._deepspeed.scheduler import build_scheduler
from shardwise._deepspeed.schedules import OneCycle, WarmupDecayLR, WarmupLR

LINEAR = {"warmup_type": "linear", "warmup_num_steps": 2}
CYCLE = {"cycle_min_lr": 1, "cycle_max_lr": 5, "cycle_first_step_size": 4, "cycle_second_step_size": 2}

# The rate of each optimizer step from the first, for an optimizer built with a rate of 8.
RATES = [
    ("WarmupLR", {"warmup_num_steps": 4}, [0, 0, 4, 4 * math.log2(3), 8, 8]),
    ("WarmupLR", {"warmup_num_steps": 1}, [0, 0, 8, 8]),
    ("WarmupLR", {**LINEAR, "warmup_min_lr": 1, "warmup_max_lr": 3}, [1, 1, 2, 3, 3]),
    ("WarmupDecayLR", {**LINEAR, "warmup_max_lr": 4, "total_num_steps": 6}, [0, 0, 2, 4, 3, 2, 1, 0, 0]),
    (
        "WarmupCosineLR",
        {**LINEAR, "total_num_steps": 5, "warmup_min_ratio": 0.25, "cos_min_ratio": 0.5},
        [0, 2, 5, 7, 5, 4, 4],
    ),
    ("LRRangeTest", {"lr_range_test_min_lr": 2, "lr_range_test_step_size": 2}, [2, 3, 4, 5]),
    (
        "LRRangeTest",
        {"lr_range_test_min_lr": 2, "lr_range_test_step_size": 2, "lr_range_test_staircase": True},
        [2, 2, 4, 4, 6],
    ),
    ("OneCycle", CYCLE, [1, 2, 3, 4, 5, 3, 1, 1, 1]),
    ("OneCycle", {**CYCLE, "cycle_first_stair_count": 2, "cycle_second_stair_count": 1}, [1, 1, 3, 3, 5, 1, 1]),
    ("OneCycle", {**CYCLE, "decay_step_size": 2, "decay_lr_rate": 2}, [1, 2, 3, 4, 5, 3, 1, 1 / 2, 1 / 3]),
]


def adam(*rates):
    return torch.optim.Adam([{"params": [torch.zeros(1)], "lr": rate} for rate in rates])


def follow(schedule, steps, key="lr"):
    seen = []
    for _ in range(steps):
        groups = schedule.optimizer.param_groups
        assert schedule.get_last_lr() == [group["lr"] for group in groups]
        seen.append(groups[0][key])
        schedule.step()
    return seen


@pytest.mark.parametrize(("name", "params", "rates"), RATES)
def test_rates_step_for_step(name, params, rates):
    assert follow(build_scheduler(name, params, adam(8.0)), len(rates)) == pytest.approx(rates)


@pytest.mark.parametrize(("name", "params", "rates"), RATES)
def test_a_resumed_schedule_goes_on_without_a_jump(name, params, rates):
    before, after = (build_scheduler(name, params, adam(8.0)) for _ in range(2))
    follow(before, 3)
    after.load_state_dict(before.state_dict())
    assert follow(after, len(rates) - 3) == pytest.approx(rates[3:])


def test_momentum_moves_against_the_rate():
    schedule = OneCycle(adam(8.0), **CYCLE, cycle_min_mom=0.4, cycle_max_mom=0.8, decay_step_size=1, decay_mom_rate=0.1)
    first, second = zip(*follow(schedule, 8, "betas"), strict=True)
    assert first == pytest.approx([0.4, 0.7, 0.6, 0.5, 0.4, 0.6, 0.8, 0.88])
    assert set(second) == {0.99}


def test_an_optimizer_without_betas_cycles_only_its_rate():
    with pytest.warns(UserWarning, match="no betas"):
        schedule = OneCycle(torch.optim.SGD([torch.zeros(1)]), **CYCLE)
    assert follow(schedule, 3) == [1, 2, 3]
    assert schedule.get_mom() is None
    assert "betas" not in schedule.optimizer.param_groups[0]


def test_each_group_keeps_its_own_peak_and_a_tensor_rate_its_identity():
    rate = torch.tensor(2.0)
    schedule = WarmupLR(adam(8.0, rate), **LINEAR)
    schedule.step(1)
    assert schedule.get_last_lr() == [4, 1]
    assert rate.item() == 1


def test_a_default_peak_that_overrides_the_optimizer_is_reported(recwarn):
    WarmupDecayLR(adam(1e-3), total_num_steps=2000)
    WarmupDecayLR(adam(1e-5), total_num_steps=2000, warmup_max_lr=0.001)
    assert not [warning for warning in recwarn if "warmup_max_lr" in str(warning.message)]
    with pytest.warns(UserWarning, match=r"warmup_max_lr of 0\.001.*1e-05"):
        WarmupDecayLR(adam(1e-5), total_num_steps=2000)


def test_a_torch_scheduler_by_name():
    schedule = build_scheduler("steplr", {"step_size": 3}, adam(8.0))
    assert (type(schedule), schedule.step_size) == (torch.optim.lr_scheduler.StepLR, 3)


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("Warm", {}, "unknown scheduler 'Warm'"),
        ("WarmupLR", {"warmup_max_lr": [1, 2]}, "2 values for 1 parameter group"),
        ("WarmupLR", {"warmup_num_steps": "auto"}, "warmup_num_steps must be a number"),
        ("WarmupLR", {"warmup_max_lr": "auto"}, "warmup_max_lr must be a number"),
        ("StepLR", {}, "StepLR.*step_size"),
    ],
)
def test_bad_parameters_are_a_config_error(name, params, message):
    with pytest.raises(ConfigError, match=message):
        build_scheduler(name, params, adam(8.0))
