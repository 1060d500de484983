"""How well and how fast `shardwise plan` predicts, and whether one rank's bookkeeping grows with the group."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "testing"))

import plan_cases
import torch

from multirank import run_ranks
from shardwise._deepspeed.config import load_config
from shardwise._deepspeed.planning import to_search_space
from shardwise._planner.candidates import Candidate
from shardwise._planner.simulation import MeteredTrainer, Simulator
from shardwise._planner.sources import find_workload

MOST_ERROR, MOST_SECONDS, MOST_GROWTH = 0.10, 60, 1.25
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
NETWORK = ("--ranks-per-node=8", "--intra-node-bandwidth=300GB/s", "--inter-node-bandwidth=100Gbit/s")


def accuracy(ranks: int, mode: str) -> bool:
    where = "ranks on the simulated device" if mode == "cuda" else "CPU ranks on gloo"
    print(f"Predicted / measured peak of tensor memory in MB, the highest of {ranks} {where}")
    errors = []
    cases = CASES if ranks % 4 else (*CASES, *MIXED)
    quiet = {"KINETO_LOG_LEVEL": "6", "TRANSFORMERS_VERBOSITY": "error"}
    results = run_ranks(plan_cases.compare_all, cases, world=ranks, mode=mode, env=quiet, seconds=1800)
    for case, *by_rank in zip(cases, *results, strict=True):
        peaks = [(stage[0][0][0], max(memory[1] for memory, _ in stage)) for stage in zip(*by_rank, strict=True)]
        errors += [predicted / measured - 1 for predicted, measured in peaks]
        cells = (f"stage {i}: {p / 1e6:5.1f} / {m / 1e6:5.1f} ({p / m - 1:+.1%})" for i, (p, m) in enumerate(peaks))
        settings = [key.removeprefix("torch_").partition("_")[0].replace("gradient", "accumulated") for key in case[2]]
        print(f"  {', '.join([case[0], *settings, *['recomputed'] * case[3]]):56}", *cells, sep="  ", flush=True)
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


def scaling(folder: str, rounds: int) -> bool:
    print("One rank's own bookkeeping, in seconds, with the 70B Llama's parameters and none of its arithmetic.")
    print("The other ranks are simulated: votes, collectives and connections cost nothing, unlike on a cluster.")
    workload = find_workload(folder, None, 1, None)
    base = load_config({"train_micro_batch_size_per_gpu": 1, **BF16}, world_size=None)
    growth = 0.0
    for stage in (2, 3):
        times: dict[int, list[tuple[float, float]]] = {ranks: [] for ranks in (8, 64, 256, 1024)}
        for ranks in [*times] * rounds:
            settings = to_search_space(base, ranks, torch.device("cuda")).settings(Candidate(stage))
            simulator = Simulator(workload, ranks, on_host=False, replays=False)
            with simulator.running():
                began = time.process_time()
                trainer = MeteredTrainer(simulator, settings, recompute=False)
                start_up = time.process_time() - began
                trainer.step()
                began = time.process_time()
                trainer.step()
                times[ranks].append((start_up, time.process_time() - began))
                trainer.close()
        best = {ranks: [min(column) for column in zip(*some, strict=True)] for ranks, some in times.items()}
        for ranks, (start_up, step) in best.items():
            print(f"  stage {stage}, {ranks:5} ranks: start-up {start_up:.3f}, step {step:.3f}", flush=True)
        growth = max(growth, *(many / few for few, many in zip(best[8], best[1024], strict=True)))
    print(f"  from 8 to 1,024 simulated ranks, at most {growth:.2f} times as long; {MOST_GROWTH} is allowed for noise")
    return growth <= MOST_GROWTH


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("accuracy", "device", "speed", "scaling"))
    parser.add_argument("--ranks", type=int, default=2, help="real ranks, for the accuracy")
    parser.add_argument("--rounds", type=int, default=5, help="for the scaling; the best counts")
    parser.add_argument("--check", action="store_true", help="fail if a target is missed")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(plan_cases.LLAMA_70B))
        parts = {
            "accuracy": lambda: accuracy(options.ranks, "torch"),
            "device": lambda: accuracy(options.ranks, "cuda"),
            "speed": lambda: speed(folder),
            "scaling": lambda: scaling(folder, options.rounds),
        }
        missed = [name for name, part in parts.items() if options.only in (None, name) and not part()]
    if missed:
        print(f"Missed: {', '.join(missed)}")
    return int(options.check and bool(missed))


if __name__ == "__main__":
    sys.exit(main())
