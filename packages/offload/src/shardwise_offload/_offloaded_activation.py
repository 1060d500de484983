"""One activation's way to a store and back. Saved-tensor hooks and compiled graphs differ only in when they ask."""

from __future__ import annotations

import torch
from torch import Tensor

from ._mover import Mover
from ._stores import Store
from ._transfer import Transfer


class OffloadedActivation:
    """A flat tensor's values in a store, and their copy on the device once that is asked for. See `send`.

    No call makes the host wait for a copy between a GPU and a pinned store.

    Args:
        stored: A flat tensor of a store, which holds the values or will once `transfer` is done.
        mover: What copies them back.
        device: Where they go back to.
        transfer: The copy into `stored`, if it is in flight.
    """

    def __init__(self, stored: Tensor, mover: Mover, device: torch.device, transfer: Transfer | None = None) -> None:
        self.stored = stored
        self._mover = mover
        self._device = device
        self._transfer = transfer
        self._fetched: Tensor | None = None

    @classmethod
    def send(cls, source: Tensor, store: Store, mover: Mover) -> OffloadedActivation:
        """Start to copy a flat tensor into the store. The copy holds its memory until `wait_on_device`.

        Raises:
            OffloadError: The store has no room.
        """
        stored = store.borrow(source.numel(), source.dtype)
        return cls(stored, mover, source.device, mover.copy(stored, source))

    @property
    def is_off_device(self) -> bool:
        """Whether it holds no device memory, neither its source's nor that of a copy."""
        return self._transfer is None and self._fetched is None

    def wait_on_device(self) -> None:
        """Order the current stream's later work after the copy that is in flight, in either direction."""
        transfer = self._transfer
        self._transfer = None
        if transfer is not None:
            transfer.wait_on_device()

    def prefetch(self) -> None:
        """Start the copy back to the device, unless it has been started."""
        if self._fetched is None:
            self.wait_on_device()
            self._fetched = torch.empty(self.stored.numel(), dtype=self.stored.dtype, device=self._device)
            self._transfer = self._mover.copy(self._fetched, self.stored)

    def fetch(self, *, keep: bool = False) -> Tensor:
        """Get the values back.

        Args:
            keep: Hold on to the result for another reader. Otherwise the next call copies from the store again.

        Returns:
            A flat tensor on the device, which the current stream may read.
        """
        self.prefetch()
        self.wait_on_device()
        fetched = self._fetched
        assert fetched is not None
        if fetched.is_cuda:  # Another stream may have prefetched it, and would reuse its memory too early.
            fetched.record_stream(torch.cuda.current_stream(fetched.device))
        if not keep:
            self._fetched = None
        return fetched
