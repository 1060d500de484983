"""The caller's own values in a checkpoint."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor


def plain(value: Any) -> Any:
    """With ordinary tensors and dicts in place of those that show sharded values, which only pickle could store."""
    kind = type(value)
    is_ours = kind.__module__.startswith("shardwise_zero_partition.")
    if is_ours and isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if kind in (list, tuple):
        return kind(map(plain, value))
    if kind in (dict, OrderedDict, defaultdict) or (is_ours and isinstance(value, Mapping)):
        result = {} if is_ours else value.copy()
        result.update({key: plain(each) for key, each in value.items()})
        return result
    return value
