"""DeepSpeed's learning-rate schedules, with the same rate at every step.

A schedule's position is `last_batch_iteration`: -1 when it is built, and one more after each `step()`.
"""

from __future__ import annotations

import abc
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

PerGroup = float | Sequence[float]

VALID_LR_SCHEDULES = ("LRRangeTest", "OneCycle", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR")


def _at_least(least: int, **values: float) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, (int, float)) or not value >= least:
            raise ValueError(f"{name} must be a number of at least {least}, but is {value!r}")


class _Schedule(abc.ABC):
    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"a schedule needs an optimizer with param_groups, but got {type(optimizer).__name__}")
        _at_least(-1, last_batch_iteration=last_batch_iteration)
        self.optimizer = optimizer
        self.last_batch_iteration = last_batch_iteration
        self._last_lr = [float(group["lr"]) for group in optimizer.param_groups]

    @abc.abstractmethod
    def get_lr(self) -> list[float]:
        """The rate of each parameter group at the current position."""

    def get_last_lr(self) -> list[float]:
        """The rates that the next optimizer step uses."""
        return list(self._last_lr)

    def step(self, last_batch_iteration: int | None = None) -> None:
        """Advance by one step, or go to the given one."""
        following = self.last_batch_iteration + 1
        self.last_batch_iteration = following if last_batch_iteration is None else last_batch_iteration
        self._apply()

    def state_dict(self) -> dict[str, Any]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, sd: Mapping[str, Any]) -> None:
        self.last_batch_iteration = sd["last_batch_iteration"]
        self._apply()  # Otherwise the first step after a resume would use the rate of the start.

    def _start(self) -> None:
        # A schedule that starts midway belongs to a restored optimizer, whose rates are already right.
        if self.last_batch_iteration == -1:
            self._apply()

    def _apply(self) -> None:
        self._last_lr = self.get_lr()
        # A group added after the schedule was built keeps its own rate.
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=False):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(rate)  # A compiled or captured step holds on to this tensor.
            else:
                group["lr"] = rate

    def _per_group(self, name: str, value: PerGroup) -> list[float]:
        groups = len(self.optimizer.param_groups)
        if isinstance(value, str) or not isinstance(value, Sequence):
            value = [value] * groups
        if len(value) != groups:
            raise ValueError(f"{name} has {len(value)} values for {groups} parameter group(s); give one, or one each")
        try:
            return [float(item) for item in value]
        except (TypeError, ValueError):
            raise ValueError(f"{name} must be a number for each parameter group, but is {value!r}") from None


class _Warmup(_Schedule):
    def __init__(self, optimizer: Optimizer, steps: int, warmup_type: str, last_batch_iteration: int) -> None:
        super().__init__(optimizer, last_batch_iteration)
        _at_least(1, warmup_num_steps=steps)
        if warmup_type not in ("log", "linear"):
            raise ValueError(f"warmup_type must be 'log' or 'linear', but is {warmup_type!r}")
        self.warmup_num_steps = max(2, steps)  # The logarithm of 1 cannot be divided by.
        self.warmup_type = warmup_type

    def _warmed(self) -> float:
        """How far the warm-up has come, from 0 to 1."""
        position = max(0, self.last_batch_iteration)
        if position >= self.warmup_num_steps:
            return 1.0
        if self.warmup_type == "linear":
            return position / self.warmup_num_steps
        return math.log(position + 1) / math.log(self.warmup_num_steps)


class WarmupLR(_Warmup):
    """Rises from `warmup_min_lr` to `warmup_max_lr` (by default the optimizer's rate) and stays there."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)
        self.min_lrs = self._per_group("warmup_min_lr", warmup_min_lr)
        self.max_lrs = self.get_last_lr() if warmup_max_lr is None else self._per_group("warmup_max_lr", warmup_max_lr)
        self._start()

    def get_lr(self) -> list[float]:
        height = self._height()
        return [low + (high - low) * height for low, high in zip(self.min_lrs, self.max_lrs, strict=True)]

    def _height(self) -> float:
        return self._warmed()


class WarmupDecayLR(WarmupLR):
    """Warms up, then falls in a straight line to `warmup_min_lr` at `total_num_steps`.

    As in DeepSpeed, the peak is 0.001 unless given; None takes the optimizer's rate.
    """

    class _Unset(float):
        """Tells the default peak from the same number given on purpose."""

    _DEFAULT_PEAK = _Unset(0.001)

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = _DEFAULT_PEAK,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        _at_least(0, total_num_steps=total_num_steps)
        self.total_num_steps = total_num_steps
        rates = [float(group["lr"]) for group in getattr(optimizer, "param_groups", ())]
        super().__init__(optimizer, warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type, last_batch_iteration)
        if warmup_max_lr is self._DEFAULT_PEAK and rates != self.max_lrs:
            warnings.warn(
                f"WarmupDecayLR peaks at its default warmup_max_lr of 0.001, not at the optimizer's rate {rates}; "
                "set warmup_max_lr to the peak that you want",
                stacklevel=2,
            )
        _warn_if_all_warmup(total_num_steps, warmup_num_steps)

    def _height(self) -> float:
        if self.last_batch_iteration < self.warmup_num_steps:
            return self._warmed()
        steps_left = max(0, self.total_num_steps - self.last_batch_iteration)
        return steps_left / max(1, self.total_num_steps - self.warmup_num_steps)


class WarmupCosineLR(_Warmup):
    """Warms up to the optimizer's rate, then follows half a cosine down to `cos_min_ratio` of it."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)
        _at_least(0, total_num_steps=total_num_steps, warmup_min_ratio=warmup_min_ratio, cos_min_ratio=cos_min_ratio)
        self.total_num_steps = total_num_steps
        self.warmup_min_ratio = warmup_min_ratio
        self.cos_min_ratio = cos_min_ratio
        self.org_lrs = self.get_last_lr()
        _warn_if_all_warmup(total_num_steps, warmup_num_steps)
        self._start()

    def get_lr_ratio(self) -> float:
        """The current rate as a fraction of the peak."""
        if self.last_batch_iteration < 0:
            return 0.0
        past_warmup = self.last_batch_iteration + 1 - self.warmup_num_steps
        if past_warmup <= 0:
            floor = self.warmup_min_ratio
            height = self._warmed()
        else:
            progress = min(1.0, past_warmup / max(1, self.total_num_steps - self.warmup_num_steps))
            floor = self.cos_min_ratio
            height = (1 + math.cos(math.pi * progress)) / 2
        return floor + (1 - floor) * height

    def get_lr(self) -> list[float]:
        ratio = self.get_lr_ratio()
        return [peak * ratio for peak in self.org_lrs]


def _warn_if_all_warmup(total: int, warmup: int) -> None:
    if 0 < total < warmup:  # Trainer gives a total of 0 when it only evaluates.
        warnings.warn(
            f"total_num_steps ({total}) is less than warmup_num_steps ({warmup}), so the rate never reaches its peak",
            stacklevel=3,
        )


class _StepsByBatch(_Schedule):
    """DeepSpeed gives the argument of `step` another name in these schedules."""

    def step(self, batch_iteration: int | None = None) -> None:
        super().step(batch_iteration)


class LRRangeTest(_StepsByBatch):
    """Grows without end, to find the largest rate at which a model still trains."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_range_test_min_lr: PerGroup = 1e-3,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        _at_least(1, lr_range_test_step_size=lr_range_test_step_size)
        self.min_lr = self._per_group("lr_range_test_min_lr", lr_range_test_min_lr)
        self.step_size = lr_range_test_step_size
        self.step_rate = lr_range_test_step_rate
        self.staircase = lr_range_test_staircase
        self._start()

    def get_lr(self) -> list[float]:
        done = self.last_batch_iteration + 1
        intervals = done // self.step_size if self.staircase else done / self.step_size
        return [rate * (1 + self.step_rate * intervals) for rate in self.min_lr]


class OneCycle(_StepsByBatch):
    """Rises to `cycle_max_lr`, returns to `cycle_min_lr`, then decays. Adam's first beta moves the other way.

    As in DeepSpeed, cycling the momentum also sets the second beta to 0.99.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: PerGroup,
        cycle_max_lr: PerGroup,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: PerGroup = 0.8,
        cycle_max_mom: PerGroup = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        self.first_step_size = cycle_first_step_size
        self.second_step_size = cycle_first_step_size if cycle_second_step_size is None else cycle_second_step_size
        _at_least(1, cycle_first_step_size=self.first_step_size)
        _at_least(0, cycle_second_step_size=self.second_step_size, decay_step_size=decay_step_size)
        self.total_size = self.first_step_size + self.second_step_size
        self.first_stair_count = cycle_first_stair_count
        self.second_stair_count = (
            cycle_first_stair_count if cycle_second_stair_count is None else cycle_second_stair_count
        )
        self.decay_step_size = decay_step_size
        self.decay_lr_rate = decay_lr_rate
        self.decay_mom_rate = decay_mom_rate
        self.min_lrs = self._per_group("cycle_min_lr", cycle_min_lr)
        self.max_lrs = self._per_group("cycle_max_lr", cycle_max_lr)
        self._min_moms = self._per_group("cycle_min_mom", cycle_min_mom)
        self._max_moms = self._per_group("cycle_max_mom", cycle_max_mom)
        self.cycle_momentum = cycle_momentum and all("betas" in group for group in optimizer.param_groups)
        if cycle_momentum and not self.cycle_momentum:
            warnings.warn(
                "OneCycle cycles only the rate, because the optimizer has no betas; set cycle_momentum to false",
                stacklevel=2,
            )
        self._start()

    def get_lr(self) -> list[float]:
        height = self._height()
        slowdown = 1 + self.decay_lr_rate * self._decay_intervals()
        return [(low + (high - low) * height) / slowdown for low, high in zip(self.min_lrs, self.max_lrs, strict=True)]

    def get_mom(self) -> list[tuple[float, float]] | None:
        """The betas of each parameter group, or None if they are not cycled."""
        if not self.cycle_momentum:
            return None
        height = self._height()
        growth = 1 + self.decay_mom_rate * self._decay_intervals()
        pairs = zip(self._min_moms, self._max_moms, strict=True)
        return [((high - (high - low) * height) * growth, 0.99) for low, high in pairs]

    def _height(self) -> float:
        """0 at both ends of the cycle and after it, 1 at its peak."""
        done = self.last_batch_iteration + 1
        if done >= self.total_size:
            return 0.0
        if done <= self.first_step_size:
            return _climbed(done, self.first_step_size, self.first_stair_count)
        return _climbed(self.total_size - done, self.second_step_size, self.second_stair_count)

    def _decay_intervals(self) -> float:
        past_cycle = max(0, self.last_batch_iteration + 1 - self.total_size)
        return past_cycle / self.decay_step_size if self.decay_step_size else 0.0

    def _apply(self) -> None:
        super()._apply()
        betas = self.get_mom() or []
        if betas and self.last_batch_iteration < 0:
            betas = [(low, 0.99) for low in self._min_moms]  # DeepSpeed takes its very first step at the low momentum.
        for group, pair in zip(self.optimizer.param_groups, betas, strict=False):
            group["betas"] = pair


def _climbed(distance: int, length: int, stairs: int) -> float:
    """The share of a slope's height at this distance from its foot. With no stairs, the slope is smooth."""
    return (distance * stairs // length) / stairs if stairs > 0 else distance / length


def scheduler_classes() -> dict[str, type]:
    """Every scheduler that a config can name."""
    module = torch.optim.lr_scheduler
    from_torch = {name: getattr(module, name) for name in module.__all__ if name != "LRScheduler"}
    own = (LRRangeTest, OneCycle, WarmupLR, WarmupDecayLR, WarmupCosineLR)
    return {**from_torch, **{schedule.__name__: schedule for schedule in own}}
