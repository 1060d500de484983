"""What an update would do with an optimizer, for whoever plans memory without making one."""

from __future__ import annotations

from typing import NamedTuple

from torch import optim

from shardwise_zero_partition._optim.fused_update import NEEDS_WHOLE_TENSORS
from shardwise_zero_partition._optim.torch_update import can_step_on_host, is_element_wise


class UpdateTraits(NamedTuple):
    shards_state: bool  # Otherwise every rank steps whole tensors.
    steps_on_host: bool  # Otherwise offloaded state travels to the device for the step.


def update_traits(optimizer: optim.Optimizer, *, fused: bool, element_wise: bool) -> UpdateTraits:
    """Ask what a `FusedUpdate` or a `TorchUpdate` would do.

    Args:
        optimizer: It may be on the meta device.
        fused: Whether it would get a `FusedUpdate`.
        element_wise: The argument of `TorchUpdate`. The trial that follows it there is taken to pass.
    """
    if fused:
        return UpdateTraits(shards_state=True, steps_on_host=not isinstance(optimizer, NEEDS_WHOLE_TENSORS))
    return UpdateTraits(element_wise or is_element_wise(optimizer), can_step_on_host(optimizer))
