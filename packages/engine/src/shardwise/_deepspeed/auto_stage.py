"""`"stage": "auto"`: plan at start-up, for the model and the memory at hand."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import torch
from torch import nn

from shardwise._core.logging import logger
from shardwise._deepspeed.config import Config, ConfigError, load_config
from shardwise._deepspeed.config.values import is_auto
from shardwise._planner.errors import PlanError
from shardwise._planner.planner import Hardware, Planner, merit
from shardwise._planner.results import Plan, Row, describe
from shardwise._planner.sizes import show_size
from shardwise._planner.sources import find_subject
from shardwise._planner.subject import Subject, turn_on_recomputation
from shardwise_comm import Group
from shardwise_offload import host_memory

_USABLE_FOR_STATE = 0.5  # Where activations are unknown, the rest is left to them.


def choose_stage(config: Config, model: nn.Module, group: Group, own_optimizer: Any, mpu: Any) -> Config:
    """The config with the plan's choice in place of "auto". All ranks must call it, and get the same choice."""
    zero = config.raw.get("zero_optimization")
    if not (isinstance(zero, dict) and is_auto(zero.get("stage"))):
        if config.shardwise.tokens or config.shardwise.device_memory:
            config.notes.append('shardwise.tokens and shardwise.device_memory have no effect: the stage is not "auto".')
        return config
    planner, plan, subject = _plan(config, model, _hardware(config, group), mpu, own_optimizer)
    row = _agree(plan, group)
    if row.recompute and subject.has_switch and not subject.recomputes:
        turn_on_recomputation(model)
    if group.ranks[group.rank] == 0:
        sizes = f"{show_size(row.device_bytes)} of {show_size(plan.memory)}"
        logger.info('"stage": "auto" chose %s, and predicts a peak of %s on each rank.', describe(row), sizes)
    chosen = load_config(planner.written(row), world_size=group.world)
    chosen.notes += planner.caveats()
    if row.recompute and not model.training:  # As from_pretrained leaves it.
        chosen.notes.append("The plan counts on recomputation, which is off in eval mode. Call engine.train().")
    return chosen


def _agree(plan: Plan, group: Group) -> Row:
    """The fastest row that fits on every rank. Ranks that hold different parts of a model may have different plans."""
    group.agree("choices for the stage", [describe(row) for row in plan.rows])
    order = sorted(plan.rows, key=merit)
    places = group.transport.vote([len(order) if row.obstacle else order.index(row) for row in plan.rows])
    if min(places) == len(order):
        cause = "Nothing fits on every rank." if plan.choice else " ".join(plan.notes)
        raise ConfigError(f'The stage is "auto". {cause} If more memory is free, set shardwise.device_memory.')
    return plan.rows[places.index(min(places))]


def _plan(config: Config, model: nn.Module, hardware: Hardware, mpu: Any, own: Any) -> tuple[Planner, Plan, Subject]:
    why_not = "the model has an mpu" if mpu is not None else "shardwise.tokens is not set"
    if config.shardwise.tokens and mpu is None:
        try:
            subject = find_subject(model, None, config.train_micro_batch_size_per_gpu, config.shardwise.tokens)
            planner = Planner(subject, config, hardware, own_optimizer=own)
            return planner, planner.plan(may_recompute=subject.has_switch), subject
        except PlanError as error:
            why_not = f"shardwise.tokens could not be used. {str(error).rstrip('.')}"
    subject = Subject(model)
    planner = Planner(subject, config, dataclasses.replace(hardware, usable=_USABLE_FOR_STATE), why_not, own)
    return planner, planner.plan(), subject


def _hardware(config: Config, group: Group) -> Hardware:
    """The least that any rank has."""
    host = host_memory().available // _neighbours(group)
    device = host
    if group.device.type == "cuda":  # What torch holds already is the model, or free for it.
        device = torch.cuda.mem_get_info(group.device)[0] + torch.cuda.memory_reserved(group.device)
    group.sequencer.meet("the measurement of free memory")
    device, host = (-size for size in group.transport.vote([-(config.shardwise.device_memory or device), -host]))
    return Hardware(group.world, device, host, on_host=group.device.type == "cpu")


def _neighbours(group: Group) -> int:
    """The ranks that share this host's memory. If no launcher says, as many as there could be."""
    if said := os.environ.get("LOCAL_WORLD_SIZE"):
        return int(said)
    world = group.everyone.world
    return min(world, torch.cuda.device_count()) if group.device.type == "cuda" else world
