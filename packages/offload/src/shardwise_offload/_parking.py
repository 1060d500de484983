"""Park tensors in a store for a while, and bring them back to where they came from.

The way back is noted on the parked storage. So it holds for every view, keeps no tensor alive, and is right after a
move that failed halfway.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import _torch_private
from ._mover import Mover
from ._relocate import by_storage, move_storage, start_each
from ._stores import HostStore, Store, place_of
from ._transfer import Transfer

Allocate = Callable[[int, torch.dtype, torch.device], Tensor]
_ORIGIN = "_shardwise_origin"


class _Origin(NamedTuple):
    device: torch.device
    in_host_store: bool
    is_pinned: bool


def park(tensors: Iterable[Tensor], store: Store, mover: Mover, *, non_blocking: bool = False) -> Transfer:
    """Move the memory behind tensors into a store until `unpark`. The tensor objects stay, and can be read there.

    What is in that kind of store already, or in a file, stays where it is.

    Args:
        tensors: Every view that is in use of the storages to move. A view that is left out keeps the old memory.
        store: Where they go.
        mover: What copies them.
        non_blocking: Start all copies at once. Otherwise only one storage at a time exists twice.

    Returns:
        The copies that are still in flight, which are none without `non_blocking`.

    Raises:
        OffloadError: The store has no room. Each tensor is then whole, and `unpark` brings back those that moved.
    """
    groups = [views for views in by_storage(tensors) if place_of(views[0]) not in (store.name, "nvme")]
    return start_each(groups, functools.partial(_park, store=store, mover=mover), non_blocking=non_blocking)


def unpark(
    tensors: Iterable[Tensor], mover: Mover, *, non_blocking: bool = False, allocate: Allocate | None = None
) -> Transfer:
    """Bring parked tensors back to where they were before their first `park`. The others stay as they are.

    Args:
        tensors: Every view that is in use of the storages to move.
        mover: What copies them.
        non_blocking: As for `park`.
        allocate: Makes a flat tensor of (numel, dtype, device) for what came from no store. By default torch does.

    Returns:
        The copies that are still in flight, which are none without `non_blocking`.
    """
    groups = [views for views in by_storage(tensors) if is_parked(views[0])]
    start = functools.partial(_unpark, mover=mover, allocate=allocate or _empty)
    return start_each(groups, start, non_blocking=non_blocking)


def is_parked(tensor: Tensor) -> bool:
    """Whether `park` has moved the memory of this tensor or view, and `unpark` has not yet brought it back."""
    return _torch_private.has_storage(tensor) and _ORIGIN in vars(_torch_private.storage(tensor))


def _park(views: Sequence[Tensor], store: Store, mover: Mover) -> Transfer:
    origin = _origin(views[0], mover)

    def borrow(nbytes: int) -> Tensor:
        memory = store.borrow(nbytes, torch.uint8)
        vars(memory.untyped_storage())[_ORIGIN] = origin
        return memory

    return move_storage(views, borrow, mover)


def _unpark(views: Sequence[Tensor], mover: Mover, allocate: Allocate) -> Transfer:
    origin = _origin(views[0], mover)

    def allocate_at_origin(nbytes: int) -> Tensor:
        if origin.in_host_store:
            return HostStore(pin_memory=origin.is_pinned).allocate(nbytes, torch.uint8)
        return allocate(nbytes, torch.uint8, origin.device)

    return move_storage(views, allocate_at_origin, mover)


def _origin(tensor: Tensor, mover: Mover) -> _Origin:
    storage = _torch_private.storage(tensor)
    noted: _Origin | None = vars(storage).get(_ORIGIN)
    if noted is not None:
        return noted
    in_host_store = place_of(tensor) == "cpu"
    is_pinned = in_host_store and mover.device.type == "cuda" and tensor.is_pinned()
    return _Origin(storage.device, in_host_store, is_pinned)


def _empty(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(numel, dtype=dtype, device=device)
