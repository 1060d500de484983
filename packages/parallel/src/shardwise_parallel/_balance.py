"""Share out a list of layers among stages."""

from __future__ import annotations

import itertools
from collections.abc import Sequence


def balance(weights: Sequence[int], stages: int) -> list[int]:
    """Where each stage begins, and where the last ends, so that the heaviest is as light as can be.

    Every stage gets a layer, if there are enough. Of equal ways, the one with more in the early stages is taken.
    """
    count = len(weights)
    if count <= stages:
        return [min(index, count) for index in range(stages + 1)]
    sums = [0, *itertools.accumulate(weights)]
    # By the number of layers shared out so far: the heaviest stage, the sum of squares, and the negated bounds.
    best: dict[int, tuple[int, int, list[int]]] = {0: (0, 0, [0])}
    for stage in range(1, stages + 1):
        best = {
            stop: min(
                (max(heaviest, weight), squares + weight * weight, [*bounds, -stop])
                for start, (heaviest, squares, bounds) in best.items()
                if start < stop
                for weight in [sums[stop] - sums[start]]
            )
            for stop in range(stage, count - stages + stage + 1)
        }
    return [-bound for bound in best[count][2]]
