"""The choices of savings, from the fastest to the smallest, and the peak of each from at most five simulations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardwise._core.savings.choice import ALL, NOTHING, Savings

# Each saves more than the one before, at a higher price for a byte. An MLP is recomputed without the attention, which
# is most of a long sequence's work.
_ANCHORS = (NOTHING, Savings(True), Savings(True, ALL), Savings(True, ALL, ALL), Savings(True, ALL, ALL, ALL))
UNSEEN = 0.01  # Of the peak, for what no operator shows: the trainer's scalars, random states, rounded blocks.


class Footprint(NamedTuple):
    """Bytes of the device, in one simulated stage of a pipeline."""

    peak: int
    resting: int  # Between two steps.
    kept: int  # More than that, once the loss is taken.
    by_layer: Sequence[int]  # What each layer adds to it in one call of the model.


class Need(NamedTuple):
    peak: float
    resting: float
    kept: float


class Rung(NamedTuple):
    savings: Savings
    anchor: int  # It lies between this anchor and the one before.
    layers: int  # That have this anchor's saving.


def rungs(layers: int, *, can_offload: bool) -> list[Rung]:
    found = [Rung(_ANCHORS[0], 0, ALL), Rung(_ANCHORS[1], 1, ALL)]
    for anchor in range(2, len(_ANCHORS) if can_offload else len(_ANCHORS) - 1):
        for count in range(1, layers + 1):
            share = ALL if count == layers else count
            counts = [*[ALL] * (anchor - 2), share, 0, 0]
            found.append(Rung(Savings(True, counts[0], counts[1], counts[2]), anchor, share))
    return found


class Ladder:
    """For one set of inputs. It simulates only the anchors that it is asked about."""

    def __init__(self, simulate: Callable[[Savings], Sequence[Footprint]]) -> None:
        self._simulate = functools.cache(simulate)

    def need(self, rung: Rung) -> Need:
        """An upper bound.

        While one of the first so many layers runs, all is as under the next anchor. At any other time it is as under
        the one before, less what those layers save.
        """
        after = self._simulate(_ANCHORS[rung.anchor])
        before = after if rung.layers == ALL else self._simulate(_ANCHORS[rung.anchor - 1])
        needs = []
        for more, less in zip(before, after, strict=True):
            savings = [a - b for a, b in zip(more.by_layer, less.by_layer, strict=True)]
            share = min(max(sum(savings[: rung.layers]) / sum(savings), 0), 1) if sum(savings) > 0 else 0
            saved = share * max(more.kept - less.kept, 0)
            needs.append(Need((1 + UNSEEN) * max(more.peak - saved, less.peak), more.resting, more.kept - saved))
        return max(needs)
