"""Train with state on disk, on CPU ranks, and judge either the step's speed or the run's memory.

`step` offloads the optimizer. After each step, the same ranks measure the disk's sequential rates with direct I/O,
on a file as large as their state. `memory` builds its model in zero.Init and offloads the parameters too.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launch import launch, positive

RATE_TARGET, MEMORY_TARGET = 0.8, 3e9
DEFAULTS = {"step": {"layers": 8, "hidden": 1024, "steps": 7}, "memory": {"layers": 30, "hidden": 2048, "steps": 3}}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=DEFAULTS)
    parser.add_argument("--check", action="store_true", help="exit with 1 if the target is missed")
    parser.add_argument("--folder", default=tempfile.gettempdir(), help="on the disk to use; default: %(default)s")
    parser.add_argument("--ranks", type=positive, default=2, metavar="N", help="processes, with one thread each")
    for name, meaning in (
        ("layers", "of the model, each with 8 x hidden x hidden weights"),
        ("hidden", "the model's width"),
        ("steps", "after the first, which is not timed"),
    ):
        defaults = ", ".join(f"{values[name]} for {what}" for what, values in DEFAULTS.items())
        parser.add_argument(f"--{name}", type=positive, metavar="N", help=f"{meaning}; default: {defaults}")
    options = parser.parse_args(argv)
    for name, value in DEFAULTS[options.what].items():
        setattr(options, name, getattr(options, name) or value)
    if sys.platform != "linux":
        parser.error("offload to disk needs Linux")
    if not Path(options.folder).is_dir():
        parser.error(f"{options.folder} is not a folder; pass one with --folder")
    return options


def run(options: argparse.Namespace) -> list[dict[str, Any]]:
    """What each rank reported."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, f"{rank}.json") for rank in range(options.ranks)]
        arguments = [[json.dumps(vars(options)), str(output)] for output in outputs]
        launch("offload_disk_rank.py", arguments, {"CUDA_VISIBLE_DEVICES": ""}, outputs)
        return [json.loads(output.read_text()) for output in outputs]


def judge_step(ranks: Sequence[dict[str, Any]]) -> tuple[bool, str]:
    state = sum(rank["state_bytes"] for rank in ranks)
    step, read, write = (
        statistics.median(ranks[0][name]) for name in ("step_seconds", "read_seconds", "write_seconds")
    )
    read_bytes, written_bytes = (sum(rank[name] for rank in ranks) for name in ("read_bytes", "write_bytes"))
    floor = (read * read_bytes + write * written_bytes) / state
    print(
        f"The disk reads {state / read / 1e9:.2f} GB/s and writes {state / write / 1e9:.2f} GB/s. A step reads "
        f"{read_bytes / 1e9:.2f} GB and writes {written_bytes / 1e9:.2f} GB, for {state / 1e9:.2f} GB of optimizer "
        f"state and the gradients.\nAt those rates that takes {floor:.2f} s, and the step takes {step:.2f} s."
    )
    ratio = floor / step
    return ratio >= RATE_TARGET, f"{ratio:.2f}x the disk's sequential rate; the target is {RATE_TARGET}x"


def judge_memory(ranks: Sequence[dict[str, Any]]) -> tuple[bool, str]:
    disk, built, peak = (sum(rank[name] for rank in ranks) for name in ("disk_bytes", "built_bytes", "peak_bytes"))
    print(
        f"{disk / 1e9:.2f} GB are on disk, and the optimizer's step takes "
        f"{statistics.median(ranks[0]['step_seconds']):.1f} s. Memory is the sum of the ranks' peaks since they "
        f"started, with Python, torch and all mapped pages; it was {built / 1e9:.2f} GB before the first forward."
    )
    return peak < MEMORY_TARGET, f"{peak / 1e9:.2f} GB resident; the target is under {MEMORY_TARGET / 1e9:.0f} GB"


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    ranks = run(options)
    losses = [statistics.fmean(values) for values in zip(*(rank["losses"] for rank in ranks), strict=True)]
    learns = all(map(math.isfinite, losses)) and losses[-1] < losses[0]
    print(
        f"{ranks[0]['parameters'] / 1e6:.0f}M parameters in bf16 at stage 3, on {options.ranks} CPU ranks. "
        f"The loss {'falls' if learns else 'DOES NOT FALL'}: from {losses[0]:.4f} to {losses[-1]:.4f}."
    )
    met, line = (judge_step if options.what == "step" else judge_memory)(ranks)
    print(f"\n- {'met' if met else 'MISSED'}: {line}")
    return int(not learns or (options.check and not met))


if __name__ == "__main__":
    sys.exit(main())
