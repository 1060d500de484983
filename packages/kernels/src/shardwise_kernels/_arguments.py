"""Check the tensors of a call, and give what the C interface takes for them."""

from types import MappingProxyType

import torch
from torch import Tensor

from shardwise_kernels._library import MAX_PARTIALS

# The first three are the Dtype enum of csrc/common/abi.h.
FLOAT32, _BFLOAT16, _FLOAT16, FLOAT64 = range(4)
_CODES = MappingProxyType(
    {torch.float32: FLOAT32, torch.bfloat16: _BFLOAT16, torch.float16: _FLOAT16, torch.float64: FLOAT64}
)


def partials_for(tensor: Tensor) -> int:
    return 0 if tensor.is_cpu else MAX_PARTIALS  # The CPU library keeps them on its stack.


def code_of(name: str, tensor: Tensor) -> int:
    code = _CODES.get(tensor.dtype)
    if code is None:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, not {tensor.dtype}")
    return code


def address_of(name: str, tensor: Tensor, size: int, device: torch.device, dtype: torch.dtype | None = None) -> int:
    if dtype is not None and tensor.dtype is not dtype:
        raise TypeError(f"{name} must be {dtype}, not {tensor.dtype}")
    if tensor.numel() != size:
        raise ValueError(f"{name} must have {size} element(s), not {tensor.numel()}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, not {tensor.device}")
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous")
    address = tensor.data_ptr()
    # A view of a storage that was resized to zero keeps its shape, and reports its offset from null as its address.
    if address <= tensor.storage_offset() * tensor.itemsize and size and (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(f"{name} has no memory: its storage was released, or it only wraps another tensor")
    return address
