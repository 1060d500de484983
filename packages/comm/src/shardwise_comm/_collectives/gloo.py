"""Collectives over TCP."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import shardwise_kernels as kernels
from shardwise_comm._collectives import parcels
from shardwise_comm._collectives.courier import Courier
from shardwise_comm._collectives.distributed import DistributedTransport
from shardwise_comm._streams import CudaStreams, Work

WORTH_SENDING = 1 << 21  # Bytes. A shorter range is copied faster than a thread of ours takes up a job.


class GlooTransport(DistributedTransport):
    """gloo's all-gather and reduce-scatter go through full-size temporaries, so these are built from other calls."""

    def saves_copy_of_pieces(self, nbytes: int) -> bool:
        return not isinstance(self._streams, CudaStreams) and nbytes >= WORTH_SENDING * self.world_size

    def reduce_scatter(
        self, shard: Tensor, input: Tensor, *, accumulate: bool, sumsq: Tensor, scale: float = 1.0
    ) -> Work:
        if self.saves_copy_of_pieces(input.nbytes):
            return self._trade_and_sum(shard, [input], accumulate, sumsq, scale)
        return super().reduce_scatter(shard, input, accumulate=accumulate, sumsq=sumsq, scale=scale)

    def reduce_scatter_pieces(
        self, shard: Tensor, pieces: Sequence[Tensor], *, accumulate: bool, sumsq: Tensor
    ) -> Work:
        if self.saves_copy_of_pieces(sum(piece.nbytes for piece in pieces)):
            return self._trade_and_sum(shard, pieces, accumulate, sumsq, 1.0)
        return super().reduce_scatter_pieces(shard, pieces, accumulate=accumulate, sumsq=sumsq)

    def _trade_and_sum(
        self, shard: Tensor, pieces: Sequence[Tensor], accumulate: bool, sumsq: Tensor, scale: float
    ) -> Work:
        """Unlike an all-to-all, it does not copy this rank's own range."""
        size = len(shard)

        def job(reads: Sequence[Tensor], writes: Sequence[Tensor]) -> Callable[[], None]:
            ranges = parcels.cut(reads, size)
            inboxes = self._new_inboxes(size, reads[0].dtype)
            peers = [(self.rank + distance) % self.world_size for distance in range(1, self.world_size)]
            mail = {peer: inboxes[peer] for peer in peers}, {peer: ranges[peer] for peer in peers}
            work = self._courier.start(functools.partial(parcels.trade, self._data, *mail))

            def finish() -> None:
                self._courier.wait(work)
                first = 0
                for own in ranges[self.rank]:
                    span = slice(first, first := first + len(own))
                    parts = [own if rank == self.rank else inbox[span] for rank, inbox in enumerate(inboxes)]
                    factor = scale / self.world_size
                    kernels.reduce(writes[0][span], parts, scale=factor, accumulate=accumulate, sumsq=writes[1])

            return finish

        event = self._new_event("reduce_scatter", sum(piece.nbytes for piece in pieces))
        return self._streams.launch(job, pieces, [shard, sumsq], event)

    def _new_inboxes(self, size: int, dtype: torch.dtype) -> Tensor:
        """A row for each rank. The buffer has the size of the pool's others, so that they mix."""
        return self._pool.take(size * self.world_size, dtype).view(self.world_size, size)

    def _start_all_gather(self, output: Tensor, shard: Tensor) -> list[Any]:
        place = self.shard_of(output)
        if place.data_ptr() != shard.data_ptr():
            place.copy_(shard)
        ranges = enumerate(output.view(self.world_size, -1))
        return [dist.broadcast(part, group=self._data, group_src=rank, async_op=True) for rank, part in ranges]

    def _start_reduce_scatter(self, input: Tensor) -> tuple[Any, Sequence[Tensor], int]:
        inboxes = self._new_inboxes(len(input) // self.world_size, input.dtype)
        received, sent = inboxes.view(-1).view(torch.uint8), input.view(torch.uint8)
        return dist.all_to_all_single(received, sent, group=self._data, async_op=True), list(inboxes), self.world_size

    def _start_all_reduce(self, tensor: Tensor) -> tuple[Any, int]:
        # Dividing first keeps an fp16 sum in range.
        return dist.all_reduce(tensor.div_(self.world_size), group=self._data, async_op=True), 1

    def _wait(self, *works: Any) -> None:
        self._wait_on_host(*works)

    @functools.cached_property
    def _courier(self) -> Courier:
        return Courier("shardwise transfers", self._watchdog)
