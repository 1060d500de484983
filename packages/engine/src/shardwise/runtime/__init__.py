"""Names that scripts import from under `deepspeed.runtime`."""

import importlib
from types import ModuleType

from shardwise.runtime import base_optimizer, lr_schedules, zero

__all__ = ["base_optimizer", "lr_schedules", "zero"]


def __getattr__(name: str) -> ModuleType:
    # Imported on first use, since the engine itself imports this package.
    if name != "engine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
