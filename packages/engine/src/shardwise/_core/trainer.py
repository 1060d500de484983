"""The trainer: one sharded model and its optimizer. Each face forwards its calls to one."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import shardwise_kernels as kernels
from shardwise._core._torch_private import map_tensors
from shardwise._core.autocast import Autocast
from shardwise._core.checkpoint import state_dicts, whole_model
from shardwise._core.checkpoint.checkpointer import Checkpointer
from shardwise._core.checkpoint.progress import Counters
from shardwise._core.compile.compilation import Compilation
from shardwise._core.compile.schedules import NamedPasses
from shardwise._core.compile.start import compile_model
from shardwise._core.logging import WarnOnce
from shardwise._core.model import ShardedModel
from shardwise._core.offload.stores import ConfiguredStores, on_every_rank
from shardwise._core.offload.tensors import StateKind
from shardwise._core.savings.saver import stop_saving
from shardwise._core.settings import Offload, Settings
from shardwise._core.spare import Spare
from shardwise._core.stopping import Stopping
from shardwise._core.telemetry.observer import Observer
from shardwise._core.telemetry.pace import agree_on_pace
from shardwise._core.telemetry.work import WorkMeter
from shardwise._core.updater import Updater
from shardwise._core.wording import Wording
from shardwise_comm import Mesh
from shardwise_parallel import Layout, join_sequences
from shardwise_zero_partition import TorchUpdate, state_alignment

T = TypeVar("T")


class StepResult(NamedTuple):
    skipped: bool
    grad_norm: float | None  # Unscaled and before clipping. None if nothing needed it.


class Trainer:
    """Shards `module` in place, and points `optimizer` at the shards. Every rank must make one, and make its calls.

    Dropping it does not close it, since the parameters keep the sharded model alive. A face calls `close_with`.

    Args:
        module: The model. It starts from the first data-parallel rank's values.
        optimizer: A torch optimizer on the model's parameters, or None to run the model without training it.
        settings: They must be the same on all ranks.
        mesh: The ranks' roles. The trainer communicates through nothing else.
        experts: The parameters that differ among data-parallel ranks, each with the ranks that hold the same.
        uncounted: The parameters that another model-parallel rank counts in the gradient norm.
        layout: That of a model which is split, for telemetry.
        fused: Whether the kernels make the update, in place of the optimizer's own `step`.
        stores: Where offloaded state lives. By default, where the settings say.
        wording: What messages call the face's calls and arguments.
        make_model: Takes the arguments of `ShardedModel`. A face gives its subclass here.

    Attributes:
        counters: The steps so far. The face counts them, since it alone knows which are the run's.
        updates_here: The steps of this process that were not skipped.
        step_listeners: Each is called at the end of `report_step`, with the step's samples.
        grad_norm: That of the last step's result.
        checkpoints: Has `save`, `load` and `wait_for_save`.
        work: Counts tokens and FLOPs, for whoever asks.
        stopping: Whether a signal ends the run. The face calls `stop_if_agreed`.
        warn: Logs a warning on the job's first rank, once for each text.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: Optimizer | None,
        settings: Settings,
        mesh: Mesh,
        *,
        experts: Mapping[Tensor, Mesh] | None = None,
        uncounted: Collection[Tensor] = (),
        layout: Layout | None = None,
        fused: bool = False,
        stores: ConfiguredStores | None = None,
        wording: Wording | None = None,
        make_model: Callable[..., ShardedModel] = ShardedModel,
    ) -> None:
        wording = wording or Wording()
        join_sequences(module)  # An earlier trainer's ranks may have shared their batches.
        stop_saving(module)
        settings = _aligned_for(optimizer, settings, mesh, fused)
        self.module = module
        self.settings = settings
        self.mesh = mesh
        self.counters = Counters()
        self.updates_here = 0
        self.step_listeners: list[Callable[[int], object]] = []
        self.grad_norm: float | None = None
        self.warn = WarnOnce(enabled=mesh.everyone.rank == 0)
        self.compilation: Compilation | None = None
        self.spare: Spare | None = None  # A budget sets it. The passes of a compilation take its place.
        self.updater: Updater | None = None
        self._closing = contextlib.ExitStack()

        telemetry = settings.telemetry
        is_sliced = settings.sharding.sequence_size > 1
        self.work = WorkMeter(module, mesh, layout, is_sliced=is_sliced, peak_tflops=telemetry.peak_tflops)
        pace = None if optimizer is None else agree_on_pace(telemetry, self.work, mesh, layout)
        self._reports_norm = pace is not None
        self.observer = Observer(telemetry, mesh.data, pace)
        trained = None if optimizer is None else trained_parameters(optimizer)
        self.model = make_model(
            module,
            settings,
            mesh,
            trained=trained,
            experts=experts or {},
            uncounted=uncounted,
            stores=stores,
            wording=wording,
        )
        self.on_close(self.model.close)
        self._autocast: Autocast | None = None
        if settings.precision.autocast is not None:
            self._autocast = Autocast(module, mesh.device, settings.precision.autocast, self.warn, wording)
            self.on_close(self._autocast.close)
        if optimizer is not None:
            self.updater = Updater(optimizer, self.model, settings, fused=fused, wording=wording)
            self.model.set_updater(self.updater)
            self.model.set_loss_scale(self.updater.loss_scale)
            self.on_close(self.updater.close)
            self._reserve_disk(self.updater)
        self.on_close(self.observer.close)
        self.checkpoints = Checkpointer(module, self.model, self.updater, self.counters, self.warn)
        self.stopping = Stopping(wording, self.warn, is_first_rank=mesh.everyone.rank == 0)
        if settings.checkpoints.save_on_signal and optimizer is not None and mesh.device.type != "meta":
            self.stopping.listen(settings.checkpoints.save_on_signal)
            self.on_close(self.stopping.close)

    @property
    def loss_scale(self) -> float:
        return 1.0 if self.updater is None else self.updater.loss_scale

    def cast_inputs(self, inputs: T) -> T:
        """The same structure, with its floating-point tensors in the settings' `input_dtype`, if there is one."""
        dtype = self.settings.precision.input_dtype
        if dtype is None:
            return inputs
        cast: T = map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, inputs)
        return cast

    @contextlib.contextmanager
    def forward(self, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> Iterator[None]:
        """Around a call of the module with these arguments: autocast, telemetry, and cleaning up after any error."""
        autocast = contextlib.nullcontext() if self._autocast is None else self._autocast.around_forward()
        with (
            self.checkpoints.last_step.calling(),
            self.observer.phase("forward"),
            self.model.forward(),
            autocast,
            self.work.call(args, kwargs or {}) if self.work.tallies else contextlib.nullcontext(),
        ):
            yield

    def backward(self, loss: Tensor, *, divisor: int = 1, **options: Any) -> None:
        """Add the gradients of `loss / divisor`, times the loss scale. `options` are those of `Tensor.backward`."""
        with self.checkpoints.last_step.calling(), self.observer.phase("backward"):
            self.model.backward(loss, self.loss_scale / divisor, **options)

    def step(self) -> StepResult:
        """Update the weights from the gradients so far. Those that `.grad` shows stay, and others are cleared.

        The norm is taken only if the settings clip, scale, skip or report by it.

        Raises:
            RuntimeError: There is no optimizer, the trainer is closed, or state is offloaded.
            NonFiniteGradients: Too many steps in a row were skipped.
        """
        updater = self.require_updater()
        if self._autocast is not None:
            self._autocast.check_step(has_gradients=self.model.has_gradients)
        with self.checkpoints.last_step.stepping(), self.observer.phase("step"):
            if self.compilation is not None:
                self.compilation.before_step()
            if self.spare is not None:
                self.spare.before_step()
            self.stopping.before_step()
            is_asked = self.stopping.is_asked
            if is_asked:
                self.mesh.data.sequencer.raise_flag()
            scale = self.model.begin_step(takes_scale=updater.update.takes_scale, groups=updater.optimizer.param_groups)
            try:
                result = self._update(updater, scale, is_asked)
            finally:
                self.model.end_step()
                self.model.set_loss_scale(updater.loss_scale)
            if self.compilation is not None:
                self.compilation.after_step(skipped=result.skipped)
            if self.spare is not None:
                self.spare.after_step()
        return result

    def stop_if_agreed(self, save: Callable[[str], object], scheduler: Any) -> None:
        """After a step and its report. `save` takes a folder, and saves that scheduler too.

        Raises:
            SystemExit: A rank has got a signal, and the checkpoint is on disk.
        """

        def save_now(folder: str) -> None:
            save(folder)
            self.checkpoints.wait_for_save()

        if self.stopping.is_listening:
            is_scheduled = any("initial_lr" in group for group in self.require_updater().optimizer.param_groups)
            self.stopping.after_step(save_now, lacks_scheduler=is_scheduled and scheduler is None)

    def report_step(self, *, samples: int, batch_size: int) -> None:
        """Tell the telemetry of the step that was counted last, with the learning rates as they are now.

        Args:
            samples: How many the run has seen. Metrics are plotted against it.
            batch_size: How many the step had, on all ranks together.
        """
        groups = self.require_updater().optimizer.param_groups
        self.observer.after_update(
            steps=self.counters.steps,
            samples=samples,
            batch_size=batch_size,
            skipped=self.counters.skipped_steps,
            lrs=[float(group["lr"]) for group in groups if group.get("lr") is not None],
            loss_scale=None if self.settings.precision.loss_scale is None else self.loss_scale,
            grad_norm=self.grad_norm or 0.0,
        )
        for listener in tuple(self.step_listeners):
            listener(batch_size)

    def require_updater(self) -> Updater:
        """Raises RuntimeError if there is no optimizer, or the trainer is closed."""
        if self.updater is None:
            raise RuntimeError("The model was sharded without an optimizer, so it cannot be trained.")
        if self.updater.is_closed:
            raise RuntimeError(self.model.wording.closed)
        return self.updater

    def call_optimizer(self, method: Callable[[], Any], label: str, *, repeatable: bool = True) -> Any:
        """Run a method of the optimizer's own, so that its edits reach the weights. See `TorchUpdate.call`."""
        update = self.require_updater().update
        if not isinstance(update, TorchUpdate):
            return method()

        def before() -> None:
            self.model.require_loaded(label)
            if self.compilation is not None:
                self.compilation.before_step()
            if self.model.policy.shards_state:
                self.model.join(label)

        return update.call(method, before, repeatable=repeatable)

    def optimizer_state_dict(self) -> dict[str, Any]:
        """This rank's part of the optimizer's state, in torch's layout. It communicates nothing."""
        return state_dicts.state_dict(self.require_updater())

    def load_optimizer_state_dict(
        self, given: Mapping[str, Any] | Sequence[Mapping[str, Any]], *, states: bool = True, masters: bool = True
    ) -> None:
        """Load this rank's state dict, a list of all ranks' from any layout, or a plain torch optimizer's."""
        state_dicts.load_state_dict(self.require_updater(), given, states, masters)

    def unsharded_state_dict(self, *, exclude_frozen: bool = False) -> dict[str, Any] | None:
        """The module's whole state dict on the host of the job's first rank, and None elsewhere."""
        return whole_model.consolidate(self.module, self.model, exclude_frozen, keep=self.mesh.everyone.rank == 0)

    def compile(
        self,
        backend: str | Callable[..., Any] = "inductor",
        options: Mapping[str, Any] | None = None,
        *,
        schedule: Iterable[Any] | None = None,
        named_passes: NamedPasses | None = None,
    ) -> None:
        """Compile the module at its next call. Call it at most once. `compile_model` describes the arguments."""
        self.compilation = compile_model(
            self.module,
            self.model,
            warn=self.warn,
            backend=backend,
            options=options,
            schedule=schedule,
            named_passes=named_passes,
        )
        if self.compilation is not None:
            self.spare = None
            self.on_close(self.compilation.close)

    def offload_states(
        self, kinds: Mapping[StateKind, str], target: Offload, *, non_blocking: bool = False, reload_call: str = ""
    ) -> None:
        """Move these kinds of state off the device until `reload_states`. Each comes with the face's name for it."""
        offloaded = self.model.offloaded
        store = offloaded.open(target)
        if store is None:
            self.warn('offload_states moves nothing, since the device is the host. Use device="nvme".')
        self.mesh.data.sequencer.meet("offload_states()", sorted(kinds.values()))
        reload_call = reload_call or self.model.wording.reload_states
        offloaded.offload(kinds, store, reload_call=reload_call, non_blocking=non_blocking)

    def reload_states(self, only: StateKind | None = None, *, non_blocking: bool = False) -> None:
        self.mesh.data.sequencer.meet("reload_states()")
        self.model.offloaded.reload(only, non_blocking=non_blocking)

    def on_close(self, callback: Callable[[], object]) -> None:
        """Have `close` call this, before all that was registered earlier. It must not keep the trainer alive."""
        self._closing.callback(callback)

    def close_with(self, owner: object) -> None:
        """Close when `owner` is dropped. The module may refer to it, but the optimizer must not keep it alive."""
        weakref.finalize(owner, self._closing.close).atexit = False

    def close(self) -> None:
        """Free all but the weights. It communicates nothing, and a second call does nothing."""
        self._closing.close()

    def _update(self, updater: Updater, scale: float, is_asked: bool) -> StepResult:
        """`scale` is what the gradients must still be multiplied by, beside unscaling and clipping."""
        sumsq, has_half_gradients = self._take_norm_and_news(updater, is_asked)
        if has_half_gradients:
            updater.update.skip_half_gradients()
            result = StepResult(skipped=True, grad_norm=math.nan)
        elif sumsq is None:
            result = StepResult(skipped=False, grad_norm=None)
        else:
            verdict = updater.judge(sumsq, scale)
            result = StepResult(verdict.skip, verdict.norm)
            scale *= verdict.grad_scale
        self.grad_norm = result.grad_norm
        if not result.skipped:
            self.checkpoints.last_step.begin_update()
            updater.apply(scale)
            self.updates_here += 1
        return result

    def _take_norm_and_news(self, updater: Updater, is_asked: bool) -> tuple[float | None, bool]:
        """The gradients' sum of squares if it is needed, and whether any rank has half gradients. Agrees on a stop.

        A steady step has no collective for the news. The step's meeting has told the data-parallel ranks that there is
        some, and they tell the other parts of a split model by NaN in the place of their sum.
        """
        everyone = self.mesh.everyone
        takes_norm = updater.needs_norm or self._reports_norm
        is_part = self.mesh.data.world_size < everyone.world_size
        has_news = self.model.saw_flag
        has_half = self.model.has_half_gradients
        sumsq = None
        if is_part and takes_norm:
            if has_news:
                nan = torch.full((1,), math.nan, dtype=torch.float64, device=self.mesh.device)
                total = everyone.transport.all_reduce_item(nan)
            else:
                total = updater.update.sum_of_squares()
            has_news = math.isnan(total)
            sumsq = None if has_news else total
        elif is_part:
            has_news = self.stopping.is_listening
        if has_news:
            must_stop, any_has_half = everyone.transport.vote([int(is_asked), int(has_half)])
            has_half = bool(any_has_half)
            if must_stop:
                self.stopping.agree()
        if takes_norm and sumsq is None:
            sumsq = updater.update.sum_of_squares()
        return sumsq, has_half

    def _reserve_disk(self, updater: Updater) -> None:
        """A disk that is too small stops every rank now, and not in the first step."""
        place = self.settings.offload.optimizer
        if place is not None and place.device == "nvme":
            with on_every_rank(self.mesh.data):
                self.model.stores.reserve_state(updater.offloaded_bytes())


def trained_parameters(optimizer: Optimizer) -> list[Tensor]:
    """The parameters of all its groups. Ask before a trainer has the optimizer, which may swap them for shards."""
    return [param for group in optimizer.param_groups for param in group["params"]]


def _aligned_for(optimizer: Optimizer | None, settings: Settings, mesh: Mesh, fused: bool) -> Settings:
    """With shards that cut no block of the optimizer's state in two. A model without one is cut like its twin with."""
    if optimizer is None or fused:
        if settings.precision.optimizer_state != "8bit":
            return settings
        alignment = kernels.BLOCK
    elif settings.sharding.stage == 0 or mesh.data.world_size == 1:
        return settings
    else:
        alignment = state_alignment(optimizer, mesh.device, element_wise=settings.step.element_wise)
    return dataclasses.replace(settings, sharding=dataclasses.replace(settings.sharding, alignment=alignment))
