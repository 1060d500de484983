"""Rewrites old and alternative spellings, so that the rest of the package knows one name for each setting."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from shardwise._deepspeed.config.findings import Findings, show
from shardwise._deepspeed.config.keys import Z
from shardwise._deepspeed.config.values import Dtype, is_auto

_STAGE3_KEYS = (
    "prefetch_bucket_size",
    "param_persistence_threshold",
    "model_persistence_threshold",
    "max_live_parameters",
    "max_reuse_distance",
    "gather_16bit_weights_on_model_save",
    "module_granularity_threshold",
    "use_all_reduce_for_fetch_params",
    "allgather_sequential",
)

# The other spelling -> the one in the table of keys.
RENAMED: Mapping[str, str] = {
    "bfloat16": "bf16",
    "bf16.check_overflow": "bf16.check_grad_overflow",
    "allgather_size": Z + "allgather_bucket_size",
    Z + "cpu_offload_use_pin_memory": Z + "offload_optimizer.pin_memory",
    "aio.thread_count": "aio.intra_op_parallelism",
    "optimizer.params.max_grad_norm": "gradient_clipping",
    Z + "stage3_gather_fp16_weights_on_model_save": Z + "gather_16bit_weights_on_model_save",
    Z + "gather_fp16_weights_on_model_save": Z + "gather_16bit_weights_on_model_save",
    **{f"{Z}stage3_{name}": Z + name for name in _STAGE3_KEYS},
}

# An old flag -> the key and the value that it stands for when true.
FLAGS: Mapping[str, tuple[str, str]] = {
    "fp32_allreduce": ("communication_data_type", "fp32"),
    Z + "cpu_offload": (Z + "offload_optimizer.device", "cpu"),
    Z + "cpu_offload_param": (Z + "offload_param.device", "cpu"),
    Z + "cpu_offload_params": (Z + "offload_param.device", "cpu"),
}


def modernise(data: dict[str, Any], findings: Findings) -> None:
    """Rewrite `data` in place."""
    if isinstance(data.get("zero_optimization"), bool):
        data["zero_optimization"] = {"stage": int(data["zero_optimization"])}
    for old, new in RENAMED.items():
        _put(data, new, _take(data, old), old, findings)
    for old, (new, value) in FLAGS.items():
        flag = _take(data, old)
        try:
            if flag is not None and not is_auto(flag) and TypeAdapter(bool).validate_python(flag):
                _put(data, new, value, old, findings)
        except ValidationError as error:
            findings.invalid(old, error)


def _take(data: dict[str, Any], path: str) -> Any:
    *sections, name = path.split(".")
    holder: Any = data
    for section in sections:
        holder = holder.get(section) if isinstance(holder, dict) else None
    return holder.pop(name, None) if isinstance(holder, dict) else None


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, str) and isinstance(second, str):
        with contextlib.suppress(ValidationError):  # A dtype has several names.
            first, second = map(TypeAdapter(Dtype).validate_python, (first, second))
    return bool(first == second)


def _put(data: dict[str, Any], path: str, value: Any, old: str, findings: Findings) -> None:
    if value is None:
        return
    *sections, name = path.split(".")
    for section in sections:
        if data.get(section) is None:
            data[section] = {}
        data = data[section]
        if not isinstance(data, dict):
            return  # Reported when the section itself is checked.
    present = data.get(name)
    if present is None or is_auto(present):
        data[name] = value
        findings.spellings[path] = findings.written(old)
    elif not _same(present, value) and not is_auto(value):
        findings.error(
            old,
            f"means {show(value)}, but {findings.written(path)} is the same setting and is {show(present)}; keep one",
        )
