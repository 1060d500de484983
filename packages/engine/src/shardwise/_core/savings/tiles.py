"""Run a function on a few tokens at a time, and again in backward, so that only one tile's activations ever exist."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwise._core.savings.moment import Moment

MOST_MLP_TILES = 8  # More would save little beside the attention, and each rounds the sum of 16-bit gradients.


def in_tiles(function: Callable[..., Tensor], *tiles: Iterable[Any]) -> list[Tensor]:
    """Like `map`, where each call keeps only its arguments for backward.

    Autograd adds up a weight's gradients over the tiles, so its hooks run once, and it is reduced once.
    """
    if not torch.is_grad_enabled():
        return list(map(function, *tiles))
    return [checkpoint(function, *tile, use_reentrant=False) for tile in zip(*tiles, strict=True)]


def _mlp_tile_count(shape: Sequence[int]) -> int:
    """A tile with fewer tokens than features would spend its time on the weights' gradients."""
    return min(max(math.prod(shape[:-1]) // max(shape[-1], 1), 1), MOST_MLP_TILES)


def tiled_mlp(module: nn.Module, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """For a module that treats each token by itself. A tile has as many dimensions as `hidden`."""
    tokens = hidden.reshape(*[1] * (hidden.ndim - 2), -1, hidden.shape[-1])
    count = _mlp_tile_count(hidden.shape)
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        outputs = _in_tiles_saved_once(forward, Moment(module), tokens, count)
    else:
        outputs = in_tiles(forward, tokens.chunk(count, -2))
    joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -2)
    return joined.reshape(*hidden.shape[:-1], joined.shape[-1])


def _in_tiles_saved_once(
    forward: Callable[[Tensor], Tensor], moment: Moment, tokens: Tensor, count: int
) -> list[Tensor]:
    """A layer's recomputation ends with the last tensor that the layer saves. So it need not run these tiles at all."""
    anchor = tokens.new_empty(0).requires_grad_()
    # A copy, since the layer may go on to edit the input in place.
    keeper = _Keep.apply(anchor, tokens.clone())  # type: ignore[no-untyped-call]
    fresh = dict(enumerate(tokens.chunk(count, -2)))
    saved = functools.cache(lambda: keeper.grad_fn.saved_tensors[0].chunk(count, -2))

    def run(index: int, anchor: Tensor) -> Tensor:
        if index in fresh:
            return forward(fresh.pop(index))
        tile = saved()[index]
        with moment.again():
            return forward(tile)

    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        # The anchor tells the checkpoint whose generator and autocast to replay.
        return [checkpoint(run, index, anchor, use_reentrant=False) for index in range(len(fresh))]


class _Keep(torch.autograd.Function):
    """Saves a tensor, under whatever hooks there are. No gradient ever comes here."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return anchor.clone()
