"""One training step for each system that is compared, and its timing. The model maps tokens to a loss."""

from __future__ import annotations

import contextlib
import importlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

ADAMW: dict[str, Any] = {"lr": 1e-4, "weight_decay": 0.01}
MAX_NORM = 1.0

Step = Callable[[Tensor], Tensor]  # From tokens of shape (micro-batches, sequences, length) to the last loss.


@dataclass(frozen=True)
class Recipe:
    stage: int
    bf16: bool
    accumulation: int = 1
    sequences: int = 1
    bucket: int = 4_000_000  # Elements. Small buckets are DeepSpeed's lowest-memory setting.
    limits: str = "small"  # Or "default", or "auto": what Transformers' Trainer fills in for a model of this `width`.
    width: int = 0
    budget: str | None = None  # This and the next are for Shardwise's engine alone.
    quantised: bool = False


def make_step(
    library: str, model: nn.Module, layers: Sequence[nn.Module], recipe: Recipe, device: torch.device
) -> Step:
    """`library` is bare (forward and backward alone), ddp, fsdp2, shard, compiled, or a module with `initialize`."""
    if library == "bare":
        return _bare(model.to(device, torch.bfloat16 if recipe.bf16 else None))
    if library == "ddp":
        return _ddp(model.to(device), recipe, device)
    if library == "fsdp2":
        return _fsdp2(model, layers, recipe, device)
    if library == "shard":
        return _shard(model, recipe)
    if library == "compiled":
        return _engine(importlib.import_module("shardwise"), model, recipe, compiles=True)
    return _engine(importlib.import_module(library), model, recipe)


def learnable_tokens(vocabulary: int, shape: Sequence[int], device: torch.device) -> Tensor:
    """This rank's data. It uses a corner of the vocabulary, so that a system that fails to learn has another loss."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    return torch.randint(vocabulary // 64, tuple(shape), generator=generator).to(device)


def time_steps(step: Step, data: Tensor) -> tuple[list[float], float]:
    """The seconds that all ranks needed for each step of `data`, and this rank's last loss."""
    seconds, loss = [], torch.tensor(float("nan"))
    for batches in data:
        _all_idle(data.device)
        start = time.perf_counter()
        loss = step(batches)
        _all_idle(data.device)
        seconds.append(time.perf_counter() - start)
    return seconds, loss.item()


def _trained(model: nn.Module) -> list[nn.Parameter]:
    return [param for param in model.parameters() if param.requires_grad]


def _all_idle(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    if dist.get_world_size() > 1:
        dist.barrier()


def engine_config(recipe: Recipe) -> dict[str, Any]:
    buckets = ("reduce_bucket_size", "allgather_bucket_size", "sub_group_size", "stage3_prefetch_bucket_size")
    limits = {
        "small": {
            **dict.fromkeys(buckets, recipe.bucket),
            "stage3_max_live_parameters": 2 * recipe.bucket,
            "stage3_max_reuse_distance": 0,
        },
        "default": {},
        "auto": {
            "reduce_bucket_size": recipe.width**2,
            "stage3_prefetch_bucket_size": int(0.9 * recipe.width**2),
            "stage3_param_persistence_threshold": 10 * recipe.width,
        },
    }
    return {
        "train_micro_batch_size_per_gpu": recipe.sequences,
        "gradient_accumulation_steps": recipe.accumulation,
        "gradient_clipping": MAX_NORM,
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "bf16": {"enabled": recipe.bf16},
        "zero_optimization": {"stage": recipe.stage, **limits[recipe.limits]},
    }


def _engine(library: Any, model: nn.Module, recipe: Recipe, *, compiles: bool = False) -> Step:
    config = engine_config(recipe) | ({"compile": {"deepcompile": True}} if compiles else {})
    if library.__name__ == "shardwise" and recipe.budget:
        config["shardwise"] = {"memory_budget": recipe.budget}
    if library.__name__ == "shardwise" and recipe.quantised:
        config["zero_optimization"] |= {"zero_quantized_weights": True, "zero_quantized_gradients": True}
    engine = library.initialize(model=model, model_parameters=_trained(model), config=config)[0]
    if compiles:
        engine.compile()

    def step(batches: Tensor) -> Tensor:
        for tokens in batches:
            loss: Tensor = engine(tokens)
            engine.backward(loss)
            engine.step()
        return loss

    return step


def _shard(model: nn.Module, recipe: Recipe) -> Step:
    optimizer = torch.optim.AdamW(_trained(model), **ADAMW)
    importlib.import_module("shardwise").shard(
        model,
        optimizer,
        stage=recipe.stage,
        dtype=torch.bfloat16 if recipe.bf16 else None,
        **dict.fromkeys(("reduce_bucket", "gather_bucket", "prefetch"), recipe.bucket),
        max_live=2 * recipe.bucket,
        max_reuse_distance=0,
    )
    return _plain_loop(model, optimizer, lambda tokens, last: model(tokens))


def _bare(model: nn.Module) -> Step:
    def step(batches: Tensor) -> Tensor:
        for tokens in batches:
            loss: Tensor = model(tokens)
            loss.backward()
        model.zero_grad()
        return loss

    return step


def _ddp(model: nn.Module, recipe: Recipe, device: torch.device) -> Step:
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    def forward(tokens: Tensor, last: bool) -> Any:
        with (
            contextlib.nullcontext() if last else wrapped.no_sync(),
            torch.autocast(device.type, torch.bfloat16, enabled=recipe.bf16),
        ):
            return wrapped(tokens)

    return _with_torch_adamw(model, forward)


def _fsdp2(model: Any, layers: Sequence[nn.Module], recipe: Recipe, device: torch.device) -> Step:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if recipe.bf16 else MixedPrecisionPolicy()
    for module in (*layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=recipe.stage == 3, mp_policy=policy)

    def forward(tokens: Tensor, last: bool) -> Any:
        # As in ZeRO: whole weights stay below stage 3, and whole gradients below stage 2.
        if recipe.accumulation > 1:
            model.set_reshard_after_backward(last or recipe.stage == 3)
            model.set_requires_gradient_sync(last or recipe.stage >= 2)
        return model(tokens)

    return _with_torch_adamw(model, forward)


def _with_torch_adamw(model: nn.Module, forward: Callable[[Tensor, bool], Tensor]) -> Step:
    return _plain_loop(model, torch.optim.AdamW(_trained(model), fused=True, **ADAMW), forward)


def _plain_loop(model: nn.Module, optimizer: torch.optim.Optimizer, forward: Callable[[Tensor, bool], Tensor]) -> Step:
    def step(batches: Tensor) -> Tensor:
        for number, tokens in enumerate(batches, 1):
            loss = forward(tokens, number == len(batches))
            (loss / len(batches)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step
