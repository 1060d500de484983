"""This rank's part of a stage 3 parameter as a live tensor, which is what DeepSpeed calls `ds_tensor`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._params.cache import find_block
from shardwise_zero_partition._params.classes import is_in_place
from shardwise_zero_partition._storage.unit import Segment, write_back

_ATTRIBUTE = "_shardwise_part_of"
# They hand out the memory in a form whose edits we do not see.
_LENDING = {"numpy", "__array__", "__dlpack__", "data_ptr", "storage", "untyped_storage", "_typed_storage"}
_CUDA_INTERFACE = vars(Tensor)["__cuda_array_interface__"].fget


class ShardTensor(Tensor):
    """Its edits reach the weights wherever they are whole. What is computed from it is an ordinary tensor."""

    @property
    def data(self) -> Tensor:
        with _torch_private.bookkeeping():
            return _live_view(self._memory(), _segment(self))

    @data.setter
    def data(self, value: Tensor) -> None:
        raise RuntimeError(f"Assign to the ds_tensor.data of {_segment(self).name} itself, not to that of a view.")

    def _memory(self) -> Tensor:
        """With a version counter of its own."""
        write_back(_segment(self))
        return _torch_private.get_data(self)

    def as_subclass(self, cls: Any) -> Any:
        _lend(_segment(self))
        with _torch_private.bookkeeping():
            return self._memory().as_subclass(cls)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _LENDING or getattr(getattr(func, "__self__", None), "fget", None) is _CUDA_INTERFACE:
            _lend(_segment(args[0]))
        if name == "__get__":
            with _torch_private.unintercepted():
                return func(*args, **(kwargs or {}))
        if name == "detach":
            return args[0].data
        parts = {id(t): t for t in _torch_private.tensors_in((args, kwargs)) if isinstance(t, ShardTensor)}.values()
        if not name.startswith("_foreach") and name not in ("cat", "stack"):
            _refuse_other_ranges([_segment(part) for part in parts])
        with _torch_private.bookkeeping():
            plain = {id(part): part._memory() for part in parts}  # noqa: SLF001
        if is_in_place(name) or "out" in (kwargs or ()):
            for part in parts:
                _segment(part).unit.masters.expect_edit()
        args, kwargs = _torch_private.map_tensors(lambda t: plain.get(id(t), t), (args, kwargs or {}))
        result = func(*args, **kwargs)
        for part in parts:
            if _torch_private.version(plain[id(part)]):
                _pass_on_edit(_segment(part))
        return _as_live(result, {id(plain[id(part)]): part for part in parts})


class _Shard(ShardTensor):
    """All of the part, wherever it is by now. Its views keep the old values when it is given new ones."""

    @ShardTensor.data.setter  # type: ignore[attr-defined, untyped-decorator]
    def data(self, value: Tensor) -> None:
        assign_shard(_segment(self), value)
        with _torch_private.bookkeeping():
            self._memory()

    def _memory(self) -> Tensor:
        _torch_private.set_data(self, _part(_segment(self)))
        return super()._memory()


def shard_tensor(segment: Segment) -> Tensor:
    """Flat, and empty on a rank that owns nothing of the parameter."""
    with _torch_private.bookkeeping():
        return _wrap(_part(segment), segment, _Shard)


def assign_shard(segment: Segment, value: Tensor) -> None:
    """Take these values. If they lie on the host and the shard on the device, or the reverse, it moves there."""
    unit = segment.unit
    with _torch_private.bookkeeping():
        write_back(segment)
        part = _part(segment)
        if not isinstance(value, Tensor) or (value.shape, value.dtype) != (part.shape, part.dtype):
            raise RuntimeError(
                f"This rank's part of {segment.name} has {len(part)} elements of {part.dtype}, and can only be given "
                "as many. To free its memory, move it to the host, or call engine.offload_states()."
            )
        if unit.policy.shards_parameters and not unit.stores.is_away(unit.storage.shard):
            unit.weights = unit.weights.to(value.device if value.is_cpu else unit.device)
        part = _part(segment)
        if value.device != part.device or value.data_ptr() != part.data_ptr():
            unit.storage.data_views.spare(segment.slot.index, part)
            unit.masters.expect_edit()
            part.copy_(value)
    _pass_on_edit(segment)


def _segment(tensor: Tensor) -> Segment:
    segment: Segment = tensor.__dict__[_ATTRIBUTE]
    return segment


def _part(segment: Segment) -> Tensor:
    return segment.unit.weights[segment.start : segment.stop].data


def _wrap(view: Tensor, segment: Segment, kind: type[ShardTensor]) -> Tensor:
    view.__dict__[_ATTRIBUTE] = segment
    view.__class__ = kind
    return view


def _live_view(view: Tensor, segment: Segment) -> Tensor:
    segment.unit.storage.data_views.add(segment.slot.index, view)
    return _wrap(view, segment, ShardTensor)


def _as_live(result: Any, parts: dict[int, Tensor]) -> Any:
    """An operator in place gives back its argument, and a view of a part is as live as the part."""
    if type(result) in (tuple, list) and result and isinstance(result[0], Tensor):
        return type(result)(_as_live(each, parts) for each in result)
    if type(result) is not Tensor or id(result) in parts:
        return parts.get(id(result), result)
    with _torch_private.unintercepted():
        for part in parts.values():
            if _torch_private.storage_id(result) == _torch_private.storage_id(part) and not result.requires_grad:
                return _live_view(result, _segment(part))
    return result


def _refuse_other_ranges(segments: list[Segment]) -> None:
    for other in segments[1:]:
        first = segments[0]
        if first.param.shape == other.param.shape and first.span != other.span:
            raise RuntimeError(
                f"This rank has elements {first.span} of {first.name} but {other.span} of {other.name}, so their "
                "ds_tensors do not match. Give both models to initialize with the same zero_optimization, or use the "
                "parameters themselves, which are gathered as needed."
            )


def _lend(segment: Segment) -> None:
    if (secondary := segment.unit.storage.secondary) is not None:
        secondary.is_lent = True
    if (cached := find_block(segment.unit)) is None:
        return
    if segment.unit.storage.shared is None:
        cached.cache.shard_edits.lent[cached.block] = None
    else:
        cached.cache.shard_edits.has_lent_shared = True


def _pass_on_edit(segment: Segment) -> None:
    unit = segment.unit
    storage = unit.storage
    storage.group.sequencer.note_edit()
    with _torch_private.bookkeeping():
        torch.autograd.graph.increment_version(storage.shard)
        unit.stores.evict(storage.shard)
        if find_block(unit) is not None and storage.unsharded is not None:
            unit.transport.shard_of(storage.unsharded.data)[segment.start : segment.stop].copy_(_part(segment))
        if find_block(unit) is None and unit.owner is not None:
            unit.owner.parts.cache.spread(segment)
