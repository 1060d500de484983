"""Say at start-up what the user may expect to be sharded or cast, and is not."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shardwise_zero_partition._layout.bucketing import Member
from shardwise_zero_partition._layout.options import Options
from shardwise_zero_partition._layout.policy import Policy
from shardwise_zero_partition._module import dtypes
from shardwise_zero_partition._params.classes import can_shard
from shardwise_zero_partition._storage.parts import is_flattenable, is_wrapper

_LARGE_BUFFER = 1 << 20  # Elements. Some quantisers keep their weights in buffers.
_NAMED = 3


class _Whole(NamedTuple):
    name: str
    nbytes: int


def report(model: nn.Module, whole: Sequence[Member], options: Options) -> None:
    """`whole` are the members of the buckets."""
    logger = logging.getLogger("shardwise")
    wrappers = {name: param for name, param in model.named_parameters() if is_wrapper(param)}
    if opaque := [_Whole(name, _held_bytes(p)) for name, p in wrappers.items() if not is_flattenable(p)]:
        logger.warning(
            "Whole on every rank, not compared among ranks and left out of checkpoints: %s. Their class, %s, has no "
            "__tensor_flatten__ that would tell which tensors it holds.",
            _describe(opaque),
            type(wrappers[opaque[0].name]).__name__,
        )
    if uncast := [
        name for name, p in wrappers.items() if p.is_floating_point() and options.dtype not in (None, p.dtype)
    ]:
        logger.warning(
            "%d quantised weights, such as %s, stand for %s, and are not cast to %s. If their layers refuse such "
            "input, cast the model before quantising it.",
            len(uncast),
            uncast[0],
            wrappers[uncast[0]].dtype,
            options.dtype,
        )
    if unmatched := dtypes.unmatched(model, options.dtype, options.keep_in_fp32):
        logger.warning(
            "%s is to stay in fp32, but no floating-point parameter or buffer has such a name.", unmatched[0]
        )
    if not Policy.of_stage(options.stage).shards_parameters:
        return
    by_reason: dict[str | None, list[_Whole]] = {}
    for reason, item in _reasons(model, whole, options):
        by_reason.setdefault(reason, []).append(item)
    for reason, items in by_reason.items():
        level = logging.INFO if reason is None else logging.WARNING
        logger.log(level, "Whole on every rank at stage 3, %s: %s.", reason or "being small", _describe(items))


def _reasons(model: nn.Module, whole: Sequence[Member], options: Options) -> Iterator[tuple[str | None, _Whole]]:
    """The reason is None for what stays whole because the options say so."""
    inside = {id(param) for param in model.parameters()}
    scripted = {id(p) for m in model.modules() if isinstance(m, torch.jit.ScriptModule) for p in m.parameters()}
    for member in whole:
        reason = None
        if member.numel <= options.resident_size or member.stays_whole:
            pass
        elif id(member.listed) in scripted:
            reason = "since TorchScript reads them where no hook can see it"
        elif id(member.listed) not in inside:
            reason = "since no module of the model holds them"
        elif not can_shard(member.param):
            reason = f"since their class, {type(member.param).__name__}, is no plain subclass of nn.Parameter"
        if member.numel:
            yield reason, _Whole(member.name, member.numel * member.dtype.itemsize)
    for name, buffer in model.named_buffers():
        if buffer.layout == torch.strided and buffer.numel() > max(_LARGE_BUFFER, options.resident_size):
            yield "since they are buffers and not frozen parameters", _Whole(name, buffer.nbytes)


def _held_bytes(wrapper: Tensor) -> int:
    held = [value.nbytes for value in vars(wrapper).values() if isinstance(value, Tensor)]
    return sum(held) or wrapper.nbytes


def _describe(items: Sequence[_Whole]) -> str:
    largest = sorted(items, key=lambda item: -item.nbytes)[:_NAMED]
    text = ", ".join(f"{item.name} ({_size(item.nbytes)})" for item in largest)
    if len(items) > _NAMED:
        text += f" and {len(items) - _NAMED} more, {_size(sum(item.nbytes for item in items))} in all"
    return text


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB" if nbytes >= 2**20 else f"{nbytes:,} bytes"
