"""Train at every stage and precision, with real gathers and streams, and compare with plain PyTorch."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from gpu_model import Size, seeded_gpt
from gpu_part import Context, Row, worst_of_ranks
from torch import Tensor

import shardwise
from shardwise_comm import Work, connect
from shardwise_comm._streams import CudaStreams

STAGES = range(4)
# With each, the error that is allowed, relative to the change that plain PyTorch makes to each parameter.
PRECISIONS = {"fp32": (torch.float32, 1e-3), "bf16": (torch.bfloat16, 6e-2), "fp16": (torch.float16, 2e-2)}
# With so large an eps the update follows the gradient's size, so a wrong scale shows and rounding is not amplified.
ADAMW: dict[str, Any] = {"lr": 0.05, "eps": 0.1, "weight_decay": 0.01}
STEPS, ACCUMULATION, MAX_NORM, SCALE_POWER = 4, 2, 0.25, 10
SPOILT_STEP = 2  # The last rank's loss is infinite there, so every rank must skip it.
DELAY_CYCLES = 20_000_000  # About 10 ms: much longer than the host needs to queue a layer.


class Case(NamedTuple):
    stage: int
    precision: str
    late: str = ""  # The stream that is held up: "side" or "compute".
    waits: bool = True
    native: bool = False  # A plain loop after `shard`, in place of the engine.

    def __str__(self) -> str:
        late = f", late {self.late} stream" if self.late else ""
        face = "plain loop, " if self.native else ""
        return f"{face}stage {self.stage}, {self.precision}{late}{'' if self.waits else ', waits removed: must differ'}"


class Trained(NamedTuple):
    weights: dict[str, Tensor]
    norms: list[float]


EVERY_CASE = [Case(stage, precision) for stage in STAGES for precision in PRECISIONS]
EVERY_CASE += [Case(stage, precision, native=True) for stage in (1, 3) for precision in PRECISIONS]


def two_ranks(context: Context) -> Iterator[Row]:
    return _judge(context, EVERY_CASE, "gloo", world=2)


def two_ranks_over_nccl(context: Context) -> Iterator[Row]:
    return _judge(context, EVERY_CASE, context.gpu_backend, world=2)


def one_rank(context: Context) -> Iterator[Row]:
    return _judge(context, EVERY_CASE, context.gpu_backend)


def late_streams(context: Context) -> Iterator[Row]:
    """Over NCCL, because gloo blocks the host until a transfer is over, which hides a missing wait."""
    streams = ["side"] if context.rehearse else ["side", "compute"]
    cases = [Case(stage, "fp32", late) for stage in STAGES for late in streams]
    cases.append(Case(3, "fp32", "side", waits=False))  # Last, as it leaves transfers unfinished.
    return _judge(context, cases, context.gpu_backend, mode="deferred" if context.rehearse else "torch")


def _judge(context: Context, cases: Sequence[Case], backend: str, world: int = 1, mode: str = "torch") -> Iterator[Row]:
    size = Size(128, 16, 2, 2, 8) if context.rehearse else Size(1024, 256, 3, 4, 64)
    return worst_of_ranks(context.ranks(_run_cases, cases, size, backend, context.device, world=world, mode=mode))


def _run_cases(cases: Sequence[Case], size: Size, backend: str, device: str) -> list[Row]:
    shardwise.utils.logger.setLevel("ERROR")
    shardwise.init_distributed(backend)
    group = connect()
    if (group.transport.name, group.device.type) != (backend, device):
        raise RuntimeError(f"Expected {backend} on {device}, but got {group.transport.name} on {group.device}.")
    rows = []
    for case in cases:
        try:
            rows.append(_compare(case, size))
        except Exception:
            rows.append(Row(str(case), False, traceback.format_exc()))
    return rows


def _compare(case: Case, size: Size) -> Row:
    dtype, tolerance = PRECISIONS[case.precision]
    start, plain = _train_plain(size, dtype)
    assert max(plain.norms) > MAX_NORM, "No gradient is clipped at this size, so clipping would go unchecked."
    traffic = connect().transport.traffic
    traffic.clear()
    ours = _train_native(case, size) if case.native else _train_sharded(case, size)
    weight_error = _worst(
        [(ours.weights[k] - w).norm().item() / (w - start[k]).norm().item() for k, w in plain.weights.items()]
    )
    same_steps = len(ours.norms) == len(plain.norms)
    norm_error = (
        _worst([abs(a / b - 1) for a, b in zip(ours.norms, plain.norms, strict=True)]) if same_steps else math.inf
    )
    matches = max(weight_error, norm_error) <= tolerance
    reductions = traffic["reduce"] + traffic["average"]
    communicated = reductions > 0 and (traffic["gather"] > 0 or case.stage == 0)
    figures = f"errors: weights {weight_error:.0e}, norm {norm_error:.0e}; "
    figures += f"{traffic['gather']} gathers, {reductions} reductions"
    return Row(str(case), matches == case.waits and communicated, figures)


def _worst(errors: Sequence[float]) -> float:
    return max(math.inf if math.isnan(error) else error for error in errors)


def _batches(size: Size) -> Tensor:
    """Indexed by step, micro-batch and rank. Made at once: a copy to the GPU would let the streams catch up."""
    shape = (STEPS, ACCUMULATION, connect().world_size, size.sequences, size.tokens)
    return torch.randint(size.vocabulary // 8, shape, generator=torch.Generator().manual_seed(1)).to(connect().device)


@functools.cache
def _train_plain(size: Size, dtype: torch.dtype) -> tuple[dict[str, Tensor], Trained]:
    """One process does every rank's work, on a copy in `dtype` of fp32 masters. Also gives the first weights."""
    model = seeded_gpt(size, connect().device).to(dtype)
    precise = copy.deepcopy(model).float()
    start = {name: p.detach().clone() for name, p in precise.named_parameters()}
    pairs = list(zip(precise.parameters(), model.parameters(), strict=True))
    optimizer, norms = torch.optim.AdamW(precise.parameters(), **ADAMW), []
    scale = 2.0**SCALE_POWER if dtype is torch.float16 else 1.0
    for step, batches in enumerate(_batches(size).flatten(1, 2)):
        if step == SPOILT_STEP:
            continue
        for master, _ in pairs:
            master.grad = torch.zeros_like(master)
        for tokens in batches:
            gradients = torch.autograd.grad(model(tokens) * (scale / ACCUMULATION), list(model.parameters()))
            for (master, _), gradient in zip(pairs, gradients, strict=True):
                master.grad += gradient.float() / (scale * connect().world_size)
        norms.append(torch.nn.utils.clip_grad_norm_(precise.parameters(), MAX_NORM).item())
        optimizer.step()
        for master, weight in pairs:
            weight.detach().copy_(master.detach())
    return start, Trained({name: p.detach() for name, p in precise.named_parameters()}, norms)


def _train_sharded(case: Case, size: Size) -> Trained:
    group, layer = connect(), 12 * size.width**2
    config = {
        "train_micro_batch_size_per_gpu": size.sequences,
        "gradient_accumulation_steps": ACCUMULATION,
        "gradient_clipping": MAX_NORM,
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "bf16": {"enabled": case.precision == "bf16"},
        "fp16": {"enabled": case.precision == "fp16", "initial_scale_power": SCALE_POWER},
        # Room for two layers in flight, and none to keep one from forward to backward.
        "zero_optimization": {
            "stage": case.stage,
            "overlap_comm": True,
            "reduce_bucket_size": 3 * layer,
            "allgather_bucket_size": layer,
            "stage3_prefetch_bucket_size": 3 * layer,
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 0,
        },
    }
    model, norms = seeded_gpt(size, group.device), []
    engine = shardwise.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    with _disturbed(case):
        for step, batches in enumerate(_batches(size)[:, :, group.rank]):
            spoilt = step == SPOILT_STEP and group.rank == group.world_size - 1
            for tokens in batches:
                engine.backward(engine(tokens) * (math.inf if spoilt else 1))
                engine.step()
            if engine.was_step_applied():
                norms.append(engine.get_global_grad_norm())
    weights = {name: shardwise.utils.safe_get_full_fp32_param(p) for name, p in model.named_parameters()}
    engine.destroy()
    return Trained(weights, norms)


def _train_native(case: Case, size: Size) -> Trained:
    group, norms = connect(), []
    model = seeded_gpt(size, group.device)
    model, optimizer = shardwise.shard(
        model,
        torch.optim.AdamW(model.parameters(), **ADAMW),
        stage=case.stage,
        dtype=PRECISIONS[case.precision][0],
        loss_scale=2.0**SCALE_POWER if case.precision == "fp16" else None,
        skip_non_finite=True,
        min_shard_size=0,
        max_reuse_distance=0,
    )
    for step, batches in enumerate(_batches(size)[:, :, group.rank]):
        spoilt = step == SPOILT_STEP and group.rank == group.world_size - 1
        for tokens in batches:
            shardwise.scale_loss(model, model(tokens) * (math.inf if spoilt else 1) / ACCUMULATION).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).item())
        optimizer.step()
        optimizer.zero_grad()
    weights = {name: shardwise.utils.safe_get_full_fp32_param(p) for name, p in model.named_parameters()}
    return Trained(weights, list(filter(math.isfinite, norms)))


@contextlib.contextmanager
def _disturbed(case: Case) -> Iterator[None]:
    """On the CPU, the streams' deferred twin takes the place of the delay."""
    with contextlib.ExitStack() as stack:
        if case.late:
            # The allocator often hands a gather the memory that held the same weights a moment ago.
            stack.enter_context(mock.patch.object(connect().pool, "_poison", True))
            stack.enter_context(mock.patch.object(CudaStreams, "launch", _delayed(CudaStreams.launch, case.late)))
        if not case.waits:
            stack.enter_context(mock.patch.object(Work, "wait", lambda work: None))
        yield


def _delayed(launch: Callable[..., Work], stream: str) -> Callable[..., Work]:
    """A late side stream exposes a missing wait for a transfer; a late compute stream, one that starts too soon."""

    def delayed(streams: CudaStreams, job: Callable[..., Any], *rest: Any) -> Work:
        def late_job(*args: Any) -> Any:
            torch.cuda._sleep(DELAY_CYCLES)
            return job(*args)

        work = launch(streams, late_job if stream == "side" else job, *rest)
        if stream == "compute":
            torch.cuda._sleep(DELAY_CYCLES)
        return work

    return delayed
