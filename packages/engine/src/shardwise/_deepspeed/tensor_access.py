"""Read and write weights, gradients and optimizer state at any stage, under DeepSpeed's names.

A `full` call concerns the whole tensor, and every rank must make it. A `local` call concerns this rank's flat part,
which may be empty, and needs no other rank. Getters return fp32 copies, or None where there is nothing to get.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from shardwise._core.model import ShardedModel
from shardwise._deepspeed.model import EngineModel
from shardwise_zero_partition import PackedPart, Segment, segment_of

_PACKED = "A fragment of 8-bit optimizer state is a copy. To change the state, use safe_set_local_optimizer_state."


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    """The whole weight, from its fp32 master if it has one. Every rank must call it.

    Args:
        param: A parameter of an engine's model.

    Returns:
        An fp32 tensor, or None for a parameter that is not sharded.
    """
    segment = segment_of(param)
    if segment is None:
        return None
    _apply_edits(segment)
    segment.meet("safe_get_full_fp32_param")
    return segment.assemble(segment.precise_part())


def safe_get_local_fp32_param(param: Tensor) -> Tensor | None:
    """This rank's part of the weight, from its fp32 master if it has one.

    Args:
        param: A parameter of an engine's model.

    Returns:
        A flat fp32 tensor, or None for a parameter that is not sharded.
    """
    segment = segment_of(param)
    if segment is None:
        return None
    _apply_edits(segment)
    return segment.precise_part()


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    """Set the weight and its fp32 master. Every rank must call it.

    Args:
        param: A parameter of an engine's model.
        value: It has the parameter's shape, and is the same on every rank.

    Raises:
        ValueError: The parameter is no engine's, or the value has another size.
    """
    segment = _require_segment(param)
    part = segment.part_of(value)
    _apply_edits(segment)
    segment.meet("safe_set_full_fp32_param")
    _set_part(segment, part)
    segment.spread()


def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    """Set this rank's part of the weight and of its fp32 master.

    At stages 1 and 2 every rank must call it, since each holds a whole copy of the weights.

    Args:
        param: A parameter of an engine's model.
        value: It has as many elements as this rank's part.

    Raises:
        ValueError: The parameter is no engine's, or the value has another size.
    """
    segment = _require_segment(param)
    _apply_edits(segment)
    _set_part(segment, _as_local_part(segment, value))
    if segment.unit.policy.gathers_after_update:
        segment.meet("safe_set_local_fp32_param")
        segment.spread()


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """The mean over ranks of the gradients since the last update. Every rank must call it.

    Args:
        param: A parameter of an engine's model.

    Returns:
        An fp32 tensor, which in fp16 still carries the loss scale, or None if there is no gradient.
    """
    if (segment := segment_of(param)) is None or (model := segment.unit.owner) is None:
        return param.grad
    model.finish_gradients("safe_get_full_grad", step_follows=False)
    segment.meet("safe_get_full_grad")
    part = safe_get_local_grad(param)
    return segment.assemble(part) if part is not None and segment in segment.unit.with_gradient() else None


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    """This rank's part of what has been reduced so far. Below stage 2 nothing is, before the accumulation boundary.

    Args:
        param: A parameter of an engine's model.

    Returns:
        A flat fp32 tensor, or None.
    """
    if (segment := segment_of(param)) is None or (model := segment.unit.owner) is None:
        return None
    if model.options.shard_size:  # Replicas are averaged last, so here every rank must call.
        model.finish_gradients("safe_get_local_grad", step_follows=False)
    gradient = segment.unit.gradient
    return None if gradient is None else precise_copy(gradient[segment.start : segment.stop])


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    """Replace the gradient, between backward and the step. Every rank must call it.

    Args:
        param: A parameter of an engine's model.
        value: It has the parameter's shape, and is the same on every rank.

    Raises:
        ValueError: The parameter is no engine's, or the value has another size.
        RuntimeError: It has no gradient now.
    """
    segment = _require_segment(param)
    part = segment.part_of(value)
    model = _require_model(segment)
    model.finish_gradients("safe_set_full_grad", step_follows=False)
    model.set_gradient(segment, part)


def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    """Replace this rank's part of the reduced gradient, between backward and the step.

    Args:
        param: A parameter of an engine's model.
        value: It has as many elements as this rank's part.

    Raises:
        ValueError: The parameter is no engine's, or the value has another size.
        RuntimeError: It has no gradient now.
    """
    segment = _require_segment(param)
    _require_model(segment).set_gradient(segment, _as_local_part(segment, value))


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    """One of the optimizer's states for the whole parameter. Every rank must call it.

    Args:
        param: A parameter of an engine's model.
        optim_state_key: The state's name in the optimizer, such as "exp_avg".

    Returns:
        An fp32 tensor, or None if the optimizer has no state for it.

    Raises:
        ValueError: The optimizer has state for it, but none of this name.
    """
    if (segment := segment_of(param)) is None:
        return None
    segment.meet("safe_get_full_optimizer_state")
    value, flat = _state(segment, optim_state_key)
    if value is None:
        return None
    return segment.assemble(precise_copy(value)) if flat else precise_copy(value)


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    """This rank's part of one of the optimizer's states.

    Args:
        param: A parameter of an engine's model.
        optim_state_key: The state's name in the optimizer, such as "exp_avg".

    Returns:
        A flat fp32 tensor, or None if the optimizer has no state for it.

    Raises:
        ValueError: The optimizer has state for it, but none of this name.
    """
    if (segment := segment_of(param)) is None:
        return None
    value, flat = _state(segment, optim_state_key)
    if isinstance(value, Tensor) and not flat and value.shape == param.shape:
        value = segment.part_of(value)
    return None if value is None else precise_copy(value)


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    """Set one of the optimizer's per-element states. Every rank must call it.

    Args:
        param: A parameter of an engine's model.
        value: It has the parameter's shape, and is the same on every rank.
        optim_state_key: The state's name in the optimizer, such as "exp_avg".

    Raises:
        ValueError: The parameter is no engine's, or has no such state yet, or the value has another size.
    """
    segment = _require_segment(param)
    target, flat = _state_to_set(segment, optim_state_key)
    target.copy_(segment.part_of(value) if flat else value.detach())


def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    """Set this rank's part of one of the optimizer's per-element states.

    Args:
        param: A parameter of an engine's model.
        value: It has as many elements as this rank's part.
        optim_state_key: The state's name in the optimizer, such as "exp_avg".

    Raises:
        ValueError: The parameter is no engine's, or has no such state yet, or the value has another size.
    """
    segment = _require_segment(param)
    target, flat = _state_to_set(segment, optim_state_key)
    part = _as_local_part(segment, value)
    if not flat and part.numel() != target.shape.numel():
        raise ValueError(f"Every rank holds all of this state of {segment.name}. Use safe_set_full_optimizer_state.")
    target.copy_(part if flat else segment.shaped(part))


def state_parts(segment: Segment) -> dict[str, Tensor]:
    """This rank's part of each state that has a value for each element, flat and live."""
    updater = _require_model(segment).updater
    state = {} if updater is None else updater.update.state(segment)
    parts = {}
    for key in (key for key, value in state.items() if isinstance(value, Tensor | PackedPart) and key != "step"):
        value, flat = _state_to_set(segment, key)
        if isinstance(value, PackedPart):
            warnings.warn(_PACKED, stacklevel=3)
            parts[key] = value.read()
        elif flat:
            parts[key] = value
        elif value.shape == segment.param.shape:
            parts[key] = segment.part_of(value)
    return parts


def state_device(param: Tensor, key: str | None) -> torch.device:
    """Where the fp32 master is, or one of the optimizer's states."""
    segment = _require_segment(param)
    if key is not None:
        return _state_to_set(segment, key)[0].device
    unit = segment.unit
    masters = unit.tensors()["masters"]
    if masters:
        return masters[0].device
    return torch.device("cpu") if unit.state_is_offloaded else unit.weights.device


def _apply_edits(segment: Segment) -> None:
    if isinstance(model := segment.unit.owner, EngineModel):
        model.masters.apply_edits()


def _set_part(segment: Segment, part: Tensor) -> None:
    segment.set_part(part)
    if isinstance(model := segment.unit.owner, EngineModel):
        model.masters.follow(segment)


def _require_segment(param: Tensor) -> Segment:
    if (segment := segment_of(param)) is None:
        raise ValueError("This tensor is not a parameter of an engine's model. Call initialize first.")
    return segment


def _require_model(segment: Segment) -> ShardedModel:
    if not isinstance(model := segment.unit.owner, ShardedModel):
        raise ValueError(f"{segment.name} has no engine yet. Call initialize first.")
    return model


def _as_local_part(segment: Segment, value: Tensor) -> Tensor:
    if value.numel() != (size := segment.stop - segment.start):
        raise ValueError(f"This rank holds {size} elements of {segment.name}, but the value has {value.numel()}.")
    return value.detach().reshape(-1)


def precise_copy(tensor: Tensor | PackedPart) -> Tensor:
    if isinstance(tensor, PackedPart):
        return tensor.read()
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


def _state(segment: Segment, key: str) -> tuple[Tensor | PackedPart | None, bool]:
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
    if update.blocks:
        state = update.saved_state(segment)
        if update.blocks.get(key, 1) > 1 or isinstance(state[key], dict):
            raise ValueError(f"The '{key}' of {segment.name} is kept in blocks. Use optimizer.state[param]['{key}'].")
    value = state[key] if isinstance(state[key], PackedPart) else torch.as_tensor(state[key]).detach()
    return value, update.is_part(segment, key, value)


def _state_to_set(segment: Segment, key: str) -> tuple[Tensor | PackedPart, bool]:
    target, flat = _state(segment, key)
    if target is None or key == "step":
        raise ValueError(f"{segment.name} has no per-element state '{key}'. State is made by the first step.")
    return target, flat
