"""Warn of optimizers that step the engine's model beside the engine's own."""

from __future__ import annotations

from torch.optim import Optimizer

from shardwise._core import _torch_private
from shardwise._core.other_optimizers import Finding, Watch
from shardwise._core.trainer import Trainer

_CURE = "Give initialize one optimizer for all parameters, or use shardwise.shard, which allows a second one."


def watch(trainer: Trainer, own: list[Optimizer | None]) -> None:
    """Until the trainer is closed. `own` are the optimizers that the engine drives."""
    ids = {id(optimizer) for optimizer in own}
    trainer.on_close(Watch(trainer, _judge, lambda optimizer: id(optimizer) in ids).close)


def _judge(trainer: Trainer, optimizer: Optimizer, finding: Finding) -> None:
    kind = type(optimizer).__name__
    if finding.late:
        trainer.warn(
            f"{kind} steps a parameter that joined the model after initialize. The engine does not average its "
            "gradient, so the ranks drift apart unless you do. Finish the model before initialize."
        )
    elif not _torch_private.in_backward():
        trainer.warn(
            f"{kind} steps parameters of the engine's model, but is not its optimizer. It finds a gradient only at "
            f"stage 0 and before engine.step(), and otherwise does nothing. {_CURE}"
        )
    elif trainer.mesh.data.world_size > 1:
        trainer.warn(
            f"{kind} steps inside backward, where it has this rank's gradient alone, so the ranks drift apart unless "
            "you average that. Give the optimizer to initialize. To save the memory of gradients, use stage 2 or 3."
        )
