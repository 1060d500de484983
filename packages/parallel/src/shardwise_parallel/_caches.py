"""Transformers' cache in a pipeline. Each stage has the keys and values of its own layers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

CACHES = ("cache", "past_key_values")  # Its names, as an argument and in an output.
_OF_KEYS = ("DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer")


def cache_in(values: object) -> Any:
    items = values.items() if isinstance(values, Mapping) else ()  # An output warns if it is asked for the older name.
    found = (value for key, value in items if key in CACHES)
    return next((cache for cache in found if hasattr(cache, "layers")), None)


def length_of(cache: Any) -> int:
    """Of a cache that a call is to continue, or of None."""
    for layer in () if cache is None else cache.layers:
        if (kind := type(layer).__name__) not in (*_OF_KEYS, "DummyLayer"):
            raise ValueError(f"A cache with a {kind} cannot be split over a pipeline's stages. Pass use_cache=False.")
    return 0 if cache is None else int(cache.get_seq_length())


def catch_up(cache: Any, before: int, hidden: Tensor) -> None:
    """Masks and positions come from the length of some one layer. So those of other stages get a number a token."""
    for layer in cache.layers:
        if type(layer).__name__ in _OF_KEYS and int(layer.get_seq_length()) == before:
            rows, tokens = hidden.shape[:2]
            _, heads, _, width = layer.keys.shape if layer.is_initialized and layer.keys.ndim == 4 else (0, 1, 0, 1)
            keys = torch.full((rows, heads, tokens, width), torch.nan, dtype=hidden.dtype, device=hidden.device)
            layer.update(keys, keys)
