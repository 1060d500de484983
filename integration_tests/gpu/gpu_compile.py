"""Train with compiled graphs, across the change of plan, and compare with the eager engine."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from gpu_budget import Job, error_of, measure, schedule_of
from gpu_model import Size, seeded_gpt
from gpu_part import Context, Row

import shardwise
from shardwise_comm import connect

STEPS, ACCUMULATION, TOLERANCE = 7, 2, 1e-3
# Each case is the config's "compile" keys and a budget. One byte makes the offload passes move all that they can.
CASES: dict[str, tuple[dict[str, Any], int]] = {
    "default passes": ({}, 0),
    "offloading": ({"offload_opt_states": True, "offload_activation": True, "offload_parameters": True}, 1),
    "symmetric memory": ({"symmetric_memory": True, "free_activation": True, "free_activation_threshold": 0}, 0),
}
BUDGETS = (  # Passes, and their budget as a share of the peak without them.
    (["offload_adam_states"], 0.85),
    (["offload_activation"], 0.85),
    (["offload_parameters"], 0.95),
    (["offload_adam_states", "offload_activation", "offload_parameters", "prefetch"], 0.6),
)


def compiled(context: Context) -> Iterator[Row]:
    size = Size(64, 16, 2, 2, 8) if context.rehearse else Size(1024, 512, 3, 8, 256)
    backend = "eager" if context.rehearse else "inductor"
    for transport, world, names in (("gloo", 2, list(CASES)[:2]), (context.gpu_backend, 1, list(CASES)[2:])):
        results = context.ranks(_compare, names, size, transport, backend, world=world)
        for index, name in enumerate(names):
            error, seconds = max(result[index] for result in results)
            figures = f"{error:.1e} of the change in the weights; {seconds:.0f} s compiling"
            yield Row(f"compiled, {name}, {world} on {transport}", error <= TOLERANCE, figures)


def budgets(context: Context) -> Iterator[Row]:
    """Torch's allocator counts only a GPU's memory, so there is nothing to rehearse."""
    if context.rehearse:
        yield Row("the offload passes keep to a budget", True, "needs a GPU")
        return
    for row in context.ranks(_within_budgets, Job(Size(1024, 256, 8, 4, 128), accumulation=ACCUMULATION))[0]:
        yield Row(*row)


def _within_budgets(job: Job) -> list[tuple[str, bool, str]]:
    shardwise.init_distributed()
    plain = measure(job, schedule_of([]))
    rows = []
    for passes, share in BUDGETS:
        budget = int(share * plain.peak)
        run = measure(job, schedule_of(passes), budget=budget)
        error = error_of(run, plain, job)
        figures = f"peak {run.peak / budget:.2f} of the budget; {error:.1e} of the change in the weights"
        passed = run.peak <= 1.1 * budget and run.peak < plain.peak and error <= TOLERANCE
        rows.append((f"{', '.join(passes)} with {share:.0%} of the need", passed, figures))
    return rows


def _compare(names: list[str], size: Size, transport: str, backend: str) -> list[tuple[float, float]]:
    shardwise.init_distributed(transport)
    start = torch.cat([p.detach().flatten() for p in seeded_gpt(size, connect().device).parameters()])
    eager, _ = _train(size, None, {}, 0)
    results = [_train(size, backend, *CASES[name]) for name in names]
    return [(((weights - eager).norm() / (eager - start).norm()).item(), seconds) for weights, seconds in results]


def _train(size: Size, backend: str | None, keys: dict[str, Any], budget: int) -> tuple[torch.Tensor, float]:
    model = seeded_gpt(size, connect().device)
    config = {
        "train_micro_batch_size_per_gpu": size.sequences,
        "gradient_accumulation_steps": ACCUMULATION,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.05, "eps": 0.1}},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
        "compile": {"deepcompile": True, **keys},
        "shardwise": {"compile_memory_budget": budget},
    }
    engine, *_ = shardwise.initialize(model=model, model_parameters=model.parameters(), config=config)
    if backend:
        engine.compile(backend)
    data = torch.Generator().manual_seed(engine.global_rank)
    for _ in range(STEPS * ACCUMULATION):
        tokens = torch.randint(size.vocabulary, (size.sequences, size.tokens), generator=data)
        engine.backward(engine(tokens.to(engine.device)))
        engine.step()
    with shardwise.zero.GatheredParameters(model.parameters()):
        weights = torch.cat([p.detach().flatten() for p in model.parameters()])
    return weights, sum(seconds for _, seconds in engine.get_compile_time())
