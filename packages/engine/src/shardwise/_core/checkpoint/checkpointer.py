"""Save and load a trainer, part by part. A load plans, verifies, and only then writes."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from shardwise._core.checkpoint.contents import Contents
from shardwise._core.checkpoint.feedback import FeedbackPart
from shardwise._core.checkpoint.inventory import Inventory, weight_name
from shardwise._core.checkpoint.last_step import LastStep
from shardwise._core.checkpoint.loaders import Loaders
from shardwise._core.checkpoint.optimizer import GradientsPart, OptimizerPart
from shardwise._core.checkpoint.outline import outline
from shardwise._core.checkpoint.plan import LoadOptions, LoadPlan, Source
from shardwise._core.checkpoint.progress import Counters, RandomStatePart
from shardwise._core.checkpoint.quantised import plan_quantised
from shardwise._core.checkpoint.schedule import SchedulerPart
from shardwise._core.checkpoint.weights import BuffersPart, WeightsPart, read_state_dict
from shardwise._core.logging import logger
from shardwise._core.model import ShardedModel
from shardwise._core.updater import Updater
from shardwise_checkpoint import (
    Checkpoint,
    CheckpointError,
    NoCheckpoint,
    Ranks,
    Saving,
    latest_tag,
    open_checkpoint,
    save,
)
from shardwise_comm import Group
from shardwise_offload import HostStore, host_memory
from shardwise_zero_partition import gathered

Folder = str | os.PathLike[str]


class Part(Protocol):
    """Something with state of its own in a checkpoint. A face's parts must not communicate."""

    def save(self, contents: Contents) -> None:
        """Add the state."""

    def plan_load(self, plan: LoadPlan) -> None:
        """Read and check what was saved, which may be nothing, and add the changes to the plan. Make none yet."""


class Loaded(NamedTuple):
    path: str
    user_state: dict[str, Any]
    world_size: int  # Of the run that saved it, like the next.
    data_parallel_size: int
    restored_gradients: bool


class Checkpointer:
    """Every rank of the job must make each call."""

    def __init__(
        self,
        module: nn.Module,
        model: ShardedModel,
        updater: Updater | None,
        counters: Counters,
        warn: Callable[[str], None],
    ) -> None:
        self.loaders = Loaders(warn)
        self.last_step = LastStep(model, self.loaders)
        self.obstacle_to_background: str | None = None  # It continues "... has no effect while".
        self._module = module
        self._model = model
        self._updater = updater
        self._counters = counters
        self._warn = warn

    def meet(self, call: str) -> Ranks:
        """Begin a call that reads or writes files: wait for the other ranks, and for the last save.

        The sequencer's meeting tells a rank that calls alone, where a bare collective would wait.
        """
        passes = self._model.passes
        passes.thread.require_free(f"The model in {call}()", in_pass=passes.is_running)
        for group in dict.fromkeys([self._model.group, self._model.group.everyone]):
            group.sequencer.meet(f"{call}()")
        self._queue.wait()
        return self._queue.ranks

    def save(
        self,
        folder: Folder,
        tag: str | None = None,
        *,
        user_state: Mapping[str, Any] | None = None,
        scheduler: Any = None,
        parts: Sequence[Part] = (),
        latest: bool = True,
        exclude_frozen: bool = False,
    ) -> None:
        """Save all that a resume needs under `folder/tag`, the gradients that no step has used yet included.

        After an interruption it saves the last whole step instead.

        Args:
            folder: The folder of the run's checkpoints.
            tag: This one's name. By default it is made of the count of steps.
            user_state: The caller's own values, which `load` gives back.
            scheduler: Its state is saved too.
            parts: The face's own state.
            latest: Whether a load without a tag is to find this one.
            exclude_frozen: Leave out the weights that do not require gradients.
        """
        model = self._model
        ranks, goes_back = self.last_step.begin_save(lambda: self.meet(model.wording.save))
        model.prepare_save()
        contents = Contents(Inventory(self._module, model, ranks), ranks, exclude_frozen)
        # These two communicate, which nothing inside `together` may.
        if not goes_back:
            GradientsPart(model, self._updater, self._warn).save(contents)
        elif any(ranks.exchange(model.has_gradients)):
            self._warn(f"{model.wording.save} follows an interruption, so it leaves out the step that was begun.")
        BuffersPart(self._module).save(contents)
        with ranks.together():
            own: list[Part] = [WeightsPart(self._module, model, self._updater)]
            if self._updater is not None:
                own += [OptimizerPart(self._updater, self._warn), FeedbackPart(model)]
            own += [self._counters, RandomStatePart(model.group.device), self._scheduler_part(scheduler)]
            self.loaders.save(contents, goes_back=goes_back)
            for part in (*own, *parts):
                part.save(contents)
        if goes_back:
            self.last_step.go_back(contents)
            script_steps_it = not parts  # Only the engine has parts, and it steps the scheduler within the update.
            if script_steps_it and getattr(scheduler, "last_epoch", None) == self._counters.steps - 1:
                self._warn(
                    "The script was interrupted between the optimizer's step and the scheduler's, so the saved "
                    "scheduler is one step behind. After loading, call scheduler.step() once."
                )
        contents.counters["dp_world_size"] = model.group.world_size

        settings = model.settings.checkpoints
        obstacle = self.obstacle_to_background
        if contents.is_on_disk:
            obstacle = "state is on disk: its copy would not fit in memory"
        background = settings.background
        if background and (obstacle := next(filter(None, ranks.exchange(obstacle)), None)):
            self._warn(f"{model.wording.background_save} has no effect while {obstacle}.")
            background = False
        self._queue.saving = save(
            folder,
            f"global_step{self._counters.steps}" if tag is None else tag,
            contents.windowed_ranges(),
            aliases=contents.aliases,
            objects={**contents.objects, "client_state": dict(user_state or {})},
            ranks=ranks,
            latest=latest,
            keep_last=settings.keep_last or None,
            node_local=settings.node_local,
            background=background,
        )

    def wait_for_save(self) -> None:
        """Wait until a save in the background is on disk, and raise its error if it failed."""
        self.meet(self._model.wording.wait_for_save)

    def load(
        self,
        folder: Folder,
        tag: str | None = None,
        options: LoadOptions | None = None,
        *,
        scheduler: Any = None,
        parts: Sequence[Part] = (),
        arguments: Mapping[str, object] | None = None,
    ) -> Loaded | None:
        """Resume from `folder/tag`, saved through either face and on any number of ranks.

        Args:
            folder: The folder that was given to `save`.
            tag: By default, the latest.
            options: What to load.
            scheduler: Its state is loaded too.
            parts: The face's own state. They plan after the optimizer and before the gradients.
            arguments: The face's flags by their names. Ranks must agree on them.

        Returns:
            None if no tag is given and there is nothing to load.

        Raises:
            CheckpointError: It is missing or damaged, or does not fit. Nothing has been changed then, unless
                reading failed after all was verified. The model then refuses to run until a load succeeds.
        """
        options = options or LoadOptions()
        model = self._model
        model.require_at_hand(model.wording.load)
        ranks = self.meet(model.wording.load)
        model.write_back()
        lines = [f"{name}={bool(flag)}" for name, flag in (arguments or {}).items()]
        model.group.everyone.agree(f"arguments to {model.wording.load}", lines)
        for tries_left in (2, 1, 0):
            try:
                checkpoint = open_checkpoint(folder, tag, ranks=ranks)
            except NoCheckpoint as error:
                with ranks.together():
                    must_exist = tag is not None or bool(model.half_loaded) or latest_tag(folder) is not None
                if any(ranks.exchange(must_exist)):
                    raise
                if ranks.rank == 0:
                    logger.warning("Nothing was loaded. %s", error)
                break
            with checkpoint:
                try:
                    return self._load(checkpoint, ranks, options, self._parts_to_load(options, scheduler, parts))
                except CheckpointError:
                    # Another job may have pruned it meanwhile, or saved over it.
                    if not tries_left or not any(ranks.exchange(checkpoint.is_removed())):
                        raise
        return None

    @property
    def _queue(self) -> _SaveQueue:
        return self._model.group.everyone.companion(_SaveQueue)

    def _scheduler_part(self, scheduler: Any) -> SchedulerPart:
        groups = [] if self._updater is None else self._updater.optimizer.param_groups
        return SchedulerPart(scheduler, groups, self._model.wording, self._warn)

    def _parts_to_load(self, options: LoadOptions, scheduler: Any, extra: Sequence[Part]) -> list[Part]:
        parts: list[Part] = [WeightsPart(self._module, self._model, self._updater), BuffersPart(self._module)]
        if options.optimizer and self._updater is not None:
            parts.append(OptimizerPart(self._updater, self._warn))
        parts += [FeedbackPart(self._model), *extra]
        if options.progress:
            parts.append(GradientsPart(self._model, self._updater, self._warn))
            parts += [self._counters, self.loaders, RandomStatePart(self._model.group.device)]
        return [*parts, self._scheduler_part(scheduler)]

    def _load(self, checkpoint: Checkpoint, ranks: Ranks, options: LoadOptions, parts: Sequence[Part]) -> Loaded:
        model = self._model
        inventory = Inventory(self._module, model, ranks)
        if hasattr(checkpoint, "expect_model"):
            known = outline(self._module, inventory, self._updater, ranks)
            with ranks.together():
                for warning in checkpoint.expect_model(**known):
                    self._warn(warning)
        unexpected = self._unexpected_keys(checkpoint, inventory, ranks)
        allow_pickle = model.settings.checkpoints.allow_pickle if options.allow_pickle is None else options.allow_pickle
        with ranks.together():
            if isinstance(checkpoint.path, str):
                checkpoint.keep_downloads(self._room_for_downloads())
            source = Source(checkpoint, ranks, allow_pickle, inventory.shard)
            plan = LoadPlan(source, inventory, options, model.stores.window)
            if options.load_weights is None:
                plan_quantised(plan, model.wording.not_strict, self._warn)
            for part in parts:
                part.plan_load(plan)
            if options.strict and options.load_weights is None:
                self._require_same_keys(checkpoint, plan.missing, unexpected)
            checkpoint.verify(plan.reads)
            user_state: dict[str, Any] = source.get("client_state", {})

        with plan.attempting(ranks):
            if options.load_weights is not None:
                with gathered(self._module.parameters()), ranks.together():
                    options.load_weights(read_state_dict(plan))
                model.write_back()
        changed = {"weights", "optimizer"} if options.optimizer and self._updater is not None else {"weights"}
        model.half_loaded |= changed
        with ranks.together(), torch.no_grad():
            self.last_step.begin_update()
            model.clear_gradients()
            for write in plan.writes:
                write()
        model.half_loaded -= changed
        if self._updater is not None:
            model.set_loss_scale(self._updater.loss_scale, converts=False)
        model.update(model.units, lambda unit: None)
        model.group.sequencer.meet(f"the end of {model.wording.load}")
        self.last_step.mark(within_step=plan.restores_gradients)
        data_parallel_size = plan.counters.get("dp_world_size", checkpoint.world)
        return Loaded(str(checkpoint.path), user_state, checkpoint.world, data_parallel_size, plan.restores_gradients)

    def _room_for_downloads(self) -> int:
        """A third of this rank's share of what is free, since the load may yet have to create the optimizer's state."""
        return host_memory().available // (3 * self._model.group.local_world_size)

    def _unexpected_keys(self, checkpoint: Checkpoint, inventory: Inventory, ranks: Ranks) -> list[str]:
        """Those of the checkpoint that no rank's model has."""
        known = {weight_name(key) for keys in (*inventory.keys.values(), inventory.buffers) for key in keys}
        names = [name for name in (*checkpoint.tensors, *checkpoint.aliases) if name.startswith("model/")]
        names = [name for name in names if name not in known]
        if inventory.differs_among_ranks:
            names = sorted(set(names).intersection(*ranks.exchange(names)))
        return [name.removeprefix("model/") for name in names]

    def _require_same_keys(self, checkpoint: Checkpoint, missing: list[str], unexpected: list[str]) -> None:
        if not missing and not unexpected:
            return
        lists = {"Missing key(s)": missing, "Unexpected key(s)": unexpected}
        found = " ".join(f"{title}: {_first_few(names)}." for title, names in lists.items() if names)
        is_split = any("@" in name for name in (*missing, *unexpected))
        cure = "Use the same model-parallel and expert-parallel sizes" if is_split else "Build the same model"
        raise CheckpointError(
            f"{checkpoint.path} is not of this model. {found} {cure}, or pass {self._model.wording.not_strict}."
        )


def check_folder(name: str, folder: object) -> None:
    """Raise ValueError unless the argument `name` is a path."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ValueError(f"{name} must be the path of a folder, and is {folder!r}.")


class _SaveQueue:
    """One for the process, so that the saves and loads of all its trainers keep one order."""

    def __init__(self, group: Group) -> None:
        self.ranks = Ranks(group=group.host_group, failure=group.failure, allocate_pinned=_pinned_bytes)
        self.saving: Saving | None = None

    def wait(self) -> None:
        """Raises the error of the last save, once."""
        saving = self.saving
        self.saving = None
        if saving is not None:
            saving.wait()


def _pinned_bytes(nbytes: int) -> Tensor:
    return HostStore(pin_memory=True).allocate(nbytes, torch.uint8)


def _first_few(names: Collection[str]) -> str:
    shown = ", ".join(list(names)[:8])
    return shown if len(names) <= 8 else f"{shown} and {len(names) - 8} more"
