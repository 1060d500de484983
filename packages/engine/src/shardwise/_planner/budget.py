"""A memory budget: before each call of the model, choose the fastest savings under which it fits."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwise._core._torch_private import in_backward
from shardwise._core.compile.costs import default_budget
from shardwise._core.hooks import Hook
from shardwise._core.logging import WarnOnce, reports
from shardwise._core.offload.tensors import storage_bytes
from shardwise._core.savings.choice import ALL, EVERYTHING, Savings
from shardwise._core.savings.saver import Saver
from shardwise._core.settings import USABLE, Offload
from shardwise._core.spare import Spare
from shardwise._core.telemetry.last_call import is_redirected
from shardwise._core.trainer import Trainer
from shardwise._planner.errors import NothingFits, PlanError
from shardwise._planner.forecast import Estimate, Shapes
from shardwise._planner.forecaster import Forecaster
from shardwise._planner.habits import Habits
from shardwise._planner.hardware import ranks_per_host
from shardwise._planner.ladder import rungs
from shardwise._planner.sites import find_sites
from shardwise._planner.sizes import show_size
from shardwise._planner.workload import Call, Workload
from shardwise_comm import Group, connect
from shardwise_compile_passes import MemoryProbe
from shardwise_offload import OffloadActivations
from shardwise_parallel import Layout
from shardwise_zero_partition import Policy

_WITHOUT_GRADIENTS = Savings(tiled_loss=True, tiled_mlps=ALL)  # Tiles then cost nothing.
_UNTRACED = "A memory budget chooses its savings outside of graphs. Compile without fullgraph, or with deepcompile"
_CURES = "Use fewer tokens or a smaller batch, a higher stage, more ranks, a smaller optimizer state or offload."

_IN_A_STEP = (
    "The plan follows the module's forward, and not a method such as training_step. Call the model there as self(...)."
)


class _Choice(NamedTuple):
    place: int  # On the ladder.
    detail: str = ""  # The end of the sentence that reports it.
    refusal: str | None = None
    spare_bytes: float = 0  # How far the peak is below the budget.


def as_built(workload: Workload) -> Workload:
    """With a copy of the model that has no values. `Budget` needs one from before the model was split and sharded."""
    return dataclasses.replace(workload, model=workload.blank())


class Budget:
    """Keeps the trainer's `memory_budget` until the trainer is closed. Every rank must make one.

    Args:
        trainer: Its module keeps this alive.
        workload: From `as_built`. It needs no inputs.
        layout: That of a model which is split over ranks.
    """

    def __init__(self, trainer: Trainer, workload: Workload, layout: Layout | None = None) -> None:
        model = trainer.model
        module = trainer.module
        self._trainer: Trainer = weakref.proxy(trainer)
        self._size = trainer.settings.memory_budget
        self._key = key = model.wording.budget
        warn = WarnOnce(enabled=trainer.mesh.data.rank == 0)
        self._warn: Callable[[str], None] = lambda text: warn(f"{key}: {text}")
        self._peers = [] if layout is None else _peers(layout)
        self._splits_tokens = layout is not None and layout.sequence.size > 1
        self._habits = Habits(self._warn)
        self._chosen = EVERYTHING  # For a script that calls only parts of the model.
        self._reported: set[Savings] = set()
        self._is_short = False
        self._is_in_call = False  # Until the innermost call with gradients returns.
        self._awaits_call = False  # Of `forward`, from a method that runs in its place.
        self._why_unplanned = _why_unplanned(trainer, workload, layout)

        self._sites = find_sites(workload.model)
        store = model.stores.open(Offload(device="cpu", pin_memory=True))
        to_host = None if store is None else OffloadActivations(store, mover=model.stores.mover, prefetch=1)
        self._saver = saver = Saver(module, self._sites, to_host, self._habits.watcher, self._warn)
        self._rungs = rungs(len(saver.layers), can_offload=store is not None)
        ranks = trainer.mesh.data if layout is None else trainer.mesh.everyone
        self._forecaster = Forecaster(
            workload,
            module,
            trainer.settings,
            ranks.world_size,
            on_host=store is None,
            ranks_per_host=ranks_per_host(ranks),
            warn=self._warn,
        )

        before, after = (Hook(torch.compiler.disable(hook, reason=_UNTRACED)) for hook in (self._before, self._after))
        saver.closing.enter_context(module.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
        saver.closing.enter_context(module.register_forward_hook(after))
        saver.apply(self._chosen)
        model.passes.listen(self._habits)
        model.keeping.keep_only_on_request()
        if self._size != "min" and trainer.compilation is None and trainer.mesh.data.world_size > 1:
            trainer.spare = Spare(model)
        saver.closing.callback(trainer.mesh.data.pool.hoard)
        trainer.on_close(saver.close)
        if not saver.has_head and (model.stage is None or model.stage.is_last):
            self._warn("the loss is left as it is, because the model ends in no plain linear layer that widens.")
        if not self._sites.layers:
            self._warn("nothing can be recomputed, because the model has no ModuleList or Sequential of layers.")
        if self._size != "min" and _steps_whole_copies(trainer, workload):
            self._warn(
                "the optimizer needs whole tensors, and their memory is not counted. Leave room for 16 bytes for "
                "each trainable parameter."
            )

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if in_backward():
            return
        if not torch.is_grad_enabled():
            self._saver.apply(_WITHOUT_GRADIENTS)
            return
        self._habits.note_inputs((args, kwargs))
        if not self._habits.is_waiting:
            self._saver.forget_calls()
        self._is_in_call = True
        self._awaits_call = self._size != "min" and self._why_unplanned is None and is_redirected(module)
        if self._awaits_call:
            self._saver.apply(self._chosen)
            return
        if self._splits_tokens and isinstance(positions := kwargs.get("position_ids"), torch.Tensor):
            kwargs = {**kwargs, "position_ids": positions - positions[..., :1]}  # A slice is simulated as a whole.
        place, detail, refusal, spare_bytes = self._choose(Call(args, kwargs))
        tiles_loss = self._habits.tiles_loss
        room = int(spare_bytes)
        for group in self._peers:  # The savings decide which collectives they run.
            group.sequencer.meet("the choice of savings")
            ballot = [place, int(refusal is not None), int(tiles_loss), -room]
            place, is_refused, tiles, least = group.transport.vote(ballot)
            room = -least
            tiles_loss = bool(tiles)
            if is_refused and refusal is None:
                refusal = f"Another rank's inputs do not fit in {self._key}. {_CURES}"
        if refusal is not None:
            raise NothingFits(refusal)
        if (spare := self._trainer.spare) is not None:
            spare.before_call(room)
            spare_bytes -= spare.purchase.nbytes
        self._trainer.mesh.data.pool.stop_hoarding(spare_bytes)
        savings = self._rungs[place].savings
        self._chosen = savings._replace(tiled_loss=savings.tiled_loss and tiles_loss)
        self._saver.apply(self._chosen)
        if self._chosen not in self._reported and self._trainer.mesh.everyone.rank == 0:
            self._reported.add(self._chosen)
            reports.info("%s chose %s%s.", self._key, self._saver.describe(self._chosen), detail)

    def _after(self, module: nn.Module, args: object, output: Any) -> None:
        if not torch.is_grad_enabled():
            self._saver.apply(self._chosen)
        elif self._is_in_call and not in_backward():
            self._is_in_call = False
            self._habits.note_output(output)
            if self._awaits_call:
                self._why_unplanned = _IN_A_STEP

    def _choose(self, call: Call) -> _Choice:
        if self._size != "min":
            reason = self._why_unplanned
            if reason is None:
                try:
                    return self._plan(call)
                except PlanError as error:
                    reason = str(error)
            self._warn(f"every saving is made, and whether that is enough is not known. {reason}")
        return _Choice(len(self._rungs) - 1)

    def _plan(self, call: Call) -> _Choice:
        model = self._trainer.model
        habits = self._habits
        shapes = Shapes.of(call)
        hooked = self._saver.hooked_mlps()
        mlps = tuple(name for name in self._sites.mlps if name not in hooked)
        sites = self._sites._replace(mlps=mlps, heads=self._sites.heads if habits.tiles_loss else ())
        forecast = self._forecaster.forecast(shapes.kind, sites, model.mesh.device)
        usable, others = self._memory
        beside = others + habits.read_bytes + self._kept_by_passes()
        calls = habits.calls_at_once if model.stage is None else 1  # A pipeline's are simulated.

        def peak(estimate: Estimate, place: int) -> float:
            need = estimate(self._rungs[place])
            return need.peak + (calls - 1) * need.kept + beside

        def first_fit(estimate: Estimate | None, places: range) -> int | None:
            return None if estimate is None else next((p for p in places if peak(estimate, p) <= usable), None)

        places = range(len(self._rungs))
        estimate = forecast.covering(shapes)
        place = first_fit(estimate, places[:1])
        if place is None:
            estimate = forecast.near(shapes)
            place = first_fit(estimate, places)
        elif estimate is not None and (spare := self._trainer.spare) is not None and spare.lacks_room:
            closer = forecast.near(shapes) or forecast.exact(shapes, call)  # A longer call's would hide the room.
            estimate = min(estimate, closer, key=lambda each: peak(each, 0))
        if place is None or estimate is None:
            estimate = forecast.exact(shapes, call)
            place = first_fit(estimate, places)
        inputs = f"inputs of shape {tuple(max(shapes.each, key=torch.Size.numel, default=()))}"
        if place is not None:
            predicted = peak(estimate, place)
            detail = f" for {inputs}, and predicts a peak of {show_size(predicted)}"
            return _Choice(place, detail, spare_bytes=usable - predicted)

        place = min(places, key=functools.partial(peak, estimate))
        needed = show_size(peak(estimate, place) / USABLE, round_up=True)
        shortfall = f"{inputs} need {needed} with every saving, and there is {show_size(usable / USABLE)}. {_CURES}"
        # What is free and what the script does beside the call are estimates, so they stop no run.
        # What else is allocated may use the margin: it includes the call's inputs, and no plan knew of it.
        least = estimate(self._rungs[place]).peak
        if isinstance(self._size, int) and (least > usable or least + others > self._size):
            return _Choice(place, refusal=f"Nothing fits in {self._key}: {shortfall}")
        if not self._is_short:
            self._is_short = True
            self._warn(shortfall)
        return _Choice(place, f" for {inputs}")

    @functools.cached_property
    def _memory(self) -> tuple[float, int]:
        """How much the tensors may take, and how much of that is not this training's, at the first call."""
        model = self._trainer.model
        device = model.mesh.device
        probe = MemoryProbe(device)
        if isinstance(self._size, int) and device.type == "cpu":
            return USABLE * self._size, 0
        own = model.device_bytes() + storage_bytes(self._trainer.module.buffers())
        usable = USABLE * self._size if isinstance(self._size, int) else default_budget(model.group, probe)
        return usable, max(probe.current() - own, 0)

    def _kept_by_passes(self) -> int:
        """What a compiled model keeps whole, in the room that the inputs of its measured step left."""
        compilation = self._trainer.compilation
        plan = None if compilation is None else compilation.backend.plan
        if plan is None:
            return 0
        weights = sum(plan.weights[name] for name in plan.kept_weights)
        return weights + sum(plan.gradients[name] for name in plan.kept_gradients)


def _why_unplanned(trainer: Trainer, workload: Workload, layout: Layout | None) -> str | None:
    stage = trainer.model.stage
    if trainer.updater is None:
        return "There is no optimizer."
    if trainer.model.experts and layout is None:
        return "The plan cannot follow the exchanges between these experts."
    if stage is not None and stage.axis.size > workload.splitting.sizes.pipeline:
        return "The plan cannot follow a PipelineModule."
    return None


def _steps_whole_copies(trainer: Trainer, workload: Workload) -> bool:
    settings = trainer.settings
    is_sharded = Policy.of_stage(settings.sharding.stage).shards_state and trainer.mesh.data.world_size > 1
    return not workload.optimizer.shards_state and (is_sharded or settings.offload.optimizer is not None)


def _peers(layout: Layout) -> list[Group]:
    """The groups whose ranks run every layer together."""
    axes = [layout.tensor, layout.data if layout.experts.size > 1 else layout.sequence]
    return list(connect().parts([axis.ranks for axis in axes if axis.size > 1]))
