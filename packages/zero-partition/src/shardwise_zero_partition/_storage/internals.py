"""The parts of a unit and of a segment that only this package uses."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from shardwise_comm import Group, SharedRange
from shardwise_zero_partition._layout.bucketing import Wire
from shardwise_zero_partition._layout.mesh_info import MeshInfo
from shardwise_zero_partition._storage.codec import Codec
from shardwise_zero_partition._storage.data_views import DataViews
from shardwise_zero_partition._storage.hops import Hops
from shardwise_zero_partition._storage.secondary import SecondaryCopy
from shardwise_zero_partition._storage.stores import Allocate


@dataclass(frozen=True)
class Slot:
    """What is fixed about a segment. Sizes count flat elements."""

    index: int  # Among the segments that its unit began with.
    offset: int  # In the unsharded buffer.
    numel: int
    codec: Codec
    common_name: str
    counts_in_norm: bool

    @property
    def end(self) -> int:
        return self.offset + self.numel


class Gatherer(Protocol):
    """Gathers and releases a unit whose parameters are sharded."""

    @property
    def is_unsharded(self) -> bool:
        """Whether the parameters hold their values now."""

    def write_back(self) -> None:
        """Bring the user's edits of the gathered parameters into this rank's shard."""

    def read_for_operator(self, holds: ExitStack) -> None:
        """Gather the unit, and keep it until `holds` closes."""


class GradientHolder(Protocol):
    """Holds a unit's gradient."""

    got: bytearray  # By slot: whether the parameter has a gradient.

    def result(self) -> Tensor | None:
        """This rank's shard of the mean so far."""

    def tensors(self) -> dict[str, list[Tensor | None]]: ...

    def device_bytes(self) -> tuple[int, int]:
        """Of its own memory, and of a buffer from the pool. It is quick, and waits for nothing."""


class GradAttribute(Protocol):
    """What reading and assigning a parameter's `.grad` do."""

    def get(self, param: Tensor) -> Tensor | None: ...

    def set(self, param: Tensor, value: Tensor | None) -> None: ...


@dataclass
class Storage:
    """A unit's memory, its ranks, and what the layers above have attached to it."""

    group: Group  # All data-parallel ranks, whose sequencer orders the unit's collectives.
    mesh_info: MeshInfo
    is_sparse: bool
    first: int  # Where this rank's shard begins in the unsharded buffer.
    shard: Tensor  # `Unit.weights` without its wait, for code that runs in every pass.
    wire: Wire
    unsharded: Tensor | None = None  # Always there unless the parameters are sharded.
    shared: SharedRange | None = None  # Set if the ranks of a host see each other's shards.
    suspended_shared: SharedRange | None = None  # What `shared` was, while the weights are elsewhere for a time.
    secondary: SecondaryCopy | None = None  # Set if neighbouring ranks keep a copy of the weights between them.
    hops: Hops | None = None  # Set if a quantised gradient is summed within each host first.
    state_store: Allocate | None = None  # Set if masters and optimizer state are offloaded.
    gradient_follows_state: bool = True  # Whether the reduced gradient is then offloaded too.
    generation: int = 0  # Counts updates.
    loans: int = 0  # Counts the uses of `Unit.weights`. Whoever changes the shard, or hands it on, must use that.
    gatherer: Gatherer | None = None
    gradient: GradientHolder | None = None
    grad_attribute: GradAttribute | None = None
    data_views: DataViews = field(default_factory=DataViews)
