"""Asynchronous copies between the device and the stores."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator
from typing import Literal

import torch
from torch import Tensor

from . import _torch_private
from ._copier import Copier, aligned_bytes
from ._stores import evict, place_of
from ._transfer import Transfer
from ._walk import Slot, Walk, Window

_MOST_THREADS = 64
_PIPELINE_DEPTH = 3  # One window is read, one computes and one is written.


class Mover:
    """Moves flat tensors between a device, host memory and files. Use it from one thread at a time.

    Args:
        device: A CPU or CUDA device.
        block_size: Bytes in one read or write of a file.
        queue_depth: With `threads`, how many of those are in flight: their product, and at most 64.
        threads: See `queue_depth`.
        buffer_count: The most windows that a walk stages at a time. It never needs more than three.
        pin_memory: Pin the staging memory of tensors that come from a GPU.
        pipeline_read: Read the next window while one computes.
        pipeline_write: Write the last window while one computes.
        deferred: Be a twin of CUDA, for tests on a CPU. A tensor that is in no store then stands for the device, and
            a copy lands only at its wait, with NaN in the target until then.

    Raises:
        ValueError: A size or count is below 1, or the device is of another kind.
    """

    def __init__(
        self,
        device: torch.device | str,
        *,
        block_size: int = 1 << 22,
        queue_depth: int = 8,
        threads: int = 1,
        buffer_count: int = 3,
        pin_memory: bool = False,
        pipeline_read: bool = True,
        pipeline_write: bool = True,
        deferred: bool = False,
    ) -> None:
        counts = {
            "block_size": block_size,
            "queue_depth": queue_depth,
            "threads": threads,
            "buffer_count": buffer_count,
        }
        for name, value in counts.items():
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} is {value!r}, but must be a whole number of at least 1.")
        self.device = torch.device(device)
        if self.device.type not in ("cpu", "cuda"):
            raise ValueError(f"Offload works with CPU and CUDA devices, not with {self.device}.")
        self._block_size = block_size
        self._workers = min(threads * queue_depth, _MOST_THREADS)
        self._depth = min(buffer_count, _PIPELINE_DEPTH)
        self._pinned = pin_memory and self.device.type == "cuda"
        self._pipeline_read = pipeline_read
        self._pipeline_write = pipeline_write
        self._deferred = deferred
        self._copier: Copier | None = None
        self._process = os.getpid()
        self._slots: list[Slot] = []

    def copy(self, target: Tensor, source: Tensor, *, after: torch.cuda.Event | None = None) -> Transfer:
        """Start a copy between any two places.

        Args:
            target: A flat, contiguous tensor.
            source: Another, of the same dtype and length.
            after: For a copy to or from a GPU, work on another stream that it follows. No other stream waits for that.

        Returns:
            The copy. Wait for it before changing the source or reading the target.

        Raises:
            ValueError: The tensors are not flat, differ or overlap.
        """
        with _torch_private.bookkeeping():
            _check_flat(target)
            _check_flat(source)
            if target.dtype != source.dtype or target.numel() != source.numel():
                raise ValueError(
                    f"Cannot copy {source.numel()} of {source.dtype} into {target.numel()} of {target.dtype}. "
                    "Give both the same dtype and length."
                )
            distance = abs(target.data_ptr() - source.data_ptr())
            if distance == 0 or target.numel() == 0:
                return Transfer()
            if distance < target.nbytes:
                raise ValueError("The target and the source of a copy overlap. Clone the source first.")
        return self._start(target, source, after=after)

    def walk(self, windows: Iterable[Window], on: Literal["host", "device"]) -> None:
        """Compute each window in turn on the host or the device, and return when all updates are written.

        A tensor that is already there is passed as it is. The iterable is advanced before the last window has
        computed. A window that overlaps an earlier one's updates waits for them. A tensor on a GPU counts as written
        once the current stream has waited for it.

        Args:
            windows: The work, in order.
            on: Where it computes.

        Raises:
            ValueError: A tensor is not flat, or `on` is neither place.
            OffloadError: A file cannot be read or written.
        """
        if on not in ("host", "device"):
            raise ValueError(f"on is {on!r}, but must be 'host' or 'device'.")
        on_cuda = on == "device" and self.device.type == "cuda"
        if on_cuda:  # Torch's allocator reuses this memory, and the model has it between walks.
            allocate = functools.partial(torch.empty, dtype=torch.uint8, device=self.device)
            slots = [Slot(allocate, allocate) for _ in range(self._depth)]
        else:  # Taken out, in case a window walks too.
            pageable = functools.partial(aligned_bytes, pinned=False)
            pinned = functools.partial(aligned_bytes, pinned=self._pinned)
            slots = self._slots or [Slot(pageable, pinned) for _ in range(self._depth)]
            self._slots = []

        def is_staged(tensor: Tensor) -> bool:
            place = place_of(tensor)
            if self._deferred and self.device.type == "cpu":
                return place != ("cpu" if on == "host" else None)
            return place == "nvme" or tensor.is_cuda != on_cuda

        walk = Walk(self._start, is_staged, slots, self._pipeline_read, self._pipeline_write, on_cuda=on_cuda)
        walk.run(_checked(windows))
        if not on_cuda:
            self._slots = slots

    def close(self) -> None:
        """End the threads, once their work is done, and free the staging memory. A later call starts them again."""
        copier = self._copier
        self._copier = None
        self._slots = []
        if copier is not None and self._process == os.getpid():
            copier.close()

    def _start(
        self, target: Tensor, source: Tensor, *, padded: bool = False, after: torch.cuda.Event | None = None
    ) -> Transfer:
        with _torch_private.bookkeeping():
            target = _bytes(target)
            source = _bytes(source)
            if self._deferred:
                return self._defer(target, source, padded)
            return self._started_copier().start(target, source, padded=padded, after=after)

    def _started_copier(self) -> Copier:
        if self._copier is None or self._process != os.getpid():  # Threads do not survive a fork.
            self._copier = Copier(self._block_size, self._workers)
            self._process = os.getpid()
        return self._copier

    def _defer(self, target: Tensor, source: Tensor, padded: bool) -> Transfer:
        """The least convenient timing that a side stream could have."""
        launched = source.clone()
        target.fill_(0xFF)

        def finish() -> None:
            with _torch_private.bookkeeping():
                if not torch.equal(source, launched) or int(target.min()) != 0xFF:
                    raise RuntimeError("A buffer changed while a transfer was using it: a wait is missing.")
                self._started_copier().start(target, source, padded=padded).wait()
                evict(target)
                evict(source)

        return Transfer(finish)


def _bytes(tensor: Tensor) -> Tensor:
    data = _torch_private.get_data(tensor)  # A copy on the side does not count as an edit.
    return data.as_strided((data.numel(),), (1,)).view(torch.uint8)  # A single element may have any stride.


def _checked(windows: Iterable[Window]) -> Iterator[Window]:
    for window in windows:
        for tensor in (*window.reads, *window.updates):
            _check_flat(tensor)
        yield window


def _check_flat(tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.dim() != 1 or not tensor.is_contiguous():
        raise ValueError(
            f"Only flat contiguous tensors can be moved, and one has shape {tuple(tensor.shape)}. Use view(-1)."
        )
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(f"Offload works with CPU and CUDA tensors, not with one on {tensor.device}.")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("A lazily conjugated or negated tensor cannot be moved. Use resolve_conj() or resolve_neg().")
    end = (int(tensor.storage_offset()) + tensor.numel()) * tensor.element_size()
    if tensor.numel() and end > _torch_private.storage(tensor).nbytes():
        raise ValueError("A tensor's storage has been freed or shrunk. Give it its memory back before moving it.")
