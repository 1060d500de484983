"""Serve operators that reach a released parameter without asking its class.

`torch.tensor(p)`, `torch.func`, TorchScript, C++ code and autograd's saved tensors all go past `__torch_function__`.
None of them goes past the dispatcher, where the placeholder's key brings them here. Gathered values lack that key.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._params.classes import Sharded
from shardwise_zero_partition._params.parameter import ShardedEntry
from shardwise_zero_partition._params.placeholder import segment_behind
from shardwise_zero_partition._storage.unit import ATTRIBUTE

# What `detach` gives has the key too, and is served when it is read.
_NEED_NO_VALUES = """detach _has_compatible_shallow_copy_type is_same_size empty_like zeros_like ones_like full_like
    rand_like randn_like is_pinned new_empty new_empty_strided new_zeros new_ones new_full""".split()  # noqa: SIM905


@functools.cache
def serve_placeholders() -> object:
    """Call it before a block is made. It lasts, since aliases may outlive their model, and touches no other tensor."""
    return _torch_private.handle_placeholder_key(_serve, _NEED_NO_VALUES)


@_torch_private.never_compile
def _serve(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _torch_private.in_bookkeeping():
        with _torch_private.unintercepted():
            return operator(*args, **kwargs)
    with _torch_private.unintercepted():
        args, kwargs = _torch_private.map_tensors(_as_sharded, (args, kwargs))
    # In a list, a result stays what it is. Otherwise one such as `resolve_conj`'s would become the placeholder again.
    return ShardedEntry.__torch_function__(lambda *a, **k: [operator(*a, **k)], (), args, kwargs)[0]


def _as_sharded(tensor: Tensor) -> Tensor:
    """Give our class to another tensor over a placeholder, such as `x` after `x.data = p`."""
    if isinstance(tensor, Sharded) or not _torch_private.has_placeholder_key(tensor):
        return tensor
    segment = segment_behind(tensor)
    if segment is None:
        raise RuntimeError(
            "This tensor was made from a stage 3 parameter while that was released, as by `x.data = p` or "
            "torch.func.functionalize, and no longer leads to its values. Make it from p.detach() or p.clone()."
        )
    entry = torch.Tensor.view_as(tensor, tensor)  # Its gradient goes to the tensor.
    entry.__class__ = ShardedEntry
    entry.__dict__[ATTRIBUTE] = segment
    return entry
