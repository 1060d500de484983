"""When one model's blocks are gathered and released."""

from __future__ import annotations

import contextlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from shardwise_comm import Group, Phase
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._layout.options import Options
from shardwise_zero_partition._layout.policy import Release
from shardwise_zero_partition._params.all_gather import AllGather, AllGatherResult
from shardwise_zero_partition._params.assigned import Donors
from shardwise_zero_partition._params.block import Block, BlockState
from shardwise_zero_partition._params.classes import ParameterClasses
from shardwise_zero_partition._params.edits import Edits
from shardwise_zero_partition._params.fetch import Fetch
from shardwise_zero_partition._params.frozen import FrozenParts
from shardwise_zero_partition._params.kept_views import KeptViews
from shardwise_zero_partition._params.passes import Passes
from shardwise_zero_partition._params.reuse import Reuse
from shardwise_zero_partition._params.shard_edits import ShardEdits
from shardwise_zero_partition._params.unsettled import Unsettled
from shardwise_zero_partition._storage.unit import Segment, Unit

_VIEWED_PER_READ = 4  # The viewed copies that one read looks at, so that viewing all blocks takes linear time.


class Pinner(Protocol):
    def attach(self, module: nn.Module, blocks: Sequence[Block]) -> None:
        """Pin these blocks during the module's forward."""


@dataclass
class _AllGatherOp:
    block: Block
    all_gather: AllGather
    copy: bool
    copied: dict[Block, None]
    skips_frozen: bool = False

    @property
    def label(self) -> str:
        return f"the gather of {self.block.name}"

    def start(self) -> AllGatherResult:
        if self.copy:
            self.copied[self.block] = None
        return self.block.start_all_gather(self.all_gather, self.copy, skips_frozen=self.skips_frozen)


@dataclass
class _SpreadOp:
    segment: Segment

    @property
    def label(self) -> str:
        return f"the edit of this rank's part of {self.segment.name}"

    def start(self) -> AllGatherResult:
        with _torch_private.bookkeeping():
            self.segment.spread()
        return AllGatherResult()


@dataclass
class _CoalescedOp:
    blocks: Sequence[Block]
    all_gather: AllGather

    @property
    def label(self) -> str:
        return f"the gather of {self.blocks[0].name} and {len(self.blocks) - 1} more"

    def start(self) -> AllGatherResult:
        return self.all_gather.start_coalesced([unit for block in self.blocks for unit in block.units])


class Cache:
    """A gathered block stays while someone holds it, while it is the latest read, or as long as its policy says."""

    def __init__(self, group: Group, options: Options, classes: ParameterClasses, *, reads_ahead: bool) -> None:
        self.group = group
        self.passes = group.companion(Passes)
        self.registration = group.sequencer.register(prefetch=options.prefetch, max_live=options.max_live)
        self.all_gather = AllGather(reads_ahead=reads_ahead)
        self.blocks: list[Block] = []
        self.pinned_by_all: Counter[Block] = Counter()
        self.unsettled: Unsettled | None = None  # Set while the model is being built.
        self.adopt: Callable[[Tensor], None] | None = None  # Set while parameters may still come, go and change.
        self.pinner: Pinner | None = None  # None once the model has been sharded anew.
        self.views = KeptViews()
        self.donors = Donors()
        self.edits = Edits()
        self.shard_edits = ShardEdits()
        self.reuse = Reuse(options)
        self.is_planned = False  # Whether compiled graphs decide what is gathered.
        self.is_stepping = False  # From the step's meeting to its end.
        self._classes = classes
        self._ops: dict[tuple[Block, bool], int] = {}  # By the block, and whether a copy is wanted.
        self._coalesced_ops: dict[tuple[Block, ...], int] = {}
        self._active: dict[Block, None] = {}  # The blocks that are not SHARDED, so that no pass walks all.
        self._passing: set[Block] = set()  # Gathered without gradients, in a call that no budget has planned.
        self._frozen = FrozenParts()
        self._trained_ops: dict[Block, int] = {}  # They gather all but the frozen units.
        self._spread_ops: dict[Segment, int] = {}
        self._copied: dict[Block, None] = {}  # Those of which some rank may have a copy. All ranks have the same.
        self._copies: deque[Block] = deque()  # Those of which this rank may have one, in the order to look at them.
        self._has_only_copies = True
        self._latest: Block | None = None
        self.passes.listen(self)
        self.passes.thread.take_over()

    @property
    def constructing(self) -> bool:
        """Ranks may initialise differently meanwhile, so rank 0's edits are the ones kept."""
        return self.unsettled is not None

    @property
    def may_be_asked(self) -> bool:
        """Whether another rank could need one of the blocks gathered."""
        return len(self.pinned_by_all) < len(self.blocks)

    @property
    def has_weights(self) -> bool:
        """Whether a block is gathered that nobody has pinned."""
        return any(block.state is BlockState.GATHERED for block in self._active)

    @property
    def has_kept_weights(self) -> bool:
        return any(block.policy.release is Release.AFTER_UPDATE for block in self._active)

    def add(self, name: str, units: Sequence[Unit]) -> Block:
        """Make a block of loaded units, which is SHARDED from now on. All ranks must add in the same order."""
        block = Block(name, units, self.group, self._classes)
        for copy in (False, True):
            op = _AllGatherOp(block, self.all_gather, copy, self._copied)
            self._ops[block, copy] = self.registration.add(op, block.numel)
        op = _AllGatherOp(block, self.all_gather, False, self._copied, skips_frozen=True)
        self._trained_ops[block] = self.registration.add(op, block.numel - sum(unit.numel for unit in block.frozen))
        for unit in units:
            unit.storage.gatherer = CachedBlock(self, block)
        self.blocks.append(block)
        self.reuse.add(block)
        return block

    def hold_built(self, block: Block, buffers: dict[Unit, Tensor]) -> None:
        """Under construction: a new block is a copy with this rank's own values, until ranks `settle`."""
        assert self.unsettled is not None
        block.is_copy = True
        block.to_gathered(AllGatherResult(buffers), self.views.reuse)
        self._active[block] = None
        self._copies.appendleft(block)
        self.unsettled.note_built(block)
        if self.unsettled.is_full or self.passes.is_running:
            self.settle(sparing=self._latest)  # That may be the pattern of which the layers are copies.

    def settle(self, sparing: Block | None = None) -> None:
        """Under construction: the copies take rank 0's values, and go unless in use. Every rank must call it."""
        if self.unsettled is None:
            return
        copies = [block for block in self._gathered() if block.is_copy and block is not sparing]
        with _torch_private.bookkeeping():
            self.unsettled.settle(copies)
            for block in copies:
                if not (block.holds or block.is_viewed):
                    self._release(block)
        self._copies = deque(block for block in self._active if block.is_copy)

    def copy_op(self, block: Block) -> int:
        """The sequencer's number for the gather that a read outside a pass needs."""
        return self._ops[block, True]

    def allow_spreading(self, segments: Sequence[Segment]) -> None:
        """Let `spread` take these, which are always whole. All ranks must allow the same."""
        self._spread_ops |= {segment: self.registration.add(_SpreadOp(segment)) for segment in segments}

    def spread(self, segment: Segment) -> None:
        """Pass on an edit of this rank's part. The other ranks serve it as they serve a read."""
        self._require_training_thread(segment.name)
        phase = self.passes.phase()
        self.passes.serve = True
        self.group.sequencer.need(self._spread_ops[segment], phase)

    def allow_coalescing(self, blocks: tuple[Block, ...]) -> None:
        """Let `prefetch` gather these in one collective, if they can be. All ranks must allow the same."""
        units = [unit for block in blocks for unit in block.units]
        fits = all(unit.storage.shared is None and unit.transport is units[0].transport for unit in units)
        fits &= all(unit.storage.secondary is None for unit in units)
        if fits and blocks not in self._coalesced_ops:
            self._coalesced_ops[blocks] = self.registration.add(_CoalescedOp(blocks, self.all_gather))

    def prefetch(self, blocks: tuple[Block, ...]) -> None:
        """Start gathering those that are SHARDED, for a compiled graph. `read` waits."""
        phase = self.passes.phase()
        missing = [block for block in blocks if block.state is BlockState.SHARDED]
        if not missing:
            return
        self.passes.serve = True
        self._has_only_copies = False
        need = self.group.sequencer.need
        with _torch_private.bookkeeping(), self.passes.on_home_stream(in_order=False):
            together = None
            if len(missing) > 1 and blocks in self._coalesced_ops:
                together = need(self._coalesced_ops[blocks], phase)
            for block in missing:
                block.to_in_flight(together.only(block.units) if together else need(self._ops[block, False], phase))
                self._active[block] = None

    def read(self, block: Block) -> None:
        """Have the block's buffers here until another block is read."""
        if block not in self.pinned_by_all:
            self.passes.thread.require(block.name)
        phase = self.passes.phase()
        is_outside = phase == Phase.OUTSIDE
        if block.state is BlockState.UNSHARDED or (block is self._latest and block.is_copy == is_outside):
            block.readers.admit_current_stream()
            return
        with _torch_private.bookkeeping():
            previous = self._latest
            self._latest = None
            if self.unsettled is not None and not block.has_buffers:
                self._make_room(self.unsettled, block)
            if is_outside:
                self._release_unviewed(block)
            elif previous is not None:
                self._release_if_idle(previous)
            if not block.has_buffers:
                with self.passes.on_home_stream(in_order=False):
                    self._gather(block, phase)
            block.readers.admit_current_stream()
            self._latest = block
        if not is_outside and self.passes.training:
            self.reuse.note_use(block, is_in_backward=phase == Phase.BACKWARD)

    def fetch(self, block: Block) -> Fetch:
        """Start a gather whose buffers are the caller's own. The block's state stays as it is."""
        if block.state is BlockState.UNSHARDED:
            return Fetch(None)
        self._require_training_thread(block.name)
        phase = self.passes.phase()
        self.passes.serve = True
        with _torch_private.bookkeeping():
            return Fetch(self.group.sequencer.need(self._ops[block, True], phase))

    def pin(self, block: Block) -> None:
        """Give the parameters their values, until the matching `unpin`."""
        if block.state is BlockState.UNSHARDED:
            block.readers.admit_current_stream()
        else:
            self.read(block)
            with _torch_private.bookkeeping():
                block.to_unsharded()
        block.holds.pins += 1

    def unpin(self, block: Block) -> None:
        block.holds.pins -= 1
        if block.holds.pins:
            return
        with _torch_private.bookkeeping():
            try:
                self._keep_edits(block)
            finally:
                block.to_gathered_again()
            # A recomputed forward may skip its layer's hook, and then each child would gather the layer again.
            if block is not self._latest or self.passes.phase() != Phase.BACKWARD:
                self._release_if_idle(block)

    @contextlib.contextmanager
    def pinned_on_all_ranks(self, block: Block) -> Iterator[None]:
        self.passes.thread.require_free(block.name, in_pass=self.passes.is_running)
        self.passes.thread.take_over()
        self.pin(block)
        self.pinned_by_all[block] += 1
        try:
            yield
        finally:
            self.pinned_by_all[block] -= 1
            if not self.pinned_by_all[block]:
                del self.pinned_by_all[block]
            self.unpin(block)

    @contextlib.contextmanager
    def held_for_operator(self, block: Block) -> Iterator[None]:
        """Keep a block that was just read through one operator, which may read others."""
        block.holds.operators += 1
        try:
            yield
        finally:
            block.holds.operators -= 1
            if block is not self._latest:
                with _torch_private.bookkeeping():
                    self._release_if_idle(block)

    def release_for_graph(self, block: Block) -> None:
        block.holds.graph = False
        if (result := block.take_all_gather()) is not None:
            del self._active[block]
            with self.passes.on_home_stream(in_order=False):
                result.discard()
        with _torch_private.bookkeeping():
            self._release_if_idle(block)

    def let_go(self, block: Block) -> None:
        """Release a block that was being kept, unless it is in use."""
        self._frozen.drop(block)
        if block.state is BlockState.GATHERED and not (block.holds or block.is_copy):
            self._release(block)

    def keeps(self, block: Block) -> bool:
        """Whether a pass would find some of its weights here from an earlier one."""
        return (block.state is BlockState.GATHERED and not block.is_copy) or self._frozen.find(block) is not None

    def write_back(self, only: Block | None = None) -> None:
        """Bring every edit into the shards, and release what is not pinned."""
        self.all_gather.cancel_read_ahead()
        if not self._has_only_copies:
            self._drop_graph_holds()
        if only is None:
            self.shard_edits.note_all_released()
        if only is None or only.state is BlockState.GATHERED:
            self.settle()
        blocks = [only] if only else self.blocks
        for block in blocks:
            if only or not self.is_stepping:
                self._frozen.drop(block)
            if block.state is BlockState.UNSHARDED:
                self._keep_edits(block)
            elif block.state is BlockState.GATHERED:
                self._release(block)
            block.publish_edits()

    def publish_copies(self) -> None:
        """Bring the edits of idle copies into the shards, where another rank's pass may read them in place."""
        if not self._copies:
            return
        self._copies = deque(block for block in self._copies if block.is_copy and block.has_buffers)
        with _torch_private.bookkeeping():
            for block in self._copies:
                if block.state is BlockState.GATHERED and (block is self._latest or block.is_edited):
                    self._keep_edits(block)

    @property
    def has_edits(self) -> bool:
        """Whether `edits` would have a counted one after `write_back`."""
        with _torch_private.unintercepted():
            return bool(self.edits.counted) or any(block.is_copy and block.is_edited for block in self._active)

    def refresh_pinned(self) -> None:
        """Gather again after the shards changed. Every rank must call it after a meeting, with the same pins."""
        for block in self._active:
            for unit, buffer in block.buffers():
                if block.is_copy or unit.storage.shared is None:
                    current, work = self.all_gather.start(unit, into=torch.empty_like(buffer))
                    work.wait()
                    buffer.copy_(current)
            block.forget_rounding()

    def refresh_views(self) -> None:
        """The same for the copies that were released and are still viewed, on any rank."""
        if not self._copied:
            return
        self.views.prune()
        blocks = list(self._copied)
        is_viewed = [int(any(unit in self.views for unit in block.units)) for block in blocks]
        votes = self.group.transport.vote(is_viewed + [int(block.has_buffers) for block in blocks])
        for block, viewed, pinned in zip(blocks, votes[: len(blocks)], votes[len(blocks) :], strict=True):
            if viewed:
                self._refresh_views_of(block)
            elif not pinned:
                del self._copied[block]

    def pass_begins(self, phase: Phase) -> None:
        self._has_only_copies = False
        self.views.prune()
        self._drop_graph_holds()  # Of a pass that failed.
        self.settle()
        for block in self._gathered():
            if block.is_copy:
                self._release(block)
        if self.shard_edits.lent or self.shard_edits.has_lent_shared:
            self.group.sequencer.note_edit()
        for block in self.shard_edits.lent if phase == Phase.FORWARD else ():
            self.shard_edits.note_reached(block, was_kept=self.keeps(block))
            self.let_go(block)
        self.shard_edits.note_pass()

    def pass_ends(self, phase: Phase) -> None:
        if self._latest is not None:
            self._release_if_idle(self._latest)

    def pass_is_over(self, phase: Phase) -> None:
        self._drop_graph_holds()
        if phase != Phase.BACKWARD or not self.reuse.clock:
            return
        for block in self._gathered():
            if not self._is_worth_keeping(block, is_done=True):
                self._release(block)
        self.reuse.end_micro_batch()

    def _gathered(self) -> list[Block]:
        return [block for block in self._active if block.state is BlockState.GATHERED]

    def _drop_graph_holds(self) -> None:
        for block in [block for block in self._active if block.holds.graph or block.state is BlockState.IN_FLIGHT]:
            self.release_for_graph(block)

    def _make_room(self, unsettled: Unsettled, wanted: Block) -> None:
        if unsettled.is_full:
            self.settle()
        unsettled.check()  # A gather's tape may name any block.
        unsettled.note_gathered(wanted)

    def _gather(self, block: Block, phase: Phase) -> None:
        block.is_copy = phase == Phase.OUTSIDE
        self.passes.serve = True
        self._has_only_copies &= block.is_copy
        self.passes.thread.require_process(block.name)
        result = block.take_all_gather() or self._start_gather(block, phase)
        block.to_gathered(result, self.views.reuse)
        self.edits.note_gathered(block)
        if not (self.passes.training or self.is_planned):
            self._passing.add(block)
        elif block.policy.release is Release.AFTER_UPDATE and not (block.is_copy or self.is_planned):
            self._frozen.hold(block, result)
        self._active[block] = None
        if block.is_copy:
            self._copies.appendleft(block)

    def _start_gather(self, block: Block, phase: Phase) -> AllGatherResult:
        need: Callable[[int, Phase], AllGatherResult] = self.group.sequencer.need
        if block.is_copy:
            self._frozen.drop(block)
        if (frozen := self._frozen.find(block)) is None:
            return need(self._ops[block, block.is_copy], phase)
        return frozen if len(block.frozen) == len(block.units) else frozen.joined(need(self._trained_ops[block], phase))

    def _require_training_thread(self, name: str) -> None:
        self.passes.thread.require(name)
        self.passes.thread.require_process(name)

    def _refresh_views_of(self, block: Block) -> None:
        for unit in block.units:
            values, work = self.all_gather.start(unit)
            work.wait()
            self.views.follow(unit, values)

    def _keep_edits(self, block: Block) -> None:
        was_edited = block.keep_edits(of_first_rank=self.constructing and not block.is_copy)
        self.edits.note_kept(block, was_edited)
        if was_edited:
            self._frozen.drop(block)
            self.donors.note_edit(block)

    def _release_unviewed(self, wanted: Block) -> None:
        """Outside a pass, copies stay while someone holds a view of them, since an edit may still come through it."""
        if not self._has_only_copies:
            self._drop_graph_holds()
            for block in self._gathered():
                if not block.is_copy:
                    self._release(block)
            self._has_only_copies = all(block.is_copy for block in self._active)
        staying: dict[Block, None] = {}
        while self._copies and len(staying) < _VIEWED_PER_READ and not self.constructing:
            block = self._copies.popleft()
            if not (block.is_copy and block.has_buffers):
                continue
            if block is wanted or block.state is BlockState.UNSHARDED or block.is_viewed:
                staying[block] = None
            else:
                self._release(block)
        self._copies += staying

    def _release_if_idle(self, block: Block) -> None:
        if block is self._latest:
            self._latest = None
        if block.holds or block.state is not BlockState.GATHERED:
            return
        stays = (self.constructing or block.is_viewed) if block.is_copy else self._is_worth_keeping(block)
        if not stays:
            self._release(block)

    def _is_worth_keeping(self, block: Block, *, is_done: bool = False) -> bool:
        if block.policy.release is Release.UNLESS_REUSED:
            return self.reuse.stays(block, self._active, is_done=is_done)
        return block.policy.release is Release.AFTER_UPDATE and block not in self._passing

    def _release(self, block: Block) -> None:
        self._keep_edits(block)
        if block.is_copy:
            for unit, buffer in block.buffers():
                self.views.before_release(block.name, unit, buffer)
        block.to_sharded()
        self._passing.discard(block)
        del self._active[block]
        if block is self._latest:
            self._latest = None


class CachedBlock(NamedTuple):
    """How a unit finds its block."""

    cache: Cache
    block: Block

    @property
    def is_unsharded(self) -> bool:
        return self.block.state is BlockState.UNSHARDED

    def write_back(self) -> None:
        if self.block.frozen and self.block.policy.release is Release.AFTER_UPDATE:
            self.cache.group.sequencer.raise_flag()  # The step then has the other ranks drop theirs too.
        was_kept = self.cache.keeps(self.block)
        self.cache.write_back(self.block)
        self.cache.shard_edits.note_reached(self.block, was_kept=was_kept)
        self.cache.edits.excuse(self.block)

    def read(self, unit: Unit) -> Tensor:
        """The unit's unsharded buffer, which stays until another block is read."""
        self.cache.read(self.block)
        assert unit.storage.unsharded is not None
        return unit.storage.unsharded

    def read_for_operator(self, holds: contextlib.ExitStack) -> None:
        self.cache.read(self.block)
        holds.enter_context(self.cache.held_for_operator(self.block))


def find_block(unit: Unit) -> CachedBlock | None:
    gatherer = unit.storage.gatherer
    return gatherer if isinstance(gatherer, CachedBlock) else None


def block_of(unit: Unit) -> CachedBlock:
    """For a unit whose parameters are sharded."""
    found = find_block(unit)
    assert found is not None
    return found
