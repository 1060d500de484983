"""Copy bytes between memory, files and a CUDA device, on threads or on a side stream.

Hazard: the page cache. Mappings and buffered I/O go through it, and direct I/O goes round it. Linux writes dirty pages
out before direct I/O and drops them after a direct write, which is enough unless someone dirties a cached folio during
that write. So only folios that a copy covers entirely are written directly. Its ends, which neighbours may share, go
through the cache. Reads are direct throughout.
"""

from __future__ import annotations

import concurrent.futures
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _torch_private
from ._extents import FOLIO
from ._file import File
from ._pinned import CopyOrder
from ._stores import copies_of, extent_of, pinned_tensor, wait_for_copies
from ._system import PAGE, round_up
from ._transfer import StreamTransfer, ThreadTransfer, Transfer

_NOT_WORTH_A_THREAD = 1 << 18
_Job = Callable[[], object]


def aligned_bytes(nbytes: int, *, pinned: bool) -> Tensor:
    with _torch_private.bookkeeping():
        if pinned and nbytes:
            return pinned_tensor(nbytes, torch.uint8)
        padded = torch.empty(nbytes + PAGE, dtype=torch.uint8, device="cpu")
        start = -padded.data_ptr() % PAGE
        return padded[start : start + nbytes]


class Copier:
    def __init__(self, block_size: int, workers: int) -> None:
        self._block = round_up(block_size, PAGE)
        self._pool = concurrent.futures.ThreadPoolExecutor(workers, thread_name_prefix="shardwise-offload")
        self._scratch = threading.local()
        self._sides: dict[tuple[torch.device, bool], torch.cuda.Stream] = {}

    def start(
        self, target: Tensor, source: Tensor, *, padded: bool = False, after: torch.cuda.Event | None = None
    ) -> Transfer:
        """Start to copy flat bytes. `padded` lets a read fill the rest of the target's pages."""
        side = None
        if target.is_cuda or source.is_cuda:
            side = self._side((target if target.is_cuda else source).device, follows=after is not None)
            if after is not None:
                side.wait_event(after)
            if target.is_cuda != source.is_cuda and (copies := copies_of(source if target.is_cuda else target)):
                return self._start_on_stream(target, source, copies, side)
        wait_for_copies(target)
        wait_for_copies(source)
        jobs = self._plan(target, source, padded) if side is None else self._plan_cuda(target, source, side)
        futures = [self._pool.submit(_run, [job, target, source]) for job in jobs]
        return ThreadTransfer(functools.partial(_finish, futures))

    def close(self) -> None:
        self._pool.shutdown()

    def _start_on_stream(self, target: Tensor, source: Tensor, copies: CopyOrder, side: torch.cuda.Stream) -> Transfer:
        """Between a GPU and memory that keeps track of its copies, so that no thread has to wait."""
        current = torch.cuda.current_stream((target if target.is_cuda else source).device)
        side.wait_stream(current)
        copies.before_copy(side)
        done = _launch(target, source, side)
        copies.after_copy(side, done)
        return StreamTransfer(done, current, (target, source))

    def _plan(self, target: Tensor, source: Tensor, padded: bool) -> Sequence[_Job]:
        nbytes = target.numel()
        into = _position(target)
        out_of = _position(source)
        if into is not None and out_of is not None:
            return [functools.partial(self._relay, target, source, *piece) for piece in self._pieces(into[1], nbytes)]
        if into is not None:
            return [
                functools.partial(self._write, into[0], into[1] + start, source.data_ptr() + start, size, direct)
                for start, size, direct in self._pieces(into[1], nbytes)
            ]
        if out_of is not None:
            file, offset = out_of
            address = target.data_ptr()
            if padded:
                lead = offset % PAGE
                offset -= lead
                address -= lead
                nbytes = round_up(nbytes + lead, PAGE)
            return [
                functools.partial(self._read, file, offset + start, address + start, size)
                for start, size in _cut(offset, 0, nbytes, self._block)
            ]
        if nbytes < _NOT_WORTH_A_THREAD:
            ctypes.memmove(target.data_ptr(), source.data_ptr(), nbytes)
            return []
        return [
            functools.partial(ctypes.memmove, target.data_ptr() + start, source.data_ptr() + start, size)
            for start, size in _cut(0, 0, nbytes, max(self._block, 4 * FOLIO))
        ]

    def _plan_cuda(self, target: Tensor, source: Tensor, side: torch.cuda.Stream) -> Sequence[_Job]:
        """Hazard: memory reuse. The side stream waits for the current one, and jobs hold the tensors to the end."""
        for tensor in (target, source):
            if tensor.is_cuda:
                side.wait_stream(torch.cuda.current_stream(tensor.device))
        if all(tensor.is_cuda or tensor.is_pinned() for tensor in (target, source)):
            return [_launch(target, source, side).synchronize]
        into = _position(target)
        pieces = self._pieces(0 if into is None else into[1], target.numel())
        return [functools.partial(self._relay, target, source, *piece, side) for piece in pieces]

    def _side(self, device: torch.device, *, follows: bool = False) -> torch.cuda.Stream:
        """Copies that follow another stream's work have a stream of their own, so that they hold up no others."""
        if (device, follows) not in self._sides:
            self._sides[device, follows] = torch.cuda.Stream(device)
        return self._sides[device, follows]

    def _pieces(self, offset: int, nbytes: int) -> Iterator[tuple[int, int, bool]]:
        """(start, size, whether it may be direct) for a write at this offset of a file."""
        first = min(nbytes, -offset % FOLIO)
        last = max(first, nbytes - (offset + nbytes) % FOLIO)
        for low, high, direct in ((0, first, False), (first, last, True), (last, nbytes, False)):
            for start, size in _cut(offset, low, high, self._block):
                yield start, size, direct

    def _buffer(self, name: str, pinned: bool = False) -> Tensor:
        """One of this thread's own buffers."""
        buffers = vars(self._scratch)
        key = f"{name} {pinned}"
        if key not in buffers:
            buffers[key] = aligned_bytes(self._block + PAGE, pinned=pinned)
        buffer: Tensor = buffers[key]
        return buffer

    def _read(self, file: File, offset: int, address: int, nbytes: int) -> None:
        if not file.direct or not (offset % PAGE or address % PAGE or nbytes % PAGE):
            file.move(offset, address, nbytes, write=False, direct=True)
            return
        bounce = self._buffer("bounce").data_ptr()
        lead = offset % PAGE
        file.move(offset - lead, bounce, round_up(lead + nbytes, PAGE), write=False, direct=True)
        ctypes.memmove(address, bounce + lead, nbytes)

    def _write(self, file: File, offset: int, address: int, nbytes: int, direct: bool) -> None:
        if direct and file.direct and address % PAGE:
            address = ctypes.memmove(self._buffer("bounce").data_ptr(), address, nbytes)
        file.move(offset, address, nbytes, write=True, direct=direct)

    def _relay(self, target: Tensor, source: Tensor, start: int, nbytes: int, direct: bool, side: Any = None) -> None:
        """Copy one piece between two places that cannot reach each other."""
        for tensor in (target, source):
            if tensor.is_cuda:  # A new thread is on GPU 0, and would make a context there.
                torch.cuda.set_device(tensor.device)
        buffer = self._buffer("relay", pinned=target.is_cuda or source.is_cuda)[:nbytes]
        target = target[start : start + nbytes]
        source = source[start : start + nbytes]
        if source.is_cuda:
            _launch(buffer, source, side).synchronize()
        elif (out_of := _position(source)) is not None:
            self._read(*out_of, buffer.data_ptr(), nbytes)
        else:
            ctypes.memmove(buffer.data_ptr(), source.data_ptr(), nbytes)
        if target.is_cuda:
            _launch(target, buffer, side).synchronize()
        elif (into := _position(target)) is not None:
            self._write(*into, buffer.data_ptr(), nbytes, direct)
        else:
            ctypes.memmove(target.data_ptr(), buffer.data_ptr(), nbytes)


def _launch(target: Tensor, source: Tensor, side: torch.cuda.Stream) -> torch.cuda.Event:
    with torch.cuda.stream(side):
        target.copy_(source, non_blocking=True)
        done = torch.cuda.Event(blocking=True)
        side.record_event(done)
    return done


def _position(tensor: Tensor) -> tuple[File, int] | None:
    extent = extent_of(tensor)
    return None if extent is None else (extent.file, extent.offset + tensor.data_ptr() - extent.address)


def _cut(offset: int, start: int, stop: int, block: int) -> Iterator[tuple[int, int]]:
    """(start, size) of pieces of at most a block, which meet where `offset + start` is aligned."""
    while start < stop:
        size = min(stop - start, block - (offset + start) % PAGE)
        yield start, size
        start += size


def _run(held: list[Any]) -> None:
    """Jobs work on addresses, so they are queued with their tensors, and let go of them before they count as done."""
    try:
        held[0]()
    finally:
        held.clear()


def _finish(futures: Sequence[concurrent.futures.Future[None]]) -> None:
    concurrent.futures.wait(futures)  # All of them, so that nothing is still writing when an error is raised.
    for future in futures:
        future.result()
