"""Train a small GPT on real text, with nothing to download."""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch

from shardwise._cli import _machine, _text
from shardwise._cli._launch import launch
from shardwise._cli._placement import Placement
from shardwise._cli._usage import UsageError, count, whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="the text to learn (default: Python's library source)")
    add("--steps", type=whole_number(1), default=300, metavar="N", help="optimizer steps (default: %(default)s)")
    add("--stage", type=int, choices=range(4), default=3, help="ZeRO stage (default: %(default)s)")
    add("--ranks", type=whole_number(1), metavar="N", help="processes (default: one per GPU, or 2 on the CPU)")
    add("--precision", choices=("fp32", "bf16", "fp16"), help="default: bf16 on GPUs that have it, or else fp32")


def run(options: argparse.Namespace) -> int:
    text, name = _text.read_text(options.text) if options.text else _text.library_source()
    _machine.kernels()  # A bad setting is refused here once, and not by every rank.
    gpus = _machine.gpus()
    ranks = options.ranks or len(gpus) or _machine.DEFAULT_CPU_RANKS
    if gpus and ranks > len(gpus):
        raise UsageError(
            f"--ranks is {ranks}, but there is room for {count(len(gpus), 'rank')}, one per GPU: "
            "lower it, or set CUDA_VISIBLE_DEVICES='' to use the CPU"
        )
    precision = options.precision or ("bf16" if gpus and torch.cuda.get_device_capability() >= (8, 0) else "fp32")
    print(_text.printable(f"Learning {len(text):,} bytes of {name}", sys.stdout.encoding), flush=True)
    with tempfile.TemporaryDirectory(prefix="shardwise-demo-") as folder:
        # The ranks get a checked copy, since the original may be a pipe that can be read only once.
        copy = Path(folder, "text")
        copy.write_bytes(text)
        settings = {"text": str(copy), "steps": options.steps, "stage": options.stage, "precision": precision}
        # With -m the current folder would come first on the path, and a stray random.py there would break torch.
        start = "import sys; sys.path[:] = filter(None, sys.path); import shardwise._cli._demo_rank as d; d.main()"
        return launch(
            [sys.executable, "-u", "-c", start], [json.dumps(settings)], Placement(ranks, tuple(gpus[:ranks]))
        )
