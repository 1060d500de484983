"""One rank of a run: the real trainer, on a simulated mesh and on tensors without values."""

from __future__ import annotations

import contextlib
import gc
import logging
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from shardwise._core.logging import logger
from shardwise._core.offload.tensors import StateKind
from shardwise._core.savings.moment import random_states
from shardwise._core.settings import Precision, Settings, Telemetry
from shardwise._core.spare import Offer, offers_of
from shardwise._core.telemetry.memory_kinds import MemoryMeter
from shardwise._core.trainer import Trainer
from shardwise._planner import _torch_private
from shardwise._planner.autocast import SimulatedAutocast, meta_means_host
from shardwise._planner.errors import PlanError, Refused
from shardwise._planner.kernels import device_kernels
from shardwise._planner.ladder import Footprint
from shardwise._planner.layouts import SimulatedSplit, layers_by_stage
from shardwise._planner.ledger import DEVICE, Ledger, place_of
from shardwise._planner.optimizers import fused_adamw
from shardwise._planner.replay import Recording
from shardwise._planner.saving import ACTIVATIONS, Saving, SimulatedSaver
from shardwise._planner.stores import SimulatedStores
from shardwise._planner.timing import StepWork, Work
from shardwise._planner.tracer import Tracer
from shardwise._planner.values import Literals, in_strings
from shardwise._planner.workload import Workload, layers_of, loss_of
from shardwise_comm import Mesh
from shardwise_comm.simulation import Route, SimulatedGroup
from shardwise_parallel import PlannedStage, cuts_of
from shardwise_precision import FusedLamb
from shardwise_zero_partition import Options, Policy

T = TypeVar("T")
_Meters = Counter[tuple[str, Any]]  # By the kind of work, and its place or route.


@dataclass(frozen=True)
class Usage:
    """Of one rank. The counters go by place, and amounts of work are for one optimizer step."""

    peak: Counter[str]
    staged: Counter[str]  # Like the next two, as in `SimulatedStores`.
    copied: Counter[str]
    walked: Counter[str]
    updated: int  # Bytes of the device's memory that the update reads and writes.
    sent: Counter[Route]
    flops: int
    unpinned: int  # Bytes of offloaded state that never travel.
    trainable: int  # Parameters, before they are sharded.
    work: StepWork
    resting: int  # Bytes of the device between two steps.
    footprint: Footprint | None  # If the workload has a `saving`.
    by_kind: dict[str, int]  # The device's bytes at the peak of a steady step, if the simulator is asked for them.
    offers: Sequence[Offer] = ()  # What a budget's spare memory could buy, if the workload has a `saving`.

    def sending_less(self, saved: int) -> Usage:
        """By so many bytes among the data-parallel ranks."""
        share = min(saved / max(sum(amount for route, amount in self.sent.items() if route.axis == "data"), 1), 1)

        def less(sent: Counter[Route]) -> Counter[Route]:
            return Counter({route: n - round(share * n) * (route.axis == "data") for route, n in sent.items()})

        work = StepWork(*(Work(part.flops, less(part.sent)) for part in self.work))
        return replace(self, sent=less(self.sent), work=work)


class Simulator:
    """Its runs share what torch has worked out about shapes, and with `replays` the model's passes below stage 3."""

    def __init__(
        self,
        workload: Workload,
        world_size: int,
        on_host: bool,
        replays: bool = True,
        tracer: Tracer | None = None,
        *,
        by_kind: bool = False,
        ranks_per_host: int = 0,
    ) -> None:
        self.workload = workload
        self.world_size = world_size
        self.on_host = on_host
        self.by_kind = by_kind
        self.ranks_per_host = ranks_per_host
        self._replays = replays and workload.splitting.sizes.pipeline == 1 and workload.saving is None
        self._recordings: dict[bool, Recording] = {}
        self.tracer = tracer or Tracer()
        self.literals: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        self.autocast = SimulatedAutocast(None, on_host)

    def with_saving(self, saving: Saving) -> Simulator:
        other = Simulator(
            replace(self.workload, saving=saving),
            self.world_size,
            self.on_host,
            tracer=self.tracer,
            ranks_per_host=self.ranks_per_host,
        )
        other.literals = self.literals
        return other

    @contextlib.contextmanager
    def running(self, autocast: torch.dtype | None = None) -> Iterator[None]:
        """Around a `MeteredTrainer`'s whole life."""
        self.autocast = SimulatedAutocast(autocast, self.on_host)
        kernels = self.autocast.around(device_kernels(self.on_host, self.tracer.count_flops))
        try:
            with undisturbed(), _torch_private.meta_kernels(kernels), in_strings(), meta_means_host():
                yield
        except Refused:
            raise
        except PlanError as error:
            raise PlanError(f"Cannot plan this model: {str(error).rstrip('.')}.") from error
        except Exception as error:
            if isinstance(error, ValueError) and "cannot be split" in str(error):  # Some show only in a forward pass.
                raise Refused(str(error)) from None
            raise PlanError(
                f"Cannot plan this model: on the meta device it raises {type(error).__name__}: {error}. Check its "
                "inputs, and have it make each tensor on the device of its input."
            ) from error

    def recording(self, settings: Settings, recompute: bool) -> Recording | None:
        """None if the model has to run. All settings that one simulator sees must have the same precision."""
        if Policy.of_stage(settings.sharding.stage).shards_parameters or not self._replays:
            return None
        if recompute not in self._recordings:
            self._recordings[recompute] = self._record(settings, recompute)
        return self._recordings[recompute]

    def run(self, settings: Settings, recompute: bool) -> list[Usage]:
        """For each stage of the pipeline that may be the worst. Raises PlanError if the model cannot run so."""
        return self._attempt(settings, lambda: list(self._stages(settings, recompute)))

    def measure(self, settings: Settings, recompute: bool) -> dict[Any, int]:
        """The model's own passes over one micro-batch, with no trainer.

        Returns:
            By route, the bytes sent. By name: "flops", and in bytes the "peak", what is "kept" for backward, and the
            "handover" from a layer to the next. By ("dense" or "experts", "held" or "trained"), those of parameters.
        """
        return self._attempt(settings, lambda: self._record(settings, recompute).amounts)

    def _attempt(self, settings: Settings, call: Callable[[], T]) -> T:
        try:
            with self.running(settings.precision.autocast):
                return call()
        except PlanError as error:
            if isinstance(self.literals, Literals) or isinstance(error, Refused):
                raise
        self.literals = Literals()  # It slows every call, so only a model that needs it gets it.
        return self._attempt(settings, call)

    def _record(self, settings: Settings, recompute: bool) -> Recording:
        model = self.workload.copy(recompute)
        dtype = settings.sharding.dtype
        # A trainer that is closed at once leaves the model in its precision, and with no hooks.
        casting = Settings(
            sharding=Options(stage=0, dtype=dtype, keep_in_fp32=settings.sharding.keep_in_fp32),
            precision=Precision(buffer_dtype=settings.precision.buffer_dtype),
        )
        Trainer(model, None, casting, Mesh.over(SimulatedGroup(1, lambda _: None))).close()
        group = SimulatedGroup(self.world_size, lambda _: None)
        with group.as_job():
            split = SimulatedSplit(model, self.workload.splitting, group)
            split.cut()
            split.split_tokens()
            for param in model.parameters():  # The check of the first gradients runs in the first replay instead.
                _torch_private.drop_gradient_hooks(param)
            amounts = _describe(model)
            tracer = self.tracer
            ledger = tracer.ledger = Ledger()
            tracer.flops = 0
            recording = Recording(list(model.parameters()), ledger)
            saver = _saver_for(self, model, ledger)
            with tracer, self.literals:
                with self.autocast.forward():
                    loss = _loss(self.workload, saver, model, dtype, ledger.track)
                amounts["kept"] = ledger.live[DEVICE]
                loss.backward()
        recording.flops = amounts["flops"] = tracer.flops
        recording.sent = group.traffic
        amounts["peak"] = max((event.peak_before for event in recording.events), default=0)
        recording.amounts = {**amounts, **group.traffic}
        return recording

    def _stages(self, settings: Settings, recompute: bool) -> Iterator[Usage]:
        """A middle stage needs no more than an earlier one with as many layers, which has more in flight."""
        splitting = self.workload.splitting
        stages = layers_by_stage(self.workload.model, splitting) if splitting.sizes.pipeline > 1 else [(0, 0)]
        covered: list[tuple[int, int]] = []
        received = None
        for place, (layers, parameters) in enumerate(stages):
            if place < len(stages) - 1 and any(layers <= most and parameters <= largest for most, largest in covered):
                continue
            trainer = MeteredTrainer(self, settings, recompute, place)
            trainer.layout.received = received
            try:
                trainer.step(is_first=True)  # It makes the optimizer's state and records the tapes.
                resting = trainer.ledger.live[DEVICE]
                if self.by_kind:
                    trainer.read_peaks()
                parts = trainer.step()  # This one works as all later ones do.
                if self.on_host and trainer.ledger.live[DEVICE] > resting:
                    trainer.step()  # The pool keeps the buffers that the first prefetches took, also through the peak.
            finally:
                trainer.close()
            sent = trainer.layout.sent
            if received and sent and sent.specs == received.specs:  # Otherwise each stage adds to what it hands on.
                covered.append((layers, parameters))
            received = sent
            yield trainer.usage(parts)


class MeteredTrainer:
    """A `Trainer` on a copy of the workload, with meters for its memory, traffic and arithmetic.

    It is the first rank of the stage at `place` in the pipeline.
    """

    def __init__(self, simulator: Simulator, settings: Settings, recompute: bool, place: int = 0) -> None:
        settings = _simulated(settings, simulator.on_host)
        if not simulator.workload.optimizer.is_fused:  # It is only counted as one, and has no spares.
            settings = replace(settings, offload=replace(settings.offload, update_in_backward=False))
        self._workload = simulator.workload
        self._tracer = simulator.tracer
        self._literals = simulator.literals
        self._autocast = simulator.autocast

        module = self._workload.copy(recompute)
        self._params = list[Tensor](module.parameters())
        build = self._workload.optimizer.build or fused_adamw
        optimizer = build(self._params, module)
        # After the optimizer: a process's first one imports torch's compiler. If the model's pass did that instead,
        # the import's garbage would keep some of its tensors alive.
        self._recording = simulator.recording(settings, recompute)
        self.ledger = self._tracer.ledger = Ledger()
        rank = place * simulator.world_size // self._workload.splitting.sizes.pipeline
        self._group = SimulatedGroup(
            simulator.world_size,
            self.ledger.track,
            on_host=simulator.on_host,
            rank=rank,
            ranks_per_host=simulator.ranks_per_host,
        )

        is_lamb = isinstance(optimizer, FusedLamb)
        self.stores = SimulatedStores(settings.offload, self.ledger, simulator.on_host, is_lamb=is_lamb)
        with self._group.as_job():
            split = SimulatedSplit(module, self._workload.splitting, self._group)
            split.cut(optimizer)
            self._trainable = sum(param.numel() for param in module.parameters() if param.requires_grad)
            mesh, experts = split.meshes(settings.sharding.mesh_shard_size)
            self._trainer = Trainer(module, optimizer, settings, mesh, experts=experts, fused=True, stores=self.stores)
            split.split_tokens()
            stage = self._trainer.model.stage
            for tie in () if stage is None else stage.tied_groups().values():
                assert isinstance(tie, SimulatedGroup)
                tie.route = tie.route._replace(axis="pipeline")
        self.layout = split.layout
        self._resting = 0
        self._by_kind: dict[str, int] = {}
        self._footprint: Footprint | None = None
        self._saver = _saver_for(simulator, module, self.ledger)
        if self._saver is not None:
            self._trainer.model.keeping.keep_only_on_request()
        for buffer in module.buffers():
            self.ledger.track(buffer)
        self._track_state()

    def step(self, *, is_first: bool = False) -> list[_Meters]:
        """The work of each micro-batch but the last, of the last, and of the update."""
        count = self._workload.micro_batches
        stage = self._trainer.model.stage
        with self._group.as_job():
            if isinstance(stage, PlannedStage):  # Its memory is steady once it has gone backward with all in flight.
                each, last = self._in_turn(stage, min(count, 2 if is_first else stage.axis.size - stage.axis.rank + 1))
            else:
                each = self._metered(self._micro_batch, False) if count > 1 else Counter()
                last = self._metered(self._micro_batch, True)
                if count > 2 and self._trainer.model.policy.shards_parameters:  # Only the first finds no weights.
                    each = Counter({key: (each[key] + (count - 2) * last[key]) // (count - 1) for key in each | last})
            update = self._metered(self._update)
        update["updated", ""] = 2 * self._track_state()
        return [each, last, update]

    def read_peaks(self) -> None:
        """From now on, sort the highest memory into kinds, as is done on a real rank."""
        highest = 0
        meter = MemoryMeter(self._trainer.model, self._trainer.module, allocated=lambda: highest)

        def read(nbytes: int) -> None:
            nonlocal highest
            if nbytes > highest:
                highest = nbytes
                self._by_kind = meter.read().of_training()

        self.ledger.on_rise = read

    def usage(self, parts: list[_Meters]) -> Usage:
        """From the result of a `step`."""
        each, last, update = parts
        total = Counter({key: (self._workload.micro_batches - 1) * each[key] for key in each}) + last + update
        peak = self.ledger.peak
        return Usage(
            peak=peak,
            staged=self.stores.staged,
            copied=Counter({place: total["copied", place] for place in peak}),
            walked=Counter({place: total["walked", place] for place in peak}),
            updated=total["updated", ""],
            sent=_work(total).sent,
            flops=total["flops", ""],
            unpinned=self.stores.unpinned,
            trainable=self._trainable,
            work=StepWork(*map(_work, parts)),
            resting=self._resting,
            footprint=self._footprint,
            by_kind=self._by_kind,
            offers=() if self._saver is None else offers_of(self._trainer.model, self._workload.micro_batches),
        )

    def close(self) -> None:
        self.ledger.on_rise = None
        self._footprint = None if self._saver is None else self._saver.footprint()
        self._resting = self.ledger.live[DEVICE]
        self._trainer.close()

    def _loss(self, module: nn.Module, *args: Any) -> Tensor:
        return _loss(self._workload, self._saver, module, *args)

    def _micro_batch(self, is_last: bool) -> None:
        trainer = self._trainer
        trainer.model.defer_reduction(not is_last)
        if self._recording is not None:
            self._tracer.count_flops(self._recording.flops)
            self._group.traffic.update(self._recording.sent)
            with self._tracer if self.layout.tensor.size > 1 else contextlib.nullcontext():
                trainer.backward(self._recording.loss(self._params, self.ledger))
        else:
            with self._tracer:
                with trainer.forward(), self._literals, self._autocast.forward():
                    loss = self._loss(trainer.module, trainer.settings.sharding.dtype, self.ledger.track)
                trainer.backward(loss)

    def _in_turn(self, stage: PlannedStage, count: int) -> tuple[_Meters, _Meters]:
        """The stage's own schedule. As in the engine, only the first stage reduces before the update."""
        trainer = self._trainer
        call = self._loss if stage.is_last else self._workload.output
        backward_passes: list[_Meters] = []

        def forward(received: Any) -> Any:
            with stage.receiving(received), trainer.forward(), self._literals, self._autocast.forward():
                return call(trainer.module, trainer.settings.sharding.dtype, self.ledger.track)

        def backward(loss: Tensor) -> None:
            trainer.model.defer_reduction(not (stage.is_first and len(backward_passes) == count - 1))
            backward_passes.append(self._metered(trainer.backward, loss))

        with self._tracer:
            total = self._metered(stage.train, count, forward, backward)
        only_last = backward_passes[-1] - backward_passes[0]
        each = Counter({key: amount // count for key, amount in (total - only_last).items()})
        return each, each + only_last

    def _update(self) -> None:
        self._trainer.step()
        self._trainer.model.clear_gradients()

    def _metered(self, call: Callable[..., object], *args: object) -> _Meters:
        before = self._meters()
        call(*args)
        return self._meters() - before

    def _meters(self) -> _Meters:
        meters: _Meters = Counter({("flops", ""): self._tracer.flops})
        meters.update({("sent", route): amount for route, amount in self._group.traffic.items()})
        meters.update({("copied", place): amount for place, amount in self.stores.copied.items()})
        meters.update({("walked", place): amount for place, amount in self.stores.walked.items()})
        meters["copied", ACTIVATIONS] = 0 if self._saver is None else self._saver.copied
        return meters

    def _track_state(self) -> int:
        """The trainer hides its own operators from the tracer. Returns the bytes of optimizer state on the device."""
        model = self._trainer.model
        for unit in model.units:
            for tensor in (unit.weights, *unit.tensors()["masters"]):
                self.ledger.track(tensor)
            if unit.storage.secondary is not None and unit.storage.secondary.tensor is not None:
                self.ledger.track(unit.storage.secondary.tensor)
        for feedback in model.error_feedback.values():
            if feedback.tensor is not None:
                self.ledger.track(feedback.tensor)
        state = [self.ledger.track(tensor) for tensor in model.state_tensors.of_kind(StateKind.OPTIMIZER)]
        storages = {tensor.untyped_storage() for tensor in state if place_of(tensor) == DEVICE}
        return sum(storage.nbytes() for storage in storages)


def _saver_for(simulator: Simulator, module: nn.Module, ledger: Ledger) -> SimulatedSaver | None:
    saving = simulator.workload.saving
    return None if saving is None else SimulatedSaver(module, saving, ledger, on_host=simulator.on_host)


def _loss(workload: Workload, saver: SimulatedSaver | None, module: nn.Module, *args: Any) -> Tensor:
    if saver is None:
        return workload.loss(module, *args)
    return loss_of(saver.with_loss(workload.output(module, *args)))


def _work(meters: _Meters) -> Work:
    return Work(meters["flops", ""], Counter({key: n for (kind, key), n in meters.items() if kind == "sent"}))


def _describe(model: nn.Module) -> Counter[Any]:
    """The parameters, as `Simulator.measure` gives them. The next forward pass adds the "handover"."""
    amounts: Counter[Any] = Counter()
    cuts = cuts_of(model)
    for param in model.parameters():
        kind = "experts" if param in cuts and cuts[param].is_expert else "dense"
        amounts[kind, "held"] += param.nbytes
        amounts[kind, "trained"] += param.nbytes * param.requires_grad

    def note(layer: nn.Module, args: object, output: object) -> None:
        amounts["handover"] = sum(each.nbytes for each in _torch_private.leaves(output) if isinstance(each, Tensor))

    for layer in list(layers_of(model))[:1]:
        layer.register_forward_hook(note, prepend=True)
    return amounts


def _simulated(settings: Settings, on_host: bool) -> Settings:
    """Without what needs values or a real device, or would write files."""
    sharding = replace(
        settings.sharding,
        sparse_embeddings=False,  # Which rows are touched depends on the data.
        # The host keeps its gradient buffers from step to step, as a GPU does for a CUDA graph.
        fixed_gradients=settings.sharding.fixed_gradients or on_host,
    )
    precision = replace(settings.precision, autocast=None, loss_scale=None)
    step = replace(settings.step, cuda_graph=False)
    return replace(settings, sharding=sharding, precision=precision, step=step, telemetry=Telemetry())


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Leave the caller's random state alone, and keep the simulated trainer's messages out of the real one's."""
    states = [(put, get()) for get, put in random_states]
    thread = threading.get_ident()
    collecting = gc.isenabled()
    gc.disable()  # When a storage dies must not depend on a collection, or ranks could predict differently.

    def from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(from_elsewhere)
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():  # noqa: SIM117
            with warnings.catch_warnings(), torch.autocast("cpu", enabled=False):
                warnings.simplefilter("ignore")
                yield
    finally:
        logger.removeFilter(from_elsewhere)
        for put, state in states:
            put(state)
        if collecting:
            gc.enable()
