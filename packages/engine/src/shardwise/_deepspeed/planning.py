"""Plan from a config, and write the choice back into one."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import math
import os
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise._deepspeed.config import Config, ConfigError, load_config, models
from shardwise._deepspeed.config.loading import Source, examine
from shardwise._deepspeed.moe_layer.layer import MOELayer
from shardwise._deepspeed.optimizers import build_configured, is_fused
from shardwise._deepspeed.planned_sizes import (
    MICRO,
    STEPS,
    TOTAL,
    accumulation_for,
    section,
    splitting_of,
    with_any_stage,
    with_batch,
    with_sizes,
)
from shardwise._deepspeed.translate import state_forms, to_settings
from shardwise._deepspeed.wording import WORDING
from shardwise._planner.advice import FEWER_TOKENS, most_tokens
from shardwise._planner.candidates import OffloadRule, SearchSpace
from shardwise._planner.errors import PlanError, Refused
from shardwise._planner.hardware import Hardware
from shardwise._planner.layouts import Sizes
from shardwise._planner.optimizers import PlannedOptimizer
from shardwise._planner.planner import Planner
from shardwise._planner.results import Plan, Row
from shardwise._planner.search import search
from shardwise._planner.sizes import parse_bandwidth, parse_size, write_budget
from shardwise._planner.sources import ModelSource, find_workload
from shardwise._planner.timing import Network
from shardwise._planner.workload import Workload

# What stands in for each key that Trainer has yet to fill in, of those that change the memory much.
_TAKEN = {
    "bf16.enabled": "false",
    "fp16.enabled": "false",
    "train_micro_batch_size_per_gpu": "{batch}",
    "gradient_accumulation_steps": "1",
}
_KEPT_GRADIENTS = (
    '"immediate_grad_update": false is not simulated: at stage 1 without offload it takes 2 more bytes for each '
    "trainable parameter. Leave the key out to save them."
)
_SHARED_EXPERTS = (
    "An MoE layer's ep_size is not simulated: what is sharded of its experts takes ep_size times the planned memory."
)


def plan(
    model: ModelSource,
    *,
    ranks: int,
    memory: int | str,
    tokens: int | None = None,
    batch: int | None = None,
    inputs: Any = None,
    config: Source | None = None,
    host_memory: int | str | None = None,
    nvme_path: str | os.PathLike[str] | None = None,
    device: str = "cuda",
    ranks_per_node: int | None = None,
    intra_node_bandwidth: float | str | None = None,
    inter_node_bandwidth: float | str | None = None,
    tflops: float | None = None,
) -> Plan:
    """Predict each rank's memory and traffic for every way to train, and choose the fastest that fits.

    Args:
        model: A module, which is left as it is, a function that builds one, "module:function", or a Hugging Face
            model's name or folder.
        ranks: The number of ranks in the job.
        memory: Of one device: bytes, or text such as "80GB".
        tokens: The model is run on `batch` sequences of this length.
        batch: The sequences in one rank's micro-batch. By default the config's, or 1.
        inputs: In place of `tokens`, one micro-batch: a tensor, a tuple or a dict. With neither, no activations count.
        config: It gives everything but the stage and the offloads that it leaves open. By default bf16 with AdamW.
            Its parallel sizes above 1 are kept, and so is its memory budget.
        host_memory: What one rank may offload to the host. By default there is no limit.
        nvme_path: A folder that allows offload to disk.
        device: "cuda" or "cpu", on which the ranks will compute.
        ranks_per_node: With it and the bandwidths, the tensor, sequence, expert and pipeline sizes are searched too,
            at the config's global batch. The rows are then the best few layouts.
        intra_node_bandwidth: What one rank can send to others on its node: bytes per second, or text such as "300GB/s".
        inter_node_bandwidth: What all ranks of one node together can send to other nodes, such as "400Gbit/s".
        tflops: The arithmetic that one device sustains, in TFLOP/s. By default 400, or 0.2 on "cpu".

    Returns:
        The plan. If nothing fits, its `choice` is None and its notes say what would.

    Raises:
        PlanError: An argument is wrong, or the model cannot run on tensors without values.
        ConfigError: The config is not valid.
    """
    for name, number in {"ranks": ranks, "tokens": tokens, "batch": batch, "ranks_per_node": ranks_per_node}.items():
        if number is None and name != "ranks":
            continue
        if type(number) is not int or number < 1:
            raise PlanError(f"{name} is {number!r}, but must be a whole number of at least 1.")
    if device not in ("cuda", "cpu"):
        raise PlanError(f"device is {device!r}, but must be 'cuda' or 'cpu'.")
    if tokens is not None and inputs is not None:
        raise PlanError("Both tokens and inputs were given. Give one of them.")
    host = None if host_memory is None else _size("host_memory", host_memory)
    folder = None if nvme_path is None else os.fspath(nvme_path)
    if tflops is not None and not (type(tflops) in (int, float) and 0 < tflops < math.inf):
        raise PlanError(f"tflops is {tflops!r}, but must be a number above 0.")
    network = _network(ranks, ranks_per_node, intra_node_bandwidth, inter_node_bandwidth)
    speed = tflops and tflops * 1e12
    hardware = Hardware(
        ranks,
        _size("memory", memory),
        host,
        device == "cpu",
        network=network,
        speed=speed,
        ranks_per_host=ranks_per_node or 0,
    )
    checked, unfilled = _config(config, batch, ranks, searches=network is not None)
    batch = batch or checked.train_micro_batch_size_per_gpu
    tokens = tokens or (checked.shardwise.tokens if inputs is None else None)
    workload = find_workload(model, inputs, batch, tokens)
    if taken := [f"{key} as {value.format(batch=batch)}" for key, value in _TAKEN.items() if key in unfilled]:
        caveat = f'Where the config says "auto", the plan takes {", ".join(taken)}. Set any that will differ.'
        workload = dataclasses.replace(workload, caveats=(*workload.caveats, caveat))
    if workload.inputs is None and (network is not None or splitting_of(checked).sizes.is_split):
        raise PlanError("What a split model holds and sends depends on its inputs. Give tokens, or inputs.")
    if network is not None:
        return _search(workload, checked, batch, unfilled, hardware, folder)
    planner = planner_for(workload, checked, hardware, folder)
    result = planner.plan()
    if result.choice is not None:
        return dataclasses.replace(result, config=with_choice(checked, result.choice, folder))
    if not tokens or FEWER_TOKENS not in result.notes:
        return result
    allowed = [row for row in result.rows if planner.space.nvme_path or not row.disk_bytes] or result.rows
    least = min(allowed, key=lambda row: row.device_bytes)

    def row_at(length: int) -> Row:
        return planner_for(find_workload(model, None, batch, length), checked, hardware, folder).least_row(least)

    with contextlib.suppress(PlanError):  # The model takes no such length.
        if most := most_tokens(tokens, least, row_at, planner.room):
            return dataclasses.replace(result, notes=(*result.notes, f"About {most:,} tokens would fit."))
    return result


def _search(
    workload: Workload, config: Config, micro: int, unfilled: list[str], hardware: Hardware, nvme_path: str | None
) -> Plan:
    ranks = hardware.world_size
    given = splitting_of(config)
    total = micro * config.gradient_accumulation_steps * ranks // given.sizes.ranks_per_batch
    if (TOTAL in config.raw and TOTAL not in unfilled) or config.elasticity.enabled:
        total = config.train_batch_size
    optimizer = to_planned_optimizer(config)

    def configure(sizes: Sizes) -> tuple[Config, int]:
        steps = accumulation_for(sizes, ranks, total, micro, unfilled)
        raw = with_any_stage(config.raw) if sizes.is_split else config.raw
        try:
            changed = _load(with_batch(with_sizes(raw, sizes), total, micro, steps), sizes, ranks, unfilled)
        except ConfigError as error:
            raise Refused(str(error)) from None
        if changed.elasticity.enabled and changed.train_micro_batch_size_per_gpu != micro:
            raise Refused(f"The elasticity section would change the micro-batch from {micro}.")
        return changed, steps

    def arrange(sizes: Sizes) -> tuple[Workload, SearchSpace]:
        changed, steps = configure(sizes)
        arranged, space = _arrange(workload, changed, optimizer, hardware, nvme_path)
        return dataclasses.replace(arranged, micro_batches=steps), space

    result = search(dataclasses.replace(workload, optimizer=optimizer, splitting=given), arrange, hardware, WORDING)
    notes = [f"Every row has a global batch of {total:,}, in micro-batches of {micro}."]
    notes += [f"The network is {hardware.network}.", *result.notes]
    written = None
    if result.choice is not None and result.choice.layout is not None:
        chosen, steps = configure(result.choice.layout.sizes)
        written = with_choice(chosen, result.choice, nvme_path)
        if STEPS in unfilled:
            notes.insert(1, f'{STEPS} stays "auto". For that batch, have it filled in as {steps}.')
    return dataclasses.replace(result, config=written, notes=tuple(notes))


def planner_for(workload: Workload, config: Config, hardware: Hardware, nvme_path: str | None = None) -> Planner:
    """A planner for the workload's model and inputs, with the config's optimizer, accumulation and settings."""
    return Planner(*_arrange(workload, config, to_planned_optimizer(config), hardware, nvme_path), hardware, WORDING)


def _arrange(
    workload: Workload, config: Config, optimizer: PlannedOptimizer, hardware: Hardware, nvme_path: str | None
) -> tuple[Workload, SearchSpace]:
    device = torch.device("cpu" if hardware.on_host else "cuda")
    splitting = splitting_of(config)
    sizes = splitting.sizes
    if sizes.tensor * sizes.experts > 1 and not optimizer.takes_slices:
        raise Refused("The optimizer might treat a slice otherwise than the whole weight. Use Adam or its like.")
    holders = hardware.world_size // (sizes.tensor * sizes.pipeline)
    space = dataclasses.replace(to_search_space(config, holders, device), default_path=nvme_path)
    steps = config.gradient_accumulation_steps
    workload = dataclasses.replace(workload, optimizer=optimizer, micro_batches=steps, splitting=splitting)
    if (
        config.bf16.keeps_gradients
        and config.dtype == torch.bfloat16
        and config.data_types.grad_accum_dtype == torch.float32
    ):
        workload = dataclasses.replace(workload, caveats=(*workload.caveats, _KEPT_GRADIENTS))
    if any(isinstance(module, MOELayer) and module.ep_size > 1 for module in workload.model.modules()):
        workload = dataclasses.replace(workload, caveats=(*workload.caveats, _SHARED_EXPERTS))
    return workload, space


def to_search_space(config: Config, world_size: int, device: torch.device) -> SearchSpace:
    """The stage is open, and so is each offload whose device the config does not name."""
    zero = config.zero_optimization
    settings = to_settings(config, world_size, device)
    sharding = settings.sharding
    # The default keeps a billion parameters gathered. Where there is room for that, a lower stage does better.
    if "max_reuse_distance" not in zero.model_fields_set:
        sharding = dataclasses.replace(sharding, max_reuse_distance=0)
    offloading = dataclasses.replace(settings.offload, parameters_in_memory=zero.offload_param.max_in_cpu)
    return SearchSpace(
        base=dataclasses.replace(settings, sharding=sharding, offload=offloading),
        optimizer=_offload_rule(zero.offload_optimizer),
        parameters=_offload_rule(zero.offload_param),
    )


def to_planned_optimizer(config: Config, own: Any = None) -> PlannedOptimizer:
    """`own` is the optimizer or the factory that was given to `initialize`, and takes the place of the config's."""
    element_wise = config.zero_allow_untested_optimizer
    forms = state_forms(config)
    if isinstance(own, Optimizer):
        return PlannedOptimizer.like(own, fused=is_fused(own, forms), element_wise=element_wise)
    if own is not None or config.optimizer is None:  # What a factory will build is not known.
        return PlannedOptimizer()
    build = functools.partial(build_configured, config)
    module = nn.ParameterList([torch.empty(2, 2, device="meta")])
    sample = build(list(module.parameters()), module)
    fused = is_fused(sample, forms)
    is_simulated = fused and config.optimizer.type != "Muon"  # A simulated model may lack the names that it goes by.
    return PlannedOptimizer.like(sample, fused=fused, element_wise=element_wise, build=build if is_simulated else None)


def with_choice(config: Config, row: Row, nvme_path: str | None = None) -> dict[str, Any]:
    """The user's config with this row's stage, offloads and budget. `nvme_path` is for an offload that has no path."""
    given = config.zero_optimization
    nvme_path = nvme_path or given.offload_optimizer.nvme_path or given.offload_param.nvme_path
    written = copy.deepcopy(config.raw)
    zero = written["zero_optimization"] = {**section(written, "zero_optimization"), "stage": row.stage}
    if own := section(written, "shardwise"):  # Beside a chosen stage these would only draw a warning.
        written["shardwise"] = {key: value for key, value in own.items() if key not in ("tokens", "device_memory")}
    if row.memory_budget not in (None, config.shardwise.memory_budget):
        written["shardwise"] = {**section(written, "shardwise"), "memory_budget": write_budget(row.memory_budget)}
    if row.stage == 3 and "max_reuse_distance" not in given.model_fields_set:
        zero.pop("max_reuse_distance", None)
        zero["stage3_max_reuse_distance"] = 0
    for name, device in (("offload_optimizer", row.offload_optimizer), ("offload_param", row.offload_param)):
        if device != "none":
            zero[name] = {"pin_memory": True, **section(zero, name), "device": device}
        if device == "nvme":
            zero[name]["nvme_path"] = getattr(given, name).nvme_path or nvme_path
    return written


def _offload_rule(given: models.Offload) -> OffloadRule:
    is_set = given.model_fields_set
    return OffloadRule(
        device=given.device if "device" in is_set else None,
        path=given.nvme_path,
        pin_memory=given.pin_memory if "pin_memory" in is_set else True,
    )


def _size(name: str, value: int | str) -> int:
    try:
        return parse_size(value)
    except ValueError as error:
        raise PlanError(f"{name} is {value!r}, but {error}.") from None


def _network(ranks: int, per_node: int | None, inside: object, between: object) -> Network | None:
    """None if nothing is said of it. A bandwidth that no traffic would use may be missing."""
    if per_node is None:
        if inside is None and between is None:
            return None
        raise PlanError("A bandwidth was given without the ranks per node. Give those too.")
    per_node = min(per_node, ranks)
    if ranks % per_node:
        raise PlanError(f"{ranks} ranks do not fill nodes of {per_node}. Give ranks per node that divide them.")

    def bandwidth(name: str, value: object, is_used: bool) -> float:
        if value is None and is_used:
            raise PlanError(f"The search of parallel sizes needs the {name} bandwidth. Give it, such as 50GB/s.")
        try:
            return math.inf if value is None else parse_bandwidth(value)
        except ValueError as error:
            raise PlanError(f"The {name} bandwidth is {value!r}, but {error}.") from None

    nodes = ranks // per_node
    return Network(
        nodes, per_node, bandwidth("intra-node", inside, per_node > 1), bandwidth("inter-node", between, nodes > 1)
    )


def _config(source: Source | None, batch: int | None, ranks: int, *, searches: bool) -> tuple[Config, list[str]]:
    """The config, and its keys that are still "auto"."""
    if source is None:
        source = {"train_micro_batch_size_per_gpu": batch or 1, "bf16": {"enabled": True}}
        source = {**source, "optimizer": {"type": "AdamW", "params": {}}}
    early, findings, _ = examine(source, world_size=None, early=True)
    sizes = splitting_of(early).sizes
    if ranks % sizes.ranks_per_batch or ranks % (sizes.experts * sizes.pipeline):
        raise PlanError(f"The config has {sizes}, which does not divide {ranks} rank(s). Change either.")
    if sizes.is_split:
        source = with_any_stage(early.raw)
    given = early.model_fields_set
    if searches and TOTAL in given and STEPS not in given and (batch or MICRO in given):
        config = load_config(source, world_size=None)  # The sizes will say how many ranks share that batch.
    else:
        config = _load(source, sizes, ranks, findings.unfilled)
    micro = config.train_micro_batch_size_per_gpu
    if batch not in (None, micro) and MICRO in config.model_fields_set:
        raise PlanError(f"batch is {batch}, but the config's micro-batch is {micro}. Leave batch out.")
    return config, findings.unfilled


def _load(source: Source, sizes: Sizes, ranks: int, unfilled: list[str]) -> Config:
    """One that Trainer is going to complete keeps its "auto" values."""
    return load_config(source, world_size=None if unfilled else ranks // sizes.ranks_per_batch)
