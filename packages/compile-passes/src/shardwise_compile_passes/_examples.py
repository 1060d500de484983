"""Real values for the examples that a traced graph carries."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from . import _torch_private


def materialize(values: Any, device: torch.device | str | None = None) -> Any:
    """Replace each fake tensor with a real one of its layout, and each symbolic number with the one that was traced.

    Floating-point tensors are random, and others are zeros, which are valid indices. Torch's random state is untouched.

    Args:
        values: Any nest of tuples, lists and dicts.
        device: By default, where each fake tensor claims to be.
    """

    def convert(value: Any) -> Any:
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return _torch_private.example_number(value)
        return _real(value, device) if _torch_private.is_fake(value) else value

    return map_aggregate(values, convert)


def _real(fake: Tensor, device: torch.device | str | None) -> Tensor:
    shape = [_torch_private.example_size(size) for size in fake.shape]
    stride = [_torch_private.example_size(step) for step in fake.stride()]
    with _torch_private.real_tensors():
        real = torch.empty_strided(shape, stride, dtype=fake.dtype, device=fake.device if device is None else device)
        memory = real.as_strided([real.untyped_storage().nbytes() // real.itemsize], [1])
        if real.is_floating_point() or real.is_complex():
            generator = torch.Generator()
            generator.seed()
            memory.copy_(torch.randn(len(memory), generator=generator, device="cpu"))
        else:
            memory.zero_()
        return real.requires_grad_(fake.requires_grad)
