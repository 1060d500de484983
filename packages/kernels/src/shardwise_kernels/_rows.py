"""The tables that tell the update kernel which ranges to update, and how.

A row is elements [start, stop) of the flat buffers, and their hyperparameters. The first update has step 1.
"""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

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


class LionRow(NamedTuple):
    """Lion. Its state is exp_avg."""

    start: int
    stop: int
    step: int
    lr: float
    beta1: float
    beta2: float
    weight_decay: float


class AdagradRow(NamedTuple):
    """torch's Adagrad. Its state is the sum of squared gradients."""

    start: int
    stop: int
    step: int
    lr: float
    eps: float
    weight_decay: float
    lr_decay: float = 0.0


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


Row = AdamRow | LambRow | LionRow | AdagradRow | SgdRow


class Job(NamedTuple):
    """The arguments of `update`. `seeds` has one for each row."""

    rule: Rule
    weights: Tensor
    grad: Tensor
    state: Sequence[Tensor]
    rows: Sequence[Row]
    master: Tensor | None = None
    grad_scale: float = 1.0
    norms: Tensor | None = None
    factors: Tensor | None = None
    seeds: Sequence[int] | None = None
    splittable: bool = False

    @property
    def is_stochastic(self) -> bool:
        lacks_master = self.master is None and self.weights.itemsize < 4
        return lacks_master or any(tensor.itemsize < 4 for tensor in self.state)

    @property
    def is_compact(self) -> bool:
        """Whether it has anything but wide state and, for 16-bit weights, a plain float32 master."""
        return self.is_stochastic or self.splittable or (self.master is not None and self.master.dtype is torch.int16)


_KINDS: dict[type, tuple[Rule, tuple[str, ...]]] = {
    AdamRow: (Rule.ADAM, ("exp_avg", "exp_avg_sq")),
    LambRow: (Rule.LAMB, ("exp_avg", "exp_avg_sq")),
    LionRow: (Rule.LION, ("exp_avg",)),
    AdagradRow: (Rule.ADAGRAD, ("sum",)),
    SgdRow: (Rule.SGD, ("momentum_buffer",)),
}


def row_factors(row: Row, grad_scale: float) -> Factors:
    if isinstance(row, AdamRow):
        return _adam_factors(row, grad_scale)
    if isinstance(row, LambRow):
        return _lamb_factors(row, grad_scale)
    if isinstance(row, LionRow):
        return _lion_factors(row, grad_scale)
    if isinstance(row, AdagradRow):
        return _adagrad_factors(row, grad_scale)
    return _sgd_factors(row, grad_scale)


def _adam_factors(row: AdamRow, grad_scale: float) -> Factors:
    averages = _averages(row)
    correction1, root_correction2 = _corrections(row)
    return Factors(grad_scale, row.lr / correction1, *_decay(row), *averages, root_correction2, row.eps)


def _lamb_factors(row: LambRow, grad_scale: float) -> Factors:
    # As in DeepSpeed, the bias correction scales the step and is no part of the trust ratio.
    averages = _averages(row)
    correction1, root_correction2 = _corrections(row)
    step_size = row.lr * root_correction2 / correction1
    eps = (0.0, row.eps) if row.eps_inside_sqrt else (row.eps, 0.0)
    trust = (row.min_coeff, row.max_coeff)
    return Factors(grad_scale, step_size, row.weight_decay, 1.0, *averages, 1.0, *eps, *trust)


def _lion_factors(row: LionRow, grad_scale: float) -> Factors:
    return Factors(grad_scale, row.lr, 0.0, 1.0 - row.lr * row.weight_decay, *_averages(row))


def _adagrad_factors(row: AdagradRow, grad_scale: float) -> Factors:
    return Factors(grad_scale, row.lr / (1 + (row.step - 1) * row.lr_decay), row.weight_decay, eps=row.eps)


def _sgd_factors(row: SgdRow, grad_scale: float) -> Factors:
    if row.momentum == 0.0:
        return Factors(grad_scale, row.lr, *_decay(row), beta1=1.0, blend1=0.0)
    blend = 1.0 if row.step == 1 else 1.0 - row.dampening  # The buffer starts as the gradient itself.
    mix = (row.momentum, 1.0) if row.nesterov else (1.0, 0.0)
    return Factors(grad_scale, row.lr, *_decay(row), row.momentum, blend, *mix)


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
            known[key] = form(row_factors(row, grad_scale))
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
    ascending = True
    previous_stop = 0
    for row in rows:
        start = row.start
        stop = row.stop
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
