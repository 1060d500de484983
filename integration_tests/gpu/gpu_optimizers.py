"""Each fused optimizer and Muon in the engine, against the torch fallback, and the update as a CUDA graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from gpu_model import Size, seeded_gpt
from gpu_part import Context, Row, worst_of_ranks
from torch import Tensor

import shardwise
from shardwise_comm import connect
from shardwise_kernels import _native
from shardwise_precision import UpdateGraph
from shardwise_precision import _graph as graph
from shardwise_precision import _muon as muon

# A large eps keeps rounding from being amplified.
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "AdamW": {"eps": 0.1},
    "Lion": {},
    "Adagrad": {"eps": 0.1, "lr_decay": 0.1},
    "SGD": {"momentum": 0.9, "dampening": 0.1},
    "Lamb": {"eps": 0.1},
    "Muon": {"eps": 0.1},
}
STEPS, TOLERANCE = 5, 0.03


def optimizers(context: Context) -> Iterator[Row]:
    """On two ranks, so that LAMB and Muon must communicate."""
    return worst_of_ranks(context.ranks(_against_fallback, _size(context), world=2))


def graphs(context: Context) -> Iterator[Row]:
    yield from context.ranks(_against_launches, _size(context), context.gpu_backend, context.rehearse)[0]


def _size(context: Context) -> Size:
    return Size(128, 16, 2, 2, 8) if context.rehearse else Size(1024, 256, 3, 4, 64)


def _against_fallback(size: Size) -> list[Row]:
    shardwise.init_distributed("gloo")
    rows = []
    in_fp32 = {name: (runs, torch.float32) for name, (runs, _) in muon._METHODS.items()}
    for name in OPTIMIZERS:
        ours = _movement(name, 3, size)
        with mock.patch.object(_native, "library_for", lambda tensor: None), mock.patch.dict(muon._METHODS, in_fp32):
            error = _error(ours, _movement(name, 3, size))
        rows.append(Row(name, error <= TOLERANCE, f"error {error:.0e}"))
    return rows


def _against_launches(size: Size, backend: str, rehearse: bool) -> list[Row]:
    shardwise.init_distributed(backend)
    rows = []
    for stage, name in enumerate(("Lion", "Adagrad", "SGD", "AdamW")):
        with contextlib.ExitStack() as stack:
            if rehearse:  # The launches still read the table that each step refreshes.
                stack.enter_context(mock.patch.object(UpdateGraph, "obstacle", lambda weights: None))
                stack.enter_context(mock.patch.object(graph, "capture", lambda launch, device: launch))
            captures = stack.enter_context(mock.patch.object(graph, "capture", side_effect=graph.capture))
            ours = _movement(name, stage, size, graph_harvesting=True)
        error, count = _error(ours, _movement(name, stage, size)), captures.call_count
        figures = f"error {error:.0e}; {count} capture(s) in {STEPS} steps"
        rows.append(Row(f"{name}, stage {stage}", error <= TOLERANCE and count == 1, figures))
    return rows


def _error(actual: Tensor, expected: Tensor) -> float:
    return ((actual - expected).norm() / expected.norm()).item()


def _movement(name: str, stage: int, size: Size, **settings: Any) -> Tensor:
    """How far bf16 training moves the masters. The loss is linear, so that every run sees the same gradients."""
    shardwise.utils.logger.setLevel("ERROR")
    group = connect()
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": name, "params": {"lr": 0.01, "weight_decay": 0.01, **OPTIMIZERS[name]}},
        "scheduler": {"type": "ExponentialLR", "params": {"gamma": 0.7}},
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
        **settings,
    }
    model = seeded_gpt(size, group.device)
    engine = shardwise.initialize(model=model, model_parameters=model.parameters(), config=config)[0]

    def masters() -> Tensor:
        return torch.cat([shardwise.utils.safe_get_full_fp32_param(p).flatten() for p in model.parameters()])

    before = masters()
    torch.manual_seed(1 + group.rank)
    for step in range(STEPS):
        # The gradients grow, so that the clipping factor changes at every step.
        slopes = [torch.randn(p.shape, device=group.device) * (step + 1) for p in model.parameters()]
        engine.backward(sum((p * slope).sum() for p, slope in zip(model.parameters(), slopes, strict=True)))
        engine.step()
    movement = masters() - before
    engine.destroy()
    return movement
