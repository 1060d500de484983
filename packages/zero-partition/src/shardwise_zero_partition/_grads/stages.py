"""The gradients of parameters that several stages of a pipeline hold."""

from __future__ import annotations

import logging
from collections.abc import Iterable

from shardwise_comm import Group
from shardwise_zero_partition._grads.accumulator import Accumulator
from shardwise_zero_partition._storage.checksum import checksum
from shardwise_zero_partition._storage.unit import Unit

_PERIOD = 100  # Sums between comparisons of the weights.


class TiedGradients:
    """`may_differ` says that the stages must meet before they are finished. It must be alike on all of them."""

    def __init__(self, accumulators: Iterable[Accumulator]) -> None:
        self.may_differ = False
        self._count = 0
        self._has_warned: set[Unit] = set()
        ties = {tie: each for each in accumulators if (tie := each.unit.storage.mesh_info.tie) is not None}
        self._by_ranks: dict[Group, list[Accumulator]] = {}
        for tie in sorted(ties, key=lambda tie: (tie.ranks.ranks, tie.number)):
            self._by_ranks.setdefault(tie.ranks, []).append(ties[tie])

    def sum(self) -> None:
        """After each stage has reduced its own."""
        if not self.may_differ:
            return
        self.may_differ = False
        for ranks, accumulators in self._by_ranks.items():
            ranks.sequencer.meet("the sum of tied weights' gradients", [each.unit.numel for each in accumulators])
            flags = ranks.transport.vote([each.got[0] for each in accumulators])
            for accumulator, has_gradient in zip(accumulators, flags, strict=True):
                if has_gradient:
                    accumulator.join_stages(ranks.transport)
                if has_gradient and self._count % _PERIOD < 2 and ranks.device.type != "meta":
                    self._compare_weights(accumulator.unit, ranks)
        self._count += 1

    def _compare_weights(self, unit: Unit, ranks: Group) -> None:
        own = int(checksum(unit.on_device(unit.weights))) % (1 << 62)
        most, least = ranks.transport.vote([own, -own])
        if most != -least and ranks.rank == 0 and unit not in self._has_warned:
            self._has_warned.add(unit)
            logging.getLogger("shardwise").warning(
                "The stages of the pipeline have different values of %s, which is tied. Edit it alike on all that hold "
                "it, and give it the same settings in their optimizers.",
                unit.segments[0].name,
            )
