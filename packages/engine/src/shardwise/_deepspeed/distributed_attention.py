"""Ulysses' exchange of tokens for heads, around an attention module of the script's own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise._core.logging import WarnOnce
from shardwise_parallel import Axis, all_gather, exchange

_warn = WarnOnce(enabled=True)


class DistributedAttention(nn.Module):
    """Each rank gives its own tokens with all heads, and `local_attention` gets all tokens with some heads.

    Args:
        local_attention: It is called with the query, key and value, and gives a tensor whose first three dimensions are
            like the query's. Its heads may be flattened with their features.
        sequence_process_group: The ranks that share a sequence, in the order of their tokens.
        scatter_idx: The dimension of the heads: 2, or else 1 for (batch, heads, tokens, features).
        gather_idx: That of the tokens. As in DeepSpeed, `batch_dim_idx` decides between 0 and 1.
        sp_stream: A stream on which the script computes beside this. It is waited for, and nothing overlaps.
        num_kv_heads: Heads are shared out in so many groups, which the ranks need not divide. By default the key's.
        validate_shards: Check in each call that the ranks have equally many tokens, which they must.

    Raises:
        ValueError: The two dimensions are not 2 and one before it.
    """

    def __init__(
        self,
        local_attention: Callable[..., Tensor],
        sequence_process_group: Any,
        scatter_idx: int = 2,
        gather_idx: int = 0,
        sp_stream: Any = None,
        num_kv_heads: int | None = None,
        validate_shards: bool = False,
    ) -> None:
        super().__init__()
        if sorted([scatter_idx, gather_idx]) not in ([0, 2], [1, 2]):
            raise ValueError(
                f"scatter_idx is {scatter_idx!r} and gather_idx {gather_idx!r}. One must be 2 and the other 0 or 1. "
                "Give the tensors as (tokens, batch, heads, features), or with the batch first."
            )
        if sp_stream is not None:
            _warn("DistributedAttention waits for sp_stream, and does not overlap its exchanges with that stream.")
        self.local_attn = local_attention
        self.spg = sequence_process_group
        self.scatter_idx = scatter_idx
        self.gather_idx = gather_idx
        self.sp_stream = sp_stream
        self.num_kv_heads = num_kv_heads
        self.validate_shards = validate_shards

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        batch_dim_idx: int,
        rotary_pos_emb: Sequence[Tensor] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """The attention's output for this rank's tokens. Every rank of the group must call it.

        Args:
            query: Like `key` and `value`, it has four dimensions.
            batch_dim_idx: The batch's dimension, 0 or 1.
            rotary_pos_emb: The cosines and the sines of all tokens, with their first two dimensions in the other order
                than the query's. They rotate the query and the key.
            args: For `local_attention`, like `kwargs`.

        Raises:
            TypeError: `batch_dim_idx` or `rotary_pos_emb` is something else, such as a mask.
            ValueError: There are fewer key heads than ranks, or a shape does not fit.
        """
        if not isinstance(batch_dim_idx, int) or batch_dim_idx not in (0, 1):
            raise TypeError("DistributedAttention's fourth argument is batch_dim_idx, 0 or 1. Pass a mask by name.")
        if rotary_pos_emb is not None and len(rotary_pos_emb) != 2:
            raise TypeError("DistributedAttention's fifth argument is rotary_pos_emb, a pair. Pass a mask by name.")
        group = dist.group.WORLD if self.spg is None else self.spg
        axis = Axis(tuple(dist.get_process_group_ranks(group)), dist.get_rank(group), group)
        heads, tokens = (2, 1 - batch_dim_idx) if self.scatter_idx == 2 else (1 - batch_dim_idx, 2)
        inputs = query, key, value
        shares = self._shares([x.shape[heads] for x in inputs], axis.size)
        if self.validate_shards:
            _require_equal_lengths([x.shape[tokens] for x in inputs], axis, query.device)

        def with_all_tokens(x: Tensor) -> Tensor:
            sizes = [share * x.shape[heads] // sum(shares) for share in shares]
            return _trade(x, heads, sizes, tokens, [x.shape[tokens]] * axis.size, axis)

        self._wait_for_script(query)
        length = query.shape[tokens]
        query, key, value = map(with_all_tokens, inputs)
        if rotary_pos_emb is not None:
            cos, sin = (table.transpose(0, 1) for table in rotary_pos_emb)
            query = _rotated(query, cos, sin)
            key = _rotated(key, cos, sin)
        output = self.local_attn(query, key, value, *args, **kwargs)

        if output.ndim < 3 or output.shape[tokens] != query.shape[tokens] or output.shape[heads] % shares[axis.rank]:
            raise ValueError(
                f"local_attention made the shape {tuple(output.shape)} of a query of {tuple(query.shape)}. "
                "It must keep the tokens and the heads in their dimensions."
            )
        if self.sp_stream is not None and output.requires_grad:
            output.register_hook(self._wait_for_script)
        sizes = [share * output.shape[heads] // shares[axis.rank] for share in shares]
        return _trade(output, tokens, [length] * axis.size, heads, sizes, axis)

    def _shares(self, heads: list[int], ranks: int) -> list[int]:
        """How many groups of heads each rank gets. As in DeepSpeed, the first ranks get the ones left over."""
        groups = self.num_kv_heads or heads[1]
        if groups < ranks or any(count % groups for count in heads):
            raise ValueError(
                f"The query, key and value have {heads} heads, which {ranks} ranks cannot share out in {groups} "
                "group(s). Each rank needs a whole key head with its queries: repeat the keys, or use fewer ranks."
            )
        return [groups // ranks + (rank < groups % ranks) for rank in range(ranks)]

    def _wait_for_script(self, x: Tensor) -> None:
        if self.sp_stream is not None and x.is_cuda:
            torch.cuda.current_stream().wait_stream(self.sp_stream)


def _trade(x: Tensor, split_dim: int, split: list[int], joined_dim: int, joined: list[int], axis: Axis) -> Tensor:
    """Give each rank its size of `split_dim`, and join what they give in `joined_dim`, where they have those sizes."""
    if axis.size == 1:
        return x
    shape = list(x.shape)
    rest = math.prod(size for dim, size in enumerate(shape) if dim not in (split_dim, joined_dim))
    sends = [rest * size * joined[axis.rank] for size in split]
    receives = [rest * split[axis.rank] * size for size in joined]
    pieces = exchange(x.movedim(split_dim, 0).flatten(), sends, receives, axis).split(receives)
    del shape[split_dim]
    shape[joined_dim - (joined_dim > split_dim)] = -1
    return torch.cat([piece.view(split[axis.rank], *shape).movedim(0, split_dim) for piece in pieces], joined_dim)


def _require_equal_lengths(lengths: list[int], axis: Axis, device: torch.device) -> None:
    of_all = all_gather(torch.tensor([lengths], device=device), 0, axis.size, axis).T.tolist()
    for name, found in zip(("query", "key", "value"), of_all, strict=True):
        if len(set(found)) > 1:
            raise ValueError(
                f"DistributedAttention needs equal sequence shards, but the ranks' {name} sequence lengths are "
                f"{found}. Pad the sequence to a multiple of their number."
            )


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The first features turn in pairs, of one from each half. The rest stay."""
    if cos.ndim != x.ndim or any(
        theirs not in (1, ours) for theirs, ours in zip(cos.shape[:-1], x.shape, strict=False)
    ):
        raise ValueError(
            f"rotary_pos_emb has the shape {tuple(cos.transpose(0, 1).shape)}, and the whole sequence "
            f"{tuple(x.shape)}. Give it all tokens, and its first two dimensions in the other order."
        )
    turning, rest = x.split([cos.shape[-1], x.shape[-1] - cos.shape[-1]], -1)
    first, second = turning.chunk(2, -1)
    turned = turning * cos + torch.cat([-second, first], -1) * sin
    return torch.cat([turned, rest], -1) if rest.shape[-1] else turned
