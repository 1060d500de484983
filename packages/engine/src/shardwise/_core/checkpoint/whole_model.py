"""The model's state dict, whole and on the host."""

from __future__ import annotations

import os
import secrets
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._core.checkpoint.module_state import complete_state, own_state
from shardwise._core.model import ShardedModel
from shardwise_zero_partition import Segment, segment_of


def consolidate(module: nn.Module, model: ShardedModel, exclude_frozen: bool, keep: bool) -> dict[str, Any] | None:
    """Every rank must call it. One parameter is whole on the device at a time, and only ranks that `keep` get any."""
    model.group.sequencer.meet("the gathering of the model's state dict")
    model.prepare_save()
    # As in DeepSpeed, whose users' code counts on the names: only below stage 3 has an override a say.
    live = complete_state(module) if model.policy.shards_parameters else own_state(module)
    state: dict[str, Any] = OrderedDict()
    state.__dict__.update(getattr(live, "__dict__", {}))
    copies: dict[Segment, Tensor | None] = {}
    for name, value in live.items():
        if not isinstance(value, Tensor):
            state[name] = value
        elif (segment := segment_of(value)) is None:
            state[name] = value.detach().to("cpu", copy=True) if keep else None
        elif segment.param.requires_grad or not exclude_frozen:
            if segment not in copies and segment.unit.policy.shards_parameters:
                unsharded = segment.assemble(segment.unit.weights[segment.start : segment.stop])
                copies[segment] = unsharded.cpu() if keep else None
            elif segment not in copies:
                copies[segment] = value.detach().to("cpu", copy=True) if keep else None
            state[name] = copies[segment]
    # If a rank died meanwhile, an aborted gather has left garbage. This raises before anyone can write it.
    model.group.sequencer.meet("the end of the gathering of the model's state dict")
    return state if keep else None


def write(state: dict[str, Any], path: Path) -> None:
    """The file appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with partial.open("wb") as file:
            if path.suffix == ".safetensors":
                _write_safetensors(state, partial)
            else:
                torch.save(state, file)
            file.flush()
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _write_safetensors(state: dict[str, Any], path: Path) -> None:
    try:
        from safetensors.torch import save_file
    except ImportError:
        raise ImportError("Install safetensors to write such a file, or choose a name that ends in .bin.") from None
    once = {id(value): name for name, value in reversed(state.items())}  # The format has no tied tensors.
    save_file({name: state[name].contiguous() for name in once.values()}, path, {"format": "pt"})
