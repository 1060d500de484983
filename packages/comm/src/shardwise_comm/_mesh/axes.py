"""What the axes of a user's DeviceMesh mean. Nothing here communicates."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_REPLICATE = ("dp_replicate", "replicate", "ddp")
_SHARD = ("dp_shard", "dp", "dp_shard_cp", "fsdp", "shard")
# Their ranks hold different parts of the model. They are never taken for a data axis by their position.
_MODEL = ("tp", "pp", "mp", "etp", "tensor", "pipeline", "pipe", "model")
# The ranks along these hold the same dense parameters and see different tokens, so they must average gradients.
_SAME_PARAMETERS = ("cp", "sp", "ep")
_CURE = 'Name the axis to shard over "dp_shard", and one that holds copies "dp_replicate". Either may have size 1.'


@dataclass(frozen=True)
class Axes:
    data_ranks: list[list[int]]  # This rank's data-parallel ranks, with one row for each copy of the parameters.
    model_axes: tuple[str, ...]


def read_axes(ranks: Tensor, names: Sequence[str] | None, rank: int) -> Axes:
    """`ranks` and `names` are a DeviceMesh's, and `rank` is this process's. Raises ValueError, with the cure."""
    if not (ranks == rank).any():
        raise ValueError(f"Rank {rank} is not in the mesh {ranks.tolist()}. Give every rank a mesh that includes it.")
    replicate, shard = _data_dims(ranks.shape, names or ())
    model = [dim for dim in range(ranks.ndim) if dim not in replicate + shard]
    copies = math.prod(ranks.shape[dim] for dim in replicate)
    shard_size = math.prod(ranks.shape[dim] for dim in shard)
    grids = ranks.permute(*model, *replicate, *shard).reshape(-1, copies, shard_size)
    # A group numbers its members in ascending order. Ranks that must hold the same range, or read the same samples,
    # get the same number only if all rows sort alike.
    if not (_sort_alike(grids.flatten(0, 1)) and _sort_alike(grids.flatten(1))):
        raise ValueError(
            f"The rows or columns of the mesh {ranks.tolist()} order their ranks differently. "
            "Have ranks ascend along every axis, as init_device_mesh does."
        )
    mine = next(grid for grid in grids if (grid == rank).any())
    return Axes(mine.tolist(), tuple(names[dim] for dim in model) if names else ())


def _data_dims(shape: Sequence[int], names: Sequence[str]) -> tuple[list[int], list[int]]:
    """The dimension that holds copies and the one to shard over. Each list has at most one."""
    for name, size in zip(names, shape, strict=False):
        if name.lower() in _SAME_PARAMETERS and size > 1:
            raise ValueError(
                f'The ranks along the mesh axis "{name}" hold the same parameters, so it is no model axis. '
                'If they are to average gradients, pass a mesh in which they are part of "dp_shard".'
            )
    replicate = [dim for dim, name in enumerate(names) if name.lower() in _REPLICATE]
    shard = [dim for dim, name in enumerate(names) if name.lower() in _SHARD]
    if len(replicate) > 1 or len(shard) > 1:
        raise ValueError(f"Two of the mesh axes {tuple(names)} mean the same. {_CURE}")
    if replicate or shard:
        for dim, name in enumerate(names):
            if dim not in replicate + shard and shape[dim] > 1 and not _is_model_axis(name):
                raise ValueError(
                    f'The name of the mesh axis "{name}" does not say whether its ranks average gradients. If they do, '
                    'name it "dp_replicate" or "dp_shard". If they hold different parts of the model, name it "tp", '
                    '"pp" or "model", or pass a slice of the mesh without it.'
                )
        return replicate, shard
    if len(shape) > 2 or any(map(_is_model_axis, names)):
        axes = f"axes {tuple(names)}" if names else f"{len(shape)} unnamed axes"
        raise ValueError(f"The mesh has {axes}, which does not say where data is parallel. {_CURE}")
    if len(shape) == 1:
        return [], [0]
    return [0], [1]


def _is_model_axis(name: str) -> bool:
    return name.lower().removesuffix("_parallel") in _MODEL


def _sort_alike(rows: Tensor) -> bool:
    order = rows.argsort(dim=1)
    return torch.equal(order, order[:1].expand_as(order))
