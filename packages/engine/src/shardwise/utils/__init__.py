"""DeepSpeed's helpers for scripts. The `safe_*` calls reach weights, gradients and optimizer state at any stage."""

import importlib
from types import ModuleType

from shardwise._core.logging import logger
from shardwise._deepspeed.data import RepeatingLoader
from shardwise._deepspeed.leaf_modules import set_z3_leaf_modules, unset_z3_leaf_modules
from shardwise._deepspeed.tensor_access import (
    safe_get_full_fp32_param,
    safe_get_full_grad,
    safe_get_full_optimizer_state,
    safe_get_local_fp32_param,
    safe_get_local_grad,
    safe_get_local_optimizer_state,
    safe_set_full_fp32_param,
    safe_set_full_grad,
    safe_set_full_optimizer_state,
    safe_set_local_fp32_param,
    safe_set_local_grad,
    safe_set_local_optimizer_state,
)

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
    if name not in ("logging", "timer", "zero_to_fp32"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
