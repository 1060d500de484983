"""DeepSpeed's calls that log or print on chosen ranks, and that set the level."""

from __future__ import annotations

import functools
import logging
from collections.abc import Hashable, Sequence

import torch.distributed as dist

from shardwise._core.logging import logger

_LEVELS = ("debug", "info", "warning", "error", "critical")


def log_dist(message: object, ranks: Sequence[int] | None = None, level: int = logging.INFO) -> None:
    """Log a message with this rank's number before it.

    Args:
        message: It is not formatted.
        ranks: Those that log. [-1] means all, and None none. Until torch.distributed runs, every process logs.
        level: One of the logging module's.
    """
    if (line := _line_for(message, ranks)) is not None:
        logger.log(level, "%s", line, stacklevel=2)


def print_dist(message: object, ranks: Sequence[int] | None = None) -> None:
    """Like `log_dist`, but to standard output and at every log level."""
    if (line := _line_for(message, ranks)) is not None:
        print(line)


@functools.cache
def warning_once(message: Hashable, *args: Hashable) -> None:
    """`logger.warning`, the first time that it is called with these arguments."""
    logger.warning(message, *args)


def set_log_level_from_string(log_level_str: str, custom_logger: logging.Logger | None = None) -> None:
    """Set a logger's level by its name, in any case.

    Args:
        log_level_str: "debug", "info", "warning", "error" or "critical".
        custom_logger: A logger to set, with its handlers, in place of Shardwise's.

    Raises:
        ValueError: There is no such level.
    """
    if log_level_str.lower() not in _LEVELS:
        raise ValueError(f"{log_level_str!r} is no log level. Choose from {', '.join(_LEVELS)}.")
    target = custom_logger or logger
    target.setLevel(log_level_str.upper())
    if target is not logger:  # Our handler must let through the lines that a setting asks for.
        for handler in target.handlers:
            handler.setLevel(target.level)


def _line_for(message: object, ranks: Sequence[int] | None) -> str | None:
    if not dist.is_initialized():
        return f"[Rank -1] {message}"
    rank = dist.get_rank()
    return f"[Rank {rank}] {message}" if ranks and (rank in ranks or -1 in ranks) else None


vars(logger)["warning_once"] = warning_once
