"""Train within a memory budget under the offload passes, and measure the peak over whole steps."""

from __future__ import annotations

import contextlib
import gc
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from gpu_model import Size, seeded_gpt
from torch import Tensor

import shardwise
from shardwise.utils import safe_get_full_fp32_param
from shardwise_comm import connect

PLANNED = 2  # The step from which the plan holds. Step 1 is measured for it.
STEPS = PLANNED + 2
ADAM = {"lr": 0.01, "eps": 0.01}
OPTIMIZERS: dict[str, Callable[[Any], torch.optim.Optimizer] | str] = {
    "fused": "AdamW",
    "torch": lambda params: torch.optim.AdamW(params, **ADAM, foreach=True),  # type: ignore[arg-type]
    "lamb": "Lamb",
}
FLOORS = {  # What stands for each pass until there is a profile.
    "offload_adam_states": "offload_adam_states_for_init",
    "offload_adam_states_sync": "offload_adam_states_for_init",
    "offload_activation": "offload_activation_floor",
    "offload_parameters": "offload_parameters",
}
Counting = Callable[[], contextlib.AbstractContextManager[Counter[str]]]


class Job(NamedTuple):
    size: Size
    bf16: bool = False
    accumulation: int = 1
    optimizer: str = "fused"


class Run(NamedTuple):
    peak: int  # Of the steps under the plan, with their updates, on any rank.
    copied: int  # Bytes between host and device in a step, if they were counted.
    state: int  # Bytes of this rank's moments.
    weights: Tensor


def schedule_of(passes: list[str]) -> list[tuple[int, list[str]]]:
    first = [FLOORS[name] for name in passes if name in FLOORS]
    return [(0, ["zero3_compile", *first]), (PLANNED, ["zero3_compile", *passes])]


def start(job: Job, *, budget: int = 0, zero: dict[str, Any] | None = None) -> Any:
    model = seeded_gpt(job.size, connect().device)
    make = OPTIMIZERS[job.optimizer]
    config = {
        "train_micro_batch_size_per_gpu": job.size.sequences,
        "gradient_accumulation_steps": job.accumulation,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": job.bf16},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, **(zero or {})},
        "compile": {"deepcompile": True},
        "shardwise": {"compile_memory_budget": budget},
    }
    if isinstance(make, str):
        config["optimizer"] = {"type": make, "params": ADAM}
    optimizer = None if isinstance(make, str) else make(model.parameters())
    return shardwise.initialize(model=model, model_parameters=model.parameters(), optimizer=optimizer, config=config)[0]


def train(engine: Any, job: Job, steps: range) -> None:
    size = job.size
    for index in range(steps.start * job.accumulation, steps.stop * job.accumulation):
        data = torch.Generator().manual_seed(100 * index + engine.global_rank)
        tokens = torch.randint(size.vocabulary, (size.sequences, size.tokens), generator=data)
        engine.backward(engine(tokens.to(engine.device)))
        engine.step()


def masters(engine: Any) -> Tensor:
    return torch.cat([safe_get_full_fp32_param(param).cpu().flatten() for param in engine.module.parameters()])


def measure(
    job: Job,
    schedule: list[tuple[int, list[str]]] | None,
    *,
    backend: str = "eager",
    counting: Counting = lambda: contextlib.nullcontext(Counter()),
    **settings: Any,
) -> Run:
    """With no schedule, the model is not compiled. `settings` go to `start`."""
    gc.collect()
    engine = start(job, **settings)
    if schedule is not None:
        engine.compile(backend, schedule=schedule)
    train(engine, job, range(PLANNED))
    torch.cuda.reset_peak_memory_stats()
    with counting() as counts:
        train(engine, job, range(PLANNED, STEPS))
    peak = torch.tensor(torch.cuda.max_memory_allocated(), device=engine.device)
    torch.distributed.all_reduce(peak, torch.distributed.ReduceOp.MAX)
    copied = (counts["bytes to host"] + counts["bytes to device"]) // (STEPS - PLANNED)
    weights = masters(engine)
    run = Run(int(peak), copied, 8 * len(weights) // engine.world_size, weights)
    engine.destroy()
    torch.compiler.reset()
    return run


def error_of(run: Run, reference: Run, job: Job) -> float:
    """The distance of the weights, as a part of how far the reference has moved them."""
    first = torch.cat([p.detach().cpu().flatten() for p in seeded_gpt(job.size, connect().device).parameters()])
    if job.bf16:
        first = first.bfloat16().float()
    return (torch.dist(run.weights, reference.weights) / torch.dist(first, reference.weights)).item()
