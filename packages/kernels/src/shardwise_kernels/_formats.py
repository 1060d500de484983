"""The smaller forms of masters and moments, in torch operators. They mirror csrc/common/formats.h to the bit.

All tensors are flat. The temporaries are several times their size, so a caller goes through a large one in parts.
"""

import torch
from torch import Tensor

from shardwise_kernels._reference import refreshed

BLOCK = 128  # So many elements of 8-bit state share a scale.
_BLOCK_BYTES = BLOCK + 4
_FINEST_SHIFT = 16
_COARSEST_SHIFT = 20
_QUIET_NAN = 0x7FC00000
_MASK = 0xFFFFFFFF
# They make an element's counter into the noise of its weight and of its two states.
NOISES = (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35)


def split_master(master: Tensor) -> Tensor:
    """The int16 remainder of a float32 master: the bits that `master.bfloat16()` lacks.

    One master in 131,072 lies halfway above an even weight, and has no remainder. It gets that of the float below.
    """
    return make_splittable(master).view(torch.int32).to(torch.int16)


def make_splittable(master: Tensor) -> Tensor:
    bits = master.view(torch.int32)
    return torch.where(bits & 0x1FFFF == 0x8000, bits - 1, bits).view(torch.float32)


def join_master(weights: Tensor, remainder: Tensor) -> Tensor:
    """The float32 master of bfloat16 weights. Whatever the remainder is, it rounds to them, and a zero stays zero."""
    master = weights.float()
    master.view(torch.int32).add_(remainder.masked_fill(weights == 0, 0))
    return refreshed(master, weights, out=master)


def packed_size(count: int) -> int:
    """The bytes that 8-bit state takes for this many elements. Zeros stand for zeros."""
    return -(-count // BLOCK) * _BLOCK_BYTES


def state_range(state: Tensor, start: int, stop: int) -> Tensor:
    """The view of a state buffer that holds these elements. Of 8-bit state, it has their whole blocks."""
    if state.dtype is torch.uint8:
        return state[start // BLOCK * _BLOCK_BYTES : packed_size(stop)]
    return state[start:stop]


def pack_state(values: Tensor) -> Tensor:
    """8-bit state, as uint8, with the nearest values that it can hold. Those of `unpack_state` it holds exactly."""
    return to_blocks(values, None)


def to_blocks(values: Tensor, words: Tensor | None) -> Tensor:
    """With `words`, whose highest bits are the noise, the values are whole blocks."""
    blocks = torch.nn.functional.pad(values.float(), (0, -len(values) % BLOCK)).view(-1, BLOCK)
    bits = blocks.view(torch.int32).masked_fill(blocks.isnan(), _QUIET_NAN)
    magnitude = bits & 0x7FFFFFFF
    is_zero = magnitude == 0
    most = magnitude.amax(1, keepdim=True)
    least = magnitude.masked_fill(is_zero, _QUIET_NAN).amin(1, keepdim=True)
    sign = (bits < 0).any(1, keepdim=True).int() << 7
    levels = 255 - sign
    shift = torch.full_like(most, _FINEST_SHIFT)
    for finer in range(_FINEST_SHIFT, _COARSEST_SHIFT):
        shift += -(-most >> finer) - (least >> finer) >= levels
    origin = (-(-most >> shift) - levels).clamp_(min=0) << shift
    noise = 1 << (shift - 1) if words is None else (words.view(-1, BLOCK) >> (32 - shift)) & ((1 << shift) - 1)
    codes = magnitude.add_(noise).sub_(origin).bitwise_right_shift_(shift)
    codes = torch.maximum(codes, ~is_zero & (sign == 0)).bitwise_or_((bits >> 24) & 0x80)
    return torch.cat([codes.to(torch.uint8), (origin | sign | shift).view(torch.uint8)], dim=1).view(-1)


def unpack_state(packed: Tensor) -> Tensor:
    """The float32 values of all blocks of 8-bit state."""
    blocks = packed.view(-1, _BLOCK_BYTES)
    grid = blocks.view(torch.int32)[:, -1:]
    levels = blocks[:, :BLOCK].int()
    signs = levels & (grid & 0x80)
    levels ^= signs
    is_zero = levels == 0
    bits = levels.bitwise_left_shift_(grid & 0x1F).add_(grid & ~0xFFFF).bitwise_or_(signs.bitwise_left_shift_(24))
    return bits.masked_fill_(is_zero, 0).view(torch.float32).view(-1)


def seed_of(key: int, step: int) -> int:
    """What a row adds to an element's index, to make its counter."""
    for shift, multiplier in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
        step = (step ^ (step >> shift)) * multiplier & _MASK
    return (key + step) & _MASK


def dithered(values: Tensor, words: Tensor, dtype: torch.dtype) -> Tensor:
    """Float32 values, rounded stochastically to a 16-bit dtype. The highest bits of `words` are the noise."""
    noise = (words >> 16).bitwise_and_(0xFFFF)
    if dtype is torch.bfloat16:
        kept = (values.view(torch.int32) + noise).bitwise_and_(~0xFFFF).view(torch.float32)
    else:
        magnitude = values.abs()
        lift = (magnitude < 2.0**-14).float().mul_(2.0**-14)
        bits = magnitude.add_(lift).view(torch.int32).add_(noise >> 3).bitwise_and_(~0x1FFF)
        kept = bits.view(torch.float32).sub_(lift).copysign_(values)
    return torch.where(values.isnan(), values, kept).to(dtype)


def signed(word: int) -> int:
    """The int32 with the same lowest 32 bits."""
    return ((word + 2**31) & _MASK) - 2**31
