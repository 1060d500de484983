"""From what the user gave to a `Config`: read, rewrite old spellings, keep the honoured keys, validate."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import torch
from pydantic import BaseModel, TypeAdapter, ValidationError

from shardwise._deepspeed.config.elasticity import set_batch_sizes
from shardwise._deepspeed.config.filtering import KeyFilter, is_comment
from shardwise._deepspeed.config.findings import Findings, show
from shardwise._deepspeed.config.keys import RULES
from shardwise._deepspeed.config.models import Choice, CommsLogger, Config, FlopsProfiler, Loco, Reflow
from shardwise._deepspeed.config.optimizers import resolve_optimizer
from shardwise._deepspeed.config.reading import read
from shardwise._deepspeed.config.rules import Support
from shardwise._deepspeed.config.schedulers import resolve_scheduler
from shardwise._deepspeed.config.spellings import modernise
from shardwise._deepspeed.config.values import is_auto

Source = Mapping[str, Any] | str | os.PathLike[str]

_TOTAL = "train_batch_size"
_MICRO = "train_micro_batch_size_per_gpu"
_STEPS = "gradient_accumulation_steps"

_SMALLER_STATE = (
    ("fp16", "fp16_master_weights_and_grads"),
    ("bf16", "bf16_master_weights_and_grads", "bf16_optimizer_states"),
)


def load_config(source: Source, *, world_size: int | None) -> Config:
    """Validate a DeepSpeed config, or raise a `ConfigError` that lists every problem.

    `world_size` is the number of data-parallel ranks. None is for a config that is not complete yet: keys that are
    still "auto" are dropped, and the batch keys are neither inferred nor compared. `source` is left unchanged.
    """
    if world_size is not None and world_size < 1:
        raise ValueError(f"world_size must be at least 1, or None, but is {world_size}")
    config, findings, origin = examine(source, world_size=world_size, early=world_size is None)
    config.notes = findings.conclude(strict=config.shardwise.strict, origin=origin)
    return config


def examine(source: Source, *, world_size: int | None, early: bool) -> tuple[Config, Findings, str]:
    """What is valid in a config, all that was found, and what to call it. Raises only if it cannot be read.

    `early` is for a config that is not complete yet. With no `world_size`, any number of ranks may fit the batch.
    """
    findings = Findings()
    raw, origin = read(source, findings)
    data, _ = read(raw, Findings())  # A second copy, to rewrite.
    modernise(data, findings)
    _drop_idle_sections(data, findings)
    _drop_odd_values(data, findings)
    _drop_idle_reflow_keys(data, findings)
    honoured = KeyFilter(findings, early=early).honoured(data)

    optimizer = _choice("optimizer", honoured, findings, early=early)
    scheduler = _choice("scheduler", honoured, findings, early=early)
    _drop_unknown_log_level(honoured, findings)
    config = _validate(honoured, findings)
    if optimizer:
        config.optimizer = resolve_optimizer(*optimizer, findings)
    if scheduler:
        config.scheduler = resolve_scheduler(*scheduler, findings, early=early)
    _check_precision(config, findings, early=early)
    _check_compile(config, findings, early=early)
    _check_zero(config, findings, early=early)
    _check_splitting(config, raw.get("zero_optimization"), world_size, findings)
    if config.elasticity.enabled:
        set_batch_sizes(config, world_size, findings)
    elif not early and not findings.failed & {_TOTAL, _MICRO, _STEPS}:
        _infer_batch_sizes(config, world_size, findings)
    config.raw = raw
    return config, findings, origin


def checkpointing_section(source: Source) -> dict[str, Any]:
    """The options under `activation_checkpointing`, validated."""
    name = "activation_checkpointing"
    section = load_config(source, world_size=None).raw.get(name)
    given = section if isinstance(section, dict) else {}
    return {
        key: TypeAdapter(kind).validate_python(given[key])
        for key, kind in RULES[name].members.items()
        if given.get(key) is not None and not is_auto(given[key])
    }


def written_values(config: Config, section: str) -> dict[str, Any]:
    """The keys of a section that are not honoured and have a value, validated and under their present names."""
    data, _ = read(config.raw, Findings())
    modernise(data, Findings())
    for name in section.split("."):
        data = data[name] if isinstance(data.get(name), dict) else {}
    rules = {name: RULES.get(f"{section}.{name}") for name, value in data.items() if value is not None}
    return {
        name: TypeAdapter(rule.kind).validate_python(data[name])
        for name, rule in rules.items()
        if rule and rule.support is not Support.HONOURED and rule.kind is not dict and not is_auto(data[name])
    }


def _choice(name: str, honoured: dict[str, Any], findings: Findings, *, early: bool) -> Choice | None:
    """Take the optimizer or scheduler section out of `honoured`."""
    section = honoured.pop(name, {})
    kind = section.get("type")
    params = section.get("params", {})
    if not isinstance(params, dict):
        findings.error(f"{name}.params", f"should be a section of keyword arguments, but is {show(params)}")
    elif isinstance(kind, str):
        return Choice(kind, params)
    elif kind is not None:
        findings.error(f"{name}.type", f"should be a name, but is {show(kind)}")
    elif params and not early and f"{name}.type" not in findings.failed:
        findings.error(f"{name}.type", f"is missing; name the {name} that {name}.params are for")
    return None


def _drop_odd_values(data: dict[str, Any], findings: Findings) -> None:
    """These sections have always taken any value beside their switch, so a wrong one must not stop a job."""
    kinds: dict[str, type[BaseModel]] = {"flops_profiler": FlopsProfiler, "comms_logger": CommsLogger}
    kinds["zero_optimization.zeropp_loco_param"] = Loco
    for path, kind in kinds.items():
        outer, _, name = path.rpartition(".")
        holder = data.get(outer) if outer else data
        if not isinstance(holder, dict):
            continue
        section = holder.get(name)
        if is_auto(section):
            del holder[name]
        if not isinstance(section, dict):
            continue
        for key in sorted(kind.model_fields.keys() & section.keys() - {"enabled"}):
            try:
                kind.model_validate({key: section[key]})
            except ValidationError:
                value = section.pop(key)
                if section.get("enabled", "enabled" not in kind.model_fields) and value is not None:
                    findings.note(f"{path}.{key}", f"has no effect: {show(value)} is no value for it")


def _drop_idle_reflow_keys(data: dict[str, Any], findings: Findings) -> None:
    """The section changes no result, and has always taken any content. Even an empty one turns it on."""
    zero = data.get("zero_optimization")
    if not isinstance(zero, dict):
        return
    section = zero.get("reflow")
    if section is False or (isinstance(section, dict) and section.get("enabled") is False):
        del zero["reflow"]
    elif isinstance(section, dict):
        zero["reflow"] = {}
        for key, value in section.items():
            path = f"zero_optimization.reflow.{key}"
            if value is None or is_auto(value) or is_comment(key) or key == "enabled":
                continue
            if key not in Reflow.model_fields:
                findings.note(path, "has no effect: of this section, only num_threads is used. No thread is pinned")
                continue
            try:
                zero["reflow"] |= Reflow.model_validate({key: value}).model_dump()
            except ValidationError:
                findings.note(path, f"has no effect: {show(value)} is no value for it")


def _drop_idle_sections(data: dict[str, Any], findings: Findings) -> None:
    """What a section has beside its switch means nothing while that is off."""
    tensor = data.get("tensor_parallel")
    if isinstance(tensor, dict) and tensor.get("autotp_size") in (None, 0, 1):
        data["tensor_parallel"] = {
            name: value for name, value in tensor.items() if f"tensor_parallel.{name}" not in RULES
        }
    elasticity = data.get("elasticity")
    if isinstance(elasticity, dict) and elasticity and elasticity.get("enabled") is None:
        findings.note("elasticity", 'has no effect without "enabled": true')
    with contextlib.suppress(ValidationError):  # It is reported later.
        if isinstance(elasticity, dict) and not TypeAdapter(bool).validate_python(elasticity.get("enabled") or False):
            del data["elasticity"]
    if not isinstance(experts := data.get("expert_parallel"), dict):
        return
    switch = experts.get("enabled")
    if switch is None and experts.get("autoep_size") not in (None, 0, 1):
        findings.note("expert_parallel.autoep_size", 'has no effect without "enabled": true, so no expert is split')
    with contextlib.suppress(ValidationError):  # It is reported later.
        if switch is None or not TypeAdapter(bool).validate_python(switch):
            del data["expert_parallel"]


def _drop_unknown_log_level(honoured: dict[str, Any], findings: Findings) -> None:
    """It is no reason to stop a job."""
    try:
        Config(log_level=honoured.get("log_level"))
    except ValidationError as error:
        expected = error.errors()[0]["msg"].removeprefix("Input ")
        findings.note("log_level", f"has no effect: it {expected}, but is {show(honoured.pop('log_level'))}")


def _validate(honoured: dict[str, Any], findings: Findings) -> Config:
    """The config, with defaults in place of wrong values so that the remaining checks can run."""
    try:
        return Config.model_validate(honoured)
    except ValidationError as error:
        findings.invalid("", error)
        for detail in error.errors():
            *sections, name = map(str, detail["loc"])
            holder = honoured
            for section in sections:
                holder = holder[section]
            holder.pop(name, None)
        return Config.model_validate(honoured)


def _check_precision(config: Config, findings: Findings, *, early: bool) -> None:
    fp16 = config.fp16
    if fp16.enabled and config.bf16.enabled:
        findings.error("fp16.enabled", f"cannot be true together with {findings.written('bf16.enabled')}; choose one")
    if fp16.enabled and fp16.loss_scale == 0:
        for name in ("loss_scale_window", "min_loss_scale"):
            if getattr(fp16, name) == 0:
                findings.error(f"fp16.{name}", "should be greater than 0 while the loss scale is dynamic")
    for section, *names in _SMALLER_STATE:
        for name in names:
            if not early and getattr(getattr(config, section), name) and not getattr(config, section).enabled:
                findings.note(f"{section}.{name}", f"has no effect without {section}.enabled")
    if (
        config.bf16.enabled
        and config.bf16.bf16_optimizer_states
        and config.shardwise.optimizer_state not in (None, "bf16")
    ):
        findings.note("bf16.bf16_optimizer_states", "has no effect: shardwise.optimizer_state takes its place")
    given = config.data_types.param_dtype
    actual = config.dtype or torch.float32
    if given not in (None, actual) and not early and not findings.failed & {"fp16.enabled", "bf16.enabled"}:
        findings.error(
            "data_types.param_dtype", f"is {given}, but fp16.enabled and bf16.enabled select {actual}; make them agree"
        )


def _check_compile(config: Config, findings: Findings, *, early: bool) -> None:
    section = config.compile
    zero = config.zero_optimization
    if not section.deepcompile:
        changed = [f"compile.{name}" for name in section.model_dump(exclude_defaults=True)]
        if config.shardwise.compile_memory_budget:
            changed.append("shardwise.compile_memory_budget")
        for name in changed:
            findings.note(name, "has no effect without compile.deepcompile")
    elif section.offload_parameters and zero.stage == 3 and zero.offload_param.device == "none":
        zero.offload_param.device = "cpu"
        zero.offload_param.pin_memory = True
    elif section.offload_parameters and zero.stage < 3 and not early:
        findings.note("compile.offload_parameters", "has no effect: below stage 3 every rank needs all weights")


def _check_zero(config: Config, findings: Findings, *, early: bool) -> None:
    zero = config.zero_optimization
    for name in ("offload_optimizer", "offload_param"):
        if getattr(zero, name).device == "nvme" and not getattr(zero, name).nvme_path:
            findings.error(f"zero_optimization.{name}.nvme_path", "is missing; name a folder on the disk to offload to")
    optimizer = zero.offload_optimizer
    if "cpuadam_cores_perc" in optimizer.model_dump(exclude_defaults=True) and not optimizer.super_offload:
        findings.note("zero_optimization.offload_optimizer.cpuadam_cores_perc", "has no effect without super_offload")
    if zero.offload_param.device != "none" and zero.stage < 3 and not early:
        findings.note("zero_optimization.offload_param", "has no effect: below stage 3 every rank needs all weights")
    for name in ("zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients"):
        if getattr(zero, name) and zero.stage < 3 and not early:
            findings.note(f"zero_optimization.{name}", "has no effect: it is for stage 3")
    if zero.has_error_feedback and not zero.zero_quantized_gradients:
        findings.note("zero_optimization.zeropp_loco_param", "has no effect without zero_quantized_gradients")
    if zero.zero_hpz_partition_size > 1 and not early:
        key = "zero_optimization.zero_hpz_partition_size"
        if zero.stage < 3:
            findings.note(key, "has no effect: below stage 3 no pass gathers weights; for replicas set mics_shard_size")
        elif 0 < zero.mics_shard_size <= zero.zero_hpz_partition_size:
            findings.note(key, "has no effect: mics_shard_size already keeps gathers within groups no larger")


def _check_splitting(config: Config, zero: object, ranks: int | None, findings: Findings) -> None:
    """`zero` is that section as it was written."""
    tensor, experts = config.tensor_parallel.size, config.expert_parallel.size
    sequence = config.sequence_parallel_size or 1
    if experts > 1 and experts % tensor:
        findings.error("expert_parallel.autoep_size", f"is {experts}, but must be a multiple of autotp_size, {tensor}")
    elif ranks is not None and (world := ranks * tensor * sequence) % experts:
        findings.error("expert_parallel.autoep_size", f"is {experts}, but must divide the {world} rank(s)")
    is_split = tensor * sequence * experts * config.pipeline.stages > 1
    if is_split and isinstance(zero, dict) and is_auto(zero.get("stage")):
        findings.error("zero_optimization.stage", 'cannot be "auto" for a model that is split; choose one of 0 to 3')


def _infer_batch_sizes(config: Config, ranks: int | None, findings: Findings) -> None:
    given = [name for name in (_TOTAL, _MICRO, _STEPS) if name in config.model_fields_set]
    total, micro, steps = (getattr(config, name) for name in (_TOTAL, _MICRO, _STEPS))
    if _TOTAL not in given and _MICRO not in given:
        findings.error(_TOTAL, f"is missing; set it or {_MICRO}")
    elif ranks is None:
        if _TOTAL in given and total % (micro * steps):
            factors = " x ".join(f"{name} {getattr(config, name)}" for name in given[1:])
            findings.error(_TOTAL, f"is {total}, but on any number of ranks it must be a multiple of {factors}")
    elif _TOTAL not in given:
        config.train_batch_size = micro * steps * ranks
    else:
        product = micro * steps * ranks  # A key that is not given counts as 1 here.
        factors = " x ".join([*(f"{name} {getattr(config, name)}" for name in given[1:]), f"{ranks} rank(s)"])
        copies = config.tensor_parallel.size
        if len(given) == 3 and total == product * copies:  # Trainer and Accelerate count every rank of a tensor group.
            config.train_batch_size = product
        elif len(given) == 3 and product < total == product * config.sequence_parallel_size:
            cure = 'With Trainer or Accelerate, use ParallelismConfig(sp_size=..., sp_backend="deepspeed")'
            findings.error(_TOTAL, f"is {total}, and not {product}, with a sequence group as one rank. {cure}")
        elif len(given) == 3 and total != product:
            findings.error(_TOTAL, f"is {total}, but {factors} is {product}; remove one key and it is inferred")
        elif total % product:
            findings.error(_TOTAL, f"is {total}, but must be a multiple of {product} ({factors})")
        elif _MICRO not in given:
            config.train_micro_batch_size_per_gpu = total // product
        elif _STEPS not in given:
            config.gradient_accumulation_steps = total // product
        if copies > 1 and len(given) < 3:
            findings.notes.append(
                f"{_TOTAL} counts the {copies} ranks of a tensor group as one, since they have the same samples. "
                f"DeepSpeed counts each, and so would train on fewer. Set {_MICRO} and {_STEPS} to be sure."
            )
