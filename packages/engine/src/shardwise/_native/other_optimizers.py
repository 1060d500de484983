"""Stop the optimizers that did not go through `shard`, where they would train a sharded model wrongly."""

from __future__ import annotations

from torch.optim import Optimizer

from shardwise._core import _torch_private
from shardwise._core.other_optimizers import Finding, Watch
from shardwise._core.trainer import Trainer
from shardwise._native.optimizer import is_sharded


def watch(trainer: Trainer) -> Watch:
    return Watch(trainer, _judge, is_sharded)


def _judge(trainer: Trainer, optimizer: Optimizer, finding: Finding) -> None:
    kind = type(optimizer).__name__
    _, sharded, late = finding
    if late:
        raise RuntimeError(
            f"{kind} steps {late}, which joined the model after shard(), so its gradient is not averaged and the "
            "ranks would drift apart. Finish the model first, or shard it again with a new optimizer."
        )
    if trainer.mesh.data.world_size > 1 and _torch_private.in_backward():
        raise RuntimeError(
            f"{kind} steps {sharded} inside backward, where it has this rank's gradient alone. Step after "
            "backward. To save the memory of gradients, use stage 2 or 3."
        )
    scale = trainer.settings.precision.loss_scale
    if trainer.updater is not None and scale is not None and (scale.dynamic or scale.initial != 1):
        raise RuntimeError(
            f"{kind} steps {sharded}, but only the optimizer that shard() got skips a step in which the loss scale "
            "overflows. Give that one all parameters, or use bf16, or your own torch.autocast and GradScaler."
        )
    trainer.warn(
        f"{kind} steps parameters of a sharded model, and was not passed to shard(). It works, but slowly and with "
        "whole state on every rank. If you can, build one optimizer for all parameters, and pass it to shard()."
    )
