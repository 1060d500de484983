"""The keys of a config that act on the whole process: the log level, determinism and the garbage collector."""

from __future__ import annotations

import dataclasses
import functools
import gc
import os
from collections.abc import Callable
from typing import Any

import torch

from shardwise._deepspeed.config import Config
from shardwise._deepspeed.rank_logging import set_log_level_from_string


def configure_process(config: Config) -> None:
    """Set the log level and determinism, which then stay. Call it before anything is computed or logged."""
    if config.log_level is not None:
        set_log_level_from_string(config.log_level)
    if not config.deterministic_mode:
        return
    # Torch gives cuBLAS a workspace for each stream, so CUBLAS_WORKSPACE_CONFIG is not needed (pytorch#161749).
    torch.use_deterministic_algorithms(True)
    backends: tuple[Any, ...] = (torch.backends, torch.backends.cudnn)
    for backend in backends:  # A "tf32" here would outlast the older switches.
        if backend.fp32_precision == "tf32":
            backend.fp32_precision = "ieee"
    torch.set_float32_matmul_precision("highest")  # After "high", `allow_tf32 = False` would make its getter raise.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True


@dataclasses.dataclass
class _Pause:
    holders: set[object] = dataclasses.field(default_factory=set)
    was_enabled: bool = False


_pause = _Pause()


def pause_garbage_collector() -> Callable[[], None]:
    """Collect once, and stop automatic collections until every caller has called its result."""
    _watch_forks()
    if gc.isenabled():
        gc.collect()  # It may close an earlier engine, and so end that one's pause.
    if not _pause.holders:
        _pause.was_enabled = gc.isenabled()
    gc.disable()
    _pause.holders.add(holder := object())
    return functools.partial(_resume, {holder})


def _resume(holders: set[object]) -> None:
    if holders & _pause.holders:
        _pause.holders -= holders
        if not _pause.holders and _pause.was_enabled:
            gc.enable()


@functools.cache
def _watch_forks() -> None:
    """A loader's worker has no engine, and nobody there would ever collect."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: _resume(set(_pause.holders)))
