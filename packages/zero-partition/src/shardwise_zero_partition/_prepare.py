"""Check a model, and bring everything but its parameters into place."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from shardwise_comm import Group

from . import _torch_private
from ._layout import Member, Options
from ._placement import Placement
from ._unit import find_segment

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Their fp32 running statistics cannot be combined with 16-bit weights, but both in fp32 accept 16-bit input.
_FULL_PRECISION = (nn.modules.batchnorm._NormBase,)


def members_of(
    model: nn.Module, extra: Iterable[Tensor], options: Options, placement_of: Callable[[Tensor], Placement]
) -> list[Member]:
    """Every parameter once, with the dtype that it will have."""
    tables = [m for m in model.modules() if options.sparse_embeddings and isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    sparse = {id(p) for table in tables for p in table.parameters(recurse=False) if p.ndim == 2}
    exempt = {id(p) for module in model.modules() if keeps_precision(module) for p in module.parameters(recurse=False)}
    named: dict[int, tuple[str, nn.Parameter]] = {id(p): (name, p) for name, p in model.named_parameters()}
    for index, tensor in enumerate(extra):
        named.setdefault(id(tensor), (f"the optimizer's parameter {index}", tensor))  # type: ignore[arg-type]
    members = [
        member(name, p, None if key in exempt else options.dtype, placement_of(p), key in sparse)
        for key, (name, p) in named.items()
    ]
    _refuse_aliases(members)
    _refuse_views(model, members)
    return members


def keeps_precision(module: nn.Module) -> bool:
    return isinstance(module, _FULL_PRECISION) and getattr(module.running_mean, "dtype", None) == torch.float32


def member(
    name: str, param: nn.Parameter, dtype: torch.dtype | None, placement: Placement, sparse: bool = False
) -> Member:
    if isinstance(param, nn.UninitializedParameter):
        raise ValueError(f"{name} belongs to a lazy module and has no shape yet. Run one forward pass first.")
    if param.layout != torch.strided or type(param).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise ValueError(
            f"{name} is a {type(param).__name__} with layout {param.layout}, which has no flat form to shard. "
            "Make it a dense nn.Parameter, or a buffer if it is not trained."
        )
    previous = find_segment(param)
    if previous and previous.unit.stage == 3 and previous.unit._placement.peers is not placement.peers:
        raise ValueError(
            f"{name} was sharded over ranks {list(previous.unit._placement.peers.ranks)}, and now belongs to ranks "
            f"{list(placement.peers.ranks)}. Give zero.Init the same mpu, and build experts outside it."
        )
    dtype = dtype if dtype is not None and param.dtype in _CASTABLE else param.dtype
    return Member(name, param, dtype, placement, sparse)


def describe(model: nn.Module, members: Sequence[Member]) -> list[str]:
    """What must be alike on all ranks."""
    lines = [
        f"{m.common_name} {tuple(m.param.shape)} {m.dtype}{'' if m.param.requires_grad else ' frozen'}" for m in members
    ]
    numbered = any(m.common_name != m.name for m in members)
    buffers = [(re.sub(r"\d+", "N", name) if numbered else name, buffer) for name, buffer in model.named_buffers()]
    return lines + [f"buffer {name} {tuple(buffer.shape)} {buffer.dtype}" for name, buffer in buffers]


def place_buffers(model: nn.Module, group: Group, placement_of: Callable[[Tensor], Placement]) -> None:
    """Move the buffers to the device and give them the first rank's values. All ranks must have met."""
    holders: dict[int, Group] = {}
    for module in model.modules():  # An expert's buffers belong to the ranks that hold its parameters.
        peers = {placement_of(p).peers for p in module.parameters()}
        if len(peers) == 1 and group not in peers:
            holders.update(dict.fromkeys(map(id, module.buffers()), *peers))
    for buffer in model.buffers():
        buffer.data = buffer.data.to(group.device)
        if buffer.layout == torch.strided:
            flat = buffer.detach().clone(memory_format=torch.contiguous_format).view(-1)
            holders.get(id(buffer), group).transport.broadcast(flat, 0)
            buffer.data = torch.empty_like(buffer).copy_(flat.view(buffer.shape))


def refuse_divergence(model: nn.Module, group: Group) -> None:
    for name, module in model.named_modules() if group.world > 1 else ():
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
            if item.numel and item.param.requires_grad and find_segment(item.param) is None:
                by_storage.setdefault(_torch_private.storage_id(item.param), []).append(item)
        for path, module in model.named_modules():
            # Hooks such as spectral_norm's make their view afresh for each call.
            kept = {} if _torch_private.has_pre_hooks(module) else vars(module)
            for name, value in (*module.named_buffers(recurse=False), *kept.items()):
                for item in by_storage.get(_torch_private.storage_id(value), ()) if type(value) is Tensor else ():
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
            if item.numel and not param.is_meta and find_segment(param) is None:
                spans.append((str(param.device), param.data_ptr(), index))
    spans.sort()
    for (device, start, first), (next_device, next_start, second) in itertools.pairwise(spans):
        a, b = members[first], members[second]
        dense = a.param.stride() == torch.empty_like(a.param, device="meta").stride()
        overlap = next_start == start or (dense and next_start < start + a.param.nbytes)
        if device == next_device and overlap and (a.param.requires_grad or b.param.requires_grad):
            raise ValueError(
                f"{a.name} and {b.name} are different parameters over the same memory. "
                "To tie them, assign the parameter itself (b.weight = a.weight). To untie them, clone one."
            )
