"""Sweep the memory budget of a compiled stage 3 step, on the transport that GPUs take.

The first run has no room at all, and gives the floor. The others get the floor and a share of what keeping every weight
and gradient would take. It fails if a peak is more than 10% over its budget, or if the most room is not the fastest.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "testing"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "gpu"))

import torch
from gpu_model import Size, seeded_gpt

import shardwise
from multirank import run_ranks
from shardwise_comm import connect
from shardwise_compile_passes import MemoryProbe

WARM_UP, ACCUMULATION, MIB = 6, 4, 1 << 20


class Result(NamedTuple):
    peak: int
    seconds: float
    collectives: float
    compile_seconds: float
    keepable: int


def measure(options: argparse.Namespace, budget: int) -> Result:
    shardwise.utils.logger.setLevel("ERROR")
    group, size = connect(), Size(4096, options.width, options.layers, 1, 64)
    model, probe = seeded_gpt(size, group.device), MemoryProbe(group.device)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": ACCUMULATION,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
        "zero_optimization": {"stage": 3},
        "compile": {"deepcompile": True},
        "shardwise": {"compile_memory_budget": budget},
    }
    engine, *_ = shardwise.initialize(model=model, model_parameters=model.parameters(), config=config)
    engine.compile(options.backend)
    times, traffic = [], group.transport.traffic
    for step in range(WARM_UP + options.steps):
        if step == WARM_UP:
            probe.take_peak()
            traffic.clear()
        start = probe.clock()
        for _ in range(ACCUMULATION):
            engine.backward(engine(torch.randint(size.vocabulary, (1, size.tokens), device=group.device)))
            engine.step()
        times.append(probe.clock() - start)
    seconds, plan = statistics.median(times[WARM_UP:]), engine.get_compile_plan()
    return Result(
        probe.take_peak(),
        seconds,
        (traffic["gather"] + traffic["reduce"]) / options.steps,
        times[0] - statistics.median(times[1:4]),
        sum(plan.weights.values()) + sum(plan.gradients.values()),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--shares", type=float, nargs="+", default=[0.3, 0.6, 1.2])
    options = parser.parse_args()
    gpus = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")}

    def run(budget: int) -> Result:
        result: Result = max(run_ranks(measure, options, budget, mode="torch", env=gpus, seconds=1800))
        label = f"{budget / MIB:.0f}" if budget > 1 else "none"
        print(
            f"{label:>10} {result.peak / MIB:8.0f} {1000 * result.seconds:8.0f} {result.collectives:11.0f} "
            f"{result.compile_seconds:9.1f}",
            flush=True,
        )
        return result

    print("budget MiB peak MiB  step ms collectives compile s")
    floor = run(1)
    budgets = [int(floor.peak + share * floor.keepable) for share in sorted(options.shares)]
    results = [run(budget) for budget in budgets]
    fits = all(result.peak <= 1.1 * budget for result, budget in zip(results, budgets, strict=True))
    faster = all(results[-1].seconds < other.seconds for other in (floor, *results[:-1]))
    print(f"Peaks are {'' if fits else 'NOT '}within 10%; the most room is {floor.seconds / results[-1].seconds:.2f}x.")
    return int(not (fits and faster))


if __name__ == "__main__":
    sys.exit(main())
