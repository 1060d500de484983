"""The public kernels: check the arguments, then run natively or on the fallback.

Native code trusts its pointers, so everything that could corrupt memory is refused here, on both paths alike.
"""

import struct
from collections.abc import Iterable, Sequence
from types import MappingProxyType

import torch
from torch import Tensor

from shardwise_kernels import _fallback, _native
from shardwise_kernels._arguments import FLOAT32, FLOAT64, address_of, code_of, partials_for
from shardwise_kernels._formats import BLOCK, packed_size, seed_of
from shardwise_kernels._library import FACTORS, MIN_TILE, ROW, SEED, UPDATE
from shardwise_kernels._rows import (
    AdamRow,
    Factors,
    Job,
    LambRow,
    Row,
    Rule,
    check_rows,
    factors_of,
    rule_of,
    state_names,
)

# The MasterForm and StateForm of csrc/common/abi.h.
_NO_MASTER, _FLOAT32_MASTER, _SPLITTABLE_MASTER, _REMAINDER = range(4)
_STATE_FORMS = MappingProxyType({torch.float32: 0, torch.bfloat16: 1, torch.uint8: 2})
_LINE = len(Factors._fields) + 1  # Of `pack_factors`, with the seed.


def reduce(
    out: Tensor,
    sources: Sequence[Tensor],
    *,
    scale: float = 1.0,
    accumulate: bool = False,
    sumsq: Tensor | None = None,
) -> None:
    """Set `out` to `scale * sum(sources)`, rounding to its dtype once.

    Args:
        out: It may be one of the sources, but must not overlap one in part.
        sources: Tensors of one dtype and `out`'s size. They are added in order, in float32, or in float64 if either
            side has it.
        scale: The factor on the sum.
        accumulate: Also add the old value of `out`.
        sumsq: One float64 element, which grows by the sum of squares of the values as stored in `out`.

    Raises:
        TypeError: A tensor has a dtype that it may not have.
        ValueError: A tensor has another size or device, is not contiguous, or has no memory.
    """
    size = out.numel()
    device = out.device
    out_code = code_of("out", out)
    out_address = address_of("out", out, size, device)
    out_end = out_address + out.nbytes
    source_code, source_dtype = (code_of("sources", sources[0]), sources[0].dtype) if sources else (out_code, out.dtype)
    source_bytes = size * source_dtype.itemsize
    addresses = []
    for source in sources:
        address = address_of("each source", source, size, device, source_dtype)
        overlaps = address < out_end and out_address < address + source_bytes
        if overlaps and (address != out_address or source_code != out_code) and not out.is_meta:
            raise ValueError("out may be one of the sources, but must not overlap one in part")
        addresses.append(address)
    sumsq_address = None if sumsq is None else address_of("sumsq", sumsq, 1, device, torch.float64)
    if size == 0:
        return
    library = _native.library_for(out)
    count = len(addresses)
    if library is None or FLOAT64 in (out_code, source_code) or (count > _native.MAX_CUDA_SOURCES and out.is_cuda):
        _fallback.reduce(out, sources, scale=scale, accumulate=accumulate, sumsq=sumsq)
        return
    table = struct.pack(f"{count}P", *addresses)
    arguments = (out_address, out_code, table, count, source_code, size, scale, accumulate, sumsq_address)
    _native.call(library, "sw_reduce", out, *arguments, scratch=0 if sumsq is None else partials_for(out))


def sum_of_squares(values: Tensor, out: Tensor) -> None:
    """Add the sum of squares of `values` to `out`.

    Args:
        values: A floating-point tensor.
        out: One float64 element on the same device.

    Raises:
        TypeError: A tensor has a dtype that it may not have.
        ValueError: A tensor has another size or device, is not contiguous, or has no memory.
    """
    size = values.numel()
    device = values.device
    code = code_of("values", values)
    address = address_of("values", values, size, device)
    out_address = address_of("out", out, 1, device, torch.float64)
    if size == 0:
        return
    library = _native.library_for(values)
    if library is None or code == FLOAT64:
        _fallback.sum_of_squares(values, out)
    else:
        _native.call(
            library, "sw_sum_of_squares", values, address, code, size, out_address, scratch=partials_for(values)
        )


def update(
    weights: Tensor,
    grad: Tensor,
    state: Sequence[Tensor],
    rows: Sequence[Row],
    *,
    master: Tensor | None = None,
    grad_scale: float = 1.0,
    norms: Tensor | None = None,
    factors: Tensor | None = None,
    keys: Sequence[int] | None = None,
    splittable: bool = False,
    origins: Sequence[Tensor] | None = None,
) -> None:
    """Apply the optimizer that the type of `rows` names, in place. All buffers have the same length.

    Args:
        weights: The flat weights.
        grad: Their gradient, which is only read.
        state: The buffers that the row type lists. They are float32, or float64 for float64 weights. With `keys` they
            may be bfloat16, or the uint8 of `pack_state`, for which rows start at multiples of `BLOCK`.
        rows: Disjoint ranges of the buffers, each with its step and hyperparameters. All are of one type.
        master: The float32 copy of 16-bit weights, or for bfloat16 the int16 of `split_master`. It only refines them:
            the rule of `refresh_master` is applied before the update. With `keys` it may be left out.
        grad_scale: The factor on the gradient.
        norms: For LAMB, what `lamb_moments` found.
        factors: From `pack_factors`. It replaces `grad_scale` and all of each row but its range. It lies on the device
            and is read when the kernel runs, so a CUDA graph follows its edits.
        keys: A number for each row, which allows stochastic rounding. The noise of an element depends only on its
            row's step, and on the sum of its index and that key.
        splittable: Leave in a float32 master of bfloat16 weights just what a remainder would have held.
        origins: The old values of `weights`, each of `state` and any `master`, in this order, which are only read.
            Those buffers are then overwritten whole, also between the rows. On the CPU that takes no further pass.

    Raises:
        TypeError: A tensor has a dtype that it may not have, or the rows are of several types.
        ValueError: A buffer is missing or does not match `weights`, or a row is out of bounds or overlaps another.
    """
    seeds = _seeds(rows, keys)
    job = Job(rule_of(rows), weights, grad, state, rows, master, grad_scale, norms, factors, seeds, splittable)
    _run(job, origins)


def lamb_moments(
    weights: Tensor,
    grad: Tensor,
    state: Sequence[Tensor],
    rows: Sequence[LambRow],
    *,
    master: Tensor | None = None,
    grad_scale: float = 1.0,
    norms: Tensor,
    keys: Sequence[int] | None = None,
) -> None:
    """LAMB's first pass: update the moments, and add each row's sums of squares to `norms`.

    The other arguments are those of `update`.

    Args:
        norms: A float64 pair for each row: the sums of squares of the weights and of their direction. Where a tensor
            is sharded, add them up over the ranks before `update`.

    Raises:
        TypeError: The rows are not `LambRow`, or as in `update`.
        ValueError: As in `update`.
    """
    if rows and rule_of(rows) is not Rule.LAMB:
        raise TypeError(f"lamb_moments needs LambRow, not {type(rows[0]).__name__}")
    _run(Job(Rule.LAMB_MOMENTS, weights, grad, state, rows, master, grad_scale, norms, None, _seeds(rows, keys)))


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
    """`update` for Adam and AdamW, with the state by name."""
    update(weights, grad, (exp_avg, exp_avg_sq), rows, master=master, grad_scale=grad_scale)


def pack_factors(rows: Sequence[Row], grad_scale: float = 1.0, keys: Sequence[int] | None = None) -> Tensor:
    """The numbers that `update` takes from these rows, for its argument `factors`.

    Args:
        rows: As in `update`.
        grad_scale: The factor on the gradient.
        keys: As in `update`.

    Returns:
        A float32 CPU tensor with one line for each row.

    Raises:
        ValueError: A row's betas are not in [0, 1).
    """
    lines = zip(factors_of(rows, grad_scale, _pack), _seeds(rows, keys) or [0] * len(rows), strict=True)
    packed = bytearray().join([line + SEED.pack(seed) for line, seed in lines])
    values = torch.frombuffer(packed, dtype=torch.float32) if rows else torch.empty(0, device="cpu").float()
    return values.view(-1, _LINE)


def _pack(factors: Factors) -> bytes:
    return FACTORS.pack(*factors)


def _seeds(rows: Sequence[Row], keys: Sequence[int] | None) -> list[int] | None:
    if keys is None:
        return None
    if len(keys) != len(rows):
        raise ValueError(f"there are {len(rows)} row(s), but {len(keys)} key(s)")
    return [seed_of(key, row.step) for key, row in zip(keys, rows, strict=True)]


def _run(job: Job, origins: Sequence[Tensor] | None = None) -> None:
    rule, weights, grad, _, rows, master, grad_scale, norms, factors, seeds, _ = job
    size = weights.numel()
    device = weights.device
    count = len(rows)
    weight_code = code_of("weights", weights)
    grad_code = code_of("grad", grad)
    if rule in (Rule.LAMB_MOMENTS, Rule.LAMB) and norms is None:
        raise ValueError("LAMB needs norms; run lamb_moments first")
    precise = torch.float64 if weight_code == FLOAT64 else torch.float32
    master_form = _master_form(job)
    master_dtype = torch.int16 if master_form == _REMAINDER else precise
    state_dtype = _state_dtype(job, precise)
    state_size = packed_size(size) if state_dtype is torch.uint8 else size
    states = [address_of(name, tensor, state_size, device, state_dtype) for name, tensor in _named(job.state, rows)]
    pointers = (
        address_of("weights", weights, size, device),
        address_of("grad", grad, size, device),
        *[*states, 0, 0][:2],
        0 if master is None else address_of("master", master, size, device, master_dtype),
        0 if norms is None else address_of("norms", norms, 2 * count, device, torch.float64),
        0 if factors is None else address_of("factors", factors, count * _LINE, device, torch.float32),
    )
    check_rows(rows, size)
    if state_dtype is torch.uint8:
        _check_blocks(rows, states)
    library = _native.library_for(weights)
    if FLOAT64 in (weight_code, grad_code) or (master is not None and weight_code == FLOAT32):
        library = None
    sources = None
    if origins is not None:
        targets = [weights, *job.state, *([] if master is None else [master])]
        sources = _origin_addresses(targets, origins)
        if not hasattr(library, "sw_update_from") or len(states) != len(job.state):
            sources = None
            for target, origin in zip(targets, origins, strict=True):
                target.data.view(-1).copy_(origin.data.view(-1))
    if library is None:
        _fallback.update(job)
    else:
        packed = zip(rows, factors_of(rows, grad_scale, _pack), seeds or [0] * count, strict=True)
        table = b"".join([ROW.pack(row.start, row.stop, line, seed) for row, line, seed in packed])
        forms = (rule, weight_code, grad_code, master_form, _STATE_FORMS[state_dtype])
        # Each row may begin and end within a tile.
        scratch = 2 * (size // MIN_TILE + 2 * count) if rule is Rule.LAMB_MOMENTS else 0
        arguments = (UPDATE.pack(*forms, *pointers), table, count)
        if sources is None:
            _native.call(library, "sw_update", weights, *arguments, scratch=scratch)
        else:
            *first, last = sources if master is not None else [*sources, 0]
            places = struct.pack("4P", *[*first, 0, 0][:3], last)
            _native.call(library, "sw_update_from", weights, *arguments, places, size)


def _origin_addresses(targets: Sequence[Tensor], origins: Sequence[Tensor]) -> list[int]:
    if len(origins) != len(targets):
        raise ValueError(f"the weights, state and master are {len(targets)} tensor(s), but origins has {len(origins)}")
    addresses = []
    for target, origin in zip(targets, origins, strict=True):
        address = address_of("each origin", origin, target.numel(), target.device, target.dtype)
        if not target.is_meta and any(-origin.nbytes < address - each.data_ptr() < each.nbytes for each in targets):
            raise ValueError("an origin must not overlap a buffer that is written")
        addresses.append(address)
    return addresses


def _master_form(job: Job) -> int:
    dtype = job.weights.dtype
    if job.splittable and (dtype is not torch.bfloat16 or job.master is None):
        raise ValueError("only the master of bfloat16 weights can be splittable")
    if job.master is None:
        if dtype.itemsize < 4 and job.seeds is None:
            raise ValueError(f"{dtype} weights need a float32 master; pass master=weights.float() and keep it")
        return _NO_MASTER
    if dtype is torch.bfloat16 and job.master.dtype is torch.int16:
        return _REMAINDER
    return _SPLITTABLE_MASTER if job.splittable else _FLOAT32_MASTER


def _state_dtype(job: Job, precise: torch.dtype) -> torch.dtype:
    """The one that all state must have."""
    may_be_narrow = job.seeds is not None and job.state and precise is torch.float32
    return job.state[0].dtype if may_be_narrow and job.state[0].dtype in _STATE_FORMS else precise


def _check_blocks(rows: Sequence[Row], addresses: Sequence[int]) -> None:
    if any(address % 4 for address in addresses):
        raise ValueError("8-bit state must lie at an address that is a multiple of 4")
    for row in rows:
        if row.start % BLOCK and row.start < row.stop:
            raise ValueError(f"with 8-bit state rows start at multiples of {BLOCK}, but one starts at {row.start}")


def _named(state: Sequence[Tensor], rows: Sequence[Row]) -> Iterable[tuple[str, Tensor]]:
    names = state_names(rows, bool(state))
    if rows and len(state) != len(names):
        raise ValueError(f"the state of these rows is [{', '.join(names)}], but {len(state)} tensor(s) were given")
    return zip(names, state, strict=False)


def refresh_master(master: Tensor, weights: Tensor) -> None:
    """Where `master` no longer rounds to `weights`, because they were edited in place, set it to the weight.

    Args:
        master: The float32 copy of the weights, or float64 for float64 weights.
        weights: They are only read.

    Raises:
        TypeError: A tensor has a dtype that it may not have.
        ValueError: A tensor has another size or device, is not contiguous, or has no memory.
    """
    size = weights.numel()
    device = weights.device
    code = code_of("weights", weights)
    address = address_of("weights", weights, size, device)
    master_address = address_of("master", master, size, device, torch.float64 if code == FLOAT64 else torch.float32)
    if size == 0:
        return
    library = _native.library_for(weights)
    if library is None or code == FLOAT64:
        _fallback.refresh_master(master, weights)
    else:
        _native.call(library, "sw_refresh_master", weights, master_address, address, code, size)
