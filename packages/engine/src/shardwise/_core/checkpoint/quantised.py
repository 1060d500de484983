"""Load a quantised weight whole or not at all, since codes mean nothing with other scales or in another dtype."""

from __future__ import annotations

import json
from collections.abc import Callable

import torch

from shardwise._core.checkpoint.inventory import weight_name
from shardwise._core.checkpoint.plan import LoadPlan
from shardwise_checkpoint import CheckpointError
from shardwise_zero_partition import Segment, parts_of

_OFFSET = ".quant_state.offset"  # Of bitsandbytes' nested scales.
_DESCRIPTION = ".quant_state.bitsandbytes__"


def plan_quantised(plan: LoadPlan, not_strict: str, warn: Callable[[str], None]) -> None:
    """Take the weights that cannot be loaded whole out of the plan. A strict load raises CheckpointError for them."""
    inventory = plan.inventory
    weights: dict[str, list[Segment]] = {}
    described: dict[str, list[str]] = {}
    for segment, keys in inventory.keys.items():
        if name := inventory.quantised_weight(keys[0]):
            weights.setdefault(name, []).append(segment)
    for key in inventory.buffers:
        if name := inventory.quantised_weight(key):
            described.setdefault(name, []).append(key)
        elif _DESCRIPTION in key:
            _require_same_text(plan, key)

    saved = {key for keys in plan.source.every("quantised") for key in keys}
    unfit = {s.name: [s] for s, key in plan.stored_keys.items() if key in saved and not inventory.quantised_weight(key)}
    for name, segments in weights.items():
        if any(inventory.keys[segment][0] in plan.left_out for segment in segments):
            _leave_out(plan, segments)  # Earlier releases saved the scales even so.
        elif _fits(plan, segments, described.get(name, [])):
            _plan_offset(plan, segments, described.get(name, []))
        elif segments[0] in plan.stored_keys:
            unfit[name] = segments
        else:  # Its codes are missing, like any weight that was not saved.
            for segment in segments:
                plan.stored_keys.pop(segment, None)
    if not unfit:
        return
    cause = f"{len(unfit)} weights, such as {next(iter(unfit))}, are not quantised as in {plan.checkpoint.path}."
    cure = "Build the model with the quantiser's settings that it was saved with"
    if plan.options.strict:
        raise CheckpointError(f"{cause} {cure}, or pass {not_strict} to load all else.")
    warn(f"{cause} They keep their values. {cure} to load them too.")
    for segments in unfit.values():
        _leave_out(plan, segments)


def _require_same_text(plan: LoadPlan, key: str) -> None:
    """For a weight that has no parts. Its settings and its offset are out of our reach, so they must be right."""
    stored = plan.source.stored([key])
    if stored and plan.checkpoint.tensor(weight_name(stored)).tolist() != plan.inventory.buffers[key].value.tolist():
        raise CheckpointError(
            f"{key.partition(_DESCRIPTION)[0]} has other scales or settings than in {plan.checkpoint.path}, and cannot "
            "take those, since it was replaced after sharding or is a parametrization. Load into a newly built model, "
            "with the base weights and the quantiser's settings that it was saved with."
        )


def _fits(plan: LoadPlan, segments: list[Segment], described: list[str]) -> bool:
    for segment in segments:
        if (key := plan.stored_keys.get(segment)) is None:
            if not plan.inventory.keys[segment][0].startswith("extra/"):
                return False
            continue
        spec = plan.checkpoint.tensors[weight_name(key)]
        param = segment.param
        is_scale = not parts_of(param) and _is_wide(param.dtype) and _is_wide(spec.dtype)
        if spec.shape != tuple(param.shape) or (spec.dtype != param.dtype and not is_scale):
            return False
    return all(plan.source.stored([key]) for key in described)


def _is_wide(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _plan_offset(plan: LoadPlan, segments: list[Segment], described: list[str]) -> None:
    """DeepSpeed's checkpoints, and our earlier ones, have it only in the JSON text that describes the weight."""
    offset = next((s for s in segments if s.name.endswith(_OFFSET) and s not in plan.stored_keys), None)
    key = plan.source.stored(key for key in described if _DESCRIPTION in key)
    if offset is not None and key is not None:
        value = json.loads(bytes(plan.checkpoint.tensor(weight_name(key)).tolist()))["nested_offset"]
        plan.writes.append(lambda: offset.unit.weights[offset.start : offset.stop].fill_(value))


def _leave_out(plan: LoadPlan, segments: list[Segment]) -> None:
    for segment in segments:
        plan.stored_keys.pop(segment, None)
        plan.left_out.update(plan.inventory.keys[segment])
