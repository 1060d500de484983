"""Collectives over TCP."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise_comm._collectives.courier import TRANSFER_TAG, Courier
from shardwise_comm._collectives.distributed import DistributedTransport

_WORTH_SENDING = 1 << 21  # Bytes. A shorter range is copied faster than a thread of ours takes up a job.


class GlooTransport(DistributedTransport):
    """gloo's all-gather and reduce-scatter go through full-size temporaries, so these are built from other calls."""

    def _start_all_gather(self, output: Tensor, shard: Tensor) -> list[Any]:
        place = self.shard_of(output)
        if place.data_ptr() != shard.data_ptr():
            place.copy_(shard)
        ranges = enumerate(output.view(self.world_size, -1))
        return [dist.broadcast(part, group=self._data, group_src=rank, async_op=True) for rank, part in ranges]

    def _start_reduce_scatter(self, input: Tensor) -> tuple[Any, Sequence[Tensor], int]:
        buffer = self._pool.take(input.numel(), input.dtype)  # Of the size of the pool's others, so that they mix.
        parts = list(buffer.view(self.world_size, -1))
        received, sent = buffer.view(torch.uint8), input.view(torch.uint8)
        if not input.is_cpu or parts[0].nbytes < _WORTH_SENDING:
            return dist.all_to_all_single(received, sent, group=self._data, async_op=True), parts, self.world_size
        # The all-to-all would also copy this rank's own range.
        parts[self.rank] = self.shard_of(input)
        return self._courier.start(functools.partial(self._trade, received, sent)), parts, self.world_size

    def _start_all_reduce(self, tensor: Tensor) -> tuple[Any, int]:
        # Dividing first keeps an fp16 sum in range.
        return dist.all_reduce(tensor.div_(self.world_size), group=self._data, async_op=True), 1

    def _wait(self, *works: Any) -> None:
        if isinstance(works[0], Future):
            self._courier.wait(*works)
        else:
            self._wait_on_host(*works)

    @functools.cached_property
    def _courier(self) -> Courier:
        return Courier("shardwise transfers", self._watchdog)

    def _trade(self, received: Tensor, sent: Tensor) -> None:
        """An all-to-all of equal ranges, without this rank's own."""
        inbox, outbox = received.chunk(self.world_size), sent.chunk(self.world_size)
        peers = [(self.rank + distance) % self.world_size for distance in range(1, self.world_size)]
        messages = [self._data.recv([inbox[peer]], peer, TRANSFER_TAG) for peer in peers]
        messages += [self._data.send([outbox[peer]], peer, TRANSFER_TAG) for peer in peers]
        for message in messages:
            message.wait()
