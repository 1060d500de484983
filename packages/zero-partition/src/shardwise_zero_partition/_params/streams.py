"""Models that compute on streams of their own.

A pass has one *home* stream: the one that was current when it began. All our own work is queued there, whichever
stream the hook that asks for it runs on. So buffers, gathers and reductions need to know of no other.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_STAY = contextlib.nullcontext()


def current_stream(device: torch.device) -> torch.Stream | None:
    """None on a device that has no streams."""
    return torch.accelerator.current_stream(device.index) if device.type == "cuda" else None


def switch_to(home: torch.Stream | None, *, in_order: bool) -> contextlib.AbstractContextManager[None]:
    """Queue work on `home`. With `in_order`, it follows the current stream's work so far, and precedes the rest."""
    if home is None:
        return _STAY
    current = torch.accelerator.current_stream(home.device_index)
    return _STAY if current == home else _switched(current, home, in_order)


@contextlib.contextmanager
def _switched(current: torch.Stream, home: torch.Stream, in_order: bool) -> Iterator[None]:
    if in_order:
        home.wait_stream(current)
    torch.accelerator.set_stream(home)
    try:
        yield
    finally:
        torch.accelerator.set_stream(current)
        if in_order:
            current.wait_stream(home)


class Readers:
    """The streams that read one block's gathered buffers."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: Sequence[Tensor] = ()
        self._filled: torch.Event | None = None
        self._admitted: list[torch.Stream] = []
        self._known: list[torch.Stream] = []  # They had to be admitted before, and may read where no hook sees it.

    def open(self, buffers: Sequence[Tensor]) -> None:
        """The buffers belong to the current stream, and are filled by its work so far."""
        if (stream := current_stream(self._device)) is not None:
            self._buffers = buffers
            self._filled = stream.record_event()
            self._admitted = [stream]
            for known in self._known:
                self._admit(known)

    def close(self) -> None:
        self._buffers = ()
        self._filled = None

    def admit_current_stream(self) -> None:
        """Call it before the buffers are read."""
        if self._filled is not None:
            self._admit(torch.accelerator.current_stream(self._device.index))

    def _admit(self, stream: torch.Stream) -> None:
        """It then waits until the buffers are filled, and their memory is not reused before it is done with them."""
        if stream in self._admitted or self._filled is None:
            return
        stream.wait_event(self._filled)
        for buffer in self._buffers:
            buffer.record_stream(stream)
        self._admitted.append(stream)
        if stream not in self._known:
            self._known.append(stream)
