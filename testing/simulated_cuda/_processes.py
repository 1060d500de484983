"""Start processes that have the simulated device."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from . import _build
from ._library import skip_if_replaced

_HERE = Path(__file__).resolve().parent


class Result(NamedTuple):
    process: subprocess.CompletedProcess[str]
    faults: list[str]
    counts: list[Counter[str]]  # Of each process that used the device and ended normally.


def environment() -> dict[str, str]:
    """The variables that give a Python process, and all that it starts, four simulated GPUs.

    Where they cannot be built this skips the test, or fails it if SHARDWISE_SIMULATED_CUDA is "required".
    """
    skip_if_replaced()
    try:
        folder = _build.libraries()
    except _build.Unavailable as reason:
        import pytest

        end = pytest.fail if os.environ.get("SHARDWISE_SIMULATED_CUDA") == "required" else pytest.skip
        end(str(reason))
    path = [str(_HERE / "site"), str(_HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "PYTHONPATH": os.pathsep.join(path),
        "SIMULATED_CUDA_LIBRARIES": str(folder),
        "CUDA_VISIBLE_DEVICES": "0,1,2,3",
    }


def watch(command: Sequence[str], env: Mapping[str, str] | None = None, **options: Any) -> Result:
    """Run a command, with `env` added to the environment and the other options as for `subprocess.run`."""
    with tempfile.TemporaryDirectory() as reports:
        variables = {**os.environ, **environment(), "SIMULATED_CUDA_REPORTS": reports, **(env or {})}
        process = subprocess.run(command, env=variables, text=True, check=False, **options)
        faults = Path(reports, "faults")
        faults.touch()
        counts = [Counter(json.loads(report.read_text())) for report in sorted(Path(reports).glob("*.json"))]
        return Result(process, list(dict.fromkeys(faults.read_text().splitlines())), counts)


def run(command: Sequence[str], env: Mapping[str, str] | None = None, **options: Any) -> Result:
    """`watch` with the output captured. It raises if the command fails, or if any of its processes saw a fault."""
    result = watch(command, env, capture_output=True, **options)
    if result.faults or result.process.returncode:
        lines = [f"Status {result.process.returncode} on the simulated device", *result.faults, result.process.stderr]
        raise AssertionError("\n".join(lines))
    return result
