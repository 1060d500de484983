"""Which ranks share a batch or a sequence, and which share out the experts."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from shardwise_comm import Group, connect


@dataclass(frozen=True, eq=False)
class Axis:
    """This rank's peers along one direction of a layout.

    Attributes:
        ranks: Their global ranks, ascending, with this one.
        rank: This rank's place among them.
        process_group: Theirs, for collectives on the device. Nothing else in Shardwise uses it.
    """

    ranks: tuple[int, ...]
    rank: int
    process_group: Any

    @property
    def size(self) -> int:
        return len(self.ranks)

    def __deepcopy__(self, memo: dict[int, Any]) -> Axis:
        return self  # The copy of a split model is split over the same ranks.

    def __reduce__(self) -> NoReturn:
        raise TypeError("A split model cannot be pickled, as this rank has only a part of it. Save a checkpoint.")


_groups: weakref.WeakKeyDictionary[Axis, Group] = weakref.WeakKeyDictionary()


def link(axis: Axis) -> None:
    """Prepare `group_of`. Every process of the job must call it."""
    (_groups[axis],) = connect().parts([axis.ranks])


def group_of(axis: Axis) -> Group:
    """For meetings on the host. Modules hold only the axis, as they must be copied."""
    return _groups[axis]


class Layout:
    """A job's ranks as batches x sequence x tensor, with consecutive ranks in a tensor group. Every rank must make one.

    Experts see the same ranks as holders x experts. torch.distributed is started if it is not running.

    Args:
        tensor: How many ranks share a batch, and split the model's linear layers.
        sequence: How many tensor groups share a batch, and split its tokens.
        experts: Over how many consecutive ranks the experts of a layer are shared out.

    Attributes:
        tensor: The ranks that hold the other slices, and have this one's tokens.
        data: Those that hold the same slices, and have other tokens. They are `sequence` x `batches`.
        sequence: Those of them that have the other tokens of this batch.
        batches: Those of them that have the same part of other batches.
        experts: Those that hold the other experts.
        expert_data: Those that hold the same experts.

    Raises:
        ValueError: A size does not fit the number of ranks, or the other size.
        RankError: The ranks give different sizes.
    """

    def __init__(self, *, tensor: int = 1, sequence: int = 1, experts: int = 1) -> None:
        everyone = connect()
        sizes = {"tensor": tensor, "sequence": sequence, "expert": experts}
        everyone.agree("parallel sizes", [f"the {kind} size {size!r}" for kind, size in sizes.items()])
        for kind, size in sizes.items():
            if type(size) is not int or size < 1 or everyone.world_size % size:
                raise ValueError(
                    f"The {kind}-parallel size is {size!r}, and the job has {everyone.world_size} rank(s). "
                    "Choose a size that divides their number."
                )
        if everyone.world_size % (tensor * sequence):
            raise ValueError(
                f"The tensor-parallel and sequence-parallel sizes need {tensor * sequence} ranks together, and the job "
                f"has {everyone.world_size}. Choose sizes whose product divides their number."
            )
        if experts > 1 and experts % tensor:
            raise ValueError(
                f"The expert-parallel size, {experts}, is no multiple of the tensor-parallel size, {tensor}. "
                "Choose one that is."
            )
        axes = everyone.companion(_Axes)
        self.tensor, self.data = axes.of_rows(tensor)
        self.sequence = axes.within(sequence * tensor, step=tensor)
        self.batches = axes.of_rows(sequence * tensor)[1]
        self.experts, self.expert_data = axes.of_rows(experts)


class _Axes:
    """Process groups are never freed, so all layouts of a job share them."""

    def __init__(self, everyone: Group) -> None:
        self._everyone = everyone
        self._made: dict[str, Axis] = {}

    def of_rows(self, length: int) -> tuple[Axis, Axis]:
        """With the ranks in rows of this length: this rank's row, and its column."""
        grid = torch.arange(self._everyone.world_size, device="cpu").view(-1, length)
        return self._axis(grid.tolist()), self._axis(grid.T.tolist())

    def within(self, length: int, *, step: int) -> Axis:
        """Every `step`-th rank of this one's row."""
        grid = torch.arange(self._everyone.world_size, device="cpu").view(-1, length // step, step)
        return self._axis(grid.mT.flatten(0, 1).tolist())

    def _axis(self, lines: list[list[int]]) -> Axis:
        key = str(lines)
        if key not in self._made:
            rank = self._everyone.rank
            mine = next(line for line in lines if rank in line)
            group, _ = dist.new_subgroups_by_enumeration(lines)
            self._made[key] = Axis(tuple(mine), mine.index(rank), group)
        return self._made[key]
