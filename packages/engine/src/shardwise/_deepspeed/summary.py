"""What the engine says at start-up, and what it compares across ranks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch
from pydantic import BaseModel

import shardwise_kernels as kernels
from shardwise._core.model import ShardedModel
from shardwise._core.updater import optimizer_lines
from shardwise._deepspeed.config import Config
from shardwise._deepspeed.optimizers import describe
from shardwise._deepspeed.translate import secondary_size, shard_size
from shardwise_comm import Group

_OFFLOADS = ("offload_optimizer", "offload_param")
_PRECISIONS = {None: "the model's own precision", torch.bfloat16: "bf16", torch.float16: "fp16"}


def summary(model: ShardedModel, config: Config, optimizer: torch.optim.Optimizer | None, scheduler: object) -> str:
    group = model.group
    params = [segment.param for unit in model.units for segment in unit.segments]
    total = sum(param.shape.numel() for param in params)
    trainable = sum(param.shape.numel() for param in params if param.requires_grad)
    status = kernels.status()
    update = "no optimizer" if optimizer is None else describe(optimizer)
    if scheduler is not None:
        update += f" with {type(scheduler).__name__}"
    clipping = f"clipping at {config.gradient_clipping:g}" if config.gradient_clipping else "no clipping"
    zero = config.zero_optimization
    places = {"optimizer state": zero.offload_optimizer.device if optimizer else "none"}
    places["weights"] = zero.offload_param.device if zero.stage == 3 else "none"
    offloaded = "".join(f"; {what} on {place}" for what, place in places.items() if place != "none")
    wires = [unit.storage.wire for unit in model.units]
    rounded = [name for name in ("weights", "gradients") if any(getattr(wire, name) for wire in wires)]
    quantised = f"; {' and '.join(rounded)} travel quantised" if rounded else ""
    has_room = config.shardwise.memory_budget not in (None, "min") and optimizer is not None
    buys = has_room and model.policy.shards_gradients and group.world_size > 1
    spare = "; spare memory of the budget saves traffic" if buys else ""
    return (
        f"ZeRO stage {model.options.stage}, {total:,} parameters ({trainable:,} trainable) "
        f"in {_PRECISIONS[config.dtype]}; {update}, {clipping}{offloaded}{quantised}{spare}\n"
        f"  batch {config.train_batch_size} = {config.train_micro_batch_size_per_gpu} per rank x "
        f"{config.gradient_accumulation_steps} accumulated x {group.world_size} on {group.device.type}; "
        f"transport: {group.transport.name}; kernels: {status.cuda if group.device.type == 'cuda' else status.cpu}"
    )


def start_up_notes(
    model: torch.nn.Module, config: Config, group: Group, trained: Sequence[torch.Tensor], own_optimizer: bool
) -> Iterator[str]:
    """Settings that have no effect because of what `initialize` was given."""
    if own_optimizer and config.optimizer is not None:
        yield "The config's optimizer is not used, because an optimizer was passed to initialize."
    known = set(map(id, trained))
    if trained and (idle := [name for name, p in model.named_parameters() if p.requires_grad and id(p) not in known]):
        yield f"{len(idle)} parameters, such as {idle[0]}, are not in the optimizer. Freeze them to save work."
    if (size := shard_size(config)) and (size > group.world_size or not config.zero_optimization.stage):
        reason = f"there are {group.world_size} ranks" if config.zero_optimization.stage else "stage 0 shards nothing"
        yield f"mics_shard_size asks for groups of {size}, but {reason}."
    if (size := secondary_size(config)) >= group.everyone.world_size and config.zero_optimization.stage == 3:
        yield f"zero_hpz_partition_size has no effect, because all ranks are in one group of {size}."
    if config.prescale_gradients and config.gradient_predivide_factor != 1:
        yield "gradient_predivide_factor has no effect, because prescale_gradients divides by the number of ranks."
    zero = config.zero_optimization
    if zero.stage == 3 and 1 in (group.world_size, shard_size(config)):
        for name in ("zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients"):
            if getattr(zero, name):
                yield f"{name} has no effect, because one rank holds all shards."
    elif zero.stage == 3 and zero.zero_quantized_nontrainable_weights:
        if all(param.requires_grad for param in model.parameters()):
            yield "zero_quantized_nontrainable_weights has no effect, because no parameter is frozen before initialize."
        else:
            yield (
                "zero_quantized_nontrainable_weights saves traffic but no memory: frozen weights are stored exactly. "
                "To store them in fewer bits, quantise the model first, as with bitsandbytes or torchao."
            )


def common_settings(config: Config, optimizer: torch.optim.Optimizer | None) -> list[str]:
    """What must be alike on all ranks, beyond the model and its sharding."""
    names = ("train_batch_size", "gradient_accumulation_steps", "gradient_clipping", "optimizer", "scheduler")
    lines = [f"{name}={getattr(config, name)}" for name in names]
    for name in ("zero_optimization", "fp16", "bf16", "torch_autocast"):
        # Hosts may keep their disks in different folders.
        shared = getattr(config, name).model_dump(exclude={key: {"nvme_path"} for key in _OFFLOADS})
        lines += [f"{name}.{key}={value}" for key, value in shared.items()]
    return lines + optimizer_lines(optimizer)


def dumped_state(config: Config, details: Mapping[str, object]) -> str:
    """For `dump_state`: the details, then every key of the config."""
    lines = [f"{name} = {value}" for name, value in (*details.items(), *_keys(config))]
    return "\n  ".join(["state at start-up:", *lines])


def _keys(section: BaseModel, prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in section:
        if isinstance(value, BaseModel):
            yield from _keys(value, f"{prefix}{name}.")
        elif name not in ("raw", "notes"):  # The raw config may hold an API key.
            yield prefix + name, value
