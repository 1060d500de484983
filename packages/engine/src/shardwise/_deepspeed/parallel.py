"""Read the conventions by which Megatron and DeepSpeed scripts describe model and expert parallelism."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise._core.logging import logger
from shardwise_comm import Group, Mesh, connect, use_gpu
from shardwise_zero_partition import Options

building_over: list[tuple[int, ...]] = []  # The ranks of each `zero.Init` that is open.


def use_device_rank(args: Any) -> None:
    """Take the GPU that `args.device_rank` names. None and -1 name none."""
    index = getattr(args, "device_rank", None)
    if index is None or index == -1:
        return
    if not torch.cuda.is_available():
        logger.warning("args.device_rank has no effect, because no GPU is visible.")
        return
    try:
        use_gpu(index)
    except ValueError as error:
        raise ValueError(f"args.device_rank: {error}") from None


def data_parallel_group(mpu: Any, process_group: Any = None) -> Group:
    """The ranks that hold the same weights. Every process must call this."""
    if mpu is not None:
        process_group = holders_of(mpu)
    if process_group is None:
        return connect()
    return connect().parts([dist.get_process_group_ranks(process_group)])[0]


def holders_of(mpu: Any) -> Any:
    """The process group of the ranks that hold the same weights: those of other samples, and of other parts of one."""
    if _size(mpu, "get_context_parallel_world_size") > 1:
        raise NotImplementedError(
            "mpu has context parallelism, whose ranks would train apart. Give it get_sequence_data_parallel_group() "
            "and get_sequence_parallel_world_size() in its place."
        )
    if sequence_size(mpu) == 1 and hasattr(mpu, "get_data_parallel_group"):
        return mpu.get_data_parallel_group()
    if hasattr(mpu, "get_sequence_data_parallel_group"):
        return mpu.get_sequence_data_parallel_group()
    if sequence_size(mpu) > 1:
        raise TypeError(
            "mpu splits sequences, and has no get_sequence_data_parallel_group(), so those ranks would train apart. "
            "Add it: the group of all ranks that hold the same weights."
        )
    raise TypeError("mpu has no get_data_parallel_group(). Pass Megatron's parallel state, or its like.")


def sequence_size(mpu: Any) -> int:
    """How many ranks share each sample."""
    return _size(mpu, "get_sequence_parallel_world_size")


def sample_rank(mpu: Any, group: Group) -> int:
    """Which share of the samples this rank of `group` gets."""
    size = sequence_size(mpu)
    if size == 1:
        return group.rank
    if hasattr(mpu, "get_data_parallel_group"):
        return dist.get_rank(mpu.get_data_parallel_group())
    places = sorted(map(group.ranks.index, dist.get_process_group_ranks(mpu.get_sequence_parallel_group())))
    are_neighbours = places[-1] - places[0] == size - 1
    return places[0] // size if are_neighbours else places[0]


def _size(mpu: Any, call: str) -> int:
    return int(getattr(mpu, call)() or 1) if hasattr(mpu, call) else 1


def make_mesh(group: Group, options: Options) -> Mesh:
    """The mesh of these data-parallel ranks. Every process must call this."""
    return Mesh.over(group, options.mesh_shard_size)


def expert_meshes(
    model: nn.Module, param_groups: Sequence[dict[str, Any]], mesh: Mesh, mpu: Any, consecutive: bool
) -> dict[Tensor, Mesh]:
    """For each expert parameter, the ranks that hold the same expert. Every process must call this."""
    holders = _expert_ranks(model, param_groups, mesh.data, mpu, consecutive)
    rank_lists = list(dict.fromkeys(holders.values()))
    for ranks in rank_lists:
        if not set(ranks) <= set(mesh.data.ranks):
            raise ValueError(f"Ranks {ranks} share an expert, but are not all in the data-parallel {mesh.data.ranks}.")
    if not rank_lists and mpu is None:  # With an mpu, another pipeline stage may have experts.
        return {}
    meshes = dict(zip(rank_lists, mesh.submeshes(rank_lists), strict=True))
    return {param: meshes[ranks] for param, ranks in holders.items()}


def tensor_parallel_rank(mpu: Any) -> int:
    names = ("get_tensor_model_parallel_rank", "get_slice_parallel_rank", "get_model_parallel_rank")
    return next((getattr(mpu, name)() for name in names if hasattr(mpu, name)), 0)


def tensor_parallel_group(mpu: Any, group: Group) -> Any:
    """The process group of the ranks with the other slices, or None. `group` has the data-parallel ranks."""
    if group.world_size == group.everyone.world_size:
        return None
    names = ("get_tensor_model_parallel_group", "get_slice_parallel_group", "get_model_parallel_group")
    return next((getattr(mpu, name)() for name in names if hasattr(mpu, name)), None)


def counted_elsewhere(params: Iterable[Tensor], mpu: Any, group: Group) -> set[Tensor]:
    """Parameters that another model-parallel rank holds too, and counts in the gradient norm."""
    if mpu is None:
        return set()
    first = tensor_parallel_rank(mpu) == 0
    first |= group.world_size == group.everyone.world_size  # Ulysses' mpu gives the sequence rank by that name.

    def flagged(param: Tensor, *flags: str) -> bool:
        return any(getattr(param, flag, False) for flag in flags)

    return {
        param
        for param in params
        if flagged(param, "ds_pipe_replicated", "shared")
        or not (first or flagged(param, "model_parallel", "tensor_model_parallel"))
    }


def _expert_ranks(
    model: nn.Module, param_groups: Sequence[dict[str, Any]], group: Group, mpu: Any, consecutive: bool
) -> dict[Tensor, tuple[int, ...]]:
    """What an optimizer's group says of a parameter comes before the parameter's own marks."""
    holders: dict[Tensor, tuple[int, ...]] = {}
    marked: set[int] = set()
    for settings in param_groups:
        params = _tensors(settings["params"])
        if settings.get("moe"):
            marked.update(map(id, params))
        if (given := settings.get("process_group")) is not None:
            holders |= dict.fromkeys(params, tuple(dist.get_process_group_ranks(given)))
        elif settings.get("moe") and _expert_parallel_size(settings.get("name")):
            holders |= dict.fromkeys(params, _ranks_by_name(settings["name"], group, consecutive))
    for name, param in model.named_parameters():
        if param in holders or (getattr(param, "allreduce", True) and id(param) not in marked):
            continue
        if _expert_parallel_size(getattr(param, "group_name", None)):
            holders[param] = _ranks_by_name(param.group_name, group, consecutive)  # type: ignore[attr-defined]
        elif hasattr(mpu, "get_expert_data_parallel_group"):
            holders[param] = tuple(dist.get_process_group_ranks(mpu.get_expert_data_parallel_group()))
        else:
            raise ValueError(
                f"{name} is marked as an expert, but nothing says which ranks hold it. "
                'Set its group_name to "ep_size_N", or give its optimizer group a "process_group".'
            )
    return holders


def _tensors(params: Any) -> list[Tensor]:
    return [params] if isinstance(params, Tensor) else [p for p in params if isinstance(p, Tensor)]


def _expert_parallel_size(name: object) -> int | None:
    match = re.fullmatch(r"ep_size_([1-9]\d*)", name) if isinstance(name, str) else None
    return int(match[1]) if match else None


def _ranks_by_name(name: str, group: Group, consecutive: bool) -> tuple[int, ...]:
    size = _expert_parallel_size(name) or 1
    if group.world_size % size:
        raise ValueError(f"The expert group {name} does not divide the {group.world_size} data-parallel ranks.")
    return expert_holders(size, group, consecutive)


def expert_holders(size: int, group: Group, consecutive: bool) -> tuple[int, ...]:
    """The ranks of `group` that hold this one's experts, if those are shared out over `size` ranks."""
    if consecutive:
        count = group.world_size // size
        return group.ranks[group.rank // count * count :][:count]
    return group.ranks[group.rank % size :: size]
