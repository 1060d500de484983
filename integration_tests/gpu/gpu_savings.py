"""A memory budget against the peak that torch's allocator reports."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any

import torch
from gpu_budget import ADAM, Job, Run, error_of, masters, train
from gpu_model import Size, seeded_gpt
from gpu_part import Context, Row

import shardwise
from shardwise_comm import connect

SHARES = (0.1, 0.4, 0.7)  # Of the way from the least memory to the most.
TOLERANCE = 0.06


def memory_budget(context: Context) -> Iterator[Row]:
    if context.rehearse:
        yield Row("the peak stays under a memory budget", True, "needs a GPU")
        return
    for row in context.ranks(sweep, Job(Size(32768, 512, 8, 1, 16384), bf16=True))[0]:
        yield Row(*row)


def sweep(job: Job) -> list[tuple[str, bool, str]]:
    shardwise.init_distributed()
    plain = _measure(job, {})
    least = _measure(job, {"memory_budget": "min"})
    error = error_of(least, plain, job)
    figures = f"{least.peak / plain.peak:.2f} of the peak without a budget; {error:.1e} of the change in the weights"
    rows = [("every saving", least.peak < 0.3 * plain.peak and error <= TOLERANCE, figures)]
    for share in SHARES:
        budget = int(least.peak / 0.8 + share * (plain.peak - least.peak))
        run = _measure(job, {"memory_budget": budget})
        error = error_of(run, plain, job)
        figures = f"peak {run.peak / budget:.2f} of the budget; {error:.1e} of the change in the weights"
        rows.append((f"a budget of {budget / plain.peak:.0%}", run.peak <= budget and error <= TOLERANCE, figures))
    return rows


def _measure(job: Job, own: dict[str, Any]) -> Run:
    gc.collect()
    config = {
        "train_micro_batch_size_per_gpu": job.size.sequences,
        "bf16": {"enabled": job.bf16},
        "optimizer": {"type": "AdamW", "params": ADAM},
        "zero_optimization": {"stage": 3},
        "shardwise": own,
    }
    engine = shardwise.initialize(model=seeded_gpt(job.size, connect().device), config=config)[0]
    torch.cuda.reset_peak_memory_stats()
    train(engine, job, range(3))
    run = Run(torch.cuda.max_memory_allocated(), 0, 0, masters(engine))
    engine.destroy()
    return run
