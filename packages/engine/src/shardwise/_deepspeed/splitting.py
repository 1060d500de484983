"""Tensor, sequence, expert and pipeline parallelism as a config asks for them, and `tp_model_init`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._core.logging import WarnOnce, logger
from shardwise._core.model import ShardedModel
from shardwise._core.settings import Settings
from shardwise._core.splitting import split_model
from shardwise._deepspeed.config import Config, ConfigError
from shardwise._deepspeed.config.findings import Findings
from shardwise._deepspeed.config.loading import Source, examine
from shardwise._deepspeed.config.reading import read
from shardwise._deepspeed.config.values import is_auto
from shardwise._deepspeed.layout_mpu import LayoutMpu
from shardwise._deepspeed.optimizers import is_fused
from shardwise._deepspeed.parallel import sequence_size
from shardwise._deepspeed.pipe.topology import PipelineParallelGrid
from shardwise._deepspeed.shim import _accelerate
from shardwise._deepspeed.wording import WORDING
from shardwise_comm import Group
from shardwise_parallel import Layout, SequenceSplit, from_first
from shardwise_zero_partition import segment_of

_ASKED_SIZE = "_shardwise_tp_size"
_warn = WarnOnce(enabled=True)


def tp_model_init(model: nn.Module, tp_size: int, dtype: torch.dtype, config: Source | None = None) -> nn.Module:
    """Ask for tensor parallelism. The model is split by `initialize`, as if its config had this `autotp_size`.

    Args:
        model: It is returned.
        tp_size: How many consecutive ranks split one model.
        dtype: The precision is that of the config which `initialize` gets. A warning says if this is another.
        config: If it has an `autotp_size`, that must be `tp_size`.

    Raises:
        TypeError: `model` is no module.
        ValueError: `tp_size` is no positive whole number.
        ConfigError: The config has another size.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"tp_model_init needs model=<torch.nn.Module>, and got {type(model).__name__}.")
    if type(tp_size) is not int or tp_size < 1:
        raise ValueError(f"tp_size is {tp_size!r}, but must be a whole number of at least 1.")
    if config is not None:
        _with_size(config, tp_size)
    vars(model)[_ASKED_SIZE] = tp_size, dtype
    return model


def with_asked_size(source: Source, model: nn.Module, mpu: Any) -> Source:
    """The config, with the size of Ulysses' mpu, and that of a `tp_model_init` on this model or on one inside it."""
    if isinstance(mpu, LayoutMpu) and mpu.is_sliced:
        source = {"sequence_parallel_size": sequence_size(mpu)} | _read(source)
    asked = _asked_of(model)
    return source if asked is None else _with_size(source, asked[0])


def layout_for(source: Source, mpu: Any) -> Any:
    """The mpu of the layout that the config asks for, or else the given one. Every rank must call it."""
    config, _, _ = examine(source, world_size=None, early=True)
    tensor = config.tensor_parallel.size
    experts = config.expert_parallel.size
    sequence = config.sequence_parallel_size or 1
    stages = 1 if isinstance(mpu, PipelineParallelGrid) else config.pipeline.stages
    is_sliced = isinstance(mpu, LayoutMpu) and mpu.is_sliced
    is_the_scripts = mpu is not None and not isinstance(mpu, LayoutMpu)
    if is_sliced or is_the_scripts:
        if sequence not in (1, sequence_size(mpu)):
            raise ConfigError(
                f"sequence_parallel_size is {sequence}, and the mpu's {sequence_size(mpu)}. Make them agree."
            )
        sizes = {"tensor_parallel.autotp_size": tensor, "pipeline.stages": stages}
        sizes["expert_parallel.autoep_size"] = experts if is_the_scripts else 1
        if asks := [name for name, size in sizes.items() if size > 1]:
            raise ConfigError(
                f"{asks[0]} cannot go with an mpu or a PipelineModule. Leave that out, and put all sizes in the config."
            )
        if experts == 1:
            return mpu
        sequence = sequence_size(mpu)
    elif tensor == sequence == experts == stages == 1:
        return mpu
    try:
        layout = Layout(tensor=tensor, sequence=sequence, experts=experts, pipeline=stages)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    return LayoutMpu(layout, is_sliced=is_sliced, splits_in_eval=not is_sliced or mpu.splits_in_eval)


def plan_sequence_split(model: nn.Module, mpu: Any) -> SequenceSplit | None:
    if not isinstance(mpu, LayoutMpu) or mpu.layout.sequence.size == 1:
        return None
    return SequenceSplit(model, mpu.layout.sequence, sliced=mpu.is_sliced, in_eval=mpu.splits_in_eval)


def split(
    model: nn.Module, optimizer: Optimizer | None, config: Config, settings: Settings, mpu: LayoutMpu, group: Group
) -> None:
    """Split the model, and mark its parameters as Megatron would."""
    section = config.tensor_parallel
    cuts = split_model(
        model,
        optimizer,
        mpu.layout,
        settings,
        group,
        fused=optimizer is not None and is_fused(optimizer, settings.precision),
        wording=WORDING,
        head=bool(section.vocab_parallel_lm_head),
        embedding=section.vocab_parallel_embedding,
        partition=config.pipeline.partition,
    )
    if cuts or mpu.layout.pipeline.size > 1:
        _accelerate.adapt_to_splitting()
    for param, cut in cuts.items():
        vars(param)["tensor_model_parallel"] = mpu.layout.tensor.size > 1
        if cut.is_expert:
            vars(param)["allreduce"] = False
    asked = _asked_of(model)
    dtype = config.dtype or next(model.parameters()).dtype
    if asked is not None and asked[1] not in (None, dtype) and group.everyone.rank == 0:
        logger.warning("tp_model_init's dtype has no effect. The model trains in %s, as the config says.", dtype)


@contextlib.contextmanager
def sharing_edits(block: contextlib.AbstractContextManager[None], params: Sequence[Tensor]) -> Iterator[None]:
    """Around a block in which one rank edits: what a tensor group holds whole stays alike, as on its first rank."""
    with block:
        yield
        for segment in sorted({s for s in map(segment_of, params) if s is not None}, key=lambda s: s.serial):
            model = segment.unit.owner
            if not isinstance(model, ShardedModel) or not model.cuts:
                continue
            if segment.param in model.cuts:
                if segment.param.shape != model.cuts[segment.param].shape and model.mesh.everyone.rank == 0:
                    _warn(
                        "GatheredParameters gives only this rank's slice of a split parameter, and modifier_rank's "
                        "edit does not reach the other slices. Put GatherReplacedLayerParams around it, or give "
                        "load_state_dict the whole tensor."
                    )
            elif axis := next((cut.axis for cut in model.cuts.values() if not cut.is_expert), None):
                values = segment.param.data
                values.copy_(from_first(values, axis))


def _asked_of(model: nn.Module) -> tuple[int, torch.dtype] | None:
    return next(filter(None, (vars(module).get(_ASKED_SIZE) for module in model.modules())), None)


def _read(source: Source) -> dict[str, Any]:
    """A duplicate key must be reported now, since the dict no longer shows it."""
    findings = Findings()
    data, origin = read(source, findings)
    findings.conclude(strict=False, origin=origin)
    return data


def _with_size(source: Source, size: int) -> dict[str, Any]:
    data = _read(source)
    section = data.get("tensor_parallel") or {}
    written = section.get("autotp_size") if isinstance(section, Mapping) else section
    if written not in (None, 0, size) and not is_auto(written):
        raise ConfigError(f"tp_model_init got tp_size={size}, but tensor_parallel has {written!r}. Make them agree.")
    return data | {"tensor_parallel": {**section, "autotp_size": size}}
