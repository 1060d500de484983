"""Where offloaded tensors live: host memory, or a file."""

from __future__ import annotations

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from . import _torch_private
from ._errors import OffloadError
from ._extents import Extent, Extents
from ._file import File
from ._host_memory import host_memory
from ._pinned import CopyOrder, PinnedPages, PinnedPool
from ._system import Memory

Place = Literal["cpu", "nvme"]


class _Label(NamedTuple):
    """Kept on the storage object, which all views share and torch keeps for as long as the memory."""

    place: Place | None  # None for a mover's staging memory.
    address: int
    extent: Extent | None
    copies: CopyOrder | None  # Of pinned memory.


class Store(ABC):
    """A source of ordinary CPU tensors."""

    name: str

    @abstractmethod
    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Take room, which is given back when the tensor's last view dies.

        Args:
            numel: The tensor's length.
            dtype: Its dtype.

        Returns:
            A flat CPU tensor of zeros.

        Raises:
            OffloadError: There is no room.
        """

    def borrow(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Like `allocate`, but with any values, for `Mover.copy` to fill. The store may keep the room for the next."""
        return self.allocate(numel, dtype)

    @abstractmethod
    def reserve(self, nbytes: int) -> None:
        """Make sure of room for later allocations.

        Args:
            nbytes: How much.

        Raises:
            OffloadError: There is not so much.
        """


class HostStore(Store):
    """Host memory.

    Args:
        pin_memory: Lock the pages, so that copies to and from a GPU let the host go on. It needs CUDA to be available.
    """

    name = "cpu"

    def __init__(self, *, pin_memory: bool = False) -> None:
        self._pin_memory = pin_memory
        self._pool = PinnedPool()

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        return self._allocate(numel, dtype, None)

    def borrow(self, numel: int, dtype: torch.dtype) -> Tensor:
        return self._allocate(numel, dtype, self._pool) if self._pins() else self.allocate(numel, dtype)

    def __reduce__(self) -> tuple[Callable[[], HostStore], tuple[()]]:
        return functools.partial(type(self), pin_memory=self._pin_memory), ()  # A copy has no idle pages.

    def _pins(self) -> bool:
        return self._pin_memory and torch.cuda.is_available()

    def _allocate(self, numel: int, dtype: torch.dtype, pool: PinnedPool | None) -> Tensor:
        _check_size("numel", numel)
        pinned = numel > 0 and self._pins()
        try:
            with _torch_private.bookkeeping():
                if pinned:
                    return pinned_tensor(numel, dtype, "cpu", pool)
                return _labelled(torch.zeros(numel, dtype=dtype, device="cpu"), "cpu")
        except (RuntimeError, OSError, OverflowError) as error:
            cure = "Offload to disk instead, or turn pin_memory off." if pinned else "Offload to disk instead."
            raise OffloadError(f"Cannot allocate {numel * dtype.itemsize:,} bytes of host memory. {cure}") from error

    def reserve(self, nbytes: int) -> None:
        """Memory cannot be set aside without being used, so this only checks that the system has enough."""
        _check_size("nbytes", nbytes)
        available = host_memory().available_with_swap
        if nbytes > available:
            raise OffloadError(
                f"Cannot reserve {nbytes:,} bytes of host memory: only {available:,} are available. "
                "Offload to disk instead, or offload less."
            )


class FileStore(Store):
    """A nameless file. Each tensor is a shared mapping of a range of it. Reservations add up.

    Args:
        folder: Where the file is made.

    Raises:
        OffloadError: The folder cannot be used, or the system is not Linux.
    """

    name = "nvme"

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not hasattr(os, "posix_fallocate"):
            raise OffloadError("Offload to disk needs Linux. Offload to host memory instead.")
        self._extents = Extents(File(os.fspath(folder) or os.curdir))

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        _check_size("numel", numel)
        with _torch_private.bookkeeping():
            if numel == 0:
                return _labelled(torch.empty(0, dtype=dtype, device="cpu"), "nvme")
            extent = self._extents.take(numel * dtype.itemsize)
            memory = Memory.from_address(extent.address)
            memory.owner = extent
            return _labelled(torch.frombuffer(memory, dtype=dtype, count=numel), "nvme", extent)

    def reserve(self, nbytes: int) -> None:
        _check_size("nbytes", nbytes)
        self._extents.reserve(nbytes)


def place_of(tensor: Tensor) -> Place | None:
    """The kind of store that the memory of this tensor or view came from: "cpu", "nvme", or None for none."""
    label = _label(tensor)
    return None if label is None else label.place


def evict(tensor: Tensor) -> None:
    """Drop the pages of a file tensor's whole allocation from resident memory. Its values stay."""
    if (extent := extent_of(tensor)) is not None:
        extent.mapping.drop_pages(extent.offset, extent.nbytes)


def wait_for_copies(tensor: Tensor) -> None:
    """Block the host until no GPU copies to or from this tensor's allocation. See `Transfer.wait_on_device`."""
    if (copies := copies_of(tensor)) is not None:
        copies.wait()


def pinned_tensor(numel: int, dtype: torch.dtype, place: Place | None = None, pool: PinnedPool | None = None) -> Tensor:
    """Flat and not empty. Zeros, unless they come from a pool."""
    if pool is None:
        pages = PinnedPages(numel * dtype.itemsize)
        memory = pages.memory()
    else:
        pages, memory = pool.take(numel * dtype.itemsize)
    return _labelled(torch.frombuffer(memory, dtype=dtype, count=numel), place, copies=pages.copies)


def copies_of(tensor: Tensor) -> CopyOrder | None:
    """None unless the memory was pinned here."""
    label = _label(tensor) if torch.cuda.is_initialized() else None
    return None if label is None else label.copies


def extent_of(tensor: Tensor) -> Extent | None:
    label = _label(tensor)
    return None if label is None else label.extent


def _labelled(
    tensor: Tensor, place: Place | None, extent: Extent | None = None, copies: CopyOrder | None = None
) -> Tensor:
    storage = tensor.untyped_storage()
    vars(storage)["_shardwise_label"] = _Label(place, storage.data_ptr(), extent, copies)
    return tensor


def _label(tensor: Tensor) -> _Label | None:
    if not _torch_private.has_storage(tensor):
        return None
    storage = _torch_private.storage(tensor)
    label: _Label | None = getattr(storage, "_shardwise_label", None)
    # `share_memory_` and `resize_` put other memory behind the same storage.
    return label if label is not None and label.address == storage.data_ptr() else None


def _check_size(name: str, value: int) -> None:
    if value < 0:
        raise ValueError(f"{name} is {value}, but must be at least 0.")
