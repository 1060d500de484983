"""Reach into sharded parameters."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from shardwise_comm import Group, Phase
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._params.cache import CachedBlock
from shardwise_zero_partition._params.classes import restore_class
from shardwise_zero_partition._params.module_hooks import blocks_of
from shardwise_zero_partition._storage.parts import with_parts
from shardwise_zero_partition._storage.unit import Segment, segment_of

_LABEL = "GatheredParameters or gathered()"  # The engine's name for this call, and ours.
_NAMED = 3  # Parameters, in a message.


@contextlib.contextmanager
def gathered(params: Iterable[Tensor], source: int | None = None) -> Iterator[None]:
    """Hold these parameters whole inside the block.

    Every rank must enter, unless there is no `source` and the parameters are whole anyway.

    Args:
        params: In any order, which may differ among ranks. Tensors that are not sharded may be among them.
        source: The data-parallel rank whose edits reach all. Without it, all ranks must edit alike.

    Raises:
        ValueError: There is no such rank.
        RankError: Ranks gave different arguments.
    """
    found = {segment for segment in map(segment_of, with_parts(params)) if segment is not None}
    segments = sorted(found, key=lambda segment: segment.serial)
    blocks = blocks_of(segment.param for segment in segments)
    if not blocks and (source is None or not segments):
        yield
        return
    group = segments[0].unit.storage.group
    if source is not None and not 0 <= source < group.world_size:
        raise ValueError(f"Rank {source} cannot be the one that edits: the ranks are 0 to {group.world_size - 1}.")
    label = f"{_LABEL} of {_describe(segments)}"
    detail = ([segment.serial for segment in segments], source)
    with contextlib.ExitStack() as stack:
        gathers = [cache.copy_op(block) for cache, block in blocks if block not in cache.pinned_by_all]
        # Where it can, the meeting stands for all the gathers' votes.
        later = blocks if all(_may_meet_first(cached, group) for cached in blocks) else []
        for cache, block in () if later else blocks:
            stack.enter_context(cache.pinned_on_all_ranks(block))
        # A declared edit may well assign, and so gets the exact weights even within a pass.
        rounded = [each for each in blocks if source is not None and each.is_unsharded and each.block.is_rounded]
        (any_later,) = group.sequencer.meet(label, (*detail, len(rounded)), ballot=lambda: [len(later)])
        with group.sequencer.agreed_on(gathers if any_later else ()):
            for cache, block in later:
                stack.enter_context(cache.pinned_on_all_ranks(block))
        with _torch_private.bookkeeping():
            for cache, block in rounded:
                cache.write_back(block)
                block.to_exact(cache.all_gather)
        for segment in segments if source is not None else ():
            if not segment.unit.policy.shards_parameters:  # Or the editor's masters could differ from their copies.
                segment.unit.masters.expect_edit()
        yield
        # Also without a source: other ranks may need this one for what they do inside.
        group.sequencer.meet(f"the end of {label}", detail)
        if source is not None:
            with _torch_private.bookkeeping():
                for segment in segments:
                    _broadcast(segment, group.ranks[source])


@contextlib.contextmanager
def showing(param: Tensor, values: Tensor) -> Iterator[None]:
    """Inside the block a parameter is a plain one that holds `values`, of any shape. Then it is as it was.

    A sharded one must be `gathered` meanwhile, and the model must not run.
    """
    kind = type(param)
    restore_class(param)
    own = param.data
    try:
        _replace_data(param, values)
        yield
    finally:
        _replace_data(param, own)
        param.__class__ = kind


def _may_meet_first(cached: CachedBlock, group: Group) -> bool:
    """Not in a pass, whose gathers belong on its tape, nor under construction, where a release is a meeting."""
    cache, block = cached
    cache.passes.thread.require_free(block.name, in_pass=cache.passes.is_running)
    cache.passes.thread.require_process(block.name)
    cache.passes.thread.take_over()
    return cache.group is group and not cache.constructing and cache.passes.phase() == Phase.OUTSIDE


def _replace_data(param: Tensor, values: Tensor) -> None:
    param.data = torch.empty(0, dtype=torch.complex128, device="cpu")  # Autograd then forgets the old shape.
    param.data = values


def _describe(segments: list[Segment]) -> str:
    """Names alone may be equal: in a model that is being built, each is known only by its own module."""
    names = [f"{segment.slot.common_name} (number {segment.serial})" for segment in segments[:_NAMED]]
    if len(segments) > _NAMED:
        names.append(f"{len(segments) - _NAMED} more")
    return ", ".join(names)


def _broadcast(segment: Segment, editor: int) -> None:
    values = segment.param.data
    # On the device, since the parameter may have been moved off it for a time.
    flat = values.to(segment.unit.device, memory_format=torch.contiguous_format, copy=True).view(-1)
    holders = segment.unit.storage.mesh_info.holders
    # Experts that the editor does not hold follow their own first rank.
    origin = holders.ranks.index(editor) if editor in holders.ranks else 0
    holders.transport.broadcast(flat, origin)
    if holders.rank != origin:
        values.copy_(flat.view(values.shape))
    else:  # So that all ranks count it as edited.
        torch.autograd.graph.increment_version(values)
