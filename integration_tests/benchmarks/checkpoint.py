"""Time saving and loading a stage 3 run with Adam, at one size and at ten times that, on CPU ranks.

Each system runs in fresh processes. In every round they also write, read and copy as many bytes in the plainest way,
and a ratio is the median of those of the rounds, so that a disk's slow spell falls on both sides.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launch import launch, positive

Figures = dict[str, Any]  # "bytes", and lists with one figure for each round.
LABELS = {"shardwise": "Shardwise", "deepspeed": "DeepSpeed", "dcp": "torch.distributed.checkpoint"}
MIB = 1 << 20


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--peers", action="store_true", help="run DeepSpeed too")
    parser.add_argument("--alone", action="store_true", help="leave out torch.distributed.checkpoint")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    parser.add_argument("--folder", default=tempfile.gettempdir(), help="on the disk to measure")
    for name, default, meaning in (
        ("ranks", 2, "processes, with one thread each"),
        ("layers", 4, "of the smaller model"),
        ("hidden", 2048, "the width of each square layer"),
        ("rounds", 5, "measurements of everything, after one that does not count"),
    ):
        parser.add_argument(f"--{name}", type=positive, default=default, metavar="N", help=meaning)
    options = parser.parse_args(argv)
    if sys.platform != "linux":
        parser.error("memory is read from /proc, so this needs Linux")
    if not Path(options.folder).is_dir():
        parser.error(f"{options.folder} is not a folder")
    for module in ("shardwise", *(["deepspeed"] if options.peers else [])):
        if importlib.util.find_spec(module) is None:
            parser.error(f"{module} is not installed")
    return options


def run(library: str, scale: int, options: argparse.Namespace) -> Figures:
    print(f"{LABELS[library]} at {scale}x", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        settings = json.dumps(vars(options) | {"layers": options.layers * scale, "folder": folder})
        variables, result = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}, Path(folder, "result.json")
        launch("checkpoint_rank.py", [[library, settings]] * options.ranks, variables, [result])
        return json.loads(result.read_text())


def ratio(figures: Figures, above: str, below: str) -> float:
    return statistics.median(a / b for a, b in zip(figures[above], figures[below], strict=True))


def table(results: dict[tuple[str, int], Figures]) -> list[str]:
    def cell(figures: Figures, name: str, plain: str) -> str:
        if name not in figures:
            return "none"
        times = ratio(figures, name, plain) if name == "stall" else ratio(figures, plain, name)
        milliseconds = [f"{1000 * statistics.median(figures[key]):.0f}" for key in (name, plain)]
        return f"{' / '.join(milliseconds)} ms, {times:.2f}x"

    pairs = ("save", "write"), ("load", "read"), ("cached load", "cached read"), ("stall", "copy")
    lines = [
        "| System | State | Save / write: speed | Load / read: speed | The same from the page cache "
        "| Stall / copy: time | Extra memory: save, load |",
        "|---" * 7 + "|",
    ]
    for (library, _), figures in results.items():
        memory = ", ".join(f"{max(figures[f'{name} memory']) / MIB:.0f}" for name in ("save", "load"))
        cells = [LABELS[library], f"{figures['bytes'] / MIB:.0f} MiB", *(cell(figures, *pair) for pair in pairs)]
        lines.append(f"| {' | '.join(cells)} | {memory} MiB |")
    return lines


def targets(small: Figures, large: Figures) -> list[tuple[bool, str]]:
    verdicts = []
    for size, figures in (("1x", small), ("10x", large)):
        for name, plain in (("save", "write"), ("load", "read")):
            speed = ratio(figures, plain, name)
            verdicts.append((speed >= 0.8, f"{name} at {size} has {speed:.2f}x a plain {plain}'s speed; at least 0.8"))
        stall = ratio(figures, "stall", "copy")
        verdicts.append((stall <= 1.5, f"the stall at {size} is {stall:.2f}x one copy; at most 1.5"))
    for name, plain in (("save", "write"), ("load", "read")):
        # Against the plain figures, since a disk's own speed depends on the size.
        growth = 10 * ratio(large, name, plain) / ratio(small, name, plain)
        verdicts.append((growth <= 12.5, f"{name} takes {growth:.1f}x as long at 10x, at one disk speed; at most 12.5"))
    growth = (max(large["save memory"]) - max(small["save memory"])) / MIB
    verdicts.append((growth <= 8, f"a save's extra memory grows by {growth:.1f} MiB at 10x; at most 8"))
    return verdicts


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    libraries = ["shardwise", *(["deepspeed"] if options.peers else []), *([] if options.alone else ["dcp"])]
    results = {(library, scale): run(library, scale, options) for scale in (1, 10) for library in libraries}
    print(
        f"fp32 weights and Adam's state on {options.ranks} ranks; {len(os.sched_getaffinity(0))} CPU cores. Medians of "
        f"{options.rounds} rounds, for the slowest rank. Every save and write includes fsync.\n"
    )
    print(*table(results), "\nTargets:\n", sep="\n")
    verdicts = targets(results["shardwise", 1], results["shardwise", 10])
    print(*(f"- {'met' if met else 'MISSED'}: {line}" for met, line in verdicts), sep="\n")
    return int(options.check and not all(met for met, _ in verdicts))


if __name__ == "__main__":
    sys.exit(main())
