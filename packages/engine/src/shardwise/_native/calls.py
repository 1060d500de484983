"""The calls on a model that `shard` returned."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from shardwise._core.checkpoint.checkpointer import Folder, check_folder
from shardwise._core.checkpoint.plan import LoadOptions
from shardwise._core.checkpoint.user_state import plain
from shardwise._native.model import binding_of
from shardwise._native.optimizer import has_own


def save(
    model: nn.Module,
    folder: Folder,
    *,
    scheduler: Any = None,
    extra: Mapping[str, Any] | None = None,
    tag: str | None = None,
    latest: bool = True,
    exclude_frozen: bool = False,
) -> None:
    """Save the model, its optimizer's state, the random state and gradients that no step has used yet.

    Every rank must call it. The checkpoint appears whole or not at all, and loads on any number of ranks.

    Args:
        model: What `shard` returned.
        folder: The folder of the run's checkpoints.
        scheduler: Its state is saved too.
        extra: Values of your own, such as the epoch. `load` gives them back.
        tag: This checkpoint's name within `folder`. By default it is made of the count of steps.
        latest: Whether a `load` without a tag is to find this one.
        exclude_frozen: Leave out the weights that do not require gradients.

    Raises:
        CheckpointError: It could not be written. Earlier checkpoints are as they were.
    """
    trainer = binding_of(model, "shardwise.save").trainer
    check_folder("folder", folder)
    _check_scheduler(scheduler)
    if extra is not None and not isinstance(extra, Mapping):
        raise TypeError(f"extra must be a dict, and is a {type(extra).__name__}.")
    if trainer.updater is not None and has_own(trainer.updater.optimizer, "state_dict"):
        trainer.warn(
            f"shardwise.save stores the state and the groups of {type(trainer.updater.optimizer).__name__}, and does "
            "not call its own state_dict. Pass in extra whatever that method adds."
        )
    trainer.checkpoints.save(
        folder,
        None if tag is None else str(tag),
        user_state=plain(dict(extra or {})),
        scheduler=scheduler,
        latest=latest,
        exclude_frozen=exclude_frozen,
    )


def load(
    model: nn.Module,
    folder: Folder,
    *,
    scheduler: Any = None,
    tag: str | None = None,
    optimizer: bool = True,
    strict: bool = True,
    allow_pickle: bool | None = None,
) -> dict[str, Any] | None:
    """Resume from a checkpoint of `save`, of an engine's `save_checkpoint`, or of DeepSpeed. Every rank must call it.

    Args:
        model: What `shard` returned.
        folder: The folder that was given to `save`.
        scheduler: Its state is loaded too.
        tag: By default, the latest.
        optimizer: False loads the model alone, and leaves the count of steps and the random state too.
        strict: Whether the checkpoint must have just the model's names.
        allow_pickle: Load saved objects that could run code. By default, as `Checkpoints` says.

    Returns:
        The `extra` of `save`. None if no tag is given and the folder has no checkpoint.

    Raises:
        CheckpointError: It is missing or damaged, or does not fit. Nothing has been changed then.
    """
    binding = binding_of(model, "shardwise.load")
    trainer = binding.trainer
    check_folder("folder", folder)
    _check_scheduler(scheduler)
    with_optimizer = bool(optimizer)
    if with_optimizer and binding.optimizer_state is not None:
        binding.optimizer_state.let_go()
    loaded = trainer.checkpoints.load(
        folder,
        None if tag is None else str(tag),
        LoadOptions(strict=strict, optimizer=with_optimizer, progress=with_optimizer, allow_pickle=allow_pickle),
        scheduler=scheduler,
        arguments={"scheduler": scheduler is not None, "optimizer": with_optimizer, "strict": strict},
    )
    return None if loaded is None else loaded.user_state


def wait_for_save(model: nn.Module) -> None:
    """Wait until a save in the background is on disk. Every rank must call it.

    Raises:
        CheckpointError: That save failed.
    """
    binding_of(model, "shardwise.wait_for_save").trainer.checkpoints.wait_for_save()


def join(model: nn.Module) -> None:
    """A barrier that serves the gathers and reductions of other ranks until all have come.

    Call it where ranks did different work with the model, before a collective of your own or the end of the script.

    Args:
        model: What `shard` returned.

    Raises:
        RankError: Another rank made a different call that needs all ranks.
    """
    binding_of(model, "shardwise.join").trainer.model.join("shardwise.join()")


def scale_loss(model: nn.Module, loss: Tensor) -> Tensor:
    """The loss times the loss scale, which fp16 needs before `backward()`. `p.grad` does not show the scale.

    Args:
        model: What `shard` returned. If it has no loss scale, the factor is 1.
        loss: A tensor that requires gradients.
    """
    trainer = binding_of(model, "shardwise.scale_loss").trainer
    return trainer.model.scaled(loss, trainer.loss_scale)


def _check_scheduler(scheduler: object) -> None:
    if scheduler is not None and not (hasattr(scheduler, "state_dict") and hasattr(scheduler, "load_state_dict")):
        raise TypeError(f"scheduler needs state_dict and load_state_dict, which a {type(scheduler).__name__} lacks.")
