"""Collectives on GPUs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise_comm import _torch_private
from shardwise_comm._collectives.distributed import DistributedTransport
from shardwise_comm._events import Event
from shardwise_comm._streams import Work

# torch 2.13 renamed these two.
_all_gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class NcclTransport(DistributedTransport):
    """NCCL's own all-gather and reduce-scatter are the best there is."""

    def all_gather_symmetric(self, shard: Tensor) -> tuple[Tensor, Work]:
        if self.world_size == 1:
            return super().all_gather_symmetric(shard)
        # Torch's stream for this is out of reach, so the event lasts until the current stream has waited.
        event = self._new_event("all_gather", shard.nbytes * self.world_size)
        if self.events.calls is not None:  # A plain all-gather cannot stand in for it.
            self.events.calls.append((self, "all_gather_symmetric", 0))
        span = self.events.begin(event)
        with self._watchdog.launching():
            output, wait = _torch_private.symmetric_gather(shard, self._data)
        held = [shard]  # Torch reads it on that stream, and neither holds it nor tells the allocator.

        def finish() -> None:
            with self.events.begin(Event("device_wait", event.unit)):
                wait()
            span.end()
            held.clear()

        return output, Work(finish)

    def _start_all_gather(self, output: Tensor, shard: Tensor) -> list[Any]:
        return [_all_gather(output, shard, self._data, async_op=True)]

    def _start_reduce_scatter(self, input: Tensor) -> tuple[Any, Sequence[Tensor], int]:
        part = self._pool.take(input.numel() // self.world_size, input.dtype)
        op, divisor = self._reduce_op(input.dtype)
        return _reduce_scatter(part, input, op, self._data, async_op=True), [part], divisor

    def _start_all_reduce(self, tensor: Tensor) -> tuple[Any, int]:
        op, divisor = self._reduce_op(tensor.dtype)
        return dist.all_reduce(tensor, op, self._data, async_op=True), divisor

    def _reduce_op(self, dtype: torch.dtype) -> tuple[Any, int]:
        """NCCL's operation for a mean, and what its result must still be divided by.

        AVG rules out the NVLS and PAT algorithms. But it divides before it adds, which keeps an fp16 sum in range.
        """
        # On one rank, the AVG of NCCL before 2.29.7 may leave the last elements unwritten.
        if dtype == torch.float16 and self.world_size > 1:
            return dist.ReduceOp.AVG, 1
        return dist.ReduceOp.SUM, self.world_size

    def _wait(self, *works: Any) -> None:
        """Make the current stream wait. With a time limit, NCCL's `wait` would block the host."""
        with self._watchdog.waiting():
            for work in works:
                work.wait()
