"""The public kernels: check the arguments, then run natively or on the fallback.

Native code trusts its pointers, so everything that could corrupt memory is refused here, on both paths alike.
"""

import struct
from collections.abc import Sequence
from types import MappingProxyType

import torch
from torch import Tensor

from shardwise_kernels import _fallback, _native
from shardwise_kernels._library import ADAM_ROW
from shardwise_kernels._rows import AdamRow, check_rows

# The first three are the Dtype enum of csrc/common/abi.h.
_FLOAT32, _BFLOAT16, _FLOAT16, _FLOAT64 = range(4)
_CODES = MappingProxyType(
    {torch.float32: _FLOAT32, torch.bfloat16: _BFLOAT16, torch.float16: _FLOAT16, torch.float64: _FLOAT64}
)


def reduce(
    out: Tensor,
    sources: Sequence[Tensor],
    *,
    scale: float = 1.0,
    accumulate: bool = False,
    sumsq: Tensor | None = None,
) -> None:
    """Set `out` to `scale * sum(sources)`, plus its old value if `accumulate`, rounding to its dtype once.

    The sources share a dtype and are added in order, in float32 (float64 if either side has it). `out` may be one of
    them. `sumsq`, one float64 element, grows by the sum of squares of the values as stored in `out`.
    """
    size, device = out.numel(), out.device
    out_code = _code("out", out)
    out_address = _address("out", out, size, device)
    out_end = out_address + out.nbytes
    source_code, source_dtype = (_code("sources", sources[0]), sources[0].dtype) if sources else (out_code, out.dtype)
    source_bytes = size * source_dtype.itemsize
    addresses = []
    for source in sources:
        address = _address("each source", source, size, device, source_dtype)
        overlaps = address < out_end and out_address < address + source_bytes
        if overlaps and (address != out_address or source_code != out_code) and not out.is_meta:
            raise ValueError("out may be one of the sources, but must not overlap one in part")
        addresses.append(address)
    sumsq_address = None if sumsq is None else _address("sumsq", sumsq, 1, device, torch.float64)
    if size == 0:
        return
    library = _native.library_for(out)
    count = len(addresses)
    if library is None or _FLOAT64 in (out_code, source_code) or (count > _native.MAX_CUDA_SOURCES and out.is_cuda):
        _fallback.reduce(out, sources, scale=scale, accumulate=accumulate, sumsq=sumsq)
        return
    table = struct.pack(f"{count}P", *addresses)
    arguments = (out_address, out_code, table, count, source_code, size, scale, accumulate, sumsq_address)
    _native.call(library, "sw_reduce", out, *arguments, measures=sumsq is not None)


def sum_of_squares(values: Tensor, out: Tensor) -> None:
    """Add the sum of squares of `values` to `out`, one float64 element on the same device."""
    size, device = values.numel(), values.device
    code = _code("values", values)
    address = _address("values", values, size, device)
    out_address = _address("out", out, 1, device, torch.float64)
    if size == 0:
        return
    library = _native.library_for(values)
    if library is None or code == _FLOAT64:
        _fallback.sum_of_squares(values, out)
    else:
        _native.call(library, "sw_sum_of_squares", values, address, code, size, out_address, measures=True)


def adam(
    weights: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    rows: Sequence[AdamRow],
    *,
    master: Tensor | None = None,
    grad_scale: float = 1.0,
) -> None:
    """Apply Adam or AdamW, on `grad * grad_scale`, to the disjoint ranges that `rows` lists.

    All buffers have the same length. The moments are float32, or float64 for float64 weights. 16-bit weights need a
    float32 `master`, which only refines them: see `refresh_master`, whose rule is applied before the update.
    """
    size, device = weights.numel(), weights.device
    weight_code, grad_code = _code("weights", weights), _code("grad", grad)
    narrow = weight_code in (_BFLOAT16, _FLOAT16)
    if narrow and master is None:
        raise ValueError(f"{weights.dtype} weights need a float32 master; pass master=weights.float() and keep it")
    precise = torch.float64 if weight_code == _FLOAT64 else torch.float32
    buffers = (
        _address("weights", weights, size, device),
        weight_code,
        _address("grad", grad, size, device),
        grad_code,
        _address("exp_avg", exp_avg, size, device, precise),
        _address("exp_avg_sq", exp_avg_sq, size, device, precise),
        None if master is None else _address("master", master, size, device, precise),
    )
    check_rows(rows, size)
    if size == 0:
        return
    library = _native.library_for(weights)
    if library is None or _FLOAT64 in (weight_code, grad_code) or (master is not None and not narrow):
        _fallback.adam(weights, grad, exp_avg, exp_avg_sq, rows, master=master, grad_scale=grad_scale)
    else:
        table = b"".join([ADAM_ROW.pack(*row) for row in rows])
        _native.call(library, "sw_adam", weights, *buffers, table, len(rows), grad_scale)


def refresh_master(master: Tensor, weights: Tensor) -> None:
    """Where `master` no longer rounds to `weights`, because they were edited in place, set it to the weight."""
    size, device = weights.numel(), weights.device
    code = _code("weights", weights)
    address = _address("weights", weights, size, device)
    master_address = _address("master", master, size, device, torch.float64 if code == _FLOAT64 else torch.float32)
    if size == 0:
        return
    library = _native.library_for(weights)
    if library is None or code == _FLOAT64:
        _fallback.refresh_master(master, weights)
    else:
        _native.call(library, "sw_refresh_master", weights, master_address, address, code, size)


def _code(name: str, tensor: Tensor) -> int:
    code = _CODES.get(tensor.dtype)
    if code is None:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, not {tensor.dtype}")
    return code


def _address(name: str, tensor: Tensor, size: int, device: torch.device, dtype: torch.dtype | None = None) -> int:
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
