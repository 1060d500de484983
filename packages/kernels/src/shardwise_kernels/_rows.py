"""The table that tells the Adam kernel which ranges to update, and how."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple


class AdamRow(NamedTuple):
    """Elements [start, stop) of the flat buffers and their hyperparameters. The first update has step 1."""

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


def check_rows(rows: Sequence[AdamRow], size: int) -> None:
    """Refuse rows that would write out of bounds, race with each other or divide by zero."""
    ascending, previous_stop = True, 0
    for row in rows:
        start, stop = row.start, row.stop
        if not 0 <= start <= stop <= size:
            raise ValueError(f"row [{start}, {stop}) is not a range within the buffers' {size} elements")
        if row.step < 1:
            raise ValueError(f"steps count from 1, but row [{start}, {stop}) has step {row.step}")
        if not (0.0 <= row.beta1 < 1.0 and 0.0 <= row.beta2 < 1.0):
            raise ValueError(f"betas must be in [0, 1), not ({row.beta1}, {row.beta2})")
        if start < previous_stop:
            ascending = False
        previous_stop = stop
    if not ascending:
        for first, second in pairwise(sorted(row for row in rows if row.start < row.stop)):
            if second.start < first.stop:
                raise ValueError(f"rows [{first.start}, {first.stop}) and [{second.start}, {second.stop}) overlap")
