"""One rank of a run: the engine's own units, hooks, sequencer and step, on tensors without values."""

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
from shardwise._core.settings import Telemetry
from shardwise._core.trainer import Trainer
from shardwise._deepspeed.config import Config
from shardwise._deepspeed.optimizers import build_configured, is_fused
from shardwise._deepspeed.translate import to_offloading, to_settings
from shardwise._planner.errors import PlanError
from shardwise._planner.kernels import device_kernels
from shardwise._planner.ledger import DEVICE, Ledger, place_of
from shardwise._planner.replay import Recording
from shardwise._planner.stores import SimulatedStores
from shardwise._planner.subject import Subject
from shardwise._planner.tracer import Tracer
from shardwise._planner.values import Literals
from shardwise_comm import Mesh
from shardwise_comm.simulation import SimulatedGroup


@dataclass(frozen=True)
class Usage:
    """Of one rank. The counters go by place, and amounts of work are for one optimizer step."""

    peak: Counter[str]
    staged: Counter[str]
    copied: Counter[str]
    walked: Counter[str]
    updated: int  # Bytes of the device's memory that the update reads and writes.
    sent: int
    flops: int
    unpinned: int  # Bytes of offloaded state that never travel.


class Simulator:
    """Its runs share what torch has worked out about shapes, and with `replays` the model's passes below stage 3."""

    def __init__(self, subject: Subject, ranks: int, on_host: bool, replays: bool = True) -> None:
        self._replays = replays
        self._recordings: dict[bool, Recording] = {}
        self.subject, self.ranks, self.on_host = subject, ranks, on_host
        self.tracer = Tracer()
        self.literals: contextlib.AbstractContextManager[object] = contextlib.nullcontext()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around a `Rank`'s whole life."""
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

    def recording(self, config: Config, recompute: bool) -> Recording | None:
        """All configs of one simulator have the same precision."""
        if config.zero_optimization.stage == 3 or not self._replays:
            return None
        if recompute not in self._recordings:
            model, tracer = self.subject.copy(recompute), self.tracer
            # As the engine would leave it, in its precision, but with no hooks.
            precision = Config(fp16=config.fp16, bf16=config.bf16, data_types=config.data_types)
            alone = SimulatedGroup(1, lambda _: None)
            Trainer(model, None, to_settings(precision, 1, alone.device), Mesh.over(alone)).close()
            tracer.ledger, tracer.flops = Ledger(), 0
            recording = Recording(list(model.parameters()), tracer.ledger)
            with tracer, self.literals:
                self.subject.loss(model, config.dtype, tracer.ledger.track).backward()
            recording.flops = tracer.flops
            self._recordings[recompute] = recording
        return self._recordings[recompute]

    def run(self, config: Config, recompute: bool) -> Usage:
        try:
            return self._run(config, recompute)
        except PlanError:
            if isinstance(self.literals, Literals):
                raise
        self.literals = Literals()  # It slows every call, so only a model that needs it gets it.
        return self._run(config, recompute)

    def _run(self, config: Config, recompute: bool) -> Usage:
        with self.running():
            rank = Rank(self, config, recompute)
            try:
                rank.step()  # It makes the optimizer's state and records the tapes.
                work = rank.step()  # This one is like all later ones.
            finally:
                rank.close()
        copied, walked = (Counter({p: work[kind, p] for p in rank.ledger.peak}) for kind in ("copied", "walked"))
        updated, sent, flops = (work[kind, ""] for kind in ("updated", "sent", "flops"))
        return Usage(rank.ledger.peak, rank.stores.staged, copied, walked, updated, sent, flops, rank.stores.unpinned)


class Rank:
    """Makes the calls that the engine makes."""

    def __init__(self, simulator: Simulator, config: Config, recompute: bool) -> None:
        self._subject, self._tracer, self._config = simulator.subject, simulator.tracer, config
        self._literals = simulator.literals
        self._recording = simulator.recording(config, recompute)
        self.ledger = self._tracer.ledger = Ledger()
        self.group = SimulatedGroup(simulator.ranks, self.ledger.track, on_host=simulator.on_host)
        is_lamb = config.optimizer is not None and config.optimizer.type == "Lamb"
        self.stores = SimulatedStores(to_offloading(config), self.ledger, simulator.on_host, is_lamb=is_lamb)
        self._module = self._subject.copy(recompute)
        params = self._params = list[Tensor](self._module.parameters())
        basic = build_configured(config, params, self._module)
        # The host keeps its gradient buffers from step to step, as a GPU does for a CUDA graph.
        keeping = config.model_copy(update={"graph_harvesting": config.graph_harvesting or simulator.on_host})
        settings = to_settings(keeping, simulator.ranks, torch.device("cpu" if simulator.on_host else "cuda"))
        settings = replace(settings, step=replace(settings.step, cuda_graph=False), telemetry=Telemetry())
        mesh = Mesh.over(self.group)
        self._trainer = Trainer(self._module, basic, settings, mesh, fused=is_fused(basic), stores=self.stores)
        self._model = self._trainer.model
        for buffer in self._module.buffers():
            self.ledger.track(buffer)
        self._track_state()

    def step(self) -> Counter[tuple[str, str]]:
        """The work of one optimizer step. Of many micro-batches, the first stands for all but the last."""
        work: Counter[tuple[str, str]] = Counter()
        if repeats := self._config.gradient_accumulation_steps - 1:
            before = self._work()
            self._micro_batch(is_last=False)
            work.update({key: repeats * amount for key, amount in (self._work() - before).items()})
        before = self._work()
        self._micro_batch(is_last=True)
        self._trainer.step()
        work["updated", ""] = 2 * self._track_state()
        return work + (self._work() - before)

    def close(self) -> None:
        self._trainer.close()

    def _micro_batch(self, is_last: bool) -> None:
        model = self._model
        model.defer_reduction(not is_last)
        if self._recording is not None:
            self._tracer.count_flops(self._recording.flops)
            model.backward(self._recording.loss(self._params, self.ledger))
        else:
            with self._tracer:
                with model.forward(), self._literals:
                    loss = self._subject.loss(self._module, self._config.dtype, self.ledger.track)
                model.backward(loss)

    def _work(self) -> Counter[tuple[str, str]]:
        work = Counter({("sent", ""): self.group.bytes_sent, ("flops", ""): self._tracer.flops})
        work.update({("copied", place): amount for place, amount in self.stores.copied.items()})
        work.update({("walked", place): amount for place, amount in self.stores.walked.items()})
        return work

    def _track_state(self) -> int:
        """The engine hides its own operators from the tracer. Returns the bytes of optimizer state on the device."""
        for unit in self._model.units:
            for tensor in (unit.weights, *unit.tensors()["masters"]):
                self.ledger.track(tensor)
        state = [self.ledger.track(tensor) for tensor in self._model.state_tensors.of_kind(StateKind.OPTIMIZER)]
        storages = {tensor.untyped_storage() for tensor in state if place_of(tensor) == DEVICE}
        return sum(storage.nbytes() for storage in storages)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Leave the caller's random state alone, and keep the simulated engine's messages out of the real one's."""
    state, thread, collecting = random.getstate(), threading.get_ident(), gc.isenabled()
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
