"""The bytes of tensors, and the names of dtypes."""

from __future__ import annotations

import ctypes
import sys

import torch
from torch import Tensor

WINDOW = 4 << 20  # The most bytes that are converted, or moved between devices, at once.

# ctypes builds a class for each length, which is slow. One of this length is cut down to size instead.
_Anywhere = ctypes.c_ubyte * (sys.maxsize >> 1)


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's values lie in host memory, one after the other."""
    kind = type(tensor) in (Tensor, torch.nn.Parameter)
    return kind and tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_conj())


def plain(tensor: Tensor) -> Tensor:
    return tensor if is_plain(tensor) else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def bytes_of(tensor: Tensor) -> memoryview:
    """A plain tensor's own memory. `Tensor.numpy` would forbid resizing its storage for ever."""
    size = tensor.nbytes
    if not size:
        return memoryview(bytearray())
    if not tensor.data_ptr() or tensor.storage_offset() * tensor.itemsize + size > tensor.untyped_storage().nbytes():
        raise ValueError("the tensor's memory has been released")
    array = _Anywhere.from_address(tensor.data_ptr())
    array.owner = tensor  # type: ignore[attr-defined]
    return memoryview(array).cast("B")[:size]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch {torch.__version__} has no dtype {name!r}")
    return dtype
