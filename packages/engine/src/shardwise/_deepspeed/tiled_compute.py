"""DeepSpeed's calls for tiles of a sequence. `compute_params` is not needed: autograd finds and sums all gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise._core.savings.tiles import in_tiles


def sequence_tiled_compute(
    fn: Callable[..., Tensor],
    seqlen: int,
    shards: int,
    kwargs_to_shard: Mapping[str, Tensor],
    kwargs_to_pass: Mapping[str, Any],
    grad_requiring_tensor_key: str,
    compute_params: Iterable[Tensor] | None = None,
    output_unshard_dimension: int = 1,
    output_reduction: str | None = "mean",
) -> Tensor:
    """Call `fn` on one tile of the tokens at a time, and again in backward.

    Args:
        fn: It takes keywords.
        seqlen: The number of tokens.
        shards: The number of tiles.
        kwargs_to_shard: Tensors of shape (batch, tokens, ...), of which each call gets its tile.
        kwargs_to_pass: What every call gets as it is.
        grad_requiring_tensor_key: One of the keywords. Every tensor that requires a gradient gets it.
        compute_params: Not needed.
        output_unshard_dimension: The outputs are joined along it. With 0 they are stacked, as losses are.
        output_reduction: "mean" or "sum" of the joined output, or None for all of it.

    Raises:
        ValueError: An argument is out of range, or a tensor has other tokens.
    """
    _check(shards, output_reduction, (None, "mean", "sum"))
    if grad_requiring_tensor_key not in {*kwargs_to_shard, *kwargs_to_pass}:
        raise ValueError(f"grad_requiring_tensor_key is {grad_requiring_tensor_key!r}. Name one of the keywords.")
    for name, tensor in kwargs_to_shard.items():
        if tensor.shape[1:2] != (seqlen,):
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}. Its second dimension must be seqlen, {seqlen}.")

    def of_tile(*tiles: Tensor) -> Tensor:
        return fn(**dict(zip(kwargs_to_shard, tiles, strict=True)), **kwargs_to_pass)

    size = max(math.ceil(seqlen / shards), 1)
    sizes = [min(max(seqlen - index * size, 0), size) for index in range(shards)]  # Empty tiles count in a mean.
    outputs = in_tiles(of_tile, *(tensor.split(sizes, 1) for tensor in kwargs_to_shard.values()))
    joined = torch.stack(outputs) if output_unshard_dimension == 0 else torch.cat(outputs, output_unshard_dimension)
    return _reduced(joined, output_reduction)


class TiledMLP:
    """Call `apply`, as with an autograd function."""

    @staticmethod
    def apply(
        fn: Callable[[Any, Tensor], Tensor],
        self: Any,
        x: Tensor,
        shards: int,
        compute_params: Iterable[Tensor] | None = None,
    ) -> Tensor:
        """`fn(self, x)`, on `shards` tiles of the dimension before the last. Each runs again in backward.

        Raises:
            ValueError: `shards` is less than 1.
        """
        _check(shards)
        return torch.cat(in_tiles(functools.partial(fn, self), x.chunk(shards, -2)), -2)


class TiledFusedLogitsLoss:
    """Call `apply`, as with an autograd function."""

    @staticmethod
    def apply(
        fn: Callable[..., Tensor],
        self: Any,
        x: Tensor,
        y: Tensor,
        mask: Tensor | None,
        shards: int,
        compute_params: Iterable[Tensor] | None = None,
        output_reduction: str = "mean",
    ) -> Tensor:
        """The "mean" or the "sum" of `fn(self, x, y)` over `shards` tiles of all tokens. Each runs again in backward.

        The tensors begin with (batch, tokens), and `fn` gets those two as one dimension. A mask is its fourth argument.

        Raises:
            ValueError: An argument is out of range, or the shapes differ.
        """
        _check(shards, output_reduction, ("mean", "sum"))
        tensors = [x, y] if mask is None else [x, y, mask]
        if x.ndim < 2 or y.shape[:2] != x.shape[:2] or (mask is not None and mask.shape != x.shape[:2]):
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
            raise ValueError(f"x, y and a mask must begin with the same batch and tokens, and have shapes {shapes}.")
        losses = in_tiles(functools.partial(fn, self), *(tensor.flatten(0, 1).chunk(shards) for tensor in tensors))
        return _reduced(torch.stack(losses), output_reduction)


def _check(shards: int, reduction: str | None = None, allowed: tuple[str | None, ...] = (None,)) -> None:
    if shards < 1:
        raise ValueError(f"shards is {shards}, and must be at least 1.")
    if reduction not in allowed:
        raise ValueError(f"output_reduction is {reduction!r}. Choose {' or '.join(map(repr, allowed))}.")


def _reduced(joined: Tensor, reduction: str | None) -> Tensor:
    if reduction is None:
        return joined
    return joined.mean() if reduction == "mean" else joined.sum()
