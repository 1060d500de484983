"""Name the keywords of `shard` that cannot take effect."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shardwise._core.settings import Offloading, Settings, Telemetry
from shardwise._core.trainer import Trainer
from shardwise_zero_partition import Policy, update_traits

_OF_THE_STEP = ("loss_scale", "max_norm", "skip_non_finite", "fused", "element_wise", "cuda_graph", "uncounted")
_OF_STAGE_3 = ("min_shard_size", "prefetch", "max_live", "max_reuse_distance", "resident_total", "secondary_size")
_OF_THE_DISK = ("parameters_in_memory", "block_size", "queue_depth", "threads")


def given_keywords(function: Callable[..., Any], values: Mapping[str, Any]) -> set[str]:
    """The names among a call's `values` that are not at their defaults. A field of `offloading` has its own name."""
    parameters = inspect.signature(function).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    given = {name for name, default in defaults.items() if values[name] != default}
    given |= {name for name, value in values["tuning"].items() if name != "sparse_embeddings" or value}
    if isinstance(offloading := values["offloading"], Offloading):
        fields = dataclasses.fields(offloading)
        given |= {f"offloading.{each.name}" for each in fields if getattr(offloading, each.name) != each.default}
    return given


def without_idle_offload(settings: Settings, optimizer: Optimizer | None) -> Settings:
    offload = settings.offload
    if not Policy.of_stage(settings.sharding.stage).shards_parameters:
        offload = dataclasses.replace(offload, parameters=None)
    if optimizer is None:
        offload = dataclasses.replace(offload, optimizer=None)
    return dataclasses.replace(settings, offload=offload)


def idle_notes(given: set[str], trainer: Trainer, *, is_auto: bool, is_fused: bool) -> list[str]:
    """One line for each of the `given` keywords that does nothing for this trainer, with the first reason."""
    reasons: dict[str, str] = {}
    for reason, *names in _idle(given, trainer, is_auto, is_fused):
        for name in names:
            reasons.setdefault(name, reason)
    return [f"{name} has no effect, because {reason}." for name, reason in reasons.items() if name in given]


def _idle(given: set[str], trainer: Trainer, is_auto: bool, is_fused: bool) -> Iterator[tuple[str, ...]]:
    """Each item is a reason, and the keywords that it makes idle."""
    settings = trainer.settings
    policy = trainer.model.policy
    module = trainer.module
    offload = settings.offload
    if trainer.updater is None:
        yield "there is no optimizer", *_OF_THE_STEP, "offload_optimizer", "offloading.optimizer", "telemetry"
        yield "there is no optimizer", "optimizer_state", "master_weights", "offloading.update_in_backward"
    elif not policy.shards_state:
        yield "stage 0 shards no optimizer state", "element_wise"
    elif update_traits(trainer.updater.optimizer, fused=is_fused, element_wise=False).shards_state:
        yield "this optimizer's state is sharded without it", "element_wise"
    if not policy.shards_parameters:
        yield "below stage 3 every rank holds all parameters", "offload_params", "offloading.parameters"
        yield "it is for stage 3", "quantise"
    if not any(any(unit.storage.wire) for unit in trainer.model.units):
        yield "no parameter that it applies to is sharded over several ranks", "quantise"
    if trainer.updater is not None and all(each.storage.wire.gradients for each in trainer.model.units):
        yield "all gradients are quantised", "reduce_dtype", "predivide"
    if not is_auto:
        yield 'stage is not "auto"', "tokens", "device_memory"
        if not policy.shards_parameters:
            yield "below stage 3 every rank holds all parameters", *_OF_STAGE_3
        if not policy.gathers_after_update:
            yield "it is for stages 1 and 2", "gather_bucket"
        if settings.telemetry == Telemetry():
            yield 'stage is not "auto" and there is no telemetry', "batch_size"
        if not any(place and place.device == "nvme" for place in (offload.optimizer, offload.parameters)):
            yield 'nothing goes to "nvme"', "offload_path", *(f"offloading.{name}" for name in _OF_THE_DISK)
        if offload.optimizer is None:
            yield "the optimizer is not offloaded", "offloading.optimizer_ratio"
    if not offload.update_in_backward:
        yield "it is for offloading.update_in_backward", "offloading.update_threads"
    if (size := settings.sharding.secondary_size) and not 1 < size < trainer.mesh.everyone.world_size:
        yield "it makes no groups of several ranks, or only one", "secondary_size"
    if "tensor_parallel" not in given:
        yield "it is for tensor_parallel", "split_vocabulary"
    if "compile" not in given:
        yield "compile is off", "compile_options", "compile_schedule"
    if "dtype" not in given:
        yield "inputs are cast only to a given dtype", "cast_inputs"
    if not settings.step.max_norm and settings.telemetry == Telemetry():
        yield "max_norm is not given, and clip_grad_norm_ does not know of it", "uncounted"
    if all(unit.dtype.itemsize > 4 for unit in trainer.model.units if unit.dtype.is_floating_point):
        yield "the gradients of float64 weights stay in float64", "grad_dtype", "reduce_dtype"
    if not any(buffer.is_floating_point() for buffer in module.buffers()):
        yield "the model has no floating-point buffer", "buffer_dtype"
    if not any(isinstance(each, nn.Embedding | nn.EmbeddingBag) for each in module.modules()):
        yield "the model has no embedding", "sparse_embeddings"
