"""DeepSpeed's activation checkpointing calls, on torch's non-reentrant checkpoint."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.checkpoint

from shardwise._core.logging import logger
from shardwise._deepspeed.config.loading import Source, checkpointing_section
from shardwise_comm import streams_are_deferred
from shardwise_offload import Mover, OffloadActivations


@dataclasses.dataclass
class _Settings:
    configured: bool = False
    in_cpu: bool = False
    # One for each kind of device, shared by all checkpoints so that each prefetches the inputs of those before it.
    offloads: dict[str, OffloadActivations] = dataclasses.field(default_factory=dict)


# `configure` and `checkpoint` share no argument, so their settings can only belong to the process.
_settings = _Settings()


def checkpoint(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, and call it again in backward instead of keeping its activations.

    Args:
        function: It gets all other arguments.

    Returns:
        What it returns. As in DeepSpeed, a tuple or list of one result comes back as that result.
    """
    # Keywords are bound here, because torch would take some, such as `debug`, for its own.
    bound = functools.partial(function, **kwargs) if kwargs else function
    with _offload(args) if _settings.in_cpu else contextlib.nullcontext():
        result = torch.utils.checkpoint.checkpoint(bound, *args, use_reentrant=False)
    if type(result) in (tuple, list):
        return result[0] if len(result) == 1 else tuple(result)
    return result


non_reentrant_checkpoint = checkpoint


def _offload(args: tuple[Any, ...]) -> OffloadActivations:
    device = "cuda" if any(isinstance(arg, torch.Tensor) and arg.is_cuda for arg in args) else "cpu"
    if device not in _settings.offloads:
        mover = Mover(device, deferred=streams_are_deferred())
        _settings.offloads[device] = OffloadActivations(mover=mover, min_bytes=0)
    return _settings.offloads[device]


def configure(
    mpu_: Any,
    deepspeed_config: Source | None = None,
    partition_activations: bool | None = None,
    contiguous_checkpointing: bool | None = None,
    num_checkpoints: int | None = None,
    checkpoint_in_cpu: bool | None = None,
    synchronize: bool | None = None,
    profile: bool | None = None,
) -> None:
    """Set the options of `checkpoint` anew. Those that are not listed have no effect, and get a warning.

    Args:
        mpu_: It serves only options that have no effect.
        deepspeed_config: Its `activation_checkpointing` section gives the options that no argument gives.
        checkpoint_in_cpu: Keep the inputs of each checkpoint in host memory, and bring them back ahead of backward.

    Raises:
        ConfigError: The config is not valid.
    """
    section = {} if deepspeed_config is None else checkpointing_section(deepspeed_config)
    given = {
        "partition_activations": partition_activations,
        "contiguous_memory_optimization": contiguous_checkpointing,
        "number_checkpoints": num_checkpoints,
        "cpu_checkpointing": checkpoint_in_cpu,
        "synchronize_checkpoint_boundary": synchronize,
        "profile": profile,
    }
    options = {name: section.get(name) if value is None else value for name, value in given.items()}
    _settings.configured = True
    _settings.in_cpu = bool(options.pop("cpu_checkpointing"))
    _settings.offloads = {}
    ignored = [name for name, value in options.items() if value]
    if ignored and (not dist.is_initialized() or dist.get_rank() == 0):
        logger.warning(
            "checkpointing.configure: without effect: %s. Each rank keeps the whole inputs of its checkpoints, "
            "and torch.profiler shows their time.",
            ", ".join(ignored),
        )


def is_configured() -> bool:
    """Whether `configure` has been called. `checkpoint` works either way."""
    return _settings.configured


def reset() -> None:
    """Scripts call this to free buffers between evaluation batches. Here a checkpoint's memory goes with its graph."""
