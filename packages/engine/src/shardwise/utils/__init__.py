"""Read and write weights, gradients and optimizer state at any stage, under DeepSpeed's names.

A `full` call concerns the whole tensor, and every rank must make it. A `local` call concerns this rank's flat part,
which may be empty, and needs no other rank. Getters return fp32 copies, or None where there is nothing to get.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._core.logging import logger
from shardwise._core.model import ShardedModel
from shardwise._deepspeed.data import RepeatingLoader
from shardwise_zero_partition import Segment, keep_together, segment_of

__all__ = [
    "RepeatingLoader",
    "logger",
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "safe_get_local_fp32_param",
    "safe_get_local_grad",
    "safe_get_local_optimizer_state",
    "safe_set_full_fp32_param",
    "safe_set_full_grad",
    "safe_set_full_optimizer_state",
    "safe_set_local_fp32_param",
    "safe_set_local_grad",
    "safe_set_local_optimizer_state",
    "set_z3_leaf_modules",
    "unset_z3_leaf_modules",
]


def __getattr__(name: str) -> ModuleType:
    # Imported on first use, since `python -m` warns about a module that its package has already imported.
    if name not in ("logging", "zero_to_fp32"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    segment = segment_of(param)
    if segment is None:
        return None
    segment.meet("safe_get_full_fp32_param")
    return segment.assemble(segment.precise_part())


def safe_get_local_fp32_param(param: Tensor) -> Tensor | None:
    segment = segment_of(param)
    return None if segment is None else segment.precise_part()


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    segment = _known(param)
    part = segment.part_of(value)
    segment.meet("safe_set_full_fp32_param")
    segment.set_part(part)
    segment.spread()


def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    """At stages 1 and 2 every rank must call this too, since each holds a whole copy of the weights."""
    segment = _known(param)
    segment.set_part(_fitted(segment, value))
    if segment.unit.stage in (1, 2):
        segment.meet("safe_set_local_fp32_param")
        segment.spread()


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """The mean over ranks of the gradients since the last update. In fp16 it still carries the loss scale."""
    if (segment := segment_of(param)) is None or (model := segment.unit.owner) is None:
        return param.grad
    model.finish_gradients("safe_get_full_grad", step_follows=False)
    segment.meet("safe_get_full_grad")
    part = safe_get_local_grad(param)
    return segment.assemble(part) if part is not None and segment in segment.unit.with_gradient() else None


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    """What has been reduced so far: below stage 2, nothing before the accumulation boundary."""
    if (segment := segment_of(param)) is None or (model := segment.unit.owner) is None:
        return None
    if model.options.shard_size:  # Replicas are averaged last, so here every rank must call.
        model.finish_gradients("safe_get_local_grad", step_follows=False)
    gradient = segment.unit.gradient
    return None if gradient is None else _precise_copy(gradient[segment.start : segment.stop])


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    segment = _known(param)
    part, model = segment.part_of(value), _model(segment)
    model.finish_gradients("safe_set_full_grad", step_follows=False)
    model.set_gradient(segment, part)


def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    segment = _known(param)
    _model(segment).set_gradient(segment, _fitted(segment, value))


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    if (segment := segment_of(param)) is None:
        return None
    segment.meet("safe_get_full_optimizer_state")
    value, flat = _state(segment, optim_state_key)
    return None if value is None else segment.assemble(value) if flat else _precise_copy(value)


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    if (segment := segment_of(param)) is None:
        return None
    value, flat = _state(segment, optim_state_key)
    if value is not None and not flat and value.shape == param.shape:
        value = segment.part_of(value)
    return None if value is None else _precise_copy(value)


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    segment = _known(param)
    target, flat = _state_to_set(segment, optim_state_key)
    target.copy_(segment.part_of(value) if flat else value.detach())


def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    segment = _known(param)
    target, flat = _state_to_set(segment, optim_state_key)
    part = _fitted(segment, value)
    if not flat and part.numel() != target.numel():
        raise ValueError(f"Every rank holds all of this state of {segment.name}. Use safe_set_full_optimizer_state.")
    target.copy_(part if flat else segment.shaped(part))


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Before `initialize`: never split modules of these classes into several gathers. Results do not depend on it."""
    return _mark_leaves(model, leaf_module_classes, True, raise_if_not_found)


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _mark_leaves(model, leaf_module_classes, False, raise_if_not_found)


def _mark_leaves(model: nn.Module, classes: Sequence[type | str], flag: bool, must_exist: bool) -> list[nn.Module]:
    def matches(module: nn.Module) -> bool:
        kinds = type(module).__mro__
        names = [name for kind in kinds for name in (kind.__name__, f"{kind.__module__}.{kind.__name__}")]
        return any(wanted in kinds or wanted in names for wanted in classes)

    found = [module for module in model.modules() if matches(module)]
    if must_exist and not found:
        raise ValueError(f"The model has no module of the classes {list(classes)}. Check them against print(model).")
    for module in found:
        keep_together(module, flag)
    return found


def _known(param: Tensor) -> Segment:
    if (segment := segment_of(param)) is None:
        raise ValueError("This tensor is not a parameter of an engine's model. Call initialize first.")
    return segment


def _model(segment: Segment) -> ShardedModel:
    if not isinstance(model := segment.unit.owner, ShardedModel):
        raise ValueError(f"{segment.name} has no engine yet. Call initialize first.")
    return model


def _fitted(segment: Segment, value: Tensor) -> Tensor:
    if value.numel() != (size := segment.stop - segment.start):
        raise ValueError(f"This rank holds {size} elements of {segment.name}, but the value has {value.numel()}.")
    return value.detach().reshape(-1)


def _precise_copy(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


def _state(segment: Segment, key: str) -> tuple[Tensor | None, bool]:
    """The optimizer's own tensor, and whether that is this rank's flat part."""
    model = segment.unit.owner
    updater = model.updater if isinstance(model, ShardedModel) else None
    if updater is None:
        return None, False
    update = updater.update
    state: dict[str, Any] = update.state(segment)
    if not state:
        return None, False
    if state.get(key) is None:
        raise ValueError(f"The optimizer has no state '{key}' for {segment.name}. It has: {', '.join(state)}.")
    value = torch.as_tensor(state[key]).detach()
    return value, update.has_flat_state and value.shape == (segment.stop - segment.start,) and key != "step"


def _state_to_set(segment: Segment, key: str) -> tuple[Tensor, bool]:
    target, flat = _state(segment, key)
    if target is None or key == "step":
        raise ValueError(f"There is no state '{key}' of {segment.name} to set. Set per-element state, after a step.")
    return target, flat
