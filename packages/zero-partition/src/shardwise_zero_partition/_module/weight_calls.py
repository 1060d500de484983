"""The calls of a sharded module that make its shards current, update them and move them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

from shardwise_comm import allocate
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._module.assembly import Assembly
from shardwise_zero_partition._module.strays import take_back_swapped
from shardwise_zero_partition._params.ties import rebind_residents
from shardwise_zero_partition._storage.unit import Unit


class WeightCalls(Assembly):
    def write_back(self) -> None:
        """Bring the user's edits into every unit's `weights`. Every rank must call it, after a meeting."""
        take_back_swapped(self.units, self._classes)
        with _torch_private.bookkeeping():
            self._write_back_blocks()
            self.parts.cache.donors.warn_if_alive(self.parts.cache.views.has_copy_at)
            rebind_residents(self.units, self.parts.visitors)
            for unit in self.units:
                if unit.storage.shard.device != unit.device and not self.stores.is_away(unit.storage.shard):
                    unit.weights = unit.on_device(unit.weights)

    def prepare_save(self) -> None:
        """Make every segment's `current_part` right, and change nothing that the user's code can see.

        Every rank must call it, after a meeting.
        """
        take_back_swapped(self.units, self._classes)
        with _torch_private.bookkeeping():
            self._write_back_blocks()
            self.parts.audit.compare()

    def update(self, units: Iterable[Unit], change: Callable[[Unit], None]) -> None:
        """After `write_back`: have `change` write each unit's `weights`, and pass them on to the other ranks.

        The all-gather of one unit overlaps the change of the next.
        """
        works = []
        with _torch_private.bookkeeping():
            for unit in units:
                change(unit)
                unit.storage.generation += 1
                if unit.policy.shards_parameters or unit.storage.unsharded is None:
                    continue
                # As after any step, autograd must refuse a graph that was built on the old weights.
                torch.autograd.graph.increment_version([segment.param for segment in unit.segments])
                self.parts.audit.note_update(unit)
                unit.masters.note_update(len(unit.segments))
                if unit.policy.gathers_after_update:
                    works.append(self.parts.cache.all_gather.start(unit, into=unit.storage.unsharded)[1])
            for work in works:
                work.wait()
            self.parts.visitors.send_home()
            self.parts.cache.refresh_pinned()
            self.parts.cache.refresh_views()

    def unshare_weights(self) -> None:
        """After `write_back`: where ranks share the memory of the weights, take this rank's out and free the rest.

        Secondary copies are freed too.
        """
        for unit in self.units:
            storage = unit.storage
            if storage.secondary is not None:
                storage.secondary.suspend()
            if (shared := storage.shared) is not None and storage.unsharded is not shared.unsharded:
                storage.shard = allocate(len(shared.shard), unit.dtype, unit.device).copy_(shared.shard)
                storage.shared = None
                storage.suspended_shared = shared
                self.group.sequencer.meet("the release of shared weights")
                shared.free()

    def share_weights(self) -> None:
        """Undo `unshare_weights`. Every rank must call it, after a meeting."""
        self.write_back()
        for unit in self.units:
            storage = unit.storage
            if storage.secondary is not None:
                storage.secondary.is_suspended = False
            if (shared := storage.suspended_shared) is not None:
                storage.shard = shared.shard.copy_(unit.weights)
                storage.shared = shared
                storage.suspended_shared = None
        self.group.sequencer.meet("the return of shared weights")

    def _write_back_blocks(self) -> None:
        self.passes.thread.take_over()
        self.parts.cache.write_back()
        self.parts.cache.views.warn_of_lost_edits()
