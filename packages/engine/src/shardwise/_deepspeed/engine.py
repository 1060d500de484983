"""The engine: DeepSpeed's training calls over a sharded model."""

from __future__ import annotations

import contextlib
import inspect
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise._core._torch_private import map_tensors
from shardwise._core.logging import logger
from shardwise._core.model import ShardedModel
from shardwise._core.observer import Observer
from shardwise._core.optimizer import ShardedOptimizer, build_optimizer, uses_loss_scale
from shardwise._deepspeed.accessors import Accessors
from shardwise._deepspeed.checkpoint_calls import CheckpointCalls
from shardwise._deepspeed.compile_calls import CompileCalls
from shardwise._deepspeed.config import Config
from shardwise._deepspeed.data import make_loader
from shardwise._deepspeed.offload_calls import OffloadCalls
from shardwise._deepspeed.parallel import counted_elsewhere, expert_groups
from shardwise._deepspeed.schedules import build_scheduler
from shardwise._deepspeed.summary import dumped_state, settings, start_up_notes, summary
from shardwise._deepspeed.translate import to_settings
from shardwise_comm import Group


class DeepSpeedEngine(Accessors, CheckpointCalls, CompileCalls, OffloadCalls, nn.Module):
    """Made by `initialize`. Attributes that it lacks are looked up on the model."""

    def __init__(
        self,
        model: nn.Module,
        config: Config,
        group: Group,
        mpu: Any,
        optimizer: Any,
        model_parameters: Iterable[Any] | None,
        lr_scheduler: Any,
    ) -> None:
        super().__init__()
        self.module, self.training = model, model.training
        self._config, self.config, self.mpu = config, config.raw, mpu
        self.device, self.global_rank, self.world_size = group.device, dist.get_rank(), dist.get_world_size()
        self.local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        self.dp_world_size, self.mp_world_size = group.world, self.world_size // group.world
        self.data_parallel_group = dist.group.WORLD if mpu is None else mpu.get_data_parallel_group()
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0
        self.training_dataloader: Any = None
        self.collate_fn: Callable[..., Any] | None = None
        self._boundary: bool | None = None
        self._in_no_sync = self._step_applied = False
        self._said: set[str] = set()
        for note in config.notes:
            self._warn_once(note)

        parameters = list(model.parameters() if model_parameters is None else model_parameters)
        basic = self.basic_optimizer = build_optimizer(optimizer, parameters, config, model)
        group.agree("configs", settings(config, basic))
        translated = to_settings(config, group.world, group.device)
        self._observer = Observer(translated.telemetry, group)
        param_groups = [] if basic is None else basic.param_groups
        trained = [param for settings in param_groups for param in settings["params"]]
        offered = [{**item, "params": _as_list(item["params"])} for item in parameters if isinstance(item, dict)]
        experts = expert_groups(model, [*offered, *param_groups], group, mpu, config.use_data_before_expert_parallelism)
        self._model = ShardedModel(model, translated, None if basic is None else trained, group, experts, config=config)
        uncounted = counted_elsewhere([*model.parameters(), *trained], mpu)
        self.optimizer = None if basic is None else ShardedOptimizer(basic, self._model, config, uncounted)
        self.client_optimizer = optimizer
        self._model.rescale_others(_rescaler(self))
        self._finalizer = weakref.finalize(self, _release, self._model, self.optimizer, self._observer)
        self._finalizer.atexit = False
        self.lr_scheduler = self._build_scheduler(lr_scheduler)

        for note in start_up_notes(model, config, group, trained, optimizer is not None):
            self._warn_once(note)
        if self.global_rank == 0:
            logger.info("%s", summary(self._model, config, basic, self.lr_scheduler))
        if self.global_rank == 0 and config.dump_state:
            details = {"sharding": self._model.options, "optimizer": basic, "scheduler": self.lr_scheduler}
            logger.info("%s", dumped_state(config, details))
        self._observer.started()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            module = self.__dict__.get("_modules", {}).get("module")
            if module is not None and not name.startswith("__") and hasattr(module, name):
                return getattr(module, name)
            raise

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._config.fp16.enabled and self._config.fp16.auto_cast:
            args, kwargs = map_tensors(lambda t: t.half() if t.is_floating_point() else t, (args, kwargs))
        self._plan_reduction()  # For a script that calls loss.backward() itself.
        autocast = self._config.torch_autocast
        precision = torch.autocast(self.device.type, autocast.dtype) if autocast.enabled else contextlib.nullcontext()
        with self._observer.phase("forward"), self._model.forward(), precision:
            return self.module(*args, **kwargs)

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        """Add this loss's gradients. Returns the loss, divided by the accumulation steps if `scale_wrt_gas`."""
        optimizer = self._need_optimizer("backward")
        if not isinstance(loss, Tensor) or loss.shape.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise ValueError(f"backward needs the loss as a tensor of one element, and got {got}. Pass its mean.")
        steps = self.gradient_accumulation_steps() if scale_wrt_gas else 1
        self._plan_reduction()
        with self._observer.phase("backward"):
            self._model.backward(loss, optimizer.loss_scale / steps, retain_graph=retain_graph)
        self._observer.note_loss(loss := loss / steps)
        return loss

    def allreduce_gradients(self, bucket_size: int | None = None) -> None:
        """Reduce now whatever gradients are still local. `step` does so anyway. Every rank must call it."""
        if bucket_size is not None:
            self._warn_once("allreduce_gradients: bucket_size has no effect; reduce_bucket_size in the config does.")
        self._model.finish_gradients("allreduce_gradients", step_follows=False)

    def scale(self, loss: Tensor) -> Tensor:
        """The loss times the fp16 loss scale, for a script that calls `.backward()` itself."""
        return self._model.scaled(loss, self._need_optimizer("scale").loss_scale)

    def join(self) -> None:
        """Serve other ranks until all have called this. Use it where ranks did different work, before a collective."""
        self._model.group.sequencer.meet("engine.join()")

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """End a micro-batch. At an accumulation boundary: clip, update, clear the gradients and step the schedule."""
        optimizer = self._need_optimizer("step")
        if self._in_no_sync:
            raise RuntimeError("step() was called inside no_sync(). Leave the block first.")
        boundary = self.is_gradient_accumulation_boundary()
        self._step_applied = False
        self._model.end_micro_batch(boundary)
        if boundary:
            if self._config.compile.deepcompile and not self.is_compiled:
                self._warn_once("compile.deepcompile has no effect until the script calls engine.compile().")
            arguments = () if lr_kwargs else self._scheduler_arguments()
            with self._observer.phase("step"):
                optimizer.step()
            self._step_applied = not optimizer.overflow
            self.skipped_steps += optimizer.overflow
            self.global_steps += 1
            self.global_samples += self.train_batch_size()
            if self._step_applied and self.lr_scheduler is not None:
                self.lr_scheduler.step(*arguments, **(lr_kwargs or {}))
            self._observer.after_update(
                steps=self.global_steps,
                samples=self.global_samples,
                batch_size=self.train_batch_size(),
                skipped=self.skipped_steps,
                lrs=self.get_lr(),
                loss_scale=optimizer.loss_scale if uses_loss_scale(self._config, self.device) else None,
                grad_norm=self.get_global_grad_norm() or 0.0,
            )
        self.micro_steps += 1

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Throw away the gradients accumulated since the last update."""
        self._model.discard_gradients([segment for unit in self._model.units for segment in unit.segments])

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Keep gradients local inside. At stages 2 and 3 they are still reduced, with the same result."""
        if self.zero_optimization_partition_gradients():
            self._warn_once("no_sync() saves no communication at stages 2 and 3, where no rank keeps whole gradients.")
        before, self._in_no_sync = self._in_no_sync, True
        self._plan_reduction()
        try:
            yield
        finally:
            self._in_no_sync = before

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` updates the weights."""
        if self._boundary is not None:
            return self._boundary
        return (self.micro_steps + 1) % self.gradient_accumulation_steps() == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Overrule the count of micro-batches, until None is set."""
        self._boundary = is_boundary

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Change the global batch by changing the number of accumulation steps."""
        unit = self.train_micro_batch_size_per_gpu() * self.dp_world_size
        if train_batch_size <= 0 or train_batch_size % unit:
            raise ValueError(f"The batch size {train_batch_size} must be a multiple of micro-batch x ranks, {unit}.")
        self._config.train_batch_size = train_batch_size
        self._config.gradient_accumulation_steps = train_batch_size // unit

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        """Change the global batch by changing the micro-batch."""
        self._config.train_micro_batch_size_per_gpu = micro_batch_size
        self._config.train_batch_size = micro_batch_size * self.gradient_accumulation_steps() * self.dp_world_size

    def was_step_applied(self) -> bool:
        return self._step_applied

    def get_global_grad_norm(self) -> float | None:
        """Of the last update's gradients, unscaled and before clipping. None before the first."""
        return self.optimizer._norm if self.optimizer else None

    def get_lr(self) -> list[float]:
        return [float(group["lr"]) for group in self._groups()]

    def get_mom(self) -> list[Any]:
        return [group.get("betas", group.get("momentum", 0.0)) for group in self._groups()]

    def empty_partition_cache(self) -> None:
        """Release the weights that were kept for reuse, and idle buffers. Every rank must call it."""
        self.join()
        self._model.settle()
        self._model.group.pool.clear()

    def get_data_parallel_rank(self) -> int:
        return self._model.group.rank

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Callable[..., Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> Any:
        """A loader of this rank's share of the dataset. On the "train" route it is reshuffled each epoch."""
        return make_loader(
            dataset,
            batch_size=batch_size or self.train_micro_batch_size_per_gpu(),
            rank=self.get_data_parallel_rank(),
            world_size=self.dp_world_size,
            collate_fn=collate_fn or self.collate_fn,
            drop_last=self._config.dataloader_drop_last,
            pin_memory=pin_memory and self.device.type == "cuda",
            sampler=data_sampler,
            num_workers=num_local_io_workers or 0,
            shuffle=route == "train",
        )

    def destroy(self) -> None:
        """Free the optimizer's state, the gradients and all buffers. Dropping the engine does the same."""
        if self._compilation is not None:
            self._compilation.close()
        self._finalizer()

    def _build_scheduler(self, given: Any) -> Any:
        configured = self._config.scheduler
        if given is not None and configured is not None:
            self._warn_once("The config's scheduler is not used, because a scheduler was passed to initialize.")
        if self.optimizer is None:
            if given is not None or configured is not None:
                self._warn_once("The scheduler is not used, because there is no optimizer.")
            return None
        if given is not None:
            return given(self.basic_optimizer) if callable(given) else given
        return build_scheduler(configured.type, configured.params, self.optimizer) if configured else None

    def _scheduler_arguments(self) -> tuple[int, ...]:
        """Megatron's schedulers count samples, and must be told how many the step had."""
        if self.lr_scheduler is None:
            return ()
        parameters = inspect.signature(self.lr_scheduler.step).parameters.values()
        needed = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
        if "metrics" in needed:
            raise ValueError('This scheduler needs a metric. Call engine.step(lr_kwargs={"metrics": value}).')
        return (self.train_batch_size(),) if needed else ()

    def _plan_reduction(self) -> None:
        self._model.defer_reduction(self._in_no_sync or not self.is_gradient_accumulation_boundary())

    def _groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups if self.optimizer else []

    def _need_optimizer(self, call: str) -> ShardedOptimizer:
        if self.optimizer is None:
            raise RuntimeError(
                f'{call}() needs an optimizer. Pass one to initialize, or add "optimizer" to the config.'
            )
        return self.optimizer

    def _warn_once(self, message: str) -> None:
        if self.global_rank == 0 and message not in self._said:
            self._said.add(message)
            logger.warning("%s", message)


def _as_list(params: Any) -> list[Tensor]:
    return [params] if isinstance(params, Tensor) else [p for p in params if isinstance(p, Tensor)]


def _rescaler(engine: DeepSpeedEngine) -> Callable[[float | None], float]:
    """Brings other backward passes' gradients to the scale of the engine's own, without keeping it alive."""
    reference = weakref.ref(engine)

    def rescale(loss_factor: float | None) -> float:
        live = reference()
        if live is None or live.optimizer is None:
            return 1.0
        if loss_factor is None and live.optimizer.loss_scale != 1:
            raise RuntimeError("fp16 needs a scaled loss. Call engine.backward(loss) or engine.scale(loss).backward().")
        return live.optimizer.loss_scale / live.gradient_accumulation_steps() / (loss_factor or 1)

    return rescale


def _release(model: ShardedModel, optimizer: ShardedOptimizer | None, observer: Observer) -> None:
    observer.close()
    if optimizer is not None:
        optimizer._destroy()
    model.close()
