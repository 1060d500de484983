"""How well and how fast `shardwise plan` predicts."""

from __future__ import annotations

import argparse
import bisect
import functools
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "testing"))

import plan_cases

from multirank import run_ranks
from shardwise._deepspeed.config import load_config
from shardwise._deepspeed.planning import planner_for
from shardwise._planner.candidates import Candidate
from shardwise._planner.hardware import Hardware
from shardwise._planner.sizes import show_size
from shardwise._planner.sources import find_workload
from shardwise.planning import Row

MOST_ERROR, MOST_SECONDS = 0.10, 60
LATE_BUFFER = 0.05  # On a busy host, gloo may let go of a buffer late. In these small models that is a few percent.
BF16 = plan_cases.BF16
# Name, (width, layers, tokens), config, recomputation.
CASES = (
    ("llama", (128, 6, 32), BF16, False),
    ("llama", (192, 4, 256), {}, True),
    ("gpt2", (128, 4, 256), {"gradient_accumulation_steps": 2}, False),
    ("mixtral", (128, 3, 128), {}, False),
    ("encoder", (192, 4, 256), {}, False),
    ("convolutions", (128, 6, 128), {}, False),
    ("llama", (128, 2, 1024), BF16, False),
    ("llama, many words, tied", (128, 2, 512), {**BF16, "gradient_accumulation_steps": 2}, True),
    ("llama, padded", (128, 3, 2048), BF16, True),
    ("llama, lora", (128, 3, 512), BF16, False),
    ("llama, lora, tied, padded", (128, 3, 512), BF16, True),
    ("llama", (128, 3, 512), plan_cases.AUTOCAST, False),
    ("llama", (256, 4, 128), plan_cases.AUTOCAST, True),
    ("llama", (128, 4, 256), plan_cases.TENSOR, False),
    ("llama", (128, 4, 256), plan_cases.SEQUENCE, False),
    ("mixtral", (128, 3, 256), plan_cases.EXPERTS, False),
    ("qwen3", (128, 4, 256), plan_cases.PIPELINE, True),
)
MIXED = (  # For four ranks.
    ("llama", (128, 2, 256), {**plan_cases.TENSOR, **plan_cases.SEQUENCE}, False),
    ("qwen3", (128, 4, 256), {**plan_cases.TENSOR, **plan_cases.PIPELINE}, True),
    ("mixtral", (128, 2, 256), {**plan_cases.SEQUENCE, **plan_cases.EXPERTS}, False),
)
# Name, (width, layers, tokens), config, stage, and the memories as `plan_cases.compare_budgets` takes them.
SHARES = (0.01, 0.1, 0.3, 0.9)
BUDGETS = (
    ("llama, many words", (128, 4, 1024), BF16, 3, SHARES),
    ("llama, many words, tied", (128, 4, 1024), {"gradient_accumulation_steps": 2}, 1, SHARES),
    ("llama, lora, padded", (128, 4, 1024), BF16, 3, SHARES),
    ("gpt2", (128, 4, 512), {"optimizer": {"type": "Lion", "params": {}}}, 2, SHARES),
    ("encoder", (128, 4, 512), {"shardwise": {"optimizer_state": "8bit"}}, 3, SHARES),
    ("llama, many words", (128, 4, 1024), plan_cases.SEQUENCE, 3, SHARES),
    ("llama", (128, 4, 512), plan_cases.PIPELINE, 1, SHARES),
)
QUIET = {"KINETO_LOG_LEVEL": "6", "TRANSFORMERS_VERBOSITY": "error"}
LONG_CONTEXT = 131072
HOST_MEMORY = 250 * 10**9  # For each of 8 ranks, in a node with 2 TB.
NETWORK = ("--ranks-per-node=8", "--intra-node-bandwidth=300GB/s", "--inter-node-bandwidth=100Gbit/s")


def accuracy(ranks: int, mode: str) -> bool:
    where = "ranks on the simulated device" if mode == "cuda" else "CPU ranks on gloo"
    print(f"Predicted / measured peak of tensor memory in MB, the highest of {ranks} {where}")
    errors = []
    cases = CASES if ranks % 4 else (*CASES, *MIXED)
    results = run_ranks(plan_cases.compare_all, cases, world=ranks, mode=mode, env=QUIET, seconds=1800)
    for case, *by_rank in zip(cases, *results, strict=True):
        peaks = [(stage[0][0][0], max(memory[1] for memory, _ in stage)) for stage in zip(*by_rank, strict=True)]
        errors += [predicted / measured - 1 for predicted, measured in peaks]
        cells = (f"stage {i}: {p / 1e6:5.1f} / {m / 1e6:5.1f} ({p / m - 1:+.1%})" for i, (p, m) in enumerate(peaks))
        print(f"  {', '.join([_title(case), *['recomputed'] * case[3]]):56}", *cells, sep="  ", flush=True)
    return _is_accurate(errors, mode)


def budgets(ranks: int, mode: str) -> bool:
    where = "ranks on the simulated device" if mode == "cuda" else "CPU ranks on gloo"
    print(f"Rows with a budget, trained with their written config on {ranks} {where}: predicted / measured MB")
    errors = []
    agrees = True
    results = run_ranks(plan_cases.compare_all_budgets, BUDGETS, world=ranks, mode=mode, env=QUIET, seconds=1800)
    for case, *by_rank in zip(BUDGETS, *results, strict=True):
        print(f"  {_title(case)}, stage {case[3]}")
        for of_ranks in zip(*by_rank, strict=True):
            predicted, _, planned, chosen = of_ranks[0]
            measured = max(each[1] for each in of_ranks)
            errors.append(predicted / measured - 1)
            # A pipeline's first stage has no loss.
            is_same = planned == chosen or ("pipeline" in case[2] and _without_loss(planned) == _without_loss(chosen))
            agrees &= is_same
            differs = "" if is_same else f", BUT THE RUN CHOSE {chosen}"
            print(f"    {predicted / 1e6:5.1f} / {measured / 1e6:5.1f} ({errors[-1]:+.1%})  {planned}{differs}")
    return _is_accurate(errors, mode) and agrees


def _without_loss(savings: str) -> str:
    return savings.removeprefix("a tiled loss").removeprefix(", ").removeprefix("no tiles and no recomputation")


def _title(case: tuple[Any, ...]) -> str:
    keys = [key.removeprefix("torch_").partition("_")[0] for key in case[2]]
    return ", ".join([case[0], *({"gradient": "accumulated", "shardwise": "8bit"}.get(key, key) for key in keys)])


def _is_accurate(errors: list[float], mode: str) -> bool:
    least = 0 if mode == "cuda" else -LATE_BUFFER
    print(f"  errors from {min(errors):+.1%} to {max(errors):+.1%}; the target is {least:+.0%} to {MOST_ERROR:+.0%}")
    return least <= min(errors) and max(errors) <= MOST_ERROR


def speed(folder: str) -> bool:
    command = [sys.executable, "-m", "shardwise", "plan", folder, "--memory=80GB", "--tokens=4096", "--force"]
    longest = 0.0
    for what, arguments in (("1,024 ranks", ["--ranks=1024"]), ("512 ranks with any sizes", ["--ranks=512", *NETWORK])):
        began = time.perf_counter()
        subprocess.run([*command, *arguments, f"--output={Path(folder, 'plan.json')}"], check=True)
        seconds = time.perf_counter() - began
        print(f"Planned a 70B Llama on {what} in {seconds:.0f} s; the target is {MOST_SECONDS} s")
        longest = max(longest, seconds)
    return longest <= MOST_SECONDS


def context(folder: str) -> bool:
    """It passes if the command fits an 8B Llama at 128K tokens, with no further flags."""
    command = [sys.executable, "-m", "shardwise", "plan", folder, "--ranks=8", "--memory=80GB"]
    code = subprocess.run([*command, f"--tokens={LONG_CONTEXT}"], cwd=folder, check=False).returncode
    print(f"The longest context at stage 3 with every saving, on 8 x 80 GB with {show_size(HOST_MEMORY)} of host each")
    for sequence, offload in itertools.product((1, 8), ("none", "cpu")):
        tokens, row, limit = _longest(folder, sequence, Candidate(3, offload, offload, budgeted=True))
        sizes = f"{show_size(row.device_bytes)} of the device and {show_size(row.host_bytes)} of the host"
        print(f"  sequence {sequence}, offload {offload:4}: {tokens:9,} tokens, {sizes}. More is {limit}", flush=True)
    return code == 0


def _longest(folder: str, sequence: int, candidate: Candidate) -> tuple[int, Row, str | None]:
    """To within 8,192 tokens, with its row and what keeps it from being longer."""
    raw = {"train_micro_batch_size_per_gpu": 1, **BF16, "shardwise": {"memory_budget": "min"}}
    config = load_config({**raw, "sequence_parallel_size": sequence}, world_size=None)
    hardware = Hardware(8, 80 * 10**9, HOST_MEMORY)

    @functools.cache
    def row_at(tokens: int) -> Row:
        return planner_for(find_workload(folder, None, 1, tokens), config, hardware).row(candidate)

    lengths = range(8192, 1 << 21, 8192)
    first = bisect.bisect(lengths, False, key=lambda tokens: row_at(tokens).obstacle is not None)
    return lengths[first - 1], row_at(lengths[first - 1]), row_at(lengths[first]).obstacle


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("accuracy", "device", "budgets", "device-budgets", "context", "speed"))
    parser.add_argument("--ranks", type=int, default=2, help="real ranks, for the accuracy")
    parser.add_argument("--check", action="store_true", help="fail if a target is missed")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(plan_cases.LLAMA_70B))
        small = Path(folder, "8b")
        small.mkdir()
        (small / "config.json").write_text(json.dumps(plan_cases.LLAMA_8B))
        parts = {
            "accuracy": lambda: accuracy(options.ranks, "torch"),
            "device": lambda: accuracy(options.ranks, "cuda"),
            "budgets": lambda: budgets(options.ranks, "torch"),
            "device-budgets": lambda: budgets(options.ranks, "cuda"),
            "context": lambda: context(str(small)),
            "speed": lambda: speed(folder),
        }
        missed = [name for name, part in parts.items() if options.only in (None, name) and not part()]
    if missed:
        print(f"Missed: {', '.join(missed)}")
    return int(options.check and bool(missed))


if __name__ == "__main__":
    sys.exit(main())
