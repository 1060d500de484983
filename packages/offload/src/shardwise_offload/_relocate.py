"""Move the memory behind tensors while the tensor objects stay."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from . import _torch_private
from ._mover import Mover
from ._transfer import Transfer, Transfers, wait_for_all


def relocate(
    tensors: Iterable[Tensor], allocate: Callable[[int], Tensor], mover: Mover, *, non_blocking: bool = False
) -> Transfer:
    """Move each storage once into uint8 memory from `allocate(nbytes)`, and repoint the tensors in place.

    If `allocate` raises, every tensor is whole, in either its old place or its new one.

    Args:
        tensors: Dense tensors. The old memory is freed unless a view that was not passed still uses it.
        allocate: Makes the new memory of one storage.
        mover: What copies them.
        non_blocking: Start all copies at once. The values may then be read after the result's `wait`.

    Returns:
        The copies that are still in flight, which are none without `non_blocking`.

    Raises:
        ValueError: A tensor has no storage, or the new memory is not aligned for its dtype.
    """
    return start_each(
        by_storage(tensors), lambda views: move_storage(views, allocate, mover), non_blocking=non_blocking
    )


def start_each(
    groups: Iterable[Sequence[Tensor]], start: Callable[[Sequence[Tensor]], Transfer], *, non_blocking: bool
) -> Transfer:
    """Start the move of each storage's views. If one cannot start, none is left in flight."""
    transfers: list[Transfer] = []
    try:
        for views in groups:
            transfers.append(start(views))
            if not non_blocking:  # One at a time, so that only one storage exists twice.
                transfers.pop().wait()
    except BaseException:
        wait_for_all(transfers)
        raise
    return Transfers(transfers)


def by_storage(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """The tensors, and the bases that they keep alive, grouped by the storage that they view."""
    groups: dict[torch.UntypedStorage, dict[int, Tensor]] = {}
    for tensor in tensors:
        if not _torch_private.has_storage(tensor):
            raise ValueError(f"A {tensor.layout} tensor has no storage to move. Pass dense tensors only.")
        storage = _torch_private.storage(tensor)
        group = groups.setdefault(storage, {})
        group[id(tensor)] = tensor
        with _torch_private.bookkeeping():
            base = _torch_private.base(tensor)
        if base is not None and _torch_private.storage(base) is storage:  # A view keeps its base alive.
            group[id(base)] = base
    return [list(group.values()) for group in groups.values()]


def move_storage(sharers: Sequence[Tensor], allocate: Callable[[int], Tensor], mover: Mover) -> Transfer:
    """Start to copy one storage into new memory, and repoint its views at once."""
    old = _torch_private.storage(sharers[0])
    if old.nbytes() == 0 and any(_torch_private.get_data(tensor).numel() for tensor in sharers):
        return Transfer()  # Its owner has already freed it.
    memory = allocate(old.nbytes())
    with _torch_private.bookkeeping():
        start = int(memory.storage_offset())
        views = []
        for data in map(_torch_private.get_data, sharers):
            if start % data.element_size():
                raise ValueError(f"allocate returned memory that is not aligned for {data.dtype}.")
            offset = start // data.element_size() + int(data.storage_offset())
            view = memory.new_empty(0, dtype=data.dtype).set_(
                memory.untyped_storage(), offset, data.shape, data.stride()
            )
            views.append(view.conj() if data.is_conj() else view)
        transfer = mover.copy(memory, torch.empty(0, dtype=torch.uint8, device=old.device).set_(old))
        for tensor, view in zip(sharers, views, strict=True):
            _torch_private.set_data(tensor, view)
    return transfer
