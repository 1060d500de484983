"""Give this process the simulated device."""

from __future__ import annotations

import atexit
import json
import os
import sys
from pathlib import Path

from . import _library


def start() -> None:
    if "torch" in sys.modules:
        raise RuntimeError("The simulated device has to be loaded before torch is imported.")
    folder = Path(os.environ["SIMULATED_CUDA_LIBRARIES"])
    _library.load(folder)

    from shardwise_kernels import _library as kernel_libraries

    from . import _cuda, _nccl, _operators, _recurrent

    _operators.install()
    _cuda.install()
    _nccl.install()
    _recurrent.install()
    built = kernel_libraries.path
    kernel_libraries.path = lambda kind: folder / "libkernels.so" if kind == "cuda" else built(kind)
    atexit.register(_report_counts)


def _report_counts() -> None:
    if (folder := os.environ.get("SIMULATED_CUDA_REPORTS")) and (counts := _library.counts()):
        Path(folder, f"{os.getpid()}.json").write_text(json.dumps(counts))
