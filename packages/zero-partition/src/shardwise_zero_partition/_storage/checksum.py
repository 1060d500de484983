"""Tell whether ranks hold the same values, without sending them."""

from __future__ import annotations

import torch
from torch import Tensor

_WINDOW = 1 << 20  # The host widens what it sums, and this bounds that copy.
_WORDS = {1: torch.uint8, 2: torch.int16, 8: torch.int64}


def checksum(tensor: Tensor) -> Tensor:
    """The sum of a dense tensor's bits, as integers: exact, whatever the order of the additions. It does not wait."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    words = flat.view(_WORDS.get(flat.itemsize, torch.int32))
    return torch.stack([window.sum() for window in words.split(_WINDOW)]).sum()
