"""The calls with which a script starts."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import shardwise_comm
from shardwise._deepspeed.auto_stage import choose_stage
from shardwise._deepspeed.config import ConfigError, load_config
from shardwise._deepspeed.engine import DeepSpeedEngine
from shardwise._deepspeed.optimizer import ShardedOptimizer
from shardwise._deepspeed.parallel import data_parallel_group, use_device_rank
from shardwise._deepspeed.shim import _lightning
from shardwise._deepspeed.shim._accelerate import note_backend
from shardwise._scheduler.environment import adopt_mpi_task, refuse_lone_tasks

ConfigSource = Mapping[str, Any] | str | os.PathLike[str]
_DEFAULT_PORT = 29500
_DEFAULT_TIMEOUT = timedelta(minutes=10)


def initialize(
    args: Any = None,
    model: torch.nn.Module | None = None,
    optimizer: torch.optim.Optimizer | Callable[..., torch.optim.Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = _DEFAULT_PORT,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[..., Any] | None = None,
    config: ConfigSource | None = None,
    mesh_param: Any = None,
    config_params: ConfigSource | None = None,
) -> tuple[DeepSpeedEngine, ShardedOptimizer | None, Any, Any]:
    """Shard `model` in place, and return (engine, optimizer, data loader, scheduler). Every rank must call it.

    The config is a dict or a file, given as `config` or as `args.deepspeed_config`. An `optimizer` or `lr_scheduler`,
    as an object or a factory, takes the place of the config's. `args.device_rank` chooses the GPU.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"initialize needs model=<torch.nn.Module>, and got {type(model).__name__}.")
    if isinstance(model, DeepSpeedEngine):
        raise TypeError("The model is already an engine. Pass engine.module to start anew.")
    if mesh_param is not None:
        raise NotImplementedError("mesh_param asks for sequence parallelism, which is not supported. Leave it out.")
    source = _config_source(args, config, config_params)
    use_device_rank(args)
    init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    group = data_parallel_group(mpu)
    checked = load_config(source, world_size=group.world_size)
    checked = choose_stage(checked, model, shardwise_comm.Mesh.over(group), optimizer, mpu)
    engine = DeepSpeedEngine(model, checked, group, mpu, optimizer, model_parameters, lr_scheduler)
    _lightning.adapt(DeepSpeedEngine)
    engine.collate_fn = collate_fn
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    if hasattr(args, "local_rank"):
        args.local_rank = engine.local_rank
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = _DEFAULT_PORT,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Start torch.distributed, unless it is running. With no launcher, this process is the only rank.

    The tasks of mpirun become the ranks, unless `auto_mpi_discovery` is off.
    `timeout` bounds every wait for another rank. It defaults to DEEPSPEED_TIMEOUT minutes, or else to 10.
    """
    if dist.is_initialized():
        return
    if dist_init_required is False:
        raise RuntimeError("dist_init_required is False, but torch.distributed is not running. Start it, or pass None.")
    if timeout is None and (minutes := os.environ.get("DEEPSPEED_TIMEOUT")):
        try:
            timeout = timedelta(minutes=float(minutes))
        except ValueError:
            raise ValueError(f"DEEPSPEED_TIMEOUT is '{minutes}'. Set it to a number of minutes.") from None
    if auto_mpi_discovery and world_size != 1:
        adopt_mpi_task(
            (timeout or _DEFAULT_TIMEOUT).total_seconds(),
            needs_address=init_method in (None, "env://"),
            use_job_port=distributed_port == _DEFAULT_PORT,
        )
    if world_size < 0:
        refuse_lone_tasks()
    if "MASTER_ADDR" in os.environ:
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
    shardwise_comm.init_distributed(
        dist_backend, timeout=timeout, init_method=init_method, rank=rank, world_size=world_size
    )
    note_backend()


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add `--deepspeed` and `--deepspeed_config`, and their older names, to a script's parser."""
    group = parser.add_argument_group("Shardwise")
    group.add_argument("--deepspeed", action="store_true", help="a switch for the script itself to read")
    group.add_argument("--deepspeed_config", metavar="FILE", help="the engine's JSON config")
    group.add_argument("--deepscale", action="store_true", help=argparse.SUPPRESS)
    group.add_argument("--deepscale_config", help=argparse.SUPPRESS)
    return parser


def _config_source(args: Any, config: ConfigSource | None, config_params: ConfigSource | None) -> ConfigSource:
    places = {"config": config, "config_params": config_params}
    places |= {f"args.{name}": getattr(args, name, None) for name in ("deepspeed_config", "deepscale_config")}
    given = {name: value for name, value in places.items() if value is not None}
    if not given:
        raise ConfigError("No config was given. Pass config=<dict or file>, or args with --deepspeed_config FILE.")
    first, *others = given.values()
    if any(other != first for other in others):
        raise ConfigError(f"Different configs were given as {' and '.join(given)}. Give only one.")
    return first
