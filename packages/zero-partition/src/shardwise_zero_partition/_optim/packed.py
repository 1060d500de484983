"""The forms of a fused update's state, and how code that expects floats reaches the 8-bit one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Literal

import torch
from torch import Tensor

import shardwise_kernels as kernels
from shardwise_zero_partition._storage.stores import Stores

StateForm = Literal["fp32", "bf16", "8bit"]
STATE_DTYPES: Mapping[StateForm, torch.dtype] = MappingProxyType(
    {"fp32": torch.float32, "bf16": torch.bfloat16, "8bit": torch.uint8}
)
_WINDOW = 1 << 20  # Elements that are floats at one time.


class PackedPart:
    """This rank's part of one 8-bit state of a parameter, in the place of a flat float32 tensor.

    `blocks` is the live memory. The methods that write give it back, as a tensor's would give the tensor.
    """

    dtype = torch.float32

    def __init__(self, blocks: Tensor, length: int, stores: Stores) -> None:
        self.blocks = blocks
        self.shape = torch.Size((length,))
        self._stores = stores

    @property
    def device(self) -> torch.device:
        return self.blocks.device

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        """A copy of the values."""
        stop = self.shape[0] if stop is None else stop
        values = kernels.unpack_state(kernels.state_range(self.blocks, start, stop))
        self._stores.evict(self.blocks)
        return values.narrow(0, start % kernels.BLOCK, stop - start)

    def fill_with(self, fill: Callable[[Tensor, int], object]) -> Tensor:
        """Have `fill(out, start)` write the values, a window at a time. They are rounded to the nearest that fit."""
        for start in range(0, 0 if self.blocks.is_meta else self.shape[0], _WINDOW):
            values = self.blocks.new_empty(min(_WINDOW, self.shape[0] - start), dtype=self.dtype)
            fill(values, start)
            kernels.state_range(self.blocks, start, start + len(values)).copy_(kernels.pack_state(values))
            self._stores.evict(self.blocks)
        return self.blocks

    def copy_(self, values: Tensor) -> Tensor:
        return self.fill_with(lambda out, start: out.copy_(values[start : start + len(out)]))

    def fill_(self, value: float) -> Tensor:
        return self.fill_with(lambda out, _: out.fill_(value)) if value else self.blocks.zero_()


StatePart = Tensor | PackedPart


def values_of(part: StatePart) -> Tensor:
    """The tensor itself, or a copy of what is packed."""
    return part.read() if isinstance(part, PackedPart) else part
