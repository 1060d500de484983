"""One rank of a run: the real trainer, on a simulated mesh and on tensors without values."""

from __future__ import annotations

import contextlib
import gc
import logging
import random
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardwise._core.logging import logger
from shardwise._core.offload.tensors import StateKind
from shardwise._core.settings import Precision, Settings, Telemetry
from shardwise._core.trainer import Trainer
from shardwise._planner.errors import PlanError
from shardwise._planner.kernels import device_kernels
from shardwise._planner.ledger import DEVICE, Ledger, place_of
from shardwise._planner.optimizers import fused_adamw
from shardwise._planner.replay import Recording
from shardwise._planner.stores import SimulatedStores
from shardwise._planner.tracer import Tracer
from shardwise._planner.values import Literals
from shardwise._planner.workload import Workload
from shardwise_comm import Mesh
from shardwise_comm.simulation import SimulatedGroup
from shardwise_precision import FusedLamb
from shardwise_zero_partition import Options, Policy


@dataclass(frozen=True)
class Usage:
    """Of one rank. The counters go by place, and amounts of work are for one optimizer step."""

    peak: Counter[str]
    staged: Counter[str]  # Like the next two, as in `SimulatedStores`.
    copied: Counter[str]
    walked: Counter[str]
    updated: int  # Bytes of the device's memory that the update reads and writes.
    sent: int
    flops: int
    unpinned: int  # Bytes of offloaded state that never travel.


class Simulator:
    """Its runs share what torch has worked out about shapes, and with `replays` the model's passes below stage 3."""

    def __init__(self, workload: Workload, world_size: int, on_host: bool, replays: bool = True) -> None:
        self.workload = workload
        self.world_size = world_size
        self.on_host = on_host
        self._replays = replays
        self._recordings: dict[bool, Recording] = {}
        self.tracer = Tracer()
        self.literals: contextlib.AbstractContextManager[object] = contextlib.nullcontext()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around a `MeteredTrainer`'s whole life."""
        try:
            with undisturbed(), device_kernels(self.on_host, self.tracer.count_flops):
                yield
        except PlanError as error:
            raise PlanError(f"Cannot plan this model: {str(error).rstrip('.')}.") from error
        except Exception as error:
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

    def run(self, settings: Settings, recompute: bool) -> Usage:
        """Raises PlanError if the model cannot run without values."""
        try:
            return self._run(settings, recompute)
        except PlanError:
            if isinstance(self.literals, Literals):
                raise
        self.literals = Literals()  # It slows every call, so only a model that needs it gets it.
        return self._run(settings, recompute)

    def _record(self, settings: Settings, recompute: bool) -> Recording:
        model = self.workload.copy(recompute)
        dtype = settings.sharding.dtype
        # A trainer that is closed at once leaves the model in its precision, and with no hooks.
        casting = Settings(
            sharding=Options(stage=0, dtype=dtype, keep_in_fp32=settings.sharding.keep_in_fp32),
            precision=Precision(buffer_dtype=settings.precision.buffer_dtype),
        )
        Trainer(model, None, casting, Mesh.over(SimulatedGroup(1, lambda _: None))).close()
        tracer = self.tracer
        tracer.ledger = Ledger()
        tracer.flops = 0
        recording = Recording(list(model.parameters()), tracer.ledger)
        with tracer, self.literals:
            self.workload.loss(model, dtype, tracer.ledger.track).backward()
        recording.flops = tracer.flops
        return recording

    def _run(self, settings: Settings, recompute: bool) -> Usage:
        with self.running():
            trainer = MeteredTrainer(self, settings, recompute)
            try:
                trainer.step()  # It makes the optimizer's state and records the tapes.
                work = trainer.step()  # This one is like all later ones.
            finally:
                trainer.close()
        peak = trainer.ledger.peak
        return Usage(
            peak=peak,
            staged=trainer.stores.staged,
            copied=Counter({place: work["copied", place] for place in peak}),
            walked=Counter({place: work["walked", place] for place in peak}),
            updated=work["updated", ""],
            sent=work["sent", ""],
            flops=work["flops", ""],
            unpinned=trainer.stores.unpinned,
        )


class MeteredTrainer:
    """A `Trainer` on a copy of the workload, with meters for its memory, traffic and arithmetic."""

    def __init__(self, simulator: Simulator, settings: Settings, recompute: bool) -> None:
        settings = _simulated(settings, simulator.on_host)
        self._workload = simulator.workload
        self._tracer = simulator.tracer
        self._literals = simulator.literals

        module = self._workload.copy(recompute)
        self._params = list[Tensor](module.parameters())
        build = self._workload.optimizer.build or fused_adamw
        optimizer = build(self._params, module)
        # After the optimizer: a process's first one imports torch's compiler. If the model's pass did that instead,
        # the import's garbage would keep some of its tensors alive.
        self._recording = simulator.recording(settings, recompute)
        self.ledger = self._tracer.ledger = Ledger()
        self._group = SimulatedGroup(simulator.world_size, self.ledger.track, on_host=simulator.on_host)

        is_lamb = isinstance(optimizer, FusedLamb)
        self.stores = SimulatedStores(settings.offload, self.ledger, simulator.on_host, is_lamb=is_lamb)
        mesh = Mesh.over(self._group, settings.sharding.mesh_shard_size)
        self._trainer = Trainer(module, optimizer, settings, mesh, fused=True, stores=self.stores)
        for buffer in module.buffers():
            self.ledger.track(buffer)
        self._track_state()

    def step(self) -> Counter[tuple[str, str]]:
        """The work of one optimizer step, by kind and place. The first micro-batch stands for all but the last."""
        work: Counter[tuple[str, str]] = Counter()
        if repeats := self._workload.micro_batches - 1:
            before = self._work()
            self._micro_batch(is_last=False)
            work.update({key: repeats * amount for key, amount in (self._work() - before).items()})
        before = self._work()
        self._micro_batch(is_last=True)
        self._trainer.step()
        self._trainer.model.clear_gradients()
        work["updated", ""] = 2 * self._track_state()
        return work + (self._work() - before)

    def close(self) -> None:
        self._trainer.close()

    def _micro_batch(self, is_last: bool) -> None:
        trainer = self._trainer
        trainer.model.defer_reduction(not is_last)
        if self._recording is not None:
            self._tracer.count_flops(self._recording.flops)
            trainer.backward(self._recording.loss(self._params, self.ledger))
        else:
            with self._tracer:
                with trainer.forward(), self._literals:
                    loss = self._workload.loss(trainer.module, trainer.settings.sharding.dtype, self.ledger.track)
                trainer.backward(loss)

    def _work(self) -> Counter[tuple[str, str]]:
        work = Counter({("sent", ""): self._group.bytes_sent, ("flops", ""): self._tracer.flops})
        work.update({("copied", place): amount for place, amount in self.stores.copied.items()})
        work.update({("walked", place): amount for place, amount in self.stores.walked.items()})
        return work

    def _track_state(self) -> int:
        """The trainer hides its own operators from the tracer. Returns the bytes of optimizer state on the device."""
        model = self._trainer.model
        for unit in model.units:
            for tensor in (unit.weights, *unit.tensors()["masters"]):
                self.ledger.track(tensor)
        state = [self.ledger.track(tensor) for tensor in model.state_tensors.of_kind(StateKind.OPTIMIZER)]
        storages = {tensor.untyped_storage() for tensor in state if place_of(tensor) == DEVICE}
        return sum(storage.nbytes() for storage in storages)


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
    state = random.getstate()
    thread = threading.get_ident()
    collecting = gc.isenabled()
    gc.disable()  # When a storage dies must not depend on a collection, or ranks could predict differently.

    def from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(from_elsewhere)
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():  # noqa: SIM117
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
    finally:
        logger.removeFilter(from_elsewhere)
        random.setstate(state)
        if collecting:
            gc.enable()
