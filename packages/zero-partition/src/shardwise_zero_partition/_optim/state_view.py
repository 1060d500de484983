"""An update's sharded state, seen as a torch optimizer's `state`."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise_comm import Phase
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._grads.sharded_tensor import ShardedTensor
from shardwise_zero_partition._grads.source import Source
from shardwise_zero_partition._module.sharded_module import ShardedModule
from shardwise_zero_partition._optim.leaves import from_leaves
from shardwise_zero_partition._optim.packed import values_of
from shardwise_zero_partition._optim.torch_update import TorchUpdate
from shardwise_zero_partition._optim.update import Update
from shardwise_zero_partition._params.all_gather import AllGatherResult
from shardwise_zero_partition._storage.parts import representative
from shardwise_zero_partition._storage.unit import Segment, segment_of

_MASTER = "master"
_READ_ALONE = 4  # So many of a parameter's tensors, its master among them, can be read by one rank alone.
_READ_ALONE_IN_BLOCKS = 7  # There each moment has its scales.


class OptimizerState(MutableMapping[Tensor, MutableMapping[str, Any]]):
    """Maps each parameter to its live state. Every rank must make one, and make the same changes to it.

    A tensor in it behaves as the whole, although each rank has only its part: reading it gathers.
    """

    def __init__(self, sharding: ShardedModule, update: Update) -> None:
        self._parts = _Parts(sharding, update)
        self._update = update

    def __getitem__(self, param: Tensor) -> MutableMapping[str, Any]:
        if (segment := segment_of(representative(param))) is not None and segment not in self._update.segments():
            return {}  # As for any parameter that a torch optimizer has never stepped.
        segment = self._segment(param)
        if not self._update.has_flat_state and (live := self._update.state(segment)):
            return live
        return _ParameterState(self._parts, segment)

    def __setitem__(self, param: Tensor, entries: Mapping[str, Any]) -> None:
        self._parts.replace(self._segment(param), dict(entries))

    def __delitem__(self, param: Tensor) -> None:
        self._parts.replace(self._segment(param), {})

    def __contains__(self, param: object) -> bool:
        segment = segment_of(param) if isinstance(param, Tensor) else None
        return segment is not None and bool(self._parts.entries(segment))

    def __iter__(self) -> Iterator[Tensor]:
        return iter([segment.param for segment in self._update.segments() if self._parts.entries(segment)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def get(self, param: Tensor, default: Any = None) -> Any:
        if param not in self:
            return default
        return self[param]

    def pop(self, param: Tensor, *default: Any) -> Any:
        if param not in self:
            if default:
                return default[0]
            raise KeyError("This parameter has no optimizer state.")
        entries = dict(self[param])
        del self[param]
        return entries

    def clear(self) -> None:
        for param in self:
            del self[param]

    def assign(self, state: Mapping[Tensor, Mapping[str, Any]]) -> None:
        """What `optimizer.state = state` means: these parameters get this state, and the others have none."""
        entries = {param: dict(each) for param, each in state.items()}
        self.clear()
        self.update(entries)

    def master(self, param: Tensor) -> Tensor:
        """The fp32 weights behind a 16-bit parameter."""
        return self._parts.tensor(self._segment(param), _MASTER)

    def let_go(self) -> None:
        """Call it before a load replaces the state: tensors of it that someone holds then keep their values."""
        self._parts.let_go()

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict, {param: dict(entries) for param, entries in self.items()})

    def _segment(self, param: Tensor) -> Segment:
        segment = segment_of(representative(param)) if isinstance(param, Tensor) else None
        if segment is None or segment not in self._update.segments():
            raise KeyError("The optimizer does not have this parameter.")
        return segment


class _Count(Tensor):
    """A fused update's count of a parameter's steps, as the tensor that torch keeps: it follows, and can be edited."""

    origin: tuple[_Parts, Segment] | None  # None once the state has been replaced.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        tensors = _torch_private.tensors_in((args, kwargs))
        live = [(tensor, *tensor.origin) for tensor in tensors if isinstance(tensor, _Count) and tensor.origin]
        with _torch_private.unintercepted():
            before = [int(tensor.fill_(parts.count(segment))) for tensor, parts, segment in live]
            result = func(*args, **(kwargs or {}))
            for (tensor, parts, segment), count in zip(live, before, strict=True):
                if int(tensor) != count:
                    parts.set_count(segment, int(tensor))
        return result

    def freeze(self) -> None:
        self.item()  # Any operator brings it up to date.
        self.origin = None

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.clone())

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


@dataclass
class _Gather:
    parts: _Parts
    segment: Segment
    index: int

    @property
    def label(self) -> str:
        return f"the gather of the optimizer's state of {self.segment.slot.common_name}"

    def start(self) -> AllGatherResult:
        names = self.parts.names(self.segment)
        part = self.parts.flat(self.segment, names[self.index]) if self.index < len(names) else None
        lacks = self.segment.unit.transport.vote([int(part is None)])[0]
        return AllGatherResult({} if lacks or part is None else {self.segment.unit: self.segment.assemble(part)})


class _Parts:
    """This rank's parts of the state, and the ways to the whole."""

    def __init__(self, sharding: ShardedModule, update: Update) -> None:
        self._update = update
        self._sequencer = sharding.group.sequencer
        self._registration = self._sequencer.register()
        self._sources: weakref.WeakSet[_State] = weakref.WeakSet()
        self._is_fused = not isinstance(update, TorchUpdate)
        self._counts: weakref.WeakValueDictionary[Segment, _Count] = weakref.WeakValueDictionary()
        self._restarted: set[Segment] = set()  # Those whose count was set to 0, and that keep their moments.
        itself = weakref.proxy(self)  # A cycle would keep the state after its engine is dropped.
        self._ops = {
            (segment, index): self._registration.add(_Gather(itself, segment, index))
            for unit in sharding.units
            for segment in unit.segments
            for index in range(_READ_ALONE_IN_BLOCKS if update.blocks else _READ_ALONE)
        }

    def entries(self, segment: Segment) -> dict[str, Any]:
        """With this rank's flat parts."""
        return self._update.state(segment) if segment in self._restarted else self._update.saved_state(segment)

    def step(self, segment: Segment) -> Any:
        """The entry "step", as the optimizer itself would keep it."""
        if not self._is_fused:
            return self._update.state(segment)["step"]
        count = self._counts.get(segment)
        if count is None:
            with torch.inference_mode(False):
                count = torch.tensor(float(self.count(segment)), device="cpu").as_subclass(_Count)
            count.origin = (self, segment)
            self._counts[segment] = count
        return count

    def count(self, segment: Segment) -> int:
        return int(self.entries(segment).get("step", 0))

    def set_count(self, segment: Segment, count: int) -> None:
        self._update.replace_state(segment, {"step": count}, self.names(segment)[1:])
        if not count:
            self._restarted.add(segment)

    def shown(self, segment: Segment) -> dict[str, Any]:
        """The entries as the optimizer of a whole parameter would have them."""
        leaves = self.entries(segment)
        leaves.update({name: self.tensor(segment, name) for name in self.names(segment)[1:]})
        if "step" in leaves:
            leaves["step"] = self.step(segment)
        return from_leaves(leaves, segment.param.shape)

    def names(self, segment: Segment) -> list[str]:
        """Of the entries that are flat parts, in one order on all ranks."""
        entries = self.entries(segment).items()
        return [_MASTER, *sorted(key for key, value in entries if self._update.is_part(segment, key, value))]

    def block(self, name: str) -> int:
        return self._update.blocks.get(name, 1)

    def flat(self, segment: Segment, name: str) -> Tensor:
        """This rank's part, with a value for each element: that of a block is repeated."""
        part = segment.precise_part() if name == _MASTER else values_of(self.entries(segment)[name])
        if (block := self.block(name)) > 1:
            return segment.unit.on_device(part).repeat_interleave(block)[: segment.stop - segment.start]
        return part

    def tensor(self, segment: Segment, name: str) -> Tensor:
        dtype = torch.promote_types(segment.param.dtype, torch.float32)
        if name != _MASTER and not dtype.is_complex:
            dtype = self.entries(segment)[name].dtype
        self._sources.add(source := _State(self, segment, name, dtype))
        with _torch_private.bookkeeping():
            tensor = ShardedTensor.over(source)
        return tensor if self.block(name) == 1 else tensor.view(-1)[:: self.block(name)]

    def whole(self, segment: Segment, name: str) -> Tensor:
        op = self._ops.get((segment, self.names(segment).index(name)))
        if op is None or not segment.unit.policy.shards_state:
            segment.meet(f"the reading of the optimizer's {name}")
            return segment.assemble(self.flat(segment, name))
        result: AllGatherResult = self._sequencer.need(op, Phase.OUTSIDE)
        if not result.buffers:
            raise RuntimeError(f"Another rank has removed the optimizer state of {segment.name}. Do so on every rank.")
        return result.buffers[segment.unit]

    def let_go(self) -> None:
        for count in list(self._counts.values()):
            count.freeze()
        for source in list(self._sources):
            source.freeze()
        self._counts.clear()
        self._sources.clear()

    def replace(self, segment: Segment, entries: Mapping[str, Any]) -> None:
        if self._is_fused and entries and (unknown := entries.keys() - self._update.state(segment).keys()):
            raise KeyError(
                f"A fused optimizer has no place for {sorted(unknown)}. Keep them in a dict of your own, "
                "or have the optimizer run its own step (fused=False)."
            )
        if (count := self._counts.pop(segment, None)) is not None:
            count.freeze()
        for source in list(self._sources):
            if source.segment is segment:  # Whoever holds an old entry keeps its values.
                source.freeze()
        scalars, tensors = self._update.split_whole(segment, entries)
        values = {name: self._flat_copy(segment, value) for name, value in tensors.items()}
        targets = self._update.replace_state(segment, scalars, tensors)
        with torch.no_grad():
            for name, target in targets.items():
                segment.unit.stores.evict(target.copy_(values[name]))
        if self._is_fused and entries and not self._update.saved_state(segment):
            self._restarted.add(segment)
        else:
            self._restarted.discard(segment)

    def _flat_copy(self, segment: Segment, value: Tensor) -> Tensor:
        if not self._update.has_flat_state:
            return segment.slot.codec.encode(value, segment.unit.device)
        if isinstance(value, ShardedTensor) and value.source.segment is segment and not value.views:
            return value.source.part().clone()
        return segment.part_of(value)


class _ParameterState(MutableMapping[str, Any]):
    def __init__(self, parts: _Parts, segment: Segment) -> None:
        self._parts = parts
        self._segment = segment

    def __getitem__(self, name: str) -> Any:
        return self._parts.shown(self._segment)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._parts.replace(self._segment, {**self, name: value})

    def __delitem__(self, name: str) -> None:
        entries = dict(self)
        del entries[name]
        self._parts.replace(self._segment, entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts.shown(self._segment))

    def __len__(self) -> int:
        return len(self._parts.shown(self._segment))

    def clear(self) -> None:
        self._parts.replace(self._segment, {})

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _State(Source):
    def __init__(self, parts: _Parts, segment: Segment, name: str, dtype: torch.dtype) -> None:
        super().__init__(segment, dtype)
        self._parts = parts
        self._name = name

    def derive(self, *_: Any) -> None:
        return None  # A step changes the values without a word, so a result cannot be left for later.

    def edit(self, change: Callable[[Tensor], object]) -> None:
        if self._frozen is not None or self._name == _MASTER:
            super().edit(change)
            return
        stored = self._parts.entries(self.segment)[self._name]
        change(values := self._live_part())
        if values is not stored:
            self.segment.unit.stores.evict(stored.copy_(values[:: self._parts.block(self._name)]))

    def _live_part(self) -> Tensor:
        return self.segment.unit.on_device(self._parts.flat(self.segment, self._name))

    def _live_whole(self) -> Tensor:
        return self._parts.whole(self.segment, self._name)

    def _live_norm(self, order: float) -> None:
        return None
