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
from shardwise._deepspeed.accelerator import get_accelerator
from shardwise._deepspeed.config.loading import Source, checkpointing_section
from shardwise._deepspeed.parallel import tensor_parallel_rank
from shardwise._deepspeed.random_states import MODEL_PARALLEL, Replay, tracker
from shardwise_comm import streams_are_deferred
from shardwise_offload import Mover, OffloadActivations


@dataclasses.dataclass
class _Settings:
    configured: bool = False
    mpu: Any = None
    in_cpu: bool = False
    # One for each kind of device, shared by all checkpoints so that each prefetches the inputs of those before it.
    offloads: dict[str, OffloadActivations] = dataclasses.field(default_factory=dict)


# `configure` and `checkpoint` share no argument, so their settings can only belong to the process.
_settings = _Settings()
_SEED_OFFSET = 2718  # Megatron's, so that a seed gives the same run here.


def checkpoint(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, and call it again in backward instead of keeping its activations.

    The second call draws the same random numbers, also from the tracker's states. While the tracker has any,
    `torch.compile` leaves this call uncompiled.

    Args:
        function: It gets all other arguments.

    Returns:
        What it returns. As in DeepSpeed, a tuple or list of one result comes back as that result.
    """
    if tracker.states_ and torch.compiler.is_dynamo_compiling():  # A compiled checkpoint cannot replay them.
        return torch.compiler.disable(checkpoint)(function, *args, **kwargs)
    # Keywords are bound here, because torch would take some, such as `debug`, for its own.
    bound = functools.partial(function, **kwargs) if kwargs else function
    options: dict[str, Any] = {"context_fn": _replay} if _needs_replay(args) else {}
    with _offload(args) if _settings.in_cpu else contextlib.nullcontext():
        result = torch.utils.checkpoint.checkpoint(bound, *args, use_reentrant=False, **options)
    if type(result) in (tuple, list):
        return result[0] if len(result) == 1 else tuple(result)
    return result


non_reentrant_checkpoint = checkpoint


def _needs_replay(args: tuple[Any, ...]) -> bool:
    """torch restores only the CPU's generator, and those of the GPUs on which it finds a positional argument."""
    if tracker.states_:
        return True
    return not torch.compiler.is_compiling() and torch.cuda.is_initialized() and not _on_gpu(args)


def _replay() -> tuple[contextlib.AbstractContextManager[None], Replay]:
    return contextlib.nullcontext(), Replay()


def _on_gpu(args: tuple[Any, ...]) -> bool:
    return any(isinstance(arg, torch.Tensor) and arg.is_cuda for arg in args)


def _offload(args: tuple[Any, ...]) -> OffloadActivations:
    device = "cuda" if _on_gpu(args) else "cpu"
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
        mpu_: It gives `model_parallel_cuda_manual_seed` the tensor-parallel rank. None keeps an earlier one.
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
    if mpu_ is not None:
        _settings.mpu = mpu_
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


def model_parallel_cuda_manual_seed(seed: int) -> None:
    """Seed the accelerator with `seed`, and start the tracker anew with a state for each tensor-parallel rank.

    That rank comes from the `mpu` that `configure` was given. Without one it is 0.
    """
    tracker.reset()
    get_accelerator().manual_seed(seed)
    tracker.add(MODEL_PARALLEL, _own_seed(seed))


def model_parallel_reconfigure_tp_seed(seed: int) -> None:
    """Seed only the tensor-parallel state anew."""
    with tracker.fork():
        get_accelerator().manual_seed(_own_seed(seed))


def _own_seed(seed: int) -> int:
    return seed + _SEED_OFFSET + tensor_parallel_rank(_settings.mpu)
