"""What a run shows of itself: progress lines, timings, memory, profiler labels and metrics."""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from shardwise._core.logging import logger
from shardwise._core.meters import Stopwatch, memory_in_use, peak_memory
from shardwise._core.monitors import Monitors
from shardwise._core.settings import Telemetry
from shardwise_comm import Group

_PHASES = ("forward", "backward", "step")


class Observer:
    """Told of each phase and update by the engine. Only rank 0 measures and writes, and nothing here communicates."""

    def __init__(self, telemetry: Telemetry, group: Group) -> None:
        self._log_every = telemetry.log_every
        self._device = group.device
        self._writes = group.ranks[group.rank] == 0
        self._monitors = Monitors(telemetry) if self._writes else None
        self._timing = _Timing(group) if self._writes and telemetry.timings else None
        self._memory: dict[str, int] | None = {} if self._writes and telemetry.memory else None
        self._loss: Tensor | None = None

    def started(self) -> None:
        if self._memory is not None:
            logger.info("memory at start-up: %s", _mebibytes(memory_in_use(self._device)))

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        # Evaluation is no part of a training step, and a forward that backward repeats belongs to backward.
        training = name != "forward" or torch.is_grad_enabled()
        timing = self._timing if training and self._timing and not self._timing.watch.running else None
        if timing:
            timing.start(name)
        try:
            with torch.profiler.record_function(f"shardwise.{name}"):
                yield
        finally:
            if timing:
                timing.watch.stop()
        if training and self._memory is not None and name != "step":
            self._memory[name] = max(self._memory.get(name, 0), memory_in_use(self._device))

    def note_loss(self, loss: Tensor) -> None:
        if self._monitors:
            part = loss.detach().reshape(()).to(torch.float32, copy=True)
            self._loss = part if self._loss is None else self._loss + part

    def after_update(
        self,
        *,
        steps: int,
        samples: int,
        batch_size: int,
        skipped: int,
        lrs: list[float],
        loss_scale: float | None,
        grad_norm: float,
    ) -> None:
        if not self._writes:
            return
        timings = self._timing.end_update(batch_size) if self._timing else {}
        if self._monitors:
            loss, self._loss = self._loss, None
            values = {
                "train_loss": None if loss is None else loss.item(),
                "lr": lrs[0] if lrs else None,
                "loss_scale": loss_scale,
                "grad_norm": grad_norm,
                **timings,
            }
            self._monitors.write({name: value for name, value in values.items() if value is not None}, samples)

        every = self._log_every
        if every and steps % every:
            return
        if every:
            scale = "" if loss_scale is None else f", loss scale {loss_scale:g}"
            logger.info("step %d, skipped %d, lr %s, gradient norm %.4g%s", steps, skipped, lrs, grad_norm, scale)
        if self._timing:
            logger.info("step %d, %s", steps, self._timing.take_line())
        if self._memory is not None:
            self._memory["step"] = memory_in_use(self._device)
            parts = ", ".join(f"after {name} {_mebibytes(size)}" for name, size in self._memory.items())
            logger.info("step %d, memory: %s; peak %s", steps, parts, _mebibytes(peak_memory(self._device)))
            self._memory.clear()

    def close(self) -> None:
        if self._monitors:
            self._monitors.close()
        if self._timing:
            self._timing.close()
        self._timing = self._loss = None


class _WaitTiming:
    """Engines share their group, whose waits are timed for as long as one of them asks."""

    def __init__(self, group: Group) -> None:
        self.users = 0


class _Timing:
    """Figures for each update, and their means since the last printed line."""

    def __init__(self, group: Group) -> None:
        self.watch = Stopwatch(group.device)
        self._group, self._shared = group, group.companion(_WaitTiming)
        self._shared.users += 1
        group.time_waits(True)
        self._since: float | None = None
        self._sums: dict[str, float] = collections.defaultdict(float)

    def start(self, name: str) -> None:
        if self._since is None:  # Start-up is not part of the first update.
            self._group.take_waited_seconds()
            self._since = time.perf_counter()
        self.watch.start(name)

    def end_update(self, samples: int) -> dict[str, float]:
        measured = self.watch.take()
        seconds = {name: measured.get(name, 0.0) for name in _PHASES} | {"waiting": self._group.take_waited_seconds()}
        now = time.perf_counter()
        elapsed = max(now - (self._since or now), 1e-9)
        self._since = now
        for name, amount in {**seconds, "elapsed": elapsed, "samples": samples, "updates": 1}.items():
            self._sums[name] += amount
        milliseconds = {f"elapsed_time_ms_{name}": 1000 * amount for name, amount in seconds.items()}
        return milliseconds | {"samples_per_second": samples / elapsed}

    def take_line(self) -> str:
        sums = self._sums
        parts = ", ".join(f"{name} {1000 * sums[name] / sums['updates']:.2f}" for name in (*_PHASES, "waiting"))
        line = f"ms per update: {parts}; {sums['samples'] / sums['elapsed']:.1f} samples/s"
        sums.clear()
        return line

    def close(self) -> None:
        self._shared.users -= 1
        if not self._shared.users:
            self._group.time_waits(False)


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
