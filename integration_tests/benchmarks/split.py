"""Time a step of a model that is split over two ranks along each axis, and measure a rank's peak memory.

Shardwise and DeepSpeed run one script, with DeepSpeed's keys and calls. Where Shardwise can also split an unchanged
model by the config alone, that has a row too. Each system runs in fresh processes, once in each round.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from launch import launch, positive

# The sequences of a micro-batch, their tokens, and the micro-batches of a step.
AXES = {"tensor": (1, 256, 1), "sequence": (1, 1024, 1), "experts": (1, 256, 1), "pipeline": (1, 128, 8)}
BY_CONFIG = ("sequence", "pipeline")


def run(library: str, axis: str, by_calls: bool, options: argparse.Namespace) -> list[dict[str, Any]]:
    """What each rank reported."""
    settings = vars(options) | {"axis": axis, "by_calls": by_calls, "shape": AXES[axis]}
    variables = {"DS_ACCELERATOR": "cuda" if options.gpu else "cpu", "SHARDWISE_TRANSPORT": options.transport}
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, f"{rank}.json") for rank in range(2)]
        launch("split_rank.py", [[library, json.dumps(settings), str(each)] for each in outputs], variables, outputs)
        return [json.loads(output.read_text()) for output in outputs]


def compare(axis: str, options: argparse.Namespace) -> list[str]:
    """Prints the axis's rows, and returns what has gone wrong."""
    systems = {"Shardwise": ("shardwise", True)}
    if axis in BY_CONFIG:
        systems["Shardwise, by the config"] = ("shardwise", False)
    if options.peers:
        systems["DeepSpeed"] = ("deepspeed", True)
    rounds = [
        {label: run(library, axis, by_calls, options) for label, (library, by_calls) in systems.items()}
        for _ in range(options.rounds)
    ]
    figures = {
        label: (
            statistics.median(seconds for each in rounds for seconds in each[label][0]["seconds"]),
            statistics.median(max(rank["bytes"] for rank in each[label]) for each in rounds),
            statistics.fmean(rank["loss"] for rank in rounds[-1][label]),
        )
        for label in systems
    }
    peer_seconds, peer_bytes, peer_loss = figures.get("DeepSpeed", figures["Shardwise"])
    problems = []
    for label, (seconds, size, loss) in figures.items():
        speed, memory = peer_seconds / seconds, size / peer_bytes
        cells = f"{1000 * seconds:.0f} | {speed:.2f}x | {size / 2**20:.0f} | {memory:.2f}x | {loss:.4f}"
        print(f"| {axis} | {label} | {cells} |", flush=True)
        if not abs(loss - peer_loss) < 0.002:
            problems.append(f"{axis}, {label}: the loss differs")
        if options.check and (speed < 1 or memory > 1):
            problems.append(f"{axis}, {label}: slower or larger than DeepSpeed")
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--axes", nargs="+", choices=list(AXES), default=list(AXES), help="which to run")
    parser.add_argument("--peers", action="store_true", help="run DeepSpeed too; the ratios are then to it")
    parser.add_argument("--check", action="store_true", help="exit with 1 if DeepSpeed is faster or smaller")
    parser.add_argument("--transport", choices=("torch", "auto"), default="torch", help="for ZeRO's own collectives")
    parser.add_argument("--stage", type=int, choices=range(4), default=1, help="DeepSpeed's pipeline stops at 1")
    for name, default in (("layers", 8), ("hidden", 512), ("rounds", 3), ("warmup", 2), ("steps", 5)):
        parser.add_argument(f"--{name}", type=positive, default=default, metavar="N", help="as for the step benchmark")
    options = parser.parse_args()
    options.gpu = torch.cuda.device_count() > 1
    if options.check and not options.peers:
        parser.error("--check needs --peers")
    if options.peers and importlib.util.find_spec("deepspeed") is None:
        parser.error("deepspeed is not installed; `nox -s bench -- OPTIONS` installs what is needed")
    print("| Axis | System | Step (ms) | Speed | Peak per rank (MiB) | Memory | Loss |\n|---|---|--:|--:|--:|--:|--:|")
    problems = [problem for axis in options.axes for problem in compare(axis, options)]
    print(*problems, sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
