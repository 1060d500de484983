"""Values as 8- or 4-bit integers with a step for each block. The fallbacks mirror csrc/common/quantised.h."""

import ctypes
from collections.abc import Iterator

import torch
from torch import Tensor

from shardwise_kernels import _fallback, _native
from shardwise_kernels._arguments import FLOAT64, address_of, code_of, partials_for
from shardwise_kernels._library import DEQUANTISATION, QUANTISATION

QUANTISED_BLOCK = 64
_HALF = QUANTISED_BLOCK // 2
_SMALLEST = 2.0**-100  # A block of smaller values counts as zeros.


def quantised_size(count: int, bits: int) -> int:
    """The bytes that `quantise` makes of this many elements. Zeros stand for zeros.

    Raises:
        ValueError: `bits` is not 4 or 8, or the elements are no whole number of blocks.
    """
    if bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, not {bits!r}")
    if count % QUANTISED_BLOCK:
        raise ValueError(f"quantised values come in blocks of {QUANTISED_BLOCK}, but there are {count}; pad with zeros")
    return count // QUANTISED_BLOCK * (QUANTISED_BLOCK * bits // 8 + 4)


def quantise(packed: Tensor, values: Tensor, bits: int, *, error: Tensor | None = None, beta: float = 0.0) -> None:
    """Round each block to the nearest multiples of its largest magnitude over 127, or over 7 for 4 bits.

    Args:
        packed: The result: `quantised_size` uint8.
        values: Whole blocks of `QUANTISED_BLOCK`, in 16 or 32 bits. One inf or NaN makes its whole block NaN.
        bits: 8 or 4.
        error: For error feedback, as many values again, quantised to 8 bits. They are added before rounding, and
            become `beta * error + (1 - beta) * lost`. Blocks of zeros, or with an inf or NaN, keep theirs.
        beta: See `error`.

    Raises:
        TypeError: A tensor has a dtype that it may not have.
        ValueError: A tensor has another size or device, is not contiguous or aligned, or has no memory.
    """
    size = values.numel()
    device = values.device
    code = _narrow_code("values", values)
    pointers = (
        _packed_address("packed", packed, quantised_size(size, bits), device),
        address_of("values", values, size, device),
        0 if error is None else _packed_address("error", error, quantised_size(size, 8), device),
    )
    if size == 0 or values.is_meta:
        return
    if (library := _library_for(values)) is not None:
        _native.call(library, "sw_quantise", values, QUANTISATION.pack(*pointers, size, bits, code, beta))
        return
    blocks = values.detach().view(-1, QUANTISED_BLOCK)
    for part in _windows(blocks):
        kept = None if error is None else error.data.view(len(blocks), -1)[part]
        packed.data.view(len(blocks), -1)[part] = _quantised(blocks[part].float(), bits, kept, beta)


def dequantise(
    out: Tensor,
    packed: Tensor,
    bits: int,
    *,
    exact: tuple[int, Tensor] | None = None,
    scale: float = 1.0,
    accumulate: bool = False,
    sumsq: Tensor | None = None,
) -> None:
    """`reduce` for quantised sources. With one source, it undoes `quantise`.

    Args:
        out: Whole blocks, in 16 or 32 bits.
        packed: One or more sources of `out`'s size, end to end. They are added in order, in float32.
        bits: What they were quantised to.
        exact: The number of a source that is not read, and the values to take in its place. The sum begins with them.
        scale: The factor on the sum.
        accumulate: Also add the old value of `out`.
        sumsq: One float64 element, which grows by the sum of squares of the values as stored in `out`.

    Raises:
        TypeError: A tensor has a dtype that it may not have.
        ValueError: A tensor has another size or device, is not contiguous or aligned, or has no memory.
    """
    size = out.numel()
    device = out.device
    row_bytes = quantised_size(size, bits)
    rows = max(packed.numel() // max(row_bytes, 1), 1)
    first_row, values = exact or (0, None)
    if not 0 <= first_row < rows and size:
        raise ValueError(f"exact stands for source {first_row}, but there are {rows}")
    codes = _narrow_code("out", out), 0 if values is None else _narrow_code("exact", values)
    pointers = (
        address_of("out", out, size, device),
        _packed_address("packed", packed, rows * row_bytes, device),
        0 if values is None else address_of("exact", values, size, device),
        0 if sumsq is None else address_of("sumsq", sumsq, 1, device, torch.float64),
    )
    if size == 0 or out.is_meta:
        return
    if (library := _library_for(out)) is not None:
        job = DEQUANTISATION.pack(*pointers, size, bits, *codes, rows, first_row, accumulate, scale)
        _native.call(library, "sw_dequantise", out, job, scratch=0 if sumsq is None else partials_for(out))
        return
    blocks = out.data.view(-1, QUANTISED_BLOCK)
    sources = packed.view(rows, len(blocks), -1)
    for part in _windows(blocks):
        if values is None:
            total = _decoded(sources[0, part], bits)
        else:
            total = values.detach().view_as(blocks)[part].to(torch.float32, copy=True)
        for row in range(rows):
            if row != first_row:
                total += _decoded(sources[row, part], bits)
        total *= scale
        blocks[part] = total.add_(blocks[part]) if accumulate else total
    if sumsq is not None:
        _fallback.sum_of_squares(out, sumsq)


def _library_for(tensor: Tensor) -> ctypes.CDLL | None:
    library = _native.library_for(tensor)
    return library if hasattr(library, "sw_quantise") else None  # A checkout may have an older build.


def _narrow_code(name: str, tensor: Tensor) -> int:
    if (code := code_of(name, tensor)) == FLOAT64:
        raise TypeError(f"{name} must be float32, bfloat16 or float16, not {tensor.dtype}")
    return code


def _packed_address(name: str, tensor: Tensor, size: int, device: torch.device) -> int:
    address = address_of(name, tensor, size, device, torch.uint8)
    if address % 4:
        raise ValueError(f"{name} must lie at an address that is a multiple of 4")
    return address


def _windows(blocks: Tensor) -> Iterator[slice]:
    """Ranges of blocks whose temporaries are small."""
    step = 1 << (12 if blocks.is_cpu else 16)
    return (slice(start, start + step) for start in range(0, len(blocks), step))


def _quantised(blocks: Tensor, bits: int, kept: Tensor | None, beta: float) -> Tensor:
    if kept is None:
        return _packed(*_rounded(blocks, bits), bits)
    has_values = (blocks != 0).any(1, keepdim=True)
    error = _decoded(kept, 8)
    blocks = torch.where(has_values, blocks + error, blocks)
    codes, step = _rounded(blocks, bits)
    rest = (1 - torch.tensor(beta, dtype=torch.float32, device="cpu")).item()
    error = error * beta + (blocks - codes * step) * rest
    kept.copy_(torch.where(has_values & step.isfinite(), _packed(*_rounded(error, 8), 8), kept))
    return _packed(codes, step, bits)


def _rounded(blocks: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The codes as floats, and a column of steps."""
    most = blocks.abs().amax(1, keepdim=True)
    step = most * (1 / 127 if bits == 8 else 1 / 7)
    is_tiny = most < _SMALLEST
    is_lost = ~most.isfinite()
    codes = (blocks * step.reciprocal()).round_().masked_fill_(is_tiny | is_lost, 0)
    return codes, step.masked_fill_(is_tiny, 0).masked_fill_(is_lost, torch.nan)


def _packed(codes: Tensor, step: Tensor, bits: int) -> Tensor:
    codes = codes.to(torch.int8)
    if bits == 4:
        codes = (codes[:, :_HALF] & 0xF) + codes[:, _HALF:] * 16
    return torch.cat([codes.view(torch.uint8), step.view(torch.uint8)], dim=1)


def _decoded(packed: Tensor, bits: int) -> Tensor:
    codes = packed[:, :-4].view(torch.int8)
    if bits == 4:
        codes = torch.cat([((codes & 0xF) ^ 8) - 8, codes >> 4], dim=1)
    return codes.float().mul_(packed[:, -4:].view(torch.float32))
