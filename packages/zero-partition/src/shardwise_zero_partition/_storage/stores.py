"""Where state is kept when that is not the device. This package only says what it needs of such a place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

Allocate = Callable[[int, torch.dtype], Tensor]
Staged = Callable[[Tensor], Tensor]


class Transfer(Protocol):
    """A copy to or from a store that may still be under way."""

    def wait(self) -> None:
        """Order the device's later work, and later copies, after this copy. The host may run ahead of it."""


class Job(NamedTuple):
    """Work on flat tensors. `run` gets a function that gives, for each of them, the tensor to work on in its place."""

    reads: Sequence[Tensor]
    updates: Sequence[Tensor]
    run: Callable[[Staged], None]


class Stores:
    """As it stands, everything stays on the device. A subclass offloads tensors to where the host can address them."""

    offloads_weights = False
    window = 1 << 22  # The elements of a unit that one job of an element-wise update works on.

    def for_construction(self) -> Stores:
        """The same places for weights, with no room taken yet."""
        return self

    def for_weights(self, numel: int) -> Allocate | None:
        """What allocates this rank's shard of the next stage 3 unit. None keeps it on the device."""
        return None

    def for_state(self, numel: int, total: int) -> Allocate | None:
        """The same for the next unit's masters, optimizer state and reduced gradient.

        Args:
            numel: The unit's elements, or 0 if it is frozen.
            total: The sum of that over all units.
        """
        return None

    def for_host_update(self) -> Allocate | None:
        """What takes the place of `for_state`'s answer for state that never travels, if anything does."""
        return None

    def is_away(self, tensor: Tensor) -> bool:
        """Whether the tensor is offloaded."""
        return False

    def copy(self, target: Tensor, source: Tensor) -> Transfer:
        """Start a copy of which one side is offloaded."""
        raise NotImplementedError

    def copy_after(self, target: Tensor, source: Tensor, event: torch.cuda.Event) -> Transfer | None:
        """Start a copy that follows this event, with no wait of the current stream. None if that cannot be done."""
        return None

    def watch(self, transfer: Transfer) -> Callable[[], object]:
        """A function that blocks any thread until the host may read what this copy has brought."""
        transfer.wait()
        return lambda: None

    def wait_for_copies(self, *tensors: Tensor | None) -> None:
        """Make the host wait, before it reads or changes offloaded tensors whose copies only the device waited for."""

    def evict(self, *tensors: Tensor | None) -> None:
        """These were read or written directly, and need not stay in memory."""

    def walk(self, jobs: Iterable[Job], on_host: bool) -> None:
        """Run the jobs in order, on the host or on the device."""
        for job in jobs:
            job.run(in_place)


def in_place(tensor: Tensor) -> Tensor:
    """The `Staged` of a job whose tensors need not travel."""
    return tensor
