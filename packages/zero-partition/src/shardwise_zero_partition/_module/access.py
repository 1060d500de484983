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
from shardwise_zero_partition._params.unsettled import batch_limit
from shardwise_zero_partition._storage.parts import with_parts
from shardwise_zero_partition._storage.unit import Segment, segment_of

_LABEL = "GatheredParameters or gathered()"  # The engine's name for this call, and ours.
_NAMED = 3  # Parameters, in a message.
_run: _Run | None = None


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
    if not segments or (source is None and not blocks_of(segment.param for segment in segments)):
        yield
        return
    if _run is not None and _run.takes(segments, source):
        with _in_run(None):  # A block inside this one must leave the batch open.
            yield
        return
    with _gathered(segments, source), contextlib.nullcontext() if _run is None else _in_run(None):
        yield


@contextlib.contextmanager
def gathering_in_batches(params: Iterable[Tensor], source: int) -> Iterator[None]:
    """Around a walk that enters `gathered` with this `source` for one module after another. Every rank must enter.

    Those blocks then share their votes, so an edit may reach the other ranks as late as the end of this one. Meanwhile
    no rank may wait for another in a collective of its own, if that one could read a weight outside those blocks.

    Args:
        params: In the order that is expected. Those of a model that is already being trained are left out.
        source: As in `gathered`.

    Raises:
        RankError: Ranks entered different blocks.
    """
    segments = [each for each in map(segment_of, with_parts(params)) if each is not None and each.unit.owner is None]
    if not segments:
        yield
        return
    with contextlib.ExitStack() as stack, _in_run(run := _Run(segments, source, stack)):
        yield
    segments[0].unit.storage.group.sequencer.meet(f"the end of a walk with {_LABEL}", run.asked)


class _Run:
    """A batch is what was asked for, and what follows it. It grows only while at least half of it gets used."""

    def __init__(self, segments: list[Segment], source: int, stack: contextlib.ExitStack) -> None:
        self.asked: list[list[int]] = []
        self._segments = segments
        self._places = {segment: place for place, segment in enumerate(segments)}
        self._source = source
        self._stack = stack
        self._limit = batch_limit(sum(segment.unit.storage.shard.nbytes for segment in segments))
        self._batch: set[Segment] = set()
        self._used: set[Segment] = set()

    def takes(self, segments: list[Segment], source: int | None) -> bool:
        """Whether they are held now. If not, nothing is."""
        if source != self._source or not all(segment in self._places for segment in segments):
            self._close()
            return False
        self.asked.append([segment.serial for segment in segments])
        if not self._batch.issuperset(segments):
            room = min(self._limit, max(batch_limit(0), 2 * _nbytes(self._used))) - _nbytes(segments)
            self._close()
            batch = set(segments)
            after = 1 + max(map(self._places.__getitem__, segments))
            for segment in self._segments[after:] + self._segments[:after]:  # A walk need not start at the top.
                if segment not in batch and segment_of(segment.param) is segment:
                    if (room := room - _nbytes([segment])) < 0:
                        break
                    batch.add(segment)
            self._stack.enter_context(_gathered(sorted(batch, key=lambda segment: segment.serial), source))
            self._batch = batch
        self._used.update(segments)
        return True

    def _close(self) -> None:
        self._batch, self._used = set(), set()
        self._stack.close()


@contextlib.contextmanager
def _in_run(run: _Run | None) -> Iterator[None]:
    global _run  # noqa: PLW0603
    outer, _run = _run, run
    try:
        yield
    finally:
        _run = outer


def _nbytes(segments: Iterable[Segment]) -> int:
    return sum(segment.slot.numel * segment.unit.dtype.itemsize for segment in segments)


@contextlib.contextmanager
def _gathered(segments: list[Segment], source: int | None) -> Iterator[None]:
    blocks = blocks_of(segment.param for segment in segments)
    group = segments[0].unit.storage.group
    if source is not None and not 0 <= source < group.world_size:
        raise ValueError(f"Rank {source} cannot be the one that edits: the ranks are 0 to {group.world_size - 1}.")
    label = f"{_LABEL} of {_describe(segments)}"
    detail = ([segment.serial for segment in segments], source)
    with contextlib.ExitStack() as stack:
        for cache in dict.fromkeys(cache for cache, _ in blocks):
            cache.settle()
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
    """Not in a pass, whose gathers belong on its tape."""
    cache, block = cached
    cache.passes.thread.require_free(block.name, in_pass=cache.passes.is_running)
    cache.passes.thread.require_process(block.name)
    cache.passes.thread.take_over()
    return cache.group is group and cache.passes.phase() == Phase.OUTSIDE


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
