"""`"stage": "auto"`: have the planner choose, and load the config again with its choice."""

from __future__ import annotations

from typing import Any

from torch import nn

from shardwise._deepspeed.config import Config, ConfigError, load_config
from shardwise._deepspeed.config.values import is_auto
from shardwise._deepspeed.parallel import sequence_size
from shardwise._deepspeed.planning import to_planned_optimizer, to_search_space, with_choice
from shardwise._deepspeed.wording import WORDING
from shardwise._planner.choice import choose
from shardwise._planner.errors import NothingFits
from shardwise_comm import Mesh


def choose_stage(config: Config, model: nn.Module, mesh: Mesh, own_optimizer: Any, mpu: Any) -> Config:
    """The config with the plan's choice in place of "auto". All ranks must call it, and get the same choice."""
    zero = config.raw.get("zero_optimization")
    if not (isinstance(zero, dict) and is_auto(zero.get("stage"))):
        if config.shardwise.tokens or config.shardwise.device_memory:
            config.notes.append('shardwise.tokens and shardwise.device_memory have no effect: the stage is not "auto".')
        return config
    world_size = mesh.data.world_size
    try:
        decision = choose(
            model,
            to_planned_optimizer(config, own_optimizer),
            to_search_space(config, world_size, mesh.device),
            mesh,
            batch_size=config.train_micro_batch_size_per_gpu,
            tokens=config.shardwise.tokens if mpu is None else None,
            micro_batches=config.gradient_accumulation_steps,
            device_memory=config.shardwise.device_memory,
            why_no_tokens=None if mpu is None else "the model has an mpu",
            wording=WORDING,
        )
    except NothingFits as error:
        raise ConfigError(str(error)) from None
    chosen = load_config(with_choice(config, decision.row), world_size=world_size // sequence_size(mpu))
    chosen.notes += decision.notes
    return chosen
