"""How a model is split over ranks, and the real split of a copy that has no values."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._planner.errors import Refused
from shardwise_comm import Mesh
from shardwise_comm.simulation import SimulatedGroup
from shardwise_parallel import SequenceSplit, Split, cuts_of, plan_split
from shardwise_parallel.simulation import SimulatedLayout, plan_stages


class Sizes(NamedTuple):
    """As `Layout` takes them."""

    tensor: int = 1
    sequence: int = 1
    experts: int = 1
    pipeline: int = 1

    @property
    def is_split(self) -> bool:
        return max(self) > 1

    @property
    def ranks_per_batch(self) -> int:
        """How many ranks work on the same samples."""
        return self.tensor * self.sequence * self.pipeline

    def __str__(self) -> str:
        return " x ".join(f"{axis} {size}" for axis, size in self._asdict().items() if size > 1) or "no split"


@dataclass(frozen=True)
class Splitting:
    """The options are those of `plan_split`."""

    sizes: Sizes = Sizes()  # noqa: RUF009
    head: bool = False
    embedding: bool = False
    partition: Any = "best"


class SimulatedSplit:
    """Checks a model, as `initialize` would, and changes nothing yet. Use it inside the group's `as_job`.

    Raises:
        Refused: The model cannot be split so.
    """

    def __init__(self, model: nn.Module, splitting: Splitting, group: SimulatedGroup) -> None:
        self._model = model
        self._group = group
        with _refusals():
            self.layout = layout = SimulatedLayout(group, **splitting.sizes._asdict())
            self._sequence = SequenceSplit(model, layout.sequence) if layout.sequence.size > 1 else None
            self._split: Split | None = None
            if splitting.sizes.is_split:
                options = {"head": splitting.head, "embedding": splitting.embedding}
                self._split = plan_split(model, layout, partition=splitting.partition, **options)

    def cut(self, optimizer: Optimizer | None = None) -> None:
        """Before a trainer gets the model."""
        if self._split is not None:
            self._split.apply(optimizer)

    def split_tokens(self) -> None:
        """After that."""
        if self._sequence is not None:
            self._sequence.apply()

    def meshes(self, shard_size: int) -> tuple[Mesh, dict[Tensor, Mesh]]:
        """That of the ranks which hold the same weights, and those of the experts."""
        with _refusals():
            mesh = Mesh.over(self._group.parts([self.layout.data.ranks])[0], shard_size)
            experts = [param for param, cut in cuts_of(self._model).items() if cut.is_expert]
            if not experts:
                return mesh, {}
            return mesh, dict.fromkeys(experts, mesh.submeshes([self.layout.expert_data.ranks])[0])


def layers_by_stage(model: nn.Module, splitting: Splitting) -> list[tuple[int, int]]:
    """For each stage of a pipeline, how many layers it has, and how many parameters those have before any cut."""
    with _refusals():
        placement = plan_stages(model, splitting.sizes.pipeline, splitting.partition)
    counts = [count_parameters(model.get_submodule(name)) for name in placement.layers]
    return [(stop - start, sum(counts[start:stop])) for start, stop in itertools.pairwise(placement.bounds)]


def count_parameters(module: nn.Module) -> int:
    return sum(param.shape.numel() for param in module.parameters())


@contextlib.contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Refused(str(error)) from None
