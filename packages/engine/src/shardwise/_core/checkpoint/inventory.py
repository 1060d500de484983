"""What this rank holds of a model, under the names that a checkpoint knows it by."""

from __future__ import annotations

import itertools
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._core.checkpoint.module_state import is_only_parts, own_state
from shardwise._core.model import ShardedModel, cut_of
from shardwise_checkpoint import Range, Ranks, Spec
from shardwise_parallel import ExpertNames
from shardwise_zero_partition import Segment, parts_of, segment_of

Holders = tuple[int, ...]


@dataclass
class Buffer:
    """A tensor of the state dict that is not sharded, which as a rule is a buffer."""

    name: str  # In the state dict.
    value: Tensor
    holders: Holders


class Inventory:
    """Every rank must make one."""

    def __init__(self, module: nn.Module, model: ShardedModel, ranks: Ranks) -> None:
        self.state: dict[str, Any] = own_state(module)
        self.extra_state = {name: value for name, value in self.state.items() if not isinstance(value, Tensor)}
        names: dict[Segment, list[str]] = {}
        buffers = []
        experts = _expert_buffers(module, model)
        for name, value in _stored_tensors(self.state):
            if (segment := segment_of(value)) is not None and segment.unit.owner is model:
                names.setdefault(segment, []).append(name)
            else:
                buffers.append(Buffer(name, value, experts.get(id(value), model.group.ranks)))
        # The names of quantised weights, which may have further entries below them.
        self.quantised = {name for name, value in self.state.items() if isinstance(value, Tensor) and parts_of(value)}
        inside = {id(tensor) for param in module.parameters() for tensor in (param, *parts_of(param).values())}
        for name in sorted(self.quantised):  # bitsandbytes hides one of its parts in a text.
            for path, tensor in parts_of(self.state[name]).items():
                if (segment := segment_of(tensor)) is not None and segment.unit.owner is model:
                    names.setdefault(segment, [f"extra/{name}.{path}"])
        outside = [s for unit in model.units for s in unit.segments if id(s.param) not in inside]
        outside.sort(key=lambda segment: (len(segment.name), segment.name))
        names |= {segment: [f"extra/{index}"] for index, segment in enumerate(outside)}
        for unit in model.units:  # A module's own state_dict may leave out what it trains.
            names |= {s: [s.name] for s in unit.segments if s not in names and s.param.requires_grad}

        # Experts that are modules of their own are stored under their numbers in the whole model.
        self.expert_names = ExpertNames(module, self.state)
        whole = self.expert_names.whole
        # What several stages of a pipeline hold is one tensor. So it counts as if its holders were the first stage's.
        stage = model.stage
        shift = 0 if stage is None else ranks.rank - stage.axis.ranks[0]
        held: dict[tuple[Holders, int], list[str]] = {}
        for segment, some in names.items():
            is_tied = stage is not None and segment.param in stage.tied
            held.setdefault((segment.unit.holders, shift * is_tied), []).extend(map(whole, some))
        for buffer in buffers:
            held.setdefault((buffer.holders, shift), []).append(whole(buffer.name))
        self.differs_among_ranks = bool(model.experts) or model.group.world_size < ranks.world
        has_cuts = bool(model.cuts) if stage is None else any(ranks.exchange(bool(model.cuts)))
        numbered = _keys(held, ranks) if self.differs_among_ranks and not has_cuts else {}
        local = [*itertools.chain(*names.values()), *(buffer.name for buffer in buffers)]
        keys = {name: numbered.get(whole(name), whole(name)) for name in local}
        # A tied weight has several keys. It is stored under the first.
        self.keys = {segment: [keys[name] for name in some] for segment, some in names.items()}
        self.buffers = {keys[buffer.name]: buffer for buffer in buffers}
        self.local_names = {key: name for name, key in keys.items()}
        # What tells this rank's part of the model from another's, at any data-parallel size.
        firsts = sorted(set(ranks.exchange(model.group.ranks[0]))) if model.group.world_size < ranks.world else None
        self.tensor_size = len(firsts) if firsts and model.is_split else None
        place = firsts.index(model.group.ranks[0]) if firsts else 0
        self.shard = [place, *sorted({key.rpartition("@")[2] for key in numbered.values()})]
        self.shard += sorted({f"{s.name} {s.axis.rank + 1}of{s.axis.size}" for s in model.shares.values()})
        if stage is not None:
            self.shard.append(f"stage {zlib.crc32(' '.join(local).encode())}")

    def quantised_weight(self, key: str) -> str | None:
        """The name of the quantised weight that this is, is a part of, or describes."""
        if not self.quantised:
            return None
        pieces = self.local_names.get(key, key).removeprefix("extra/").split(".")
        names = [".".join(pieces[:end]) for end in range(1, len(pieces) + 1)]
        if pieces[-1] in ("SCB", "weight_format"):  # bitsandbytes puts these beside an 8-bit weight.
            names.append(".".join([*pieces[:-1], "weight"]))
        return next(filter(self.quantised.__contains__, names), None)

    def is_of_other_ranks(self, key: str) -> bool:
        """Whether this key of a checkpoint is that of a slice or an expert that this rank does not hold."""
        return key not in self.local_names and ("@" in key or self.expert_names.axis(key) is not None)

    def partial_state(self, values: dict[str, Any]) -> dict[str, Any]:
        """For `load_state_dict`, which takes a state dict without version numbers for a very old one."""
        state = OrderedDict(values)
        state.__dict__.update(getattr(self.state, "__dict__", {}))
        return state


def weight_name(key: str) -> str:
    return key if key.startswith("extra/") else f"model/{key}"


class Place(NamedTuple):
    """Where a parameter lies in the tensor that a checkpoint has for it. That is larger if the model is split."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    offset: int


def place_in_whole(segment: Segment) -> Place:
    cut = cut_of(segment)
    return (
        Place(tuple(segment.param.shape), segment.order, 0) if cut is None else Place(cut.shape, cut.order, cut.offset)
    )


def part(name: str, segment: Segment, data: Tensor, span: tuple[int, int] | None = None) -> Range:
    """This rank's part of something that is laid out like a parameter, or the part with this `span`."""
    dtype = data.dtype.to_complex() if segment.param.dtype.is_complex else data.dtype
    shape, order, offset = place_in_whole(segment)
    start, stop = span or segment.span
    return Range(name, Spec(shape, dtype, order), offset + start, offset + stop, data)


def unsharded(name: str, segment: Segment, value: Tensor) -> Range:
    """All that this rank has of something that has the parameter's shape."""
    if (cut := cut_of(segment)) is None:
        return whole(name, value)
    return part(name, segment, flat(value.movedim(cut.dim, 0)), (0, value.numel()))


def whole(name: str, value: Tensor) -> Range:
    spec = Spec(tuple(value.shape), value.dtype)
    return Range(name, spec, 0, spec.length, flat(value))


def flat(value: Tensor) -> Tensor:
    dense = value.detach().to_dense().resolve_conj().resolve_neg().contiguous()
    return (torch.view_as_real(dense) if dense.is_complex() else dense).view(-1)


def _stored_tensors(state: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, value in state.items():
        if isinstance(value, Tensor) and is_only_parts(value):
            yield from ((f"{name}.{path}", tensor) for path, tensor in parts_of(value).items() if tensor.shape.numel())
        elif isinstance(value, nn.Parameter):
            yield from _inner_tensors(name, value)
        elif isinstance(value, Tensor):
            yield name, value


def _inner_tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """A tensor subclass that came after sharding, as from PEFT's merge, has no parts. It gets their names."""
    if segment_of(value) is not None or not hasattr(value, "__tensor_flatten__"):
        yield name, value
        return
    for attribute in value.__tensor_flatten__()[0]:
        yield from _inner_tensors(f"{name}.{attribute}", getattr(value, attribute))


def _keys(held: dict[tuple[Holders, int], list[str]], ranks: Ranks) -> dict[str, str]:
    """Number the names that mean different tensors on different ranks, as model-parallel shards and experts do."""
    held_first = [(holders[0] - shift, some) for (holders, shift), some in held.items() if holders[0] == ranks.rank]
    firsts: dict[str, set[int]] = {}
    for first, some in itertools.chain(*ranks.exchange(held_first)):
        for name in some:
            firsts.setdefault(name, set()).add(first)
    return {
        name: f"{name}@{sorted(firsts[name]).index(holders[0] - shift) + 1}of{len(firsts[name])}"
        for (holders, shift), some in held.items()
        for name in some
        if len(firsts.get(name, ())) > 1
    }


def _expert_buffers(module: nn.Module, model: ShardedModel) -> dict[int, Holders]:
    found: dict[int, Holders] = {}
    if not model.experts:
        return found
    for child in module.modules():
        holders = {s.unit.holders for s in map(segment_of, child.parameters()) if s is not None}
        if len(holders) == 1:
            found.update(dict.fromkeys(map(id, child.buffers()), *holders))
    return found
