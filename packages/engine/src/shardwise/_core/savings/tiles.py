"""Run a function on a few tokens at a time, and again in backward, so that only one tile's activations ever exist."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_MOST_MLP_TILES = 8  # More would save little beside the attention, and each rounds the sum of 16-bit gradients.


def in_tiles(function: Callable[..., Tensor], *tiles: Iterable[Any]) -> list[Tensor]:
    """Like `map`, where each call keeps only its arguments for backward.

    Autograd adds up a weight's gradients over the tiles, so its hooks run once, and it is reduced once.
    """
    if not torch.is_grad_enabled():
        return list(map(function, *tiles))
    return [checkpoint(function, *tile, use_reentrant=False) for tile in zip(*tiles, strict=True)]


def mlp_tile_count(shape: Sequence[int]) -> int:
    """A tile with fewer tokens than features would spend its time on the weights' gradients."""
    tokens = 1
    for size in shape[:-1]:
        tokens *= size
    return min(max(tokens // max(shape[-1], 1), 1), _MOST_MLP_TILES)


def tiled_mlp(forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """For a function that treats each token by itself. A tile has as many dimensions as `hidden`."""
    tokens = hidden.reshape(*[1] * (hidden.ndim - 2), -1, hidden.shape[-1])
    outputs = in_tiles(forward, tokens.chunk(mlp_tile_count(hidden.shape), -2))
    joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -2)
    return joined.reshape(*hidden.shape[:-1], joined.shape[-1])
