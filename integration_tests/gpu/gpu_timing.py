"""Time the step beside FSDP2, and the fused update beside torch's. A row fails on a wrong result, never on time."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from gpu_model import Size, seeded_gpt
from gpu_part import Context, Row
from systems import Recipe, learnable_tokens, make_step, time_steps

import shardwise
import shardwise_kernels as kernels
from shardwise_precision import FusedAdam, adam_row

WARMUP, STEPS = 3, 10
UPDATES = 10  # In each of three timed bursts.
ADAMW = {"lr": 1e-2, "weight_decay": 0.01}
Variant = tuple[Callable[[], object], Callable[[], torch.Tensor]]  # An update, and what gives its fp32 weights.


class Timed(NamedTuple):
    seconds: float
    peak: int | None
    loss: float
    fall: float  # Of the loss, since the first step.


def step_time(context: Context) -> Iterator[Row]:
    """Stage 3 in bf16 on one rank, where only the torch transport runs its collectives."""
    size = Size(256, 32, 2, 2, 16) if context.rehearse else Size(32768, 2048, 18, 4, 1024)
    systems = [
        ("FSDP2", "fsdp2", "shared"),
        ("Shardwise", "shardwise", "shared"),
        ("Shardwise, torch transport", "shardwise", "torch"),
    ]
    peer = None
    for label, library, mode in systems:
        try:
            (timed,) = context.ranks(_time_system, library, size, context.gpu_backend, context.device, mode=mode)
        except AssertionError as error:  # The other systems' figures are still worth having.
            yield Row(label, False, str(error))
            continue
        peer = timed if library == "fsdp2" else peer
        figures = f"{1000 * timed.seconds:.1f} ms, {size.sequences * size.tokens / timed.seconds:,.0f} tokens/s"
        figures += f", {peer.seconds / timed.seconds:.2f}x FSDP2's speed" if peer else ""
        if timed.peak is not None:
            figures += f", peak {timed.peak / 2**30:.2f} GiB"
            figures += f" ({timed.peak / peer.peak:.2f}x FSDP2's)" if peer and peer.peak else ""
        agrees = peer is not None and timed.fall > 0 and abs(timed.loss - peer.loss) < 0.1 * peer.fall
        yield Row(label, agrees, f"{figures}, loss {timed.loss:.3f} after falling by {timed.fall:.3f}")


def update_time(context: Context) -> Iterator[Row]:
    count, numel = (4, 1 << 12) if context.rehearse else (64, 1 << 22)
    yield from context.ranks(_time_updates, count, numel, torch.device(context.device))[0]


def _time_system(library: str, size: Size, backend: str, device_type: str) -> Timed:
    shardwise.utils.logger.setLevel("ERROR")
    shardwise.init_distributed(backend)
    device = torch.device("cuda", 0) if device_type == "cuda" else torch.device("cpu")
    model = seeded_gpt(size, device)
    layer = sum(p.numel() for p in model.layers[0].parameters())
    recipe = Recipe(3, bf16=True, sequences=size.sequences, bucket=2 * layer)  # Room to prefetch, as FSDP2 has.
    step = make_step(library, model, list(model.layers), recipe, device)
    data = learnable_tokens(size.vocabulary, (WARMUP + STEPS, 1, size.sequences, size.tokens), device)
    _, first_loss = time_steps(step, data[:1])
    time_steps(step, data[1:WARMUP])
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    seconds, loss = time_steps(step, data[WARMUP:])
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else None
    return Timed(statistics.median(seconds), peak, loss, first_loss - loss)


def _time_updates(count: int, numel: int, device: torch.device) -> list[Row]:
    torch.manual_seed(0)
    # Values that bf16 holds exactly, so that every variant computes the same update.
    start, gradient = (torch.randn(count * numel, device=device).bfloat16().float() for _ in range(2))

    def as_tensors(kind: Callable[..., torch.optim.Optimizer]) -> Variant:
        flat = start.clone()
        parameters = [torch.nn.Parameter(part) for part in flat.split(numel)]
        for parameter, part in zip(parameters, gradient.split(numel), strict=True):
            parameter.grad = part
        return kind(parameters, **ADAMW).step, lambda: flat

    def as_unit(dtype: torch.dtype, *, split: bool = False) -> Variant:
        weights, grad = start.to(dtype, copy=True), gradient.to(dtype)
        master = None if dtype is torch.float32 else kernels.split_master(start) if split else start.clone()
        first, second = torch.zeros_like(start), torch.zeros_like(start)
        rows = [
            adam_row(FusedAdam([weights], **ADAMW).param_groups[0], i * numel, (i + 1) * numel, 0) for i in range(count)
        ]

        def update() -> None:
            rows[:] = [row._replace(step=row.step + 1) for row in rows]
            kernels.adam(weights, grad, first, second, rows, master=master)

        return update, lambda: weights if master is None else kernels.join_master(weights, master) if split else master

    # Bytes for each element: fp32 reads four buffers and writes three; bf16 halves the gradient, and adds its weights
    # to whole masters.
    variants = [
        ("torch.optim.AdamW(fused=True)", 28, lambda: as_tensors(functools.partial(torch.optim.AdamW, fused=True))),
        ("FusedAdam, a call for each tensor", 28, lambda: as_tensors(FusedAdam)),
        ("one unit, fp32", 28, lambda: as_unit(torch.float32)),
        ("one unit, bf16 with whole masters", 30, lambda: as_unit(torch.bfloat16)),
        ("one unit, bf16 with split masters", 26, lambda: as_unit(torch.bfloat16, split=True)),
    ]
    results = []
    for label, traffic, make in variants:
        update, weights = make()
        results.append((label, traffic, _seconds_per_call(update, device), weights()))
    _, _, peer_seconds, expected = results[0]
    copied = 2 * start.nbytes / _seconds_per_call(functools.partial(torch.empty_like(start).copy_, start), device)
    change, rows = (expected - start).norm().item(), []
    for label, traffic, seconds, weights in results:
        error = (weights - expected).norm().item() / change
        rate = traffic * len(start) / seconds
        speed = f"{rate / 1e9:.0f} GB/s, {rate / copied:.0%} of a copy's, {peer_seconds / seconds:.2f}x torch's speed"
        rows.append(
            Row(label, error < 1e-4, f"{len(start):,} elements: {1000 * seconds:.2f} ms, {speed}, error {error:.0e}")
        )
    return rows


def _seconds_per_call(function: Callable[[], object], device: torch.device) -> float:
    function()  # The first call allocates state and loads the kernel.
    bursts = []
    for _ in range(3):
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(UPDATES):
            function()
        torch.get_device_module(device).synchronize()
        bursts.append((time.perf_counter() - start) / UPDATES)
    return statistics.median(bursts)
