"""Time one training step of a Llama with Shardwise and its peers, and measure each rank's peak memory.

Every system runs in fresh processes, once in each round, so that a machine's slow spell falls on all of them.
It uses one GPU for each rank if GPUs are visible; CUDA_VISIBLE_DEVICES= selects the CPU.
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

import torch
from launch import launch, move_behind_link, positive
from step_chart import chart
from step_report import NARROW, Result, Role, System, link_targets, loss_spread, table, targets

Run = list[dict[str, Any]]  # What each rank reported.


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    company = parser.add_mutually_exclusive_group()
    company.add_argument("--peers", action="store_true", help="run DeepSpeed too")
    company.add_argument("--alone", action="store_true", help="run no peer, for sizes that they cannot hold")
    parser.add_argument("--native", action="store_true", help="run a plain loop after shardwise.shard too")
    parser.add_argument("--compiled", action="store_true", help="compile the engine too, within the same --budget")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the figures in this SVG file")
    parser.add_argument("--lora", type=positive, metavar="RANK", help="freeze the model, and train adapters")
    parser.add_argument("--vocabulary", type=positive, metavar="N", help="in place of 16 times the width")
    parser.add_argument("--family", default="llama", help="a model_type of Transformers")
    parser.add_argument("--link", metavar="RATE", help="a network of this rate, such as 1gbit; needs unshare and tc")
    parser.add_argument("--budget", metavar="SIZE", help="Shardwise's memory_budget")
    parser.add_argument("--quantised", action="store_true", help="Shardwise sends quantised weights and gradients")
    parser.add_argument(
        "--limits",
        choices=("small", "default", "auto"),
        default="small",
        help="the engines' buckets and live parameters: small ones, DeepSpeed's defaults, or Trainer's",
    )
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    parser.add_argument("--stage", type=int, choices=range(4), default=3, help="below 3, DDP runs too")
    parser.add_argument("--bf16", action="store_true", help="compute in bfloat16, with fp32 master weights")
    for name, default, meaning in (
        ("ranks", 2, "processes, with one thread each"),
        ("layers", 12, "of the model"),
        ("hidden", 512, "the model's width, a multiple of 16; the vocabulary and the MLP grow with it"),
        ("tokens", 64, "in each rank's micro-batch"),
        ("bucket", 4_000_000, "elements in the small limits' buckets; twice as many may be gathered"),
        ("accumulation", 1, "micro-batches in a step"),
        ("rounds", 3, "runs of each system"),
        ("warmup", 3, "steps of each run that are not measured"),
        ("steps", 8, "steps of each run that are"),
    ):
        parser.add_argument(f"--{name}", type=positive, default=default, metavar="N", help=meaning)
    options = parser.parse_args(argv)
    options.gpu = torch.cuda.is_available()
    if sys.platform != "linux":
        parser.error("memory is read from /proc, so this needs Linux")
    if options.hidden % 16 or options.tokens < 2:
        parser.error("--hidden must be a multiple of 16, and --tokens at least 2")
    if options.check and options.stage == 0:
        parser.error("stage 0 has no targets; leave out --check or --stage")
    if options.native and (options.budget or options.quantised or options.limits != "small"):
        parser.error("--budget, --quantised and --limits are for the engine; leave out --native")
    if options.compiled and not options.budget:
        parser.error("without a budget, a compiled step takes all memory; give both the same with --budget")
    if options.link and options.gpu:
        parser.error("--link slows only what CPU ranks send; set CUDA_VISIBLE_DEVICES=")
    if options.vocabulary and options.vocabulary < 128:
        parser.error("--vocabulary must be at least 128")
    if options.gpu and options.ranks > (gpus := torch.cuda.device_count()):
        parser.error(f"each rank needs a GPU; pass --ranks {gpus}, or set CUDA_VISIBLE_DEVICES= to use the CPU")
    for module in ("shardwise", "transformers", *(["deepspeed"] if options.peers else [])):
        if importlib.util.find_spec(module) is None:
            parser.error(f"{module} is not installed; `nox -s bench -- OPTIONS` installs what is needed")
    return options


def choose_systems(options: argparse.Namespace) -> list[System]:
    systems = [System("Shardwise, torch transport", "shardwise", Role.OURS, {"SHARDWISE_TRANSPORT": "torch"})]
    if not options.gpu and not options.link:  # GPUs have no other transport, and shared memory crosses no link.
        systems.insert(
            0, System("Shardwise, default transport", "shardwise", Role.OURS, {"SHARDWISE_TRANSPORT": "auto"})
        )
    engines = tuple(systems)
    if options.native:
        systems += [System(f"{each.label}, plain loop", "shard", Role.NATIVE, each.environment) for each in engines]
    if options.compiled:
        systems += [System(f"{each.label}, compiled", "compiled", Role.COMPILED, each.environment) for each in engines]
    if options.peers:
        systems.append(
            System("DeepSpeed", "deepspeed", Role.PEER, {"DS_ACCELERATOR": "cuda" if options.gpu else "cpu"})
        )
    if not options.alone:
        systems.append(System("FSDP2", "fsdp2", Role.PEER))
    if options.stage < 3 and not options.alone:
        systems.append(System("DDP", "ddp", Role.PEER))
    return [*systems, System("Forward and backward alone", "bare", Role.FLOOR)]


def run(system: System, options: argparse.Namespace) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, f"{rank}.json") for rank in range(options.ranks)]
        arguments = [[system.library, json.dumps(vars(options), default=str), str(output)] for output in outputs]
        launch("step_rank.py", arguments, system.environment, outputs)
        return [json.loads(output.read_text()) for output in outputs]


def summarise(system: System, runs: Sequence[Run], has_link: bool) -> Result:
    return Result(
        system,
        detail=runs[0][0]["detail"],
        seconds=statistics.median(seconds for ranks in runs for seconds in ranks[0]["seconds"]),
        round_seconds=[statistics.median(ranks[0]["seconds"]) for ranks in runs],
        peak_bytes=statistics.median(max(rank["bytes"] for rank in ranks) for ranks in runs),
        losses=[statistics.fmean(rank["loss"] for rank in ranks) for ranks in runs],
        sent_bytes=statistics.median(ranks[0]["sent"] for ranks in runs) if has_link else None,
    )


def conclude(results: Sequence[Result], options: argparse.Namespace) -> int:
    """Print the table and the verdicts, and return the exit code."""
    print(*table(results), "", sep="\n")
    spread, tolerance = loss_spread(results), 0.05 if options.bf16 or options.quantised else 0.002
    agree = spread <= tolerance
    print(f"Losses {'agree' if agree else 'DISAGREE'}: they span {spread:.4f}, and {tolerance} is allowed.")
    if options.chart:
        options.chart.write_text(chart(results))
    if options.link:
        verdicts = link_targets(results, has_budget=bool(options.budget), is_quantised=options.quantised)
    else:
        verdicts = targets(results, options.stage, options.tokens, is_narrow=options.hidden <= NARROW)
    if verdicts:
        print(f"\nTargets{'' if options.peers else ', without DeepSpeed (--peers adds it)'}:\n")
        print(*(f"- {'met' if met else 'MISSED'}: {line}" for met, line in verdicts), sep="\n")
    return int(not agree or (options.check and not all(met for met, _ in verdicts)))


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    if options.link:
        move_behind_link(options.link)
    systems = choose_systems(options)
    runs: list[list[Run]] = [[] for _ in systems]
    for number in range(1, options.rounds + 1):
        for system, earlier in zip(systems, runs, strict=True):
            print(f"round {number} of {options.rounds}: {system.label}", file=sys.stderr)
            earlier.append(run(system, options))
    device = torch.cuda.get_device_name() if options.gpu else f"{len(os.sched_getaffinity(0))} CPU cores"
    print(
        f"{options.family.capitalize()} of {runs[0][0][0]['parameters'] / 1e6:.1f}M parameters, stage {options.stage}, "
        f"{'bf16' if options.bf16 else 'fp32'}, {options.accumulation} x {options.tokens} tokens on each of "
        f"{options.ranks} ranks; {device}, torch {torch.__version__}. "
        f"Medians of {options.rounds} x {options.steps} steps; memory is the largest rank's.\n"
    )
    pairs = zip(systems, runs, strict=True)
    return conclude([summarise(system, its_runs, bool(options.link)) for system, its_runs in pairs], options)


if __name__ == "__main__":
    sys.exit(main())
