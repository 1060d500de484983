"""Which ranks share a batch or a sequence, and which share out the experts or the layers."""

from __future__ import annotations

import abc
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from shardwise_comm import Group, connect


class Peers(abc.ABC):
    """In place of the process group of an axis whose other ranks are simulated."""

    @abc.abstractmethod
    def run(self, collective: Callable[..., object], *args: Any) -> None:
        """Stands for this call of torch.distributed."""

    @abc.abstractmethod
    def trade(self, peer: int, message: Any, *, receives: bool) -> Any:
        """Stands for the `trade` of two stages."""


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

    @classmethod
    def among(cls, lines: Sequence[Sequence[int]]) -> Axis:
        """The one of these ascending lists that has this rank. Every process must give the same, with all ranks."""
        return connect().companion(_Axes).among(lines)

    @classmethod
    def of_own(cls, ranks: Sequence[int], *, meets: bool = False) -> Axis:
        """`among`, where each process knows only its own list. With `meets`, they can meet on the host too."""
        everyone = connect()
        everyone.sequencer.meet("the creation of process groups")
        axis = cls.among(sorted(set(everyone.all_gather_object(tuple(ranks)))))
        if meets:
            link(axis)
        return axis

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def is_simulated(self) -> bool:
        return isinstance(self.process_group, Peers)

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
    """A job's ranks as pipeline x batches x sequence x tensor, tensor innermost. Every rank must make one.

    Experts see the ranks of a stage as holders x experts. torch.distributed is started if it is not running.

    Args:
        tensor: How many ranks share a batch, and split the model's linear layers.
        sequence: How many tensor groups share a batch, and split its tokens.
        experts: Over how many consecutive ranks the experts of a layer are shared out.
        pipeline: Over how many stages the layers are shared out.

    Attributes:
        tensor: The ranks that hold the other slices, and have this one's tokens.
        data: Those that hold the same slices, and have other tokens. They are `sequence` x `batches`.
        sequence: Those of them that have the other tokens of this batch.
        batches: Those of them that have the same part of other batches.
        experts: Those that hold the other experts.
        expert_data: Those that hold the same experts.
        pipeline: Those that have this one's tokens and slices, in each stage.

    Raises:
        ValueError: A size does not fit the number of ranks, or the other size.
        RankError: The ranks give different sizes.
    """

    def __init__(self, *, tensor: int = 1, sequence: int = 1, experts: int = 1, pipeline: int = 1) -> None:
        everyone = connect()
        sizes = {"tensor": tensor, "sequence": sequence, "expert": experts, "pipeline": pipeline}
        everyone.agree("parallel sizes", [f"the {kind} size {size!r}" for kind, size in sizes.items()])
        for kind, size in sizes.items():
            if type(size) is not int or size < 1 or everyone.world_size % size:
                raise ValueError(
                    f"The {kind}-parallel size is {size!r}, and the job has {everyone.world_size} rank(s). "
                    "Choose a size that divides their number."
                )
        width = everyone.world_size // pipeline
        for kinds, size in (("tensor-parallel and sequence-parallel", tensor * sequence), ("expert-parallel", experts)):
            if width % size:
                raise ValueError(
                    f"The {kinds} sizes, with {pipeline} stage(s), need {size * pipeline} ranks together, and the job "
                    f"has {everyone.world_size}. Choose sizes whose product divides their number."
                )
        if experts > 1 and experts % tensor:
            raise ValueError(
                f"The expert-parallel size, {experts}, is no multiple of the tensor-parallel size, {tensor}. "
                "Choose one that is."
            )

        def axis(size: int, step: int) -> Axis:
            grid = torch.arange(everyone.world_size, device="cpu").view(-1, size, step)
            return Axis.among(grid.mT.flatten(0, 1).tolist())

        self.tensor = axis(tensor, 1)
        self.data = axis(width // tensor, tensor)
        self.sequence = axis(sequence, tensor)
        self.batches = axis(width // (sequence * tensor), sequence * tensor)
        self.experts = axis(experts, 1)
        self.expert_data = axis(width // experts, experts)
        self.pipeline = axis(pipeline, width)


class _Axes:
    """Process groups are never freed, so all layouts of a job share them."""

    def __init__(self, everyone: Group) -> None:
        self._everyone = everyone
        self._made: dict[str, Axis] = {}

    def among(self, lines: Sequence[Sequence[int]]) -> Axis:
        key = str(sorted(map(tuple, lines)))
        if key not in self._made:
            rank = self._everyone.rank
            mine = next(line for line in lines if rank in line)
            group = self._everyone.new_model_group(lines)
            self._made[key] = Axis(tuple(mine), mine.index(rank), group)
        return self._made[key]
