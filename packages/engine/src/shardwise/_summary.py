"""What the engine says at start-up, and what it compares across ranks."""

from __future__ import annotations

import torch

import shardwise_kernels as kernels
from shardwise._config import Config
from shardwise._model import ShardedModel
from shardwise_precision import FusedAdam

_PRECISIONS = {None: "the model's own precision", torch.bfloat16: "bf16", torch.float16: "fp16"}


def summary(model: ShardedModel, config: Config, optimizer: torch.optim.Optimizer | None, scheduler: object) -> str:
    group, params = model.group, [segment.param for unit in model.units for segment in unit.segments]
    total, trainable = (sum(p.shape.numel() for p in params if p.requires_grad or every) for every in (True, False))
    status = kernels.status()
    update = "no optimizer" if optimizer is None else type(optimizer).__name__
    if isinstance(optimizer, FusedAdam):
        update = "fused AdamW" if optimizer.defaults["adam_w_mode"] else "fused Adam"
    if scheduler is not None:
        update += f" with {type(scheduler).__name__}"
    clipping = f"clipping at {config.gradient_clipping:g}" if config.gradient_clipping else "no clipping"
    return (
        f"ZeRO stage {model.options.stage}, {total:,} parameters ({trainable:,} trainable) "
        f"in {_PRECISIONS[config.dtype]}; {update}, {clipping}\n"
        f"  batch {config.train_batch_size} = {config.train_micro_batch_size_per_gpu} per rank x "
        f"{config.gradient_accumulation_steps} accumulated x {group.world} on {group.device.type}; "
        f"transport: {group.transport.name}; kernels: {status.cuda if group.device.type == 'cuda' else status.cpu}"
    )


def settings(config: Config, optimizer: torch.optim.Optimizer | None) -> list[str]:
    """What must be alike on all ranks, beyond the model and its sharding."""
    names = ("train_batch_size", "gradient_accumulation_steps", "gradient_clipping", "optimizer", "scheduler")
    lines = [f"{name}={getattr(config, name)}" for name in names]
    for name in ("zero_optimization", "fp16", "bf16"):
        lines += [f"{name}.{key}={value}" for key, value in getattr(config, name)]
    lines.append(f"the optimizer {type(optimizer).__name__}")
    for index, group in enumerate(optimizer.param_groups if optimizer else ()):
        lines.append(f"{len(group['params'])} parameters in optimizer group {index}")
        plain = {key: value for key, value in group.items() if isinstance(value, int | float | tuple)}
        lines += [f"{key}={value} in optimizer group {index}" for key, value in plain.items()]
    return lines
