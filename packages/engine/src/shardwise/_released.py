"""The paths under which earlier releases pickled classes that have moved since."""

from __future__ import annotations

import sys
from types import ModuleType

from shardwise import accelerator
from shardwise._deepspeed import data, engine, labels, offload_calls, optimizer, optimizers, schedules
from shardwise._deepspeed.accelerator import _Cpu, _Cuda
from shardwise._deepspeed.config import findings, models
from shardwise._deepspeed.shim import _trl
from shardwise._planner import errors, results

_MOVED = {
    "_config.findings": findings,
    "_config.models": models,
    "_data": data,
    "_engine": engine,
    "_fused_update.muon": optimizers,
    "_labels": labels,
    "_offload.states": offload_calls,
    "_optimizer": optimizer,
    "_plan.errors": errors,
    "_plan.results": results,
    "_schedules": schedules,
    "_shim._trl": _trl,
}


def alias_moved_modules() -> None:
    """Pickle imports a module by its name, and finds these in `sys.modules` once it has imported `shardwise`."""
    for old, module in _MOVED.items():
        name = f"shardwise.{old}"
        package = name.rpartition(".")[0]
        sys.modules.setdefault(package, ModuleType(package))
        sys.modules[name] = module
    vars(accelerator).update(_Cpu=_Cpu, _Cuda=_Cuda)  # This module is still there, and only its classes have moved.
