"""Say so when the user's code has taken a model where sharding cannot follow. The steady step only compares counts."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shardwise_comm import Group
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._params.block import Block
from shardwise_zero_partition._params.cache import Cache
from shardwise_zero_partition._storage.checksum import checksum
from shardwise_zero_partition._storage.codec import has_codec
from shardwise_zero_partition._storage.unit import Unit, segment_of

_PERIOD = 100  # Steps between comparisons that no edit has prompted. Some leave no trace, NumPy's for one.
_WEIGHTS_DIFFER = (
    "The ranks have edited %s differently, so they no longer train one model: where weights are sharded, each element "
    "keeps the edit of the rank that owns it. Make the same edit on every rank, with the same seed, or make it inside "
    "zero.GatheredParameters(..., modifier_rank=0) or gathered(..., source=0)."
)
_SHARDS_MISSED = (
    "Only some ranks have edited their part of %s, or hold a NumPy or DLPack view of it. The others had kept the "
    "weights gathered, and used the old values until this step. Have every rank use its ds_tensor at that point, if "
    "only to read it, or call engine.empty_partition_cache() after the edit."
)
_BUFFERS_DIFFER = (
    "The buffer %s differs among the ranks: each updates its own from its own batches, and an export has the first "
    "rank's. To have those of the whole batch, use nn.SyncBatchNorm, or all-reduce the buffer where it is updated."
)

Key = tuple[str, tuple[int, ...]]  # A name, and the ranks that should hold the same under it.


class _Checksums(NamedTuple):
    weights: dict[Key, int]
    edits_in_passes: dict[Key, int]  # A rank that has not run a layer has none for it.
    uncounted_edits: dict[Key, int]
    shard_edits: dict[Key, bool]  # False for a shard that this rank has only reached for.
    buffers: dict[Key, int]


class Audit:
    """Compares among ranks what each holds whole: edited blocks, the other parameters, and buffers."""

    def __init__(self, model: nn.Module, units: Sequence[Unit], cache: Cache, group: Group) -> None:
        self._model = weakref.ref(model)
        self._cache = cache
        self._group = group
        self._units = [unit for unit in units if not unit.policy.shards_parameters]
        self._params = [s.param for unit in self._units for s in unit.segments if not s.param.is_inference()]
        self._versions = self._count_versions()
        self._steps = 0
        self._watches_weights = self._watches_buffers = group.world_size > 1 and group.device.type != "meta"
        self._watches_shards = cache.edits.is_recording = self._watches_weights

    def before_step(self) -> None:
        """Before the ranks meet for it."""
        if any(self._cache.shard_edits.of_step.values()):
            self._group.sequencer.raise_flag()
        if not self._watches_weights:
            return
        through_data = [unit.storage.data_views.take_edited() for unit in self._units]
        versions = self._versions
        self._versions = self._count_versions()
        if any(through_data) or versions != self._versions or self._cache.has_edits:
            self._group.sequencer.raise_flag()

    def at_step(self, saw_flag: bool) -> None:
        """After that meeting."""
        is_due = self._steps % _PERIOD == 0
        self._steps += 1
        if saw_flag or is_due:
            self._cache.write_back()  # Frozen weights that outlast a step must follow what any rank has done.
            self.compare(buffers=is_due)
        self._cache.shard_edits.of_step.clear()

    def note_update(self, unit: Unit) -> None:
        """The versions of its parameters have grown by one."""
        self._versions += len(unit.segments)

    def compare(self, *, buffers: bool = True) -> None:
        """Warn once of weights that differ, and once of buffers. Every rank must call it, after a meeting."""
        buffers &= self._watches_buffers
        if not (self._watches_weights or buffers):
            return
        mine = _Checksums({}, {}, {}, {}, _to_numbers(self._buffer_checksums()) if buffers else {})
        if self._watches_weights:
            self._add_weights(mine)
        everyone = dict(zip(self._group.ranks, self._group.all_gather_object(mine), strict=True))
        name = _first_difference({rank: theirs.weights for rank, theirs in everyone.items()}, all_have=True)
        name = name or _first_difference({rank: theirs.edits_in_passes for rank, theirs in everyone.items()})
        uncounted = {rank: theirs.uncounted_edits for rank, theirs in everyone.items()}
        name = name or _first_difference(uncounted, all_have=True)
        if name is not None:
            self._watches_weights = self._cache.edits.is_recording = False
            self._warn(_WEIGHTS_DIFFER, name)
        name = _first_missed({rank: theirs.shard_edits for rank, theirs in everyone.items()})
        if name is not None and self._watches_shards:
            self._watches_shards = False
            self._warn(_SHARDS_MISSED, name)
        if (name := _first_difference({rank: theirs.buffers for rank, theirs in everyone.items()})) is not None:
            self._watches_buffers = False
            self._warn(_BUFFERS_DIFFER, name)

    def _add_weights(self, checksums: _Checksums) -> None:
        segments = [segment for unit in self._units for segment in unit.segments if _is_dense(segment.param)]
        weights = {(s.slot.common_name, s.unit.holders): checksum(_torch_private.get_data(s.param)) for s in segments}
        in_passes: dict[Key, Tensor] = {}
        self._cache.write_back()
        edits = self._cache.edits
        for block, edit in edits.counted.items():
            (weights if edit.outside_passes else in_passes)[_key(block)] = edit.checksum
        moved = _to_numbers({_key(block): change for block, change in edits.uncounted.items()})
        checksums.uncounted_edits.update({key: change for key, change in moved.items() if change})
        edits.clear()
        checksums.shard_edits.update({_key(block): did for block, did in self._cache.shard_edits.of_step.items()})
        checksums.weights.update(_to_numbers(weights))
        checksums.edits_in_passes.update(_to_numbers(in_passes))

    def _buffer_checksums(self) -> dict[Key, Tensor]:
        """Of those that a state dict has. An expert's are left out."""
        model = self._model()
        found = {}
        for path, module in model.named_modules() if model is not None else ():
            own = _torch_private.persistent_buffers(module)
            if not own:
                continue
            segments = [segment for segment in map(segment_of, module.parameters()) if segment is not None]
            if segments and all(segment.unit.storage.mesh_info.is_expert for segment in segments):
                continue
            for name, buffer in own.items():
                if _is_dense(buffer):
                    found[f"{path}.{name}".lstrip("."), self._group.ranks] = checksum(buffer)
        return found

    def _count_versions(self) -> int:
        with _torch_private.unintercepted():
            return sum(map(_torch_private.version, self._params))

    def _warn(self, message: str, name: str) -> None:
        if self._group.rank == 0:
            logging.getLogger("shardwise").warning(message, name)


def _key(block: Block) -> Key:
    names = [segment.slot.common_name for unit in block.units for segment in unit.segments]
    return names[0] if len(names) == 1 else f"the weights of {block.name}", block.units[0].holders


def _is_dense(tensor: Tensor) -> bool:
    return has_codec(tensor) and not (tensor.is_meta or tensor.is_quantized)


def _to_numbers(checksums: Mapping[Key, Tensor]) -> dict[Key, int]:
    """With one wait for each device."""
    numbers: dict[Key, int] = dict.fromkeys(checksums, 0)
    for device in {value.device for value in checksums.values()}:
        some = {key: value for key, value in checksums.items() if value.device == device}
        numbers.update(zip(some, torch.stack(list(some.values())).tolist(), strict=True))
    return numbers


def _first_missed(by_rank: Mapping[int, Mapping[Key, bool]]) -> str | None:
    edited = dict.fromkeys(key for theirs in by_rank.values() for key, is_edited in theirs.items() if is_edited)
    return next((key[0] for key in edited if any(key not in by_rank.get(rank, edited) for rank in key[1])), None)


def _first_difference(by_rank: Mapping[int, Mapping[Key, int]], *, all_have: bool = False) -> str | None:
    for key in dict.fromkeys(key for theirs in by_rank.values() for key in theirs):
        name, holders = key
        values = {by_rank[rank].get(key) for rank in holders if rank in by_rank}
        if len(values if all_have else values - {None}) > 1:
            return name
    return None
