"""The roles of the ranks in a job: which split one copy of the parameters, and which hold further copies."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import torch
from torch.distributed.device_mesh import DeviceMesh

from shardwise_comm import _torch_private
from shardwise_comm._mesh.axes import read_axes
from shardwise_comm._mesh.group import Group
from shardwise_comm._mesh.world import connect

# Data-parallel ranks, with one row for each copy of the parameters.
_Grid = list[list[int]]


class Mesh:
    """This rank's groups along the named axes of a job. Every process of the job must make its mesh at the same time.

    Args:
        device_mesh: It is read as FSDP2 reads it: one axis is sharded over, and two are (replicate, shard). Names come
            before positions: "dp_shard" or "dp" is sharded over, "dp_replicate" holds copies, and any axis beside
            them is a model axis. It may be a slice, such as `mesh["dp"]`. Its process groups are not used.

    Attributes:
        data: All data-parallel ranks. They average gradients, and their sequencer orders the collectives.
        shard: Those of them that split one copy of the parameters. It is `data` if there is one copy.
        replicate: Those that hold the same shard as this rank, or None if there is one copy.
        model_axes: The names of the axes along which ranks hold different parts of the model.

    Raises:
        TypeError: `device_mesh` is no DeviceMesh.
        ValueError: Its axes are ambiguous, it lacks this rank, or its device type is not this rank's.
    """

    data: Group
    shard: Group
    replicate: Group | None
    model_axes: tuple[str, ...] = ()

    def __init__(self, device_mesh: DeviceMesh) -> None:
        if not isinstance(device_mesh, DeviceMesh):
            raise TypeError(
                f"A mesh must be a torch DeviceMesh, not {type(device_mesh).__name__}. "
                "Make one with torch.distributed.device_mesh.init_device_mesh."
            )
        everyone = connect()
        if device_mesh.device_type != everyone.device.type:
            raise ValueError(
                f"The mesh is of '{device_mesh.device_type}' devices, but this rank trains on {everyone.device}. "
                f"Make it with the device type '{everyone.device.type}'."
            )
        axes = read_axes(device_mesh.mesh, device_mesh.mesh_dim_names, everyone.rank)
        grid = axes.data_ranks
        data, *others = everyone.parts([list(itertools.chain(*grid)), *_row_and_column(grid, everyone.rank)])
        self._set_groups(data, others, shard_size=len(grid[0]) if others else 0)
        self.model_axes = axes.model_axes
        self.device_mesh = device_mesh

    @classmethod
    def over(cls, group: Group | None = None, shard_size: int = 0) -> Mesh:
        """A mesh whose data-parallel ranks are a group.

        Args:
            group: By default, all ranks.
            shard_size: How many consecutive members split one copy. 0, or the group's size or more, means all. Unless
                it is 0, every process of the job must call this. With 0 nothing is communicated.

        Raises:
            ValueError: `shard_size` is negative, or does not divide the group.
        """
        if shard_size < 0:
            raise ValueError(f"A sharding group cannot have {shard_size} ranks. Give a positive size, or 0 for all.")
        data = group or connect()
        others = []
        if shard_size:
            others = data.parts(_row_and_column(_cut(data.ranks, shard_size), data.ranks[data.rank]))
        return cls._from_groups(data, others, shard_size)

    @property
    def everyone(self) -> Group:
        """All ranks of the job, those along model axes included."""
        return self.data.everyone

    @property
    def device(self) -> torch.device:
        """This rank's device."""
        return self.data.device

    @functools.cached_property
    def device_mesh(self) -> DeviceMesh:
        """The DeviceMesh that was given, or else one of `data`, with the axes "dp_replicate" (if any) and "dp_shard".

        The latter only describes the ranks. It has no process groups, so asking for it communicates nothing.
        """
        ranks = torch.tensor(self.data.ranks, device="cpu")
        names: tuple[str, ...] = ("dp_shard",)
        if self.replicate is not None:
            ranks = ranks.view(-1, self.shard.world_size)
            names = ("dp_replicate", "dp_shard")
        return _torch_private.mesh_without_groups(self.device.type, ranks, names, self.data.ranks[self.data.rank])

    def submeshes(self, rank_lists: Sequence[Sequence[int]]) -> list[Mesh]:
        """Meshes for parameters that only some data-parallel ranks hold, such as experts.

        Every process of the job must call this, if only with an empty list.

        Args:
            rank_lists: Lists of global ranks, each of which includes this rank.

        Returns:
            A mesh for each list, with this one's shard size. The same ranks give the same groups, and within a call
            the same mesh. The ranks of `data` give this mesh.

        Raises:
            ValueError: The shard size does not divide a list.
            RankError: A rank does not ask for a list in which others put it.
        """
        rank = self.data.ranks[self.data.rank]
        keys = [tuple(sorted(ranks)) for ranks in rank_lists]
        requests: dict[tuple[int, ...], list[Sequence[int]]] = {}
        for ranks in keys:
            if rank not in ranks:
                raise ValueError(f"Rank {rank} asks for a mesh of the ranks {list(ranks)}. Ask only for its own.")
            if ranks != self.data.ranks:
                requests[ranks] = [ranks, *_row_and_column(_cut(ranks, self._shard_size), rank)]
        groups = iter(self.data.parts(list(itertools.chain(*requests.values()))))
        meshes = {self.data.ranks: self}
        for ranks, request in requests.items():
            data, *others = itertools.islice(groups, len(request))
            meshes[ranks] = self._from_groups(data, others, self._shard_size)
            meshes[ranks].model_axes = self.model_axes
        return [meshes[ranks] for ranks in keys]

    @classmethod
    def _from_groups(cls, data: Group, others: Sequence[Group], shard_size: int) -> Mesh:
        mesh = super().__new__(cls)
        mesh._set_groups(data, others, shard_size)
        return mesh

    def _set_groups(self, data: Group, others: Sequence[Group], shard_size: int) -> None:
        """`others` are the groups of this rank's row and column, or none if there is one copy."""
        self.data = data
        self.shard = others[0] if others else data
        self.replicate = others[1] if others else None
        self._shard_size = shard_size


def _cut(ranks: Sequence[int], shard_size: int) -> _Grid:
    if not 0 < shard_size < len(ranks):
        return [list(ranks)]
    if len(ranks) % shard_size:
        raise ValueError(f"{len(ranks)} ranks cannot be cut into sharding groups of {shard_size}. Choose a divisor.")
    return [list(ranks[start : start + shard_size]) for start in range(0, len(ranks), shard_size)]


def _row_and_column(grid: _Grid, rank: int) -> list[list[int]]:
    """The ranks that split this rank's copy and those that hold its shard. Nothing if there is one copy."""
    if len(grid) == 1:
        return []
    row = next(row for row in grid if rank in row)
    column = row.index(rank)
    return [row, [other[column] for other in grid]]
