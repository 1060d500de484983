"""Plans for a run that is under way, or has just failed. They need no other rank, and no memory of the device."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._core.savings.saver import saver_of
from shardwise._core.savings.writes import noticing_writes
from shardwise._core.settings import Checkpoints, Settings
from shardwise._core.telemetry.last_call import Blank, LastCall, is_redirected
from shardwise._core.trainer import Trainer
from shardwise._planner import values
from shardwise._planner.errors import PlanError
from shardwise._planner.hardware import ranks_per_host
from shardwise._planner.optimizers import PlannedOptimizer
from shardwise._planner.saving import Saving
from shardwise._planner.simulation import Simulator
from shardwise._planner.workload import Call, Workload
from shardwise_comm import Mesh
from shardwise_parallel import splits_sequences
from shardwise_zero_partition import FusedUpdate

T = TypeVar("T")


class LiveTrainer(Trainer):
    """It remembers the shapes of its latest call with gradients, if the face shows it the arguments."""

    last_call: LastCall | None = None

    def forward(  # type: ignore[override]
        self, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> contextlib.AbstractContextManager[None]:
        if not torch.compiler.is_compiling() and (args or kwargs) and torch.is_grad_enabled():
            self.last_call = None if is_redirected(self.module) else LastCall.of(args, kwargs or {}, self.mesh.device)
        return super().forward(args, kwargs)


class Prediction(NamedTuple):
    by_kind: dict[str, int]  # Bytes of the device at the peak, under the names of `MemoryKinds`.
    caveats: list[str]  # Sentences on where the simulation differs from the run.


@dataclass(frozen=True, kw_only=True)
class Run:
    """What a plan needs to know of one."""

    module: nn.Module
    optimizer: Optimizer | None
    settings: Settings
    mesh: Mesh
    fused: bool
    has_experts: bool
    call: LastCall | None = None

    @classmethod
    def of(cls, trainer: Trainer) -> Run:
        updater = trainer.updater
        is_training = updater is not None and not updater.is_closed
        return cls(
            module=trainer.module,
            optimizer=updater.optimizer if updater is not None and is_training else None,
            settings=trainer.settings,
            mesh=trainer.mesh,
            fused=updater is not None and is_training and isinstance(updater.update, FusedUpdate),
            has_experts=bool(trainer.model.experts),
            call=trainer.last_call if isinstance(trainer, LiveTrainer) else None,
        )

    @property
    def on_host(self) -> bool:
        return self.mesh.device.type == "cpu"

    def workload(self, micro_batches: int) -> Workload:
        """Raises PlanError if the planner cannot follow this run."""
        mesh = self.mesh
        if self.optimizer is None:
            raise PlanError("The model has no optimizer.")
        if self.has_experts or mesh.data.world_size < mesh.everyone.world_size or splits_sequences(self.module):
            raise PlanError("The model is split over ranks, and only `shardwise plan` simulates that.")
        optimizer = PlannedOptimizer.of_run(self.optimizer, fused=self.fused, vouched=self.settings.step.element_wise)
        inputs = None if self.call is None else Call(*self.call.filled(_stand_in))
        return Workload(self.module, inputs, optimizer=optimizer, micro_batches=micro_batches)

    def simulated_settings(self) -> Settings:
        settings = self.settings
        autocast = settings.precision.autocast or (None if self.call is None else self.call.autocast)
        shard_size = settings.sharding.shard_size if self.mesh.replicate is None else self.mesh.shard.world_size
        return dataclasses.replace(
            settings,
            sharding=dataclasses.replace(settings.sharding, shard_size=shard_size),
            precision=dataclasses.replace(settings.precision, autocast=autocast),
            checkpoints=Checkpoints(),
        )


def predict(trainer: Trainer, micro_batches: int) -> Prediction | str:
    """The peak of a step of so many calls like the model's last one, or a sentence on why there is no prediction."""
    run = Run.of(trainer)
    if run.call is None:
        return "The inputs of the model's forward were not seen, or are more than tensors and plain values."
    try:
        prediction = apart(lambda: by_kind(run, micro_batches))
    except Exception as error:  # A report is worth having without it.
        return str(error) if isinstance(error, PlanError) else f"The simulation raises {error!r}."
    if trainer.compilation is not None:
        prediction.caveats.append("The plan is that of the model without compilation.")
    if trainer.mesh.shard.transport.takes_pieces:
        prediction.caveats.append("The plan is that of ranks on gloo alone. With shared memory they need less.")
    return prediction


def by_kind(run: Run, micro_batches: int) -> Prediction:
    """Under the savings that a memory budget has chosen. Raises PlanError."""
    workload = run.workload(micro_batches)
    if (saver := saver_of(run.module)) is not None and run.call is not None:
        workload = dataclasses.replace(workload, saving=Saving(saver.sites, saver.savings))
    caveats = [] if workload.optimizer.build else ["The plan counts the optimizer as the fused AdamW."]
    ranks = run.mesh.data
    simulator = Simulator(
        workload, ranks.world_size, run.on_host, replays=False, by_kind=True, ranks_per_host=ranks_per_host(ranks)
    )
    with noticing_writes(run.module, lambda name: caveats.append(f"The model changes {name}, and so did the plan.")):
        (usage,) = simulator.run(run.simulated_settings(), recompute=False)
    return Prediction(usage.by_kind, caveats)


def apart(call: Callable[[], T]) -> T:
    """On a thread that has none of the caller's modes, hooks and autocast."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()


def _stand_in(blank: Blank) -> Tensor:
    """It takes no memory. Its values are ones, since 0 is often the padding."""
    return values.stand_in(torch.ones((), dtype=blank.dtype, device="cpu").expand(blank.shape))
