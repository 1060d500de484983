"""Writes metrics to TensorBoard, CSV files and Weights & Biases. Each write is out of the process when it returns."""

from __future__ import annotations

import csv
import functools
import importlib.util
import os
from collections.abc import Callable, Mapping
from typing import Protocol

from shardwise._core.logging import logger
from shardwise._core.settings import Telemetry, Wandb


class _Writer(Protocol):
    def write(self, values: Mapping[str, float], samples: int) -> None: ...

    def close(self) -> None: ...


def _folder(path: str) -> str:
    folder = os.path.expanduser(path)
    # Absolute, because the script may change its directory later. TensorBoard also takes URLs.
    return folder if "://" in folder else os.path.abspath(folder)


class _Csv:
    def __init__(self, path: str) -> None:
        self._folder = _folder(path)
        if "://" in self._folder:
            raise ValueError("output_path must be a local folder")
        os.makedirs(self._folder, exist_ok=True)

    def write(self, values: Mapping[str, float], samples: int) -> None:
        for tag, value in values.items():
            path = os.path.join(self._folder, tag.replace("/", "_").replace(" ", "_") + ".csv")
            with open(path, "a", newline="", encoding="utf-8") as file:
                header = [] if file.tell() else [("step", tag.rpartition("/")[2])]
                csv.writer(file).writerows([*header, (samples, value)])

    def close(self) -> None:
        """No file stays open between writes."""


class _TensorBoard:
    def __init__(self, path: str) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(_folder(path))

    def write(self, values: Mapping[str, float], samples: int) -> None:
        for tag, value in values.items():
            self._writer.add_scalar(tag, value, samples)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases:
    def __init__(self, settings: Wandb) -> None:
        wandb = importlib.import_module("wandb")
        self._run = wandb.run or wandb.init(project=settings.project, group=settings.group, entity=settings.team)

    def write(self, values: Mapping[str, float], samples: int) -> None:
        # wandb drops a row whose step is behind the run's, which the script's own logging may have advanced.
        self._run.log(dict(values), step=max(samples, self._run.step), commit=True)

    def close(self) -> None:
        """The run belongs to the process: the script may still log to it, and wandb ends it at exit."""


def missing_packages(telemetry: Telemetry) -> dict[str, str]:
    """For each monitor that is on but not installed, what to tell the user."""
    return {
        name: f"{name} has no effect: the package is not installed; "
        f'in the Shardwise checkout, run: pip install ".[{name}]"'
        for name, target in (("tensorboard", telemetry.tensorboard), ("wandb", telemetry.wandb))
        if target is not None and importlib.util.find_spec(name) is None
    }


class Monitors:
    """The monitors that the settings turn on. One that fails is dropped with a warning, and training goes on.

    Only one rank writes, so an exception here would leave the others waiting in their next collective.
    """

    def __init__(self, telemetry: Telemetry) -> None:
        openers: dict[str, Callable[[], _Writer]] = {}
        if telemetry.tensorboard is not None:
            openers["tensorboard"] = functools.partial(_TensorBoard, telemetry.tensorboard)
        if telemetry.csv is not None:
            openers["csv"] = functools.partial(_Csv, telemetry.csv)
        if telemetry.wandb is not None:
            openers["wandb"] = functools.partial(_WeightsAndBiases, telemetry.wandb)
        self._writers: dict[str, _Writer] = {}
        missing = missing_packages(telemetry)
        for name, open_writer in openers.items():
            if name in missing:
                logger.warning("%s", missing[name])
            else:
                try:
                    self._writers[name] = open_writer()
                except Exception as error:
                    self._drop(name, error)

    def __bool__(self) -> bool:
        return bool(self._writers)

    def write(self, values: Mapping[str, float], samples: int) -> None:
        """`values` are by tag."""
        for name, writer in list(self._writers.items()):
            try:
                writer.write(values, samples)
            except Exception as error:
                self._drop(name, error)

    def close(self) -> None:
        while self._writers:
            name, writer = self._writers.popitem()
            try:
                writer.close()
            except Exception as error:
                self._drop(name, error)

    def _drop(self, name: str, error: Exception) -> None:
        self._writers.pop(name, None)
        logger.warning("%s failed, and gets no more metrics in this run: %s: %s", name, type(error).__name__, error)
