"""Which parameters travel rounded."""

from __future__ import annotations

import dataclasses
import logging

import torch

from shardwise_comm import Group
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._layout.bucketing import Member, Wire
from shardwise_zero_partition._layout.options import Options, Quantise
from shardwise_zero_partition._layout.policy import Policy
from shardwise_zero_partition._module import dtypes
from shardwise_zero_partition._storage.unit import segment_of

_MASKING = 9984.0  # The least that masks use, 10,000, in bfloat16.


def assign(members: list[Member], options: Options) -> list[Member]:
    """Only plain floats are rounded. In a 16-bit model, what is kept in fp32 is kept so for its precision."""
    quantise = options.quantise
    if quantise == Quantise() or not Policy.of_stage(options.stage).shards_parameters:
        return members
    plain = [member for member in members if member.part_of is None and dtypes.is_castable(member.param)]
    narrow, wide = (sum(member.numel for member in plain if member.dtype.itemsize == size) for size in (2, 4))
    widest = 2 if narrow > wide else 4
    wires = {}
    for member in plain:
        if member.dtype.itemsize <= widest and member.mesh_info.shard.world_size > 1:
            weights = quantise.weights or (quantise.frozen_weights and not member.param.requires_grad)
            gradients = quantise.gradients and not member.sparse and options.accumulate_dtype != torch.float64
            wires[id(member)] = Wire(8 if weights else 0, 4 if gradients else 0)
    return [dataclasses.replace(member, wire=wires.get(id(member), member.wire)) for member in members]


def sparing_masks(members: list[Member], group: Group) -> list[Member] | None:
    """The members with exact weights for the masks among them, or None if there are none.

    Beside a mask's -inf or -1e9, rounding would leave nothing of a value. Every rank must call it, after a meeting.
    """
    if group.device.type == "meta" or not any(member.wire.weights for member in members):
        return None
    votes = group.transport.vote([int(bool(member.wire.weights) and _is_mask(member)) for member in members])
    names = [member.name for member, is_mask in zip(members, votes, strict=True) if is_mask]
    if not names:
        return None
    if group.rank == 0:
        message = "Weights travel unrounded for %d parameter(s) with infinite or huge values, such as %s."
        logging.getLogger("shardwise").warning(message, len(names), names[0])
    return [
        dataclasses.replace(member, wire=member.wire._replace(weights=0)) if is_mask else member
        for member, is_mask in zip(members, votes, strict=True)
    ]


def _is_mask(member: Member) -> bool:
    """By the values that this rank will contribute. NaN says that they were never initialised."""
    previous = segment_of(member.param)
    with _torch_private.unintercepted():
        if previous is not None and previous.unit.policy.shards_parameters:
            values = previous.unit.weights[previous.start : previous.stop]
        elif member.mesh_info.holders.rank == 0:
            values = member.param.detach()
        else:
            return False
        if values.is_meta or not values.numel():
            return False
        least, most = values.aminmax()
        return bool(torch.maximum(-least, most) >= _MASKING)
