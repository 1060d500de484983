"""Take quantised parameters apart before units are made, and hand their parts back afterwards."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._grads.hidden import hook_even_if_frozen
from shardwise_zero_partition._params.weight_view import WeightView, weight_view
from shardwise_zero_partition._storage.parts import (
    PARTS,
    Part,
    Parts,
    Place,
    inner_places,
    is_bitsandbytes,
    is_flattenable,
    is_wrapper,
    representative,
)
from shardwise_zero_partition._storage.unit import ATTRIBUTE, segment_of


def split_model(model: nn.Module, device: torch.device, *, warns: bool) -> None:
    """Raises ValueError for a wrapper subclass that is trained and has no plain form."""
    unwrapped = []
    for path, module in model.named_modules():
        for name, param in module.named_parameters(path, recurse=False):
            if _only_casts_for_gathers(param):
                unwrapped.append(name)
            elif is_wrapper(param) and (param.requires_grad or _is_distributed(param)):
                raise ValueError(_refusal(name, param))
            split(module, param, device)
    if unwrapped and warns:
        logging.getLogger("shardwise").warning(
            "%d weights, such as %s, ask to be gathered in a narrower form (fsdp_pre_all_gather). They are gathered in "
            "their own dtype, and their layers cast them as they do in one process.",
            len(unwrapped),
            unwrapped[0],
        )


def split(module: nn.Module | None, param: Tensor, device: torch.device) -> None:
    """Give the parameter its parts, if it is of a kind that has any."""
    if _only_casts_for_gathers(param):
        ((_, place),) = inner_places(param)
        _become(param, place.get().detach())
    elif is_wrapper(param) and not _is_distributed(param):
        if param.device != device:
            _become(param, param.detach().to(device))
        places = inner_places(param) if is_flattenable(param) else ()
        parts = [part for path, place in places for part in _part(path, [place])]
        param.__dict__[PARTS] = Parts(parts or [_empty_part(device)], [])
    elif is_bitsandbytes(param):
        param.__dict__[PARTS] = _split_bitsandbytes(module, param, device)


def is_ready(param: Tensor) -> bool:
    """False for a weight that has yet to be quantised, as bitsandbytes does when it is moved, or is to be refused."""
    if is_wrapper(param):
        return not _is_distributed(param)
    return not is_bitsandbytes(param) or bool(getattr(param, "bnb_quantized", param.dtype == torch.int8))


def attach(params: Iterable[Tensor]) -> None:
    """Once the parts are in units: put each where its library looks for it."""
    for param in params:
        if (found := param.__dict__.get(PARTS)) is None:
            continue
        for part in found.parts:
            if (segment := segment_of(part.param)) is None:
                continue
            value: Tensor = part.param
            if segment.unit.policy.shards_parameters:
                value = weight_view(part.param)
                value.__dict__[ATTRIBUTE] = segment
            _fill(part.places, value)
        if found.aliases and (segment := segment_of(param)) is not None:
            if segment.unit.policy.shards_parameters:
                _fill(found.aliases, weight_view(param))
            else:
                segment.aliases.append(Tensor.detach(param))
                _fill(found.aliases, segment.aliases[-1])


def guard(model: nn.Module) -> None:
    """Once the parts are attached: keep away what would lose them, or ignore a gradient."""
    for name, param in model.named_parameters():
        if is_wrapper(param) and param.is_floating_point():  # It may be unfrozen later.
            hook = functools.partial(_refuse_gradient, _refusal(name, param))
            hook_even_if_frozen(param, unserializable_hook(hook))
    for module in model.modules():
        if any(map(is_wrapper, module.parameters(recurse=False))):
            vars(module)[_torch_private.CONVERT] = functools.partial(_convert, module)
        # An 8-bit layer of bitsandbytes assigns our view to `weight.data`, on which torch.compile crashes.
        found = [vars(param).get(PARTS) for param in module.parameters(recurse=False)]
        if any(isinstance(place.get(), WeightView) for parts in found if parts for place in parts.aliases):
            _torch_private.never_compile(type(module).forward)


def _convert(module: nn.Module, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
    params = module.named_parameters(recurse=False, remove_duplicate=False)
    spared = [name for name, param in params if _stays_in_conversion(param, fn)]
    return _torch_private.convert_all_but(module, spared, fn, *args, **kwargs)


def _stays_in_conversion(param: Tensor, convert: Callable[[Tensor], Tensor]) -> bool:
    """Torch would make a wrapper anew even where nothing changes, and so part it from its units."""
    segment = segment_of(representative(param)) if is_wrapper(param) else None
    if segment is None or segment.unit.owner is None:
        return False
    converted = convert(torch.empty(0, dtype=param.dtype, device=param.device))
    if (converted.dtype, converted.device) != (param.dtype, param.device):
        raise RuntimeError(
            f"{segment.name} is part of a weight that was sharded as {param.dtype} on {param.device}, which cannot "
            f"become {converted.dtype} on {converted.device}. Cast or move the model before sharding it."
        )
    return True


def _refuse_gradient(message: str, _: Tensor) -> None:
    raise RuntimeError(message)


def _split_bitsandbytes(module: Any, param: Any, device: torch.device) -> Parts:
    if not is_ready(param) and device.type != "meta":
        param.to(device)
    if hasattr(module, "support_avx512bf16_for_cpu"):
        # In evaluation it would repack the weight into another shape, for good, and round its scales.
        module.support_avx512bf16_for_cpu = False
    if (state := getattr(param, "quant_state", None)) is None:
        holders = [param, getattr(module, "state", None)]  # The first forward moves both tensors to the second.
        scales = _part("SCB", [Place(holder, "SCB") for holder in holders])
        return Parts(list(scales), [Place(holder, "CB") for holder in holders])
    state.to(device)
    parts = [
        *_part("quant_state.absmax", [Place(state, "absmax")]),
        *_part("quant_state.state2.absmax", [Place(getattr(state, "state2", None), "absmax")]),
        *_part("quant_state.offset", [Place(state, "offset")]),
    ]
    return Parts(parts, [])


def _part(path: str, places: list[Place]) -> Iterator[Part]:
    """The part for the tensor in these places, if there is one."""
    value = next((value for value in map(Place.get, places) if value is not None), None)
    if value is None:
        return
    if (segment := segment_of(value)) is not None:  # From an earlier sharding.
        yield Part(path, segment.param, places)
        return
    with torch.no_grad():
        param = nn.Parameter(value.clone() if isinstance(value, WeightView) else value.data, requires_grad=False)
    _fill(places, param)
    yield Part(path, param, places)


def _empty_part(device: torch.device) -> Part:
    """So that a wrapper which hides what it holds has a segment to take its place in an optimizer."""
    return Part("nothing", nn.Parameter(torch.empty(0, device=device), requires_grad=False), [])


def _fill(places: list[Place], value: Tensor) -> None:
    for place in places:
        if place.get() is not None:
            setattr(*place, value)


def _become(param: Tensor, value: Tensor) -> None:
    """The object stays, since optimizers and tied modules hold it."""
    torch.utils.swap_tensors(param, nn.Parameter(value, param.requires_grad))


def _only_casts_for_gathers(param: Tensor) -> bool:
    """Whether it is a plain weight in a wrapper that only FSDP2's gathers notice, as in torchao's float8 training."""
    if not is_flattenable(param) or not hasattr(param, "fsdp_pre_all_gather"):
        return False
    inner = [place.get() for _, place in inner_places(param)]
    is_plain = len(inner) == 1 and (inner[0].shape, inner[0].dtype) == (param.shape, param.dtype)
    return is_plain and not _torch_private.overrides_functions(type(param))


def _is_distributed(param: Tensor) -> bool:
    return hasattr(param, "device_mesh")


def _refusal(name: str, param: Tensor) -> str:
    kind = type(param).__name__
    if _is_distributed(param):
        return f"{name} is a {kind}, so something else has sharded it already. Give the model with whole parameters."
    return (
        f"{name} is a {kind}, which has no flat form that an optimizer could update. "
        "Freeze it with requires_grad_(False) and train adapters beside it, or make it a dense nn.Parameter."
    )
