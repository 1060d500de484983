"""Check a model, and bring everything but its parameters into place."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from shardwise_comm import Group, Mesh
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._layout.bucketing import BlockPlan, Member, without_numbers
from shardwise_zero_partition._layout.mesh_info import MeshInfo
from shardwise_zero_partition._layout.options import Options
from shardwise_zero_partition._module import dtypes, wire_formats
from shardwise_zero_partition._storage.codec import has_codec
from shardwise_zero_partition._storage.parts import PARTS, is_wrapper
from shardwise_zero_partition._storage.unit import segment_of


def checked_mesh(mesh: Mesh | None, options: Options) -> Mesh:
    """The given mesh, or else one of all ranks."""
    shard_size = options.mesh_shard_size
    if mesh is None:
        mesh = Mesh.over(None, shard_size)
    if shard_size and mesh.shard.world_size != min(shard_size, mesh.data.world_size):
        raise ValueError(
            f"shard_size is {shard_size}, but the mesh shards over {mesh.shard.world_size} ranks. Give only the mesh."
        )
    size, ranks = options.mesh_secondary_size, mesh.everyone.world_size
    if 0 < size < mesh.data.world_size and ranks % size:
        raise ValueError(f"{ranks} ranks cannot be cut into groups of {size} for secondary copies. Choose a divisor.")
    return mesh


def members_of(
    model: nn.Module,
    extra: Iterable[Tensor],
    options: Options,
    mesh_info_of: Callable[[Tensor], MeshInfo],
    uncounted: Iterable[Tensor] = (),
) -> list[Member]:
    """Every parameter, and every part of a quantised one, once and with the dtype that it will have."""
    tables = [m for m in model.modules() if options.sparse_embeddings and isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    sparse = {id(p) for table in tables for p in table.parameters(recurse=False) if p.ndim == 2}
    kept = dtypes.kept_in_fp32(model, options.dtype, options.keep_in_fp32)
    exceptions = dict.fromkeys(map(id, kept), torch.float32)
    for module in model.modules():
        for param in module.parameters(recurse=False):
            if (needed := dtypes.needed_by(module, param)) is not None:
                exceptions[id(param)] = needed
    uncounted_ids = set(map(id, uncounted))
    named: dict[int, tuple[str, nn.Parameter]] = {id(p): (name, p) for name, p in model.named_parameters()}
    for index, tensor in enumerate(extra):
        named.setdefault(id(tensor), (f"the optimizer's parameter {index}", tensor))  # type: ignore[arg-type]
    members = []
    for key, (name, param) in named.items():
        traits = {"alignment": options.alignment, "sparse": key in sparse, "counts_in_norm": key not in uncounted_ids}
        for checked in members_for(name, param, exceptions.get(key, options.dtype), mesh_info_of(param)):
            members.append(dataclasses.replace(checked, **traits))  # type: ignore[arg-type]
    _refuse_aliases(members)
    _refuse_views(model, members)
    return wire_formats.assign(members, options)


def members_for(name: str, param: nn.Parameter, dtype: torch.dtype | None, mesh_info: MeshInfo) -> list[Member]:
    """The parameter and its parts. Raises ValueError for one that cannot go into a unit."""
    found = param.__dict__.get(PARTS)
    members = [] if found and is_wrapper(param) else [_member(name, param, dtype, mesh_info)]
    for part in found.parts if found else ():
        checked = _member(f"{name}.{part.path}", part.param, None, mesh_info)
        # A single number is read with `item()`, also by `state_dict()`, which must not communicate.
        members.append(dataclasses.replace(checked, part_of=param, stays_whole=not part.param.ndim))
    return members


def _member(name: str, param: nn.Parameter, dtype: torch.dtype | None, mesh_info: MeshInfo) -> Member:
    if isinstance(param, nn.UninitializedParameter):
        raise ValueError(f"{name} belongs to a lazy module and has no shape yet. Run one forward pass first.")
    if not has_codec(param):
        raise ValueError(
            f"{name} is a {type(param).__name__} with layout {param.layout}, which has no flat form to shard. "
            "Make it a dense nn.Parameter, or a buffer if it is not trained."
        )
    previous = segment_of(param)
    if previous and previous.unit.policy.shards_parameters and previous.unit.holders != mesh_info.holders.ranks:
        raise ValueError(
            f"{name} was sharded over ranks {list(previous.unit.holders)}, and now belongs to ranks "
            f"{list(mesh_info.holders.ranks)}. Build the model on the ranks that train it (data_parallel_group or "
            "mpu of shardwise.zero.Init, group of sharded_construction), and build experts outside that block."
        )
    if dtype is None or not dtypes.is_castable(param):
        dtype = param.dtype
    return Member(name, param, dtype, mesh_info)


def describe(model: nn.Module, options: Options, members: Sequence[Member], plans: Sequence[BlockPlan]) -> list[str]:
    """What must be alike on all ranks."""
    lines = [f"{key}={value}" for key, value in dataclasses.asdict(options).items()]
    for item in members:
        frozen = "" if item.param.requires_grad else " frozen"
        lines.append(f"{item.common_name} {tuple(item.param.shape)} {item.dtype}{frozen}")
    has_numbered_experts = any(item.common_name != item.name for item in members)
    for name, buffer in model.named_buffers():
        if has_numbered_experts:
            name = without_numbers(name)
        lines.append(f"buffer {name} {tuple(buffer.shape)} {buffer.dtype}")
    return lines + [f"a block from {plan.units[0][0].common_name}" for plan in plans]


def place_buffers(model: nn.Module, group: Group, mesh_info_of: Callable[[Tensor], MeshInfo]) -> None:
    """Move the buffers to the device, with the first rank's values. Every rank must call it, after a meeting."""
    holders: dict[int, Group] = {}
    for module in model.modules():  # An expert's buffers belong to the ranks that hold its parameters.
        peers = {mesh_info_of(p).holders for p in module.parameters()}
        if len(peers) == 1 and group not in peers:
            holders.update(dict.fromkeys(map(id, module.buffers()), *peers))
    for buffer in model.buffers():
        buffer.data = buffer.data.to(group.device)
        if buffer.layout == torch.strided:
            flat = buffer.detach().clone(memory_format=torch.contiguous_format).view(-1)
            holders.get(id(buffer), group).transport.broadcast(flat, 0)
            buffer.data = torch.empty_like(buffer).copy_(flat.view(buffer.shape))


def refuse_divergence(model: nn.Module, group: Group) -> None:
    if group.world_size == 1:
        return
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise ValueError(
                f"{name or 'The model'} has max_norm, so each rank would rescale other rows of its weight. "
                "Remove it, and after each step call weight.data.renorm_(2, 0, max_norm) on every rank."
            )


def _refuse_views(model: nn.Module, members: Sequence[Member]) -> None:
    """A view that a module keeps would go on showing the memory that the parameter is about to leave."""
    with _torch_private.unintercepted():
        by_storage: dict[int | None, list[Member]] = {}
        for item in members:
            if item.numel and item.param.requires_grad and segment_of(item.param) is None:
                by_storage.setdefault(_torch_private.storage_id(item.param), []).append(item)
        for path, module in model.named_modules():
            # Hooks such as spectral_norm's make their view afresh for each call.
            kept = {} if _torch_private.has_pre_hooks(module) else vars(module)
            for name, value in (*module.named_buffers(recurse=False), *kept.items()):
                if type(value) is not Tensor:
                    continue
                for item in by_storage.get(_torch_private.storage_id(value), ()):
                    if 0 <= value.data_ptr() - item.param.data_ptr() < item.param.nbytes:
                        place = f"{path}.{name}".lstrip(".")
                        raise ValueError(
                            f"{place} is a view of {item.name}, and would not follow it into the shards. "
                            "Take the view in forward, or clone it if it is meant to stay as it is."
                        )


def _refuse_aliases(members: Sequence[Member]) -> None:
    """Two parameter objects over one memory would be trained apart."""
    spans = []
    with _torch_private.unintercepted():
        for index, item in enumerate(members):
            param = item.param
            if item.numel and not param.is_meta and segment_of(param) is None:
                spans.append((str(param.device), param.data_ptr(), index))
    spans.sort()
    for (device, start, first), (next_device, next_start, second) in itertools.pairwise(spans):
        a = members[first]
        b = members[second]
        dense = a.param.stride() == torch.empty_like(a.param, device="meta").stride()
        overlap = next_start == start or (dense and next_start < start + a.param.nbytes)
        if device == next_device and overlap and (a.param.requires_grad or b.param.requires_grad):
            raise ValueError(
                f"{a.name} and {b.name} are different parameters over the same memory. "
                "To tie them, assign the parameter itself (b.weight = a.weight). To untie them, clone one."
            )
