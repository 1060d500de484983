"""The optimizer's `state_dict` and `load_state_dict`: torch's layout, with this rank's flat parts in it."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._core.checkpoint import optimizer_state
from shardwise._core.checkpoint.inventory import flat
from shardwise._core.model import cut_of
from shardwise._core.updater import Updater
from shardwise_offload import evict
from shardwise_zero_partition import FusedUpdate, PackedPart, Segment

_Pieces = dict[str, list[tuple[int, Tensor]]]  # For each state of one parameter: where each piece starts, and its data.


def state_dict(updater: Updater) -> dict[str, Any]:
    numbers = _numbers(updater)
    described, tensors = optimizer_state.describe(updater, numbers)
    state = described["state"]
    parts: dict[int, dict[str, int]] = {}
    for segment in optimizer_state.with_masters(updater):
        tensors.append(optimizer_state.StateTensor(segment, "master", segment.precise_part(), True))
    for segment, name, value, is_part in tensors:
        state.setdefault(numbers[segment], {})[name] = value.read() if isinstance(value, PackedPart) else value
        if is_part:
            parts.setdefault(numbers[segment], {})[name] = updater.update.span(segment, name)[0]
    saved = {
        "state": state,
        "param_groups": described["groups"],
        "kind": described["kind"],
        "parts": parts,
        "loss_scale": updater.guard.state_dict(),
    }
    if "blocks" in described:
        saved["blocks"] = described["blocks"]
    if slices := {number: found for segment, number in numbers.items() if (found := _slice_of(segment))}:
        saved["slices"] = slices
    return saved


def load_state_dict(
    updater: Updater, given: Mapping[str, Any] | Sequence[Mapping[str, Any]], states: bool, masters: bool
) -> None:
    """From this rank's state dict, from a list of all ranks' in any layout, or from a plain torch optimizer's."""
    wording = updater.wording
    dicts = [given] if isinstance(given, Mapping) else [item for item in given if item is not None]
    if not dicts or not all(isinstance(item, Mapping) and {"state", "param_groups"} <= item.keys() for item in dicts):
        raise ValueError(f"This is no optimizer's state dict. {wording.loading_other_files}")
    first = dicts[0]
    update = updater.update
    sizes = [len(group["params"]) for group in first["param_groups"]]
    if sizes != (ours := [len(group) for group in update.groups()]):
        raise ValueError(
            f"The state dict has groups of {sizes} parameters, and the optimizer of {ours}. "
            f"Use {wording.save} and {wording.load}, which match parameters by name."
        )
    if states:
        optimizer_state.check_kind(updater, first.get("kind"), first["param_groups"])
        optimizer_state.check_names(updater, {name for state in first["state"].values() for name in state} - {"master"})
        optimizer_state.check_blocks(updater, first.get("blocks", {}))
    saved_numbers = [number for group in first["param_groups"] for number in group["params"]]
    numbers = dict(zip(_numbers(updater), saved_numbers, strict=True))
    found = {segment: _collect(updater, dicts, number, segment) for segment, number in numbers.items()}
    for segment, (scalars, pieces) in found.items():
        master = pieces.pop("master", None)
        if masters and master and segment.unit.masters.are_kept:
            values = master[0][1].new_empty(segment.stop - segment.start)
            _fill(values, segment.span[0], master)
            segment.unit.masters.write(segment.start, values)
        if states:
            likes = {name: _like(segment, first, name, some[0][1].dtype) for name, some in pieces.items()}
            optimizer_state.restore_state(updater, segment, scalars, likes, functools.partial(_fill_state, pieces))
    if states:
        optimizer_state.restore_settings(updater, {"kind": first.get("kind"), "groups": first["param_groups"]}, numbers)
        if "loss_scale" in first:
            updater.guard.load_state_dict(first["loss_scale"])


def _numbers(updater: Updater) -> dict[Segment, int]:
    segments = [segment for group in updater.update.groups() for segment in group]
    return {segment: number for number, segment in enumerate(segments)}


def _slice_of(segment: Segment) -> list[int] | None:
    cut = cut_of(segment)
    return None if cut is None else [cut.dim, cut.start, cut.length]


def _collect(
    updater: Updater, dicts: Sequence[Mapping[str, Any]], number: int, segment: Segment
) -> tuple[dict[str, Any], _Pieces]:
    update = updater.update
    scalars: dict[str, Any] = {}
    pieces: _Pieces = {}
    alike = [item for item in dicts if item.get("slices", {}).get(number) == _slice_of(segment)]
    if not alike:
        raise ValueError(
            f"The state dict is of a model in which {segment.name} is split otherwise, or of another rank's slice. "
            f"Use {updater.wording.save} and {updater.wording.load}, which work across layouts."
        )
    for item in alike:
        starts = item.get("parts", {}).get(number, {})
        state = item["state"].get(number, {})
        for name, start in starts.items():
            pieces.setdefault(name, []).append((start, state[name].clone()))  # It may be the live tensor.
        rest, whole = update.split_whole(segment, {name: value for name, value in state.items() if name not in starts})
        for name, value in rest.items():
            if not (isinstance(update, FusedUpdate) and isinstance(value, Tensor) and value.ndim and name != "step"):
                scalars[name] = value
            elif len(dicts) == 1 and update.is_part(segment, name, value):  # Of a torch optimizer that stepped shards.
                pieces[name] = [(segment.span[0], value.clone())]
            else:
                raise ValueError(
                    f"The state dict's {name} for {segment.name} has the shape {tuple(value.shape)}, which is neither "
                    f"the parameter's nor that of this rank's part. "
                    f"Use {updater.wording.save} and {updater.wording.load}."
                )
        for name, value in whole.items():
            pieces[name] = [(0, flat(value.permute(segment.order) if segment.order else value).clone())]
    for name, some in pieces.items():
        block = dicts[0].get("blocks", {}).get(name, 1)
        length = math.prod(optimizer_state.whole_shape(segment, block)) * (2 if segment.param.dtype.is_complex else 1)
        reached, stop = update.span(segment, name) if update.has_flat_state or name == "master" else (0, length)
        for start, data in sorted(some, key=lambda piece: piece[0]):
            reached = max(reached, start + len(data)) if start <= reached else reached
        if reached < stop or any(start + len(data) > length for start, data in some):
            raise ValueError(
                f"The state dict does not hold this rank's part of {name} for {segment.name}. "
                f"Pass the list of all ranks' state dicts, or use {updater.wording.save} and {updater.wording.load}."
            )
    return scalars, pieces


def _like(segment: Segment, saved: Mapping[str, Any], name: str, dtype: torch.dtype) -> Tensor:
    """The whole shape and the dtype of a state tensor."""
    if "kind" not in saved and dtype == segment.unit.dtype:  # In plain PyTorch it only followed the parameter's.
        dtype = torch.promote_types(dtype, torch.float32)
    shape = optimizer_state.whole_shape(segment, saved.get("blocks", {}).get(name, 1))
    return torch.empty(shape, dtype=dtype, device="meta")


def _fill_state(pieces: _Pieces, out: Tensor, name: str, start: int) -> None:
    _fill(out, start, pieces[name])


def _fill(out: Tensor, start: int, pieces: Sequence[tuple[int, Tensor]]) -> None:
    with torch.no_grad():
        for first, data in pieces:
            low = max(start, first)
            high = min(start + len(out), first + len(data))
            if low < high:
                out[low - start : high - start].copy_(data[low - first : high - first])
    evict(out)
