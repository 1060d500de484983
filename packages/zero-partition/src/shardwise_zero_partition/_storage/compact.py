"""A weight as files and copies should get it: without the flat buffer around it, and without our attributes."""

from __future__ import annotations

import functools
import logging
import weakref
from typing import Any

import torch
from torch import Tensor

from shardwise_zero_partition import _torch_private

_OUR_PREFIXES = ("_shardwise", "ds_", "partition_numel", "__reduce_ex__")
# Tied weights get one storage, which is how files and copies keep a tie.
_storages: weakref.WeakValueDictionary[tuple[int, int], torch.UntypedStorage] = weakref.WeakValueDictionary()


def compact(tensor: Tensor) -> Tensor:
    """A detached tensor over the same memory, whose storage holds nothing else. It shares the version counter."""
    with _torch_private.bookkeeping():
        result = Tensor.detach(tensor)
        whole = result.untyped_storage()
        if result.is_meta or whole.nbytes() <= result.nbytes:
            return result
        start = int(result.storage_offset()) * result.itemsize
        key = (result.data_ptr(), result.nbytes)
        storage = _storages.get(key)
        if storage is None or storage.data_ptr() != result.data_ptr():
            storage = _storages[key] = whole[start : start + _extent(result) * result.itemsize]
            warn_when_shared(storage)
            _torch_private.before_sharing(whole, _share_parts)
        _torch_private.set_data(result, result.new_empty(0).set_(storage, 0, result.shape, result.stride()))
        return result


def warn_when_shared(storage: torch.UntypedStorage) -> None:
    """Another process would see a plain model's weights change, and cannot see these do so."""
    _torch_private.before_sharing(storage, lambda _: _warn_of_sharing())


def _share_parts(whole: torch.UntypedStorage) -> None:
    """Its memory is about to be freed, and the storages over parts of it would not notice."""
    for storage in list(_storages.values()) if not whole.is_shared() else ():
        if 0 <= storage.data_ptr() - whole.data_ptr() < whole.nbytes():
            storage.share_memory_()


@functools.cache
def _warn_of_sharing() -> None:
    logging.getLogger("shardwise").warning(
        "A state dict or parameter of a sharded model went to another process or to shared memory as a copy, which "
        "will not follow the training. If it should, take it again after each step. If not, clone it."
    )


def users_attributes(param: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(param).items() if not name.startswith(_OUR_PREFIXES)}


def _extent(tensor: Tensor) -> int:
    """The elements from its first to its last."""
    if not tensor.numel():
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
