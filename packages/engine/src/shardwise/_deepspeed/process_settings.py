"""The keys of a config that act on the whole process: the log level, determinism and the garbage collector."""

from __future__ import annotations

import dataclasses
import functools
import gc
import os
from collections.abc import Callable

import torch

from shardwise._deepspeed.config import Config, ConfigError
from shardwise._deepspeed.rank_logging import set_log_level_from_string

_WORKSPACES = (":4096:8", ":16:8")


def configure_process(config: Config, device: torch.device) -> None:
    """Set the log level and determinism, which then stay. Call it before anything is computed or logged.

    Raises:
        ConfigError: cuBLAS cannot be made deterministic.
    """
    if config.log_level is not None:
        set_log_level_from_string(config.log_level)
    if not config.deterministic_mode:
        return
    # cuBLAS reads it once, and the script may have used cuBLAS already, so it cannot be set here.
    if device.type == "cuda" and os.environ.get("CUBLAS_WORKSPACE_CONFIG") not in _WORKSPACES:
        raise ConfigError(
            "deterministic_mode needs a fixed workspace for cuBLAS. "
            f"Start the job with CUBLAS_WORKSPACE_CONFIG set to {' or '.join(_WORKSPACES)}."
        )
    torch.use_deterministic_algorithms(True)
    torch.backends.cuda.matmul.allow_tf32 = False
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
