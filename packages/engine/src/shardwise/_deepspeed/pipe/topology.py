"""Ranks on a grid with named axes, and this rank's process groups along them."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch.distributed as dist

from shardwise._core.distributed import start_distributed
from shardwise_parallel import Axis


class ProcessTopology:
    """Numbers the points of a grid, with the last axis changing fastest.

    Args:
        axes: Their names.
        dims: Their lengths.
    """

    def __init__(self, axes: Sequence[str], dims: Sequence[int]) -> None:
        if len(axes) != len(dims) or not all(isinstance(dim, int) and dim > 0 for dim in dims):
            raise ValueError(f"The axes {list(axes)} need one positive whole length each, and have {list(dims)}.")
        self.axes = axes
        self.dims = dims
        self.ProcessCoord: Any = collections.namedtuple("ProcessCoord", axes)  # type: ignore[misc]
        self._points: list[Any] = list(itertools.starmap(self.ProcessCoord, itertools.product(*map(range, dims))))
        self.mapping = {point: rank for rank, point in enumerate(self._points)}

    def __str__(self) -> str:
        return str(self.mapping)

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessTopology, (self.axes, self.dims)

    def world_size(self) -> int:
        return len(self._points)

    def get_axis_names(self) -> Sequence[str]:
        return self.axes

    def get_dim(self, axis: str) -> int:
        """0 for an axis that there is not."""
        return dict(zip(self.axes, self.dims, strict=True)).get(axis, 0)

    def get_coord(self, rank: int) -> Any:
        """A named tuple."""
        if not 0 <= rank < len(self._points):
            raise ValueError(f"The topology has {len(self._points)} rank(s), and so no rank {rank}.")
        return self._points[rank]

    def get_rank(self, **coord_kwargs: int) -> int:
        """The rank at a point. `filter_match` takes a part of one."""
        ranks = self.filter_match(**coord_kwargs) if coord_kwargs.keys() == set(self.axes) else []
        if not ranks:
            raise ValueError(f"{coord_kwargs} is no point of the axes {list(self.axes)}. Use filter_match for a slice.")
        return ranks[0]

    def filter_match(self, **filter_kwargs: int) -> list[int]:
        """The ranks that have these coordinates."""
        wanted = filter_kwargs.items()
        return [rank for point, rank in self.mapping.items() if all(getattr(point, k) == v for k, v in wanted)]

    def get_axis_list(self, axis: str, idx: int) -> list[int]:
        return self.filter_match(**{axis: idx})

    def get_axis_comm_lists(self, axis: str) -> list[list[int]]:
        """The lists of ranks that differ only along an axis."""
        return _lines(self, [axis]) if axis in self.axes else []

    def get_rank_repr(
        self, rank: int, omit_axes: Collection[str] = ("data", "pipe"), inner_sep: str = "_", outer_sep: str = "-"
    ) -> str:
        """Such as "model_01"."""
        places = zip(self.axes, self.get_coord(rank), strict=True)
        return outer_sep.join(f"{axis}{inner_sep}{place:02d}" for axis, place in places if axis not in omit_axes)


class PipeDataParallelTopology(ProcessTopology):
    """The ranks of a stage are consecutive."""

    def __init__(self, num_pp: int, num_dp: int) -> None:
        super().__init__(["pipe", "data"], [num_pp, num_dp])


class PipeModelDataParallelTopology(ProcessTopology):
    """The ranks of a stage are consecutive, and so are those that the script's own layers split a tensor over."""

    def __init__(self, num_pp: int, num_mp: int, num_dp: int) -> None:
        super().__init__(["pipe", "data", "model"], [num_pp, num_dp, num_mp])


class PipelineParallelGrid:
    """The mpu of a topology. Every rank must make one. A "slice" is a place along the axis "model".

    Args:
        topology: By default the prime factors of the number of ranks go to stages and to data in turn.
        process_group: It must have all ranks.

    Raises:
        ValueError: The topology does not fit the job, or has other axes than "pipe", "data" and "model".
    """

    def __init__(self, topology: ProcessTopology | None = None, process_group: Any = None) -> None:
        start_distributed()
        self.global_rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        self._topo = topology = topology or _even_topology(self.world_size)
        if {topology.world_size(), dist.get_world_size(process_group)} != {self.world_size}:
            raise ValueError(
                f"The topology, and its process group, must have all {self.world_size} rank(s) of the job."
            )
        if others := [name for name in topology.axes if name not in _AXES and topology.get_dim(name) > 1]:
            raise ValueError(f"The ranks along the axis {others[0]!r} would train apart. Use only the axes {_AXES}.")
        self.pipeline_axis, data, tensor = (Axis.among(_lines(topology, [name])) for name in _AXES)
        self._data = data
        self._tensor = tensor
        self._model = Axis.among(_lines(topology, ["pipe", "model"]))
        self.stage_id = self.pipeline_axis.rank
        self.pipe_parallel_size = self.pipeline_axis.size
        self.pp_group = list(self.pipeline_axis.ranks)
        self.is_first_stage = self.stage_id == 0
        self.is_last_stage = self.stage_id == self.pipe_parallel_size - 1
        self.data_parallel_id = data.rank
        self.data_parallel_size = data.size
        self.dp_group = list(data.ranks)
        self.model_parallel_size = self.slice_parallel_size = tensor.size
        self.slice_group = list(tensor.ranks)

    def topology(self) -> ProcessTopology:
        return self._topo

    def stage_to_global(self, stage_id: int, **kwargs: int) -> int:
        """The rank in that stage which has this one's other coordinates, or those that are given."""
        own = dict(zip(self._topo.axes, self._topo.get_coord(self.global_rank), strict=True))
        return self._topo.get_rank(**own | kwargs | {"pipe": stage_id})

    def get_global_rank(self) -> int:
        return self.global_rank

    def get_pipe_parallel_rank(self) -> int:
        return self.stage_id

    def get_pipe_parallel_world_size(self) -> int:
        return self.pipe_parallel_size

    def get_pipe_parallel_group(self) -> Any:
        return self.pipeline_axis.process_group

    def get_data_parallel_rank(self) -> int:
        return self._data.rank

    def get_data_parallel_world_size(self) -> int:
        return self._data.size

    def get_data_parallel_group(self) -> Any:
        return self._data.process_group

    def get_data_parallel_group_ranks(self) -> list[int]:
        return self.dp_group

    def get_model_parallel_rank(self) -> int:
        """Among all ranks that hold one copy of the model: its stages and their slices."""
        return self._model.rank

    def get_model_parallel_world_size(self) -> int:
        return self._model.size

    def get_model_parallel_group(self) -> Any:
        return self._model.process_group

    def get_slice_parallel_rank(self) -> int:
        return self._tensor.rank

    def get_slice_parallel_world_size(self) -> int:
        return self._tensor.size

    def get_slice_parallel_group(self) -> Any:
        return self._tensor.process_group

    get_stage_id = get_pipeline_model_parallel_rank = get_pipe_parallel_rank
    get_pipeline_model_parallel_world_size = get_pipe_parallel_world_size
    get_data_parallel_id = get_data_parallel_rank
    get_tensor_model_parallel_rank = get_slice_parallel_rank
    get_tensor_model_parallel_world_size = get_slice_parallel_world_size
    get_tensor_model_parallel_group = get_slice_parallel_group


_AXES = ("pipe", "data", "model")


def _lines(topology: ProcessTopology, along: Collection[str]) -> list[list[int]]:
    lines: dict[tuple[int, ...], list[int]] = {}
    for point, rank in topology.mapping.items():
        others = tuple(place for axis, place in zip(topology.axes, point, strict=True) if axis not in along)
        lines.setdefault(others, []).append(rank)
    return list(lines.values())


def _even_topology(ranks: int) -> ProcessTopology:
    sizes = [1, 1]
    for turn in itertools.count():
        if ranks == 1:
            break
        factor = next(each for each in range(2, ranks + 1) if ranks % each == 0)
        sizes[turn % 2] *= factor
        ranks //= factor
    return PipeDataParallelTopology(*sizes)
