"""Collectives over TCP."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise_comm._collectives.distributed import DistributedTransport


class GlooTransport(DistributedTransport):
    """gloo's all-gather and reduce-scatter go through full-size temporaries, so these are built from other calls."""

    def _start_all_gather(self, output: Tensor, shard: Tensor) -> list[Any]:
        place = self.shard_of(output)
        if place.data_ptr() != shard.data_ptr():
            place.copy_(shard)
        ranges = enumerate(output.view(self.world_size, -1))
        return [dist.broadcast(part, group=self._data, group_src=rank, async_op=True) for rank, part in ranges]

    def _start_reduce_scatter(self, input: Tensor) -> tuple[Any, Sequence[Tensor], int]:
        parts = self._pool.take(input.numel(), input.dtype)
        work = dist.all_to_all_single(parts.view(torch.uint8), input.view(torch.uint8), group=self._data, async_op=True)
        return work, parts.view(self.world_size, -1).unbind(), self.world_size

    def _start_all_reduce(self, tensor: Tensor) -> tuple[Any, int]:
        # Dividing first keeps an fp16 sum in range.
        return dist.all_reduce(tensor.div_(self.world_size), group=self._data, async_op=True), 1

    def _wait(self, *works: Any) -> None:
        self._wait_on_host(*works)
