"""Offload with real streams and pinned memory, while one stream is held up, and compare with no offload."""

from __future__ import annotations

import contextlib
import functools
import itertools
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from gpu_model import Size, seeded_gpt
from gpu_part import Context, Row
from torch import Tensor

import shardwise
from shardwise_offload import (
    FileStore,
    HostStore,
    Mover,
    OffloadActivations,
    OffloadedOptimizer,
    Store,
    wait_for_copies,
)
from shardwise_offload._copier import Copier
from shardwise_zero_partition import segment_of

# With so large an eps, kernels that add in another order each time stay close.
ADAMW: dict[str, Any] = {"lr": 0.05, "eps": 0.1, "weight_decay": 0.01}
STEPS, TOLERANCE = 3, 1e-3
DELAY_CYCLES = 2_000_000  # About 1 ms: much longer than the host needs to start a copy.
Outcome = tuple[bool, str]


def offload(context: Context) -> Iterator[Row]:
    """A rehearsal runs under the mover's deferred twin."""
    size = Size(128, 32, 2, 2, 8) if context.rehearse else Size(1024, 256, 3, 4, 64)
    mode = "deferred" if context.rehearse else "torch"
    yield from context.ranks(_run_cases, size, context.gpu_backend, torch.device(context.device), mode=mode)[0]


def _run_cases(size: Size, backend: str, device: torch.device) -> list[Row]:
    shardwise.utils.logger.setLevel("ERROR")
    shardwise.init_distributed(backend)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        stores = {"pageable": HostStore(), "pinned": HostStore(pin_memory=True), "disk": FileStore(folder)}
        cases: dict[str, Callable[[], Outcome]] = {}
        for name, store in stores.items():
            cases[f"copies, {name}"] = functools.partial(_copies, store, device)
            cases[f"torch optimizer and activations, {name}"] = functools.partial(_alone, store, size, device)
        if device.type == "cuda":
            cases["the host runs ahead of pinned copies"] = functools.partial(_runs_ahead, device)
        for stage, place in ((2, "cpu"), (3, "cpu"), (3, "nvme")):
            cases[f"engine, stage {stage}, {place}"] = functools.partial(_engine, stage, place, folder, size, device)
        for stage in (2, 3):
            cases[f"update during backward, stage {stage}"] = functools.partial(_early, stage, size, device)
        for late, (name, case) in itertools.product(
            ("side", "compute") if device.type == "cuda" else ("",), cases.items()
        ):
            label = f"{name}, late {late} stream" if late else name
            try:
                with _delayed(late):
                    rows.append(Row(label, *case()))
            except Exception:
                rows.append(Row(label, False, traceback.format_exc()))
    return rows


def _mover(device: torch.device) -> Mover:
    return Mover(device, block_size=1 << 20, pin_memory=True, deferred=device.type == "cpu")


def _copies(store: Store, device: torch.device) -> Outcome:
    mover, size = _mover(device), 1_500_001
    source, back = (torch.zeros(size, dtype=torch.int32, device=device) for _ in range(2))
    kept = store.allocate(size + 1, torch.int32)[1:]
    if device.type == "cuda":
        torch.cuda._sleep(20 * DELAY_CYCLES)
    torch.arange(size, out=source)
    mover.copy(kept, source).wait()
    source.zero_()
    mover.copy(back, kept).wait()
    kept.zero_()
    wrong = int((back.cpu() != torch.arange(size)).sum())
    return not wrong, f"{wrong} of {size} wrong"


def _runs_ahead(device: torch.device) -> Outcome:
    """Registered pages must copy as torch's own pinned memory does: with no wait."""
    mover, size = _mover(device), 1_500_001
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # A warning says that CUDA would not register the pages.
        kept = HostStore(pin_memory=True).allocate(size, torch.int32)
    source, back = torch.arange(size, dtype=torch.int32, device=device), torch.zeros_like(kept, device=device)
    torch.cuda._sleep(500 * DELAY_CYCLES)
    mover.copy(kept, source).wait_on_device()
    mover.copy(back, kept).wait_on_device()
    is_ahead = not torch.cuda.current_stream().query()
    wait_for_copies(kept)
    wrong = int((kept != torch.arange(size)).sum() + (back.cpu() != kept).sum())
    return is_ahead and not wrong, f"{wrong} of {size} wrong; the host {'ran ahead' if is_ahead else 'waited'}"


def _alone(store: Store, size: Size, device: torch.device) -> Outcome:
    model, mover = seeded_gpt(size, device), _mover(device)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    optimizer = OffloadedOptimizer(optimizer, store, window_bytes=32 * size.width**2, mover=mover)
    _train(model, optimizer, OffloadActivations(store, mover=mover, min_bytes=64), size, device)
    on_device = [t for state in optimizer.state.values() for t in state.values() if t.is_cuda and t.nbytes >= 1 << 16]
    matches, figures = _compare(list(model.parameters()), size, device)
    return matches and not on_device, f"{figures}; {len(on_device)} large states on the GPU"


def _engine(stage: int, place: str, folder: str, size: Size, device: torch.device) -> Outcome:
    where = {"device": place, "pin_memory": True} | ({"nvme_path": folder} if place == "nvme" else {})
    zero = {"stage": stage, "offload_optimizer": where}
    zero |= {"offload_param": where, "stage3_param_persistence_threshold": 0} if stage == 3 else {}
    config = {
        "train_micro_batch_size_per_gpu": size.sequences,
        "gradient_clipping": 0,
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "zero_optimization": zero,
    }
    model = seeded_gpt(size, device)
    engine = shardwise.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    for tokens in _batches(size, device):
        engine.backward(engine(tokens))
        engine.step()
        engine.offload_states(pin_memory=True, non_blocking=True)
        engine.reload_states(non_blocking=True)
    weights = [shardwise.utils.safe_get_full_fp32_param(param) for param in model.parameters()]
    engine.destroy()
    return _compare(weights, size, device)


def _early(stage: int, size: Size, device: torch.device) -> Outcome:
    """The step must take the worker's results, and they must be right."""
    where = {"device": "cpu", "pin_memory": True, "super_offload": True}
    config = {
        "train_micro_batch_size_per_gpu": size.sequences,
        "gradient_clipping": 1e6,
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "zero_optimization": {"stage": stage, "offload_optimizer": where, "stage3_param_persistence_threshold": 0},
    }
    model = seeded_gpt(size, device)
    engine = shardwise.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    sharded = next(filter(None, map(segment_of, model.parameters()))).unit.owner
    update = sharded.updater.update
    for tokens in _batches(size, device):
        engine.backward(engine(tokens))
        update._worker.wait()
        engine.step()
    weights = [shardwise.utils.safe_get_full_fp32_param(param) for param in model.parameters()]
    engine.destroy()
    matches, figures = _compare(weights, size, device)
    taken, units = len(update.taken), len(sharded.units)
    return matches and taken == units, f"{figures}; {taken} of {units} units were updated early"


def _batches(size: Size, device: torch.device) -> Tensor:
    shape = (STEPS, size.sequences, size.tokens)
    return torch.randint(size.vocabulary // 8, shape, generator=torch.Generator().manual_seed(1)).to(device)


def _train(model: torch.nn.Module, optimizer: Any, saving: Any, size: Size, device: torch.device) -> None:
    for tokens in _batches(size, device):
        with saving:
            loss = model(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def _compare(weights: list[Tensor], size: Size, device: torch.device) -> Outcome:
    """The error is relative to the change that plain PyTorch makes to each parameter."""
    plain, start = seeded_gpt(size, device), seeded_gpt(size, device)
    _train(plain, torch.optim.AdamW(plain.parameters(), **ADAMW), contextlib.nullcontext(), size, device)
    triples = zip(weights, plain.parameters(), start.parameters(), strict=True)
    error = torch.stack([(ours.to(device) - p).norm() / (p - s).norm() for ours, p, s in triples]).max().item()
    return error <= TOLERANCE, f"error {error:.0e}"


def _delayed(stream: str) -> contextlib.AbstractContextManager[object]:
    """A late side stream exposes a missing wait for a copy; a late compute stream, a copy that starts too soon."""
    start = Copier.start

    def delayed(copier: Copier, target: Tensor, source: Tensor, **options: Any) -> Any:
        if not (target.is_cuda or source.is_cuda):
            return start(copier, target, source, **options)
        if stream == "side":
            device = (target if target.is_cuda else source).device
            with torch.cuda.stream(copier._side(device, follows=options.get("after") is not None)):
                torch.cuda._sleep(DELAY_CYCLES)
        transfer = start(copier, target, source, **options)
        if stream == "compute":
            torch.cuda._sleep(DELAY_CYCLES)
        return transfer

    return mock.patch.object(Copier, "start", delayed)
