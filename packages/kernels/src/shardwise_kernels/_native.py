"""Chooses the library for a tensor's device, and makes the calls."""

import contextlib
import contextvars
import ctypes
import functools
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from shardwise_kernels import _library

# The source table of a CUDA reduction travels in the kernel's arguments; see csrc/cuda/kernels.cu.
MAX_CUDA_SOURCES = 128
_THREADS = contextvars.ContextVar("threads", default=0)


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    """Inside, this thread's native CPU kernels use so many threads. 0 is torch's number, as it is outside.

    Raises:
        ValueError: The count is negative.
    """
    if count < 0:
        raise ValueError(f"count is {count}, but must be at least 0")
    token = _THREADS.set(count)
    try:
        yield
    finally:
        _THREADS.reset(token)


def library_for(tensor: Tensor) -> ctypes.CDLL | None:
    """The library that serves this tensor's device, or None for the torch fallback."""
    if tensor.is_cpu:
        library = _library.load("cpu")
        return None if isinstance(library, str) else library
    return _cuda_library(tensor.get_device()) if tensor.is_cuda else None


@functools.cache
def _cuda_library(device: int) -> ctypes.CDLL | None:
    if torch.version.hip is not None or _library.why_absent("cuda") is not None:
        return None
    library = cuda_library_or_reason(device)
    if isinstance(library, str):
        warnings.warn(f"Shardwise uses its torch fallback on cuda:{device}: {library}", RuntimeWarning, stacklevel=4)
        return None
    return library


def cuda_library_or_reason(device: int) -> ctypes.CDLL | str:
    """Try the CUDA library on a device, which initialises CUDA there."""
    library = _library.load("cuda")
    if isinstance(library, str):
        return library
    with torch.cuda.device(device):
        error = library.sw_probe(_library.LAUNCH.pack(0, device, 0, 0))
    if error is None:
        return library
    return (
        f"the library cannot run here ({error.decode()}); it needs compute capability 7.5+ and a driver as new as "
        "the nvcc that built it, so update the driver, or reinstall with CUDA_HOME at an older toolkit"
    )


def call(library: ctypes.CDLL, name: str, on: Tensor, *arguments: object, scratch: int = 0) -> None:
    """Run a kernel where `on` lives: on torch's CPU thread count, or on its current stream for that device.

    `scratch` is how many float64 elements the kernel needs for partial sums.
    """
    kernel = getattr(library, name)
    # Safe to free on return: CUDA's allocator reuses memory only behind the work queued on this stream.
    partials = on.new_empty(scratch, dtype=torch.float64) if scratch else None
    address = 0 if partials is None else partials.data_ptr()
    if on.is_cpu:
        error = kernel(_library.LAUNCH.pack(_THREADS.get() or torch.get_num_threads(), 0, 0, address), *arguments)
    else:
        device = on.get_device()
        # The library makes the device current; the guard puts the previous one back.
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream(device).cuda_stream
            error = kernel(_library.LAUNCH.pack(0, device, stream, address), *arguments)
    if error is not None:
        raise RuntimeError(f"{name} failed on {on.device}: {error.decode()}")
