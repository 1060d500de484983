"""The tables that tell the update kernel which ranges to update, and how.

A row is elements [start, stop) of the flat buffers, and their hyperparameters. The first update has step 1.
"""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Rule(IntEnum):
    """As in csrc/common/abi.h."""

    ADAM, LAMB_MOMENTS, LAMB, LION, ADAGRAD, SGD = range(6)


class Factors(NamedTuple):
    """What the arithmetic needs of a row, worked out in double precision as torch.optim does. Also in abi.h."""

    grad_scale: float
    step_size: float
    l2: float = 0.0  # Weight decay that is added to the gradient, or to LAMB's direction.
    shrink: float = 1.0  # Decoupled weight decay, as a factor.
    beta1: float = 0.0  # The share of the old value in a running average ...
    blend1: float = 1.0  # ... and that of the new one.
    beta2: float = 0.0
    blend2: float = 1.0
    root_correction2: float = 1.0
    eps: float = 0.0
    inner_eps: float = 0.0  # Under the square root.
    min_trust: float = 1.0
    max_trust: float = 1.0


class AdamRow(NamedTuple):
    """Adam, or AdamW if `decoupled`. Its state is exp_avg and exp_avg_sq."""

    start: int
    stop: int
    step: int
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool
    bias_correction: bool

    def _factors(self, grad_scale: float) -> Factors:
        averages, (correction1, root_correction2) = _averages(self), _corrections(self)
        return Factors(grad_scale, self.lr / correction1, *_decay(self), *averages, root_correction2, self.eps)


class LambRow(NamedTuple):
    """LAMB, for one tensor or a part of one. Its state is exp_avg and exp_avg_sq."""

    start: int
    stop: int
    step: int
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    bias_correction: bool = True
    eps_inside_sqrt: bool = False
    min_coeff: float = 0.01
    max_coeff: float = 10.0

    def _factors(self, grad_scale: float) -> Factors:
        # As in DeepSpeed, the bias correction scales the step and is no part of the trust ratio.
        averages, (correction1, root_correction2) = _averages(self), _corrections(self)
        step_size = self.lr * root_correction2 / correction1
        eps = (0.0, self.eps) if self.eps_inside_sqrt else (self.eps, 0.0)
        trust = (self.min_coeff, self.max_coeff)
        return Factors(grad_scale, step_size, self.weight_decay, 1.0, *averages, 1.0, *eps, *trust)


class LionRow(NamedTuple):
    """Lion. Its state is exp_avg."""

    start: int
    stop: int
    step: int
    lr: float
    beta1: float
    beta2: float
    weight_decay: float

    def _factors(self, grad_scale: float) -> Factors:
        return Factors(grad_scale, self.lr, 0.0, 1.0 - self.lr * self.weight_decay, *_averages(self))


class AdagradRow(NamedTuple):
    """torch's Adagrad. Its state is the sum of squared gradients."""

    start: int
    stop: int
    step: int
    lr: float
    eps: float
    weight_decay: float
    lr_decay: float = 0.0

    def _factors(self, grad_scale: float) -> Factors:
        return Factors(grad_scale, self.lr / (1 + (self.step - 1) * self.lr_decay), self.weight_decay, eps=self.eps)


class SgdRow(NamedTuple):
    """torch's SGD. Its state is the momentum buffer, which may be left out if no row has momentum."""

    start: int
    stop: int
    step: int
    lr: float
    weight_decay: float
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False
    decoupled: bool = False

    def _factors(self, grad_scale: float) -> Factors:
        if self.momentum == 0.0:
            return Factors(grad_scale, self.lr, *_decay(self), beta1=1.0, blend1=0.0)
        blend = 1.0 if self.step == 1 else 1.0 - self.dampening  # The buffer starts as the gradient itself.
        mix = (self.momentum, 1.0) if self.nesterov else (1.0, 0.0)
        return Factors(grad_scale, self.lr, *_decay(self), self.momentum, blend, *mix)


Row = AdamRow | LambRow | LionRow | AdagradRow | SgdRow

_KINDS: dict[type, tuple[Rule, tuple[str, ...]]] = {
    AdamRow: (Rule.ADAM, ("exp_avg", "exp_avg_sq")),
    LambRow: (Rule.LAMB, ("exp_avg", "exp_avg_sq")),
    LionRow: (Rule.LION, ("exp_avg",)),
    AdagradRow: (Rule.ADAGRAD, ("sum",)),
    SgdRow: (Rule.SGD, ("momentum_buffer",)),
}


def _averages(row: AdamRow | LambRow | LionRow) -> tuple[float, float, float, float]:
    if not (0.0 <= row.beta1 < 1.0 and 0.0 <= row.beta2 < 1.0):
        raise ValueError(f"betas must be in [0, 1), not ({row.beta1}, {row.beta2})")
    return row.beta1, 1.0 - row.beta1, row.beta2, 1.0 - row.beta2


def _corrections(row: AdamRow | LambRow) -> tuple[float, float]:
    return (1.0 - row.beta1**row.step, math.sqrt(1.0 - row.beta2**row.step)) if row.bias_correction else (1.0, 1.0)


def _decay(row: AdamRow | SgdRow) -> tuple[float, float]:
    return (0.0, 1.0 - row.lr * row.weight_decay) if row.decoupled else (row.weight_decay, 1.0)


def factors_of(rows: Sequence[Row], grad_scale: float, form: Callable[[Factors], T]) -> list[T]:
    """Each row's factors, in the given form. Most rows differ only in their ranges, and share the work."""
    known: dict[tuple[Any, ...], T] = {}
    result = []
    for row in rows:
        if (key := (type(row), row[2:])) not in known:
            known[key] = form(row._factors(grad_scale))
        result.append(known[key])
    return result


def rule_of(rows: Sequence[Row]) -> Rule:
    kinds = set(map(type, rows)) or {AdamRow}
    if len(kinds) > 1 or not kinds <= _KINDS.keys():
        names = ", ".join(sorted(kind.__name__ for kind in kinds))
        raise TypeError(f"rows must all be of one of this package's row types, not {names}")
    return _KINDS[kinds.pop()][0]


def state_names(rows: Sequence[Row], is_given: bool) -> tuple[str, ...]:
    """The buffers that these rows need."""
    if rows and not is_given and all(isinstance(row, SgdRow) and row.momentum == 0.0 for row in rows):
        return ()
    return _KINDS[type(rows[0]) if rows else AdamRow][1]


def check_rows(rows: Sequence[Row], size: int) -> None:
    """Refuse rows that would write out of bounds, race with each other or divide by zero."""
    ascending, previous_stop = True, 0
    for row in rows:
        start, stop = row.start, row.stop
        if not 0 <= start <= stop <= size:
            raise ValueError(f"row [{start}, {stop}) is not a range within the buffers' {size} elements")
        if row.step < 1:
            raise ValueError(f"steps count from 1, but row [{start}, {stop}) has step {row.step}")
        if start < previous_stop:
            ascending = False
        previous_stop = stop
    if not ascending:
        for first, second in pairwise(sorted(row for row in rows if row.start < row.stop)):
            if second.start < first.stop:
                raise ValueError(f"rows [{first.start}, {first.stop}) and [{second.start}, {second.stop}) overlap")
