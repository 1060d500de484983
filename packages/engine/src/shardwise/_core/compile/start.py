"""Compile a sharded model as its settings say, and name the settings that will have no effect."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from shardwise._core.compile import _torch_private
from shardwise._core.compile.compilation import Compilation
from shardwise._core.compile.schedules import NamedPasses, Schedule, choose_schedule, choosing_homes, needs_profile
from shardwise._core.model import ShardedModel
from shardwise._core.settings import Offload
from shardwise._core.wording import Wording
from shardwise_compile_passes import offload_parameters
from shardwise_parallel import splits_sequences
from shardwise_zero_partition import GraphAccess

Warn = Callable[[str], None]


def compile_model(
    module: nn.Module,
    model: ShardedModel,
    *,
    warn: Warn,
    backend: str | Callable[..., Any] = "inductor",
    options: Mapping[str, Any] | None = None,
    schedule: Iterable[Any] | None = None,
    named_passes: NamedPasses | None = None,
) -> Compilation | None:
    """Compile the module at its next call, as `model.settings.compile` says. Every rank must call it.

    Args:
        module: What `model` shards.
        model: Its state and settings.
        warn: Is told of each setting that has no effect. It is not kept.
        backend: As for `torch.compile`.
        options: The other arguments of `torch.compile`.
        schedule: (step, passes), counting steps from here. By default the settings choose.
        named_passes: The passes that `schedule` may give by name.

    Returns:
        What the caller must tell of each optimizer step, and close. None if hooks communicate, as in eager mode.

    Raises:
        PlanError: The schedule cannot run.
        ValueError: There is a schedule, but the settings do not schedule communication.
    """
    if model.is_split or splits_sequences(module):
        raise NotImplementedError("A model that is split over ranks cannot be compiled. Do without one of the two.")
    wording = model.wording
    arguments = dict(options or {})
    torch.compile(backend=backend, **arguments)(_nothing)  # It refuses an unknown backend, mode or option now.
    GraphAccess.prepare_tracing()
    if not model.settings.compile.schedule_communication:
        if schedule is not None:
            raise ValueError(f"A schedule needs {wording.turn_on_scheduling}.")
        module.compile(backend=backend, **arguments)
        return None
    chosen = choose_schedule(model.settings, schedule, named_passes or {}, wording)
    model.group.agree("compile schedules", [f"{step} {[each.name for each in passes]}" for step, passes in chosen])
    symmetric_memory = _uses_symmetric_memory(model, warn)
    mode = arguments.pop("mode", None)
    inductor_options = _inductor_options(backend, mode, arguments.pop("options", None), warn, wording)
    _warn_of_idle_passes(model, chosen, warn)
    return Compilation(
        module,
        model,
        chosen,
        backend=backend,
        inductor_options=inductor_options,
        compile_arguments=arguments,
        symmetric_memory=symmetric_memory,
    )


def _uses_symmetric_memory(model: ShardedModel, warn: Warn) -> bool:
    if not model.settings.compile.symmetric_memory:
        return False
    one_host = model.group.local_world_size == model.group.everyone.world_size
    usable = one_host and model.group.transport.name == "nccl" and model.policy.shards_parameters
    if not usable:
        warn(f"{model.wording.symmetric_memory} has no effect: it needs stage 3 on the CUDA devices of one host.")
    elif any(unit.storage.wire.weights for unit in model.units):
        warn(f"{model.wording.symmetric_memory} has no effect on weights that travel quantised.")
    return usable


def _inductor_options(
    backend: object, mode: str | None, options: Mapping[str, Any] | None, warn: Warn, wording: Wording
) -> dict[str, Any]:
    if backend != "inductor":
        if mode not in (None, "default") or options:
            warn(f"The mode and options in {wording.compile_options} have no effect: they are Inductor's.")
        return {}
    chosen = _torch_private.inductor_options(mode, options)
    if chosen.get("triton.cudagraphs"):
        warn(f"CUDA graphs are not used with {wording.scheduling}, since gathered weights change their addresses.")
    if not chosen.get("fallback_random", True):
        warn(f"fallback_random stays on with {wording.scheduling}: torch's own kernels draw the random numbers.")
    return chosen


def _warn_of_idle_passes(model: ShardedModel, schedule: Schedule, warn: Warn) -> None:
    wording = model.wording
    wanted = model.settings.compile
    scheduled = [each for _, passes in schedule for each in passes]
    offloading = sorted({each.name for each in scheduled if each.name.startswith("offload_")})
    if offloading and model.stores.open(Offload(device="cpu")) is None:
        warn(f"{', '.join(offloading)}: nothing moves, since the device is the host.")
    if offload_parameters in scheduled and not model.policy.shards_parameters:
        warn("The pass offload_parameters has no effect: below stage 3 every rank needs all weights.")
    if model.settings.step.cuda_graph and choosing_homes(scheduled):
        warn(f"{wording.cuda_graph} has no effect while a pass keeps optimizer state or weights on the host.")
    if wanted.memory_budget and not needs_profile(scheduled):
        warn(f"{wording.memory_budget} has no effect, because no scheduled pass plans memory.")
    if wanted.offload_optimizer and not any("states" in name for name in offloading):
        warn(f"{wording.offload_optimizer} has no effect, because the schedule has no pass for it.")
    if wanted.offload_activations and not any("activations" in name for name in offloading):
        warn(f"{wording.offload_activations} has no effect, because the schedule has no pass for it.")


def _nothing() -> None:
    return None
