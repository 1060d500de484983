"""A second copy of a stage 3 unit's weights, split over a few neighbouring ranks, who then gather among themselves.

Hazard: agreement. Ranks that disagreed on whether a copy is valid would start different collectives. So it becomes
valid only when a gather starts, and invalid only in calls that all ranks make: an update, a vote, and `suspend`.

Hazard: edits. One rank may edit its shard without telling anyone. The sequencer asks before each vote, and then all
ranks forget all copies. No vote may lie between an edit in a pass and the next gather, so that edit is `follow`ed too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from shardwise_comm import Transport, Work, allocate
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._storage.stores import Stores


class _Storage(Protocol):
    shard: Tensor
    generation: int


class _Unit(Protocol):
    stores: Stores
    transport: Transport

    @property
    def storage(self) -> _Storage: ...

    def on_device(self, tensor: Tensor) -> Tensor: ...

    def with_gradient(self) -> Sequence[object]: ...


class SecondaryCopy:
    """This rank's range of what the unit's last gather over all ranks received, in whatever form that travelled."""

    def __init__(self, unit: _Unit, transport: Transport) -> None:
        self.transport = transport  # Of the neighbours. The range is a whole number of the unit's shards.
        self.tensor: Tensor | None = None
        self.is_suspended = False
        self.is_open_to_edits = False  # Whether this rank has the weights whole outside a pass.
        self.is_lent = False  # Whether other code has been given the shard's memory, as by a NumPy view.
        self._unit = unit
        self._generation: int | None = None  # The unit's, when the copy was filled.
        self._shard_version = (0, 0)
        self._latest = Work()  # The gather that reads or fills `tensor`.

    @property
    def is_valid(self) -> bool:
        """It is the same on all of the unit's ranks."""
        return self._generation == self._unit.storage.generation

    @property
    def is_outdated(self) -> bool:
        """Whether this rank knows of an edit that the copies may lack."""
        if not self.is_valid:
            return False
        return self.is_open_to_edits or self.is_lent or self._shard_version != _shard_version(self._unit)

    @property
    def outlasts_step(self) -> bool:
        return self.is_valid and not self._unit.with_gradient()

    def forget(self) -> None:
        self._generation = None
        self.is_lent = self.is_lent and _torch_private.has_other_users(self._unit.storage.shard)

    def suspend(self) -> None:
        """Free the memory, and keep no copy while `is_suspended`. Every rank must call it, after a meeting."""
        self._latest.wait()
        self.forget()
        self.is_suspended = True
        self.tensor = None

    def prepare(self, received: Tensor, shard: Callable[[], Tensor]) -> Callable[[], Work]:
        """The part of a gather that allocates, and that may be repeated. The result issues the collective.

        Args:
            received: What to fill with every rank's `shard`.
            shard: Gives this rank's shard in the form that travels. It is called only if the copy is not valid.
        """
        unit = self._unit
        self._latest.wait()
        if self.is_valid:
            assert self.tensor is not None
            part = unit.on_device(self.tensor)
            return lambda: self._note(self.transport.all_gather(received, part))
        sent = shard()
        if self.is_suspended:
            return lambda: unit.transport.all_gather(received, sent)
        self._allocate_like(self.transport.shard_of(received))

        def issue() -> Work:
            work = unit.transport.all_gather(received, sent)
            self._generation = unit.storage.generation
            self._shard_version = _shard_version(unit)

            def keep_range() -> None:
                work.wait()
                self._write(self.transport.shard_of(received))

            return self._note(Work(keep_range))

        return issue

    def follow(self, unsharded: Tensor) -> None:
        """Take over an edit of the gathered weights, which all ranks are to make alike."""
        if self.is_valid:
            self._latest.wait()
            self._write(self.transport.shard_of(unsharded))

    def _note(self, work: Work) -> Work:
        self._latest = work
        return work

    def _allocate_like(self, part: Tensor) -> None:
        if self.tensor is not None and (len(self.tensor), self.tensor.dtype) == (len(part), part.dtype):
            return
        self.tensor = None
        store = self._unit.stores.for_weights(len(part))
        with _torch_private.bookkeeping():
            self.tensor = store(len(part), part.dtype) if store else allocate(len(part), part.dtype, part.device)

    def _write(self, part: Tensor) -> None:
        assert self.tensor is not None
        stores = self._unit.stores
        with _torch_private.bookkeeping():
            if stores.is_away(self.tensor):
                stores.copy(self.tensor, part).wait()
            else:
                self.tensor.copy_(part)


def neighbours(ranks: Sequence[int], rank: int, size: int) -> list[int] | None:
    """Those of the global `ranks` that are in `rank`'s group of `size` consecutive ones.

    None if a secondary copy is of no use, as all are in one group, or impossible, as the groups have unequal shares.
    """
    groups: dict[int, list[int]] = {}
    for each in ranks:
        groups.setdefault(each // size, []).append(each)
    if len(groups) == 1 or len({len(members) for members in groups.values()}) > 1:
        return None
    return groups[rank // size]


def _shard_version(unit: _Unit) -> tuple[int, int]:
    return id(unit.storage.shard), _torch_private.version(unit.storage.shard)
