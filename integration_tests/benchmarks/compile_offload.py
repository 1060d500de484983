"""Run each offload pass on two simulated GPUs, with a budget below the step's need, and count memory and copies.

The need is the peak of the same compiled step with no offload pass. It fails if a peak is more than 10% over its
budget, if the weights leave those of the eager run, or if a step with room for three quarters of the optimizer's state
copies more than half of what `offload_optimizer` does. It measures no time.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "testing"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "gpu"))

from gpu_budget import Job, error_of, measure, schedule_of
from gpu_model import Size

import shardwise
import simulated_cuda
from multirank import run_ranks

STATES, SYNC = "offload_adam_states", "offload_adam_states_sync"
ACTIVATIONS, PARAMETERS = "offload_activation", "offload_parameters"
SHAPES = {"wide": Size(256, 128, 8, 1, 16), "long": Size(64, 64, 8, 4, 64)}  # Mostly state, and mostly activations.
QUARTER = 0.0  # In place of a share of the need: the need less a quarter of the optimizer's moments.
BUDGETS = {
    "wide": [([STATES], QUARTER), ([SYNC], 0.65), ([PARAMETERS], 0.93), ([STATES, PARAMETERS, "prefetch"], 0.5)],
    "long": [([STATES], QUARTER), ([ACTIVATIONS], 0.6), ([STATES, ACTIVATIONS, PARAMETERS, "prefetch"], 0.35)],
}
JOBS = {  # In bf16, the micro-batches in a step, and the optimizer.
    "fp32": (False, 1, "fused"),
    "bf16": (True, 1, "fused"),
    "bf16-accumulating": (True, 4, "fused"),
    "fp32-torch": (False, 2, "torch"),
    "bf16-lamb": (True, 2, "lamb"),
}


class Row(NamedTuple):
    passes: str
    budget: float  # Of the need.
    peak: float  # Of the budget.
    copied: float  # Of what `offload_optimizer` copies.
    error: float  # Of the weights, as a part of how far the eager run moved them.
    passed: bool


def rows_of(job: Job, budgets: list[tuple[list[str], float]]) -> list[Row]:
    shardwise.utils.logger.setLevel("ERROR")
    shardwise.init_distributed()
    offloaded = {"offload_optimizer": {"device": "cpu", "pin_memory": True}}
    eager = measure(job, None, zero=offloaded, counting=simulated_cuda.counting)
    plain = measure(job, schedule_of([]))
    rows = []
    for passes, share in budgets:
        budget = plain.peak - plain.state // 4 if share == QUARTER else int(share * plain.peak)
        run = measure(job, schedule_of(passes), budget=budget, counting=simulated_cuda.counting)
        peak, copied, error = run.peak / budget, run.copied / eager.copied, error_of(run, eager, job)
        passed = peak <= 1.1 and error <= (2e-2 if job.bf16 else 1e-4) and (share != QUARTER or copied <= 0.5)
        label = ", ".join(passes) + (" with room for 3/4" if share == QUARTER else "")
        rows.append(Row(label, budget / plain.peak, peak, copied, error, passed))
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    options = parser.parse_args()
    print("| Model | Job | Passes | Budget / need | Peak / budget | Bytes / offload_optimizer's | Error | Targets |")
    print("|---|---|---|--:|--:|--:|--:|---|")
    failures = 0
    for shape in options.shapes:
        for name in options.jobs:
            results = run_ranks(rows_of, Job(SHAPES[shape], *JOBS[name]), BUDGETS[shape], mode="cuda", seconds=900)
            for of_ranks in zip(*results, strict=True):
                row = max(of_ranks, key=lambda each: (not each.passed, each.peak))
                failures += not row.passed
                figures = f"{row.budget:.2f} | {row.peak:.2f} | {row.copied:.2f} | {row.error:.0e}"
                print(
                    f"| {shape} | {name} | {row.passes} | {figures} | {'met' if row.passed else 'MISSED'} |", flush=True
                )
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
