"""What a part of the GPU check is given, and what it yields."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]


class Row(NamedTuple):
    check: str
    passed: bool
    figures: str  # A failure's is printed in full. The table shows the last line.


def worst_of_ranks(results: Sequence[Sequence[Row]]) -> Iterator[Row]:
    """For each check, the row of a rank on which it failed, or else the first rank's."""
    for rows in zip(*results, strict=True):
        yield next((row for row in rows if not row.passed), rows[0])


@dataclass(frozen=True)
class Context:
    """Parts do their work in other processes, so that a crash or a broken CUDA context ends with the part."""

    rehearse: bool
    deadline: float

    @property
    def device(self) -> str:
        return "cpu" if self.rehearse else "cuda"

    @property
    def gpu_backend(self) -> str:
        return "gloo" if self.rehearse else "nccl"

    def seconds_left(self) -> float:
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError("no time was left; run this part alone with --only")
        return seconds

    def ranks(
        self, function: Callable[..., Any], *args: Any, world: int = 1, mode: str = "torch", may_die: bool = False
    ) -> list[Any]:
        """The result of `function(*args)` on each of `world` new ranks. The options are those of `run_ranks`."""
        from multirank import run_ranks  # It is importable only once check.py has set up the path.

        gpu = {"CUDA_VISIBLE_DEVICES": os.environ["CUDA_VISIBLE_DEVICES"]}
        return run_ranks(function, *args, world=world, mode=mode, env=gpu, seconds=self.seconds_left(), may_die=may_die)

    def python(self, *args: object, **environment: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [sys.executable, *map(str, args)],
            cwd=ROOT,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=self.seconds_left(),
            check=False,
        )
