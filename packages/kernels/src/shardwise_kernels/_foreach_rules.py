"""Each optimizer's arithmetic on lists of float32 tensors. `_torch_private.py` has the contracts of torch's kernels."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise_kernels import _torch_private as ops
from shardwise_kernels._reference import trust_ratio
from shardwise_kernels._rows import AdagradRow, AdamRow, Factors, Row, Rule, SgdRow, row_factors


class Batch(NamedTuple):
    """Ranges that share their settings. Each list has one entry for each range."""

    weights: list[Tensor]
    grads: list[Tensor]  # Already scaled. They may be the caller's own, so they are only read.
    state: list[list[Tensor]]
    row_numbers: list[int]


def apply(rule: Rule, row: Row, batch: Batch, norms: Tensor | None) -> None:
    """Update the batch in place with `row`'s settings. `norms` has LAMB's two sums for each row of the whole call."""
    if isinstance(row, AdamRow):
        _adam(row, batch)
    elif isinstance(row, AdagradRow):
        _adagrad(row, batch)
    elif isinstance(row, SgdRow):
        _sgd(row, batch)
    elif rule is Rule.LION:
        _lion(row_factors(row, 1.0), batch)
    elif rule is Rule.LAMB_MOMENTS:
        assert norms is not None
        _lamb_moments(row_factors(row, 1.0), batch, norms)
    else:
        assert norms is not None
        _lamb(row_factors(row, 1.0), batch, norms)


def _adam(row: AdamRow, batch: Batch) -> None:
    # At an infinite step, both corrections are exactly 1.
    steps = _steps(row.step if row.bias_correction else math.inf, batch)
    kernel = ops.fused_adamw_ if row.decoupled else ops.fused_adam_
    exp_avgs, exp_avg_sqs = batch.state
    kernel(
        batch.weights,
        batch.grads,
        exp_avgs,
        exp_avg_sqs,
        [],
        steps,
        lr=row.lr,
        beta1=row.beta1,
        beta2=row.beta2,
        weight_decay=row.weight_decay,
        eps=row.eps,
        amsgrad=False,
        maximize=False,
    )


def _adagrad(row: AdagradRow, batch: Batch) -> None:
    ops.fused_adagrad_(
        batch.weights,
        batch.grads,
        batch.state[0],
        _steps(row.step, batch),
        lr=row.lr,
        lr_decay=row.lr_decay,
        weight_decay=row.weight_decay,
        eps=row.eps,
        maximize=False,
    )


def _steps(step: float, batch: Batch) -> list[Tensor]:
    # Filled on the device: a copy from the host would wait for the stream.
    return [batch.weights[0].new_full((), step)] * len(batch.weights)


def _sgd(row: SgdRow, batch: Batch) -> None:
    k = row_factors(row, 1.0)
    _shrink(k, batch)
    ops.fused_sgd_(
        batch.weights,
        batch.grads,
        batch.state[0] if row.momentum else [],
        weight_decay=k.l2,
        momentum=row.momentum,
        lr=row.lr,
        dampening=0.0 if row.step == 1 else row.dampening,
        nesterov=bool(row.nesterov),
        maximize=False,
        is_first_step=False,  # True would discard what the buffer holds.
    )


def _lion(k: Factors, batch: Batch) -> None:
    (exp_avgs,) = batch.state
    directions = ops.foreach_lerp(exp_avgs, batch.grads, k.blend1)
    ops.foreach_sign_(directions)
    _shrink(k, batch)
    ops.foreach_add_(batch.weights, directions, alpha=-k.step_size)
    ops.foreach_lerp_(exp_avgs, batch.grads, k.blend2)


def _shrink(k: Factors, batch: Batch) -> None:
    if k.shrink != 1.0:
        ops.foreach_mul_(batch.weights, k.shrink)


def _lamb_moments(k: Factors, batch: Batch, norms: Tensor) -> None:
    exp_avgs, exp_avg_sqs = batch.state
    ops.foreach_lerp_(exp_avgs, batch.grads, k.blend1)
    ops.foreach_mul_(exp_avg_sqs, k.beta2)
    ops.foreach_addcmul_(exp_avg_sqs, batch.grads, batch.grads, k.blend2)
    squares = ops.foreach_powsum([*batch.weights, *_lamb_directions(k, batch)], 2, dtype=torch.float64)
    totals = [norms[number, column] for column in (0, 1) for number in batch.row_numbers]
    ops.foreach_add_(totals, squares)


def _lamb(k: Factors, batch: Batch, norms: Tensor) -> None:
    ratios = trust_ratio(k, norms.float())
    # No foreach kernel multiplies each tensor by its own number on the device, so this takes a launch for each.
    for weights, direction, number in zip(batch.weights, _lamb_directions(k, batch), batch.row_numbers, strict=True):
        weights.addcmul_(direction, ratios[number], value=-k.step_size)


def _lamb_directions(k: Factors, batch: Batch) -> tuple[Tensor, ...]:
    exp_avgs, exp_avg_sqs = batch.state
    directions = ops.foreach_add(exp_avg_sqs, k.inner_eps)
    ops.foreach_sqrt_(directions)
    ops.foreach_add_(directions, k.eps)
    ops.foreach_reciprocal_(directions)  # A quotient would need a second temporary.
    ops.foreach_mul_(directions, exp_avgs)
    if k.l2 != 0.0:
        ops.foreach_add_(directions, batch.weights, alpha=k.l2)
    return directions
