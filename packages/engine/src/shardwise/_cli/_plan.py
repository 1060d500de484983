"""Predict the memory of each way to train a model, and write the fastest config that fits."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from pathlib import Path

from shardwise._cli._usage import UsageError, say, whole_number
from shardwise._deepspeed.config import ConfigError
from shardwise._planner.sizes import parse_size
from shardwise.planning import PlanError, plan

_DEFAULT_OUTPUT = "shardwise_plan.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    positive = whole_number(1)
    add("model", metavar="MODEL", help="a Hugging Face model's name or folder, or module:function")
    add("--ranks", type=whole_number(1, 1 << 20), required=True, metavar="N", help="in the job")
    add("--memory", type=_size, required=True, metavar="SIZE", help="of one device, such as 80GB")
    add("--tokens", type=positive, metavar="N", help="in one sequence")
    add("--batch", type=positive, metavar="N", help="sequences in one rank's micro-batch (default: 1)")
    add("--config", metavar="FILE", help="a config to start from (default: bf16 and AdamW)")
    add("--host-memory", type=_size, metavar="SIZE", help="for one rank to offload to (default: no limit)")
    add("--nvme-path", metavar="FOLDER", help="allow offload to disk, in this folder")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="what the ranks will run on (default: cuda)")
    add("--ranks-per-node", type=positive, metavar="N", help="with the bandwidths: search the parallel sizes too")
    add("--intra-node-bandwidth", metavar="RATE", help="of one rank within its node, such as 300GB/s")
    add("--inter-node-bandwidth", metavar="RATE", help="of one whole node to the others, such as 400Gbit/s")
    add("--tflops", type=float, metavar="N", help="that one device sustains (default: 400, or 0.2 for cpu)")
    add("--output", type=Path, metavar="FILE", help=f"for the config (default: {_DEFAULT_OUTPUT}; none with --json)")
    add("--force", action="store_true", help="replace that file if it holds something else")
    add("--json", action="store_true", help="print the plan as JSON")


def run(options: argparse.Namespace) -> int:
    output = options.output or (None if options.json else Path(_DEFAULT_OUTPUT))
    if output is not None and (output.is_dir() or not output.parent.is_dir()):
        raise UsageError(f"cannot write {output}: give --output a file in a folder that exists")
    names: tuple[str, ...] = ("ranks", "memory", "tokens", "batch", "config", "host_memory", "nvme_path", "device")
    names += ("ranks_per_node", "intra_node_bandwidth", "inter_node_bandwidth", "tflops")
    try:
        with contextlib.redirect_stdout(sys.stderr):  # What the model's code prints is no part of the plan.
            result = plan(options.model, **{name: getattr(options, name) for name in names})
    except (PlanError, ConfigError) as error:
        raise UsageError(str(error)) from None
    print(json.dumps(result.to_dict(), indent=2) if options.json else result, flush=True)
    if result.config is not None and output is not None:
        _write(output, json.dumps(result.config, indent=2) + "\n", options.force)
    return 0 if result.config is not None else 1


def _write(path: Path, text: str, force: bool) -> None:
    try:
        if path.is_file() and path.read_bytes() == text.encode():
            say(f"{path} already holds this config")
            return
        with path.open("w" if force else "x") as file:
            file.write(text)
    except FileExistsError:
        raise UsageError(f"{path} exists and was left as it is: pass --force, or another --output") from None
    except OSError as error:
        raise UsageError(f"cannot write {path} ({error.strerror}): pass another --output") from None
    say(f"wrote {path}")


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} {error}") from None
