"""What an update would do with an optimizer, for whoever plans memory or shards before there is one."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import optim

from shardwise_zero_partition._optim.blockwise import alignment_of
from shardwise_zero_partition._optim.fused_update import NEEDS_WHOLE_TENSORS
from shardwise_zero_partition._optim.third_party import is_known, may_clip_by_norm
from shardwise_zero_partition._optim.torch_update import blocks_for, can_step_on_host, can_step_slices, is_element_wise


class UpdateTraits(NamedTuple):
    shards_state: bool  # Otherwise every rank steps whole tensors.
    steps_on_host: bool  # Otherwise offloaded state travels to the device for the step.
    steps_by_unit: bool = True  # Otherwise all of it is there at once.


def update_traits(optimizer: optim.Optimizer, *, fused: bool, element_wise: bool) -> UpdateTraits:
    """Ask what a `FusedUpdate` or a `TorchUpdate` would do.

    Args:
        optimizer: It may be on the meta device.
        fused: Whether it would get a `FusedUpdate`.
        element_wise: The argument of `TorchUpdate`. The trial that follows it there is taken to pass.
    """
    if fused:
        return UpdateTraits(shards_state=True, steps_on_host=not isinstance(optimizer, NEEDS_WHOLE_TENSORS))
    shards_state = element_wise or is_element_wise(optimizer) or is_known(optimizer)
    shards_state = shards_state and not may_clip_by_norm(optimizer)
    return UpdateTraits(shards_state, can_step_on_host(optimizer), is_element_wise(optimizer))


def takes_slices(optimizer: optim.Optimizer, device: torch.device, *, fused: bool, element_wise: bool) -> bool:
    """Whether it updates a slice of a tensor as it would within the whole. The arguments are as above and below."""
    return fused or can_step_slices(optimizer, device, element_wise)


def state_alignment(optimizer: optim.Optimizer, device: torch.device, *, element_wise: bool = False) -> int:
    """The `Options.alignment` with which a `TorchUpdate` can shard the optimizer's state: the size of its blocks.

    Args:
        optimizer: It is left as it is.
        device: Where copies of it are tried.
        element_wise: The argument of `TorchUpdate`.
    """
    return alignment_of(blocks_for(optimizer, device, element_wise) or {})
