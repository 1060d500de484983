"""What the transports that go through torch.distributed have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import shardwise_kernels as kernels
from shardwise_comm._collectives.butterfly import Butterfly
from shardwise_comm._collectives.transport import Transport
from shardwise_comm._events import Event
from shardwise_comm._memory import Pool
from shardwise_comm._streams import Job, Streams, Work
from shardwise_comm._watchdog.watchdog import Watchdog


class DistributedTransport(Transport):
    """Tensors go through the process group `data`, and votes through the gloo group `host`."""

    def __init__(self, data: Any, host: Any, streams: Streams, pool: Pool, watchdog: Watchdog) -> None:
        super().__init__(dist.get_rank(data), dist.get_world_size(data), watchdog.events)
        self.name = str(dist.get_backend(data))
        self._data = data
        self._butterfly = Butterfly(host, watchdog)
        self._ranks = dist.get_process_group_ranks(data)
        self._streams = streams
        self._pool = pool
        self._watchdog = watchdog

    def all_gather(self, output: Tensor, shard: Tensor) -> Work:
        def job(reads: Sequence[Tensor], writes: Sequence[Tensor]) -> Callable[[], None]:
            works = self._start_all_gather(writes[0].data.view(torch.uint8), reads[0].view(torch.uint8))
            return lambda: self._wait(*works)

        return self._launch(job, [shard], [output], self._new_event("all_gather", output.nbytes))

    def reduce_scatter(
        self, shard: Tensor, input: Tensor, *, accumulate: bool, sumsq: Tensor, scale: float = 1.0
    ) -> Work:
        def job(reads: Sequence[Tensor], writes: Sequence[Tensor]) -> Callable[[], None]:
            # Taken here, a device buffer belongs to the side stream, which is its only user.
            work, parts, divisor = self._start_reduce_scatter(reads[0])

            def finish() -> None:
                self._wait(work)
                kernels.reduce(writes[0], parts, scale=scale / divisor, accumulate=accumulate, sumsq=writes[1])

            return finish

        return self._launch(job, [input], [shard, sumsq], self._new_event("reduce_scatter", input.nbytes))

    def all_to_all(self, output: Tensor, input: Tensor, sizes: Sequence[Sequence[int]] | None = None) -> Work:
        table = self._size_table(input, sizes)
        sent = [size * input.itemsize for size in table[self.rank]]
        received = [row[self.rank] * input.itemsize for row in table]

        def job(reads: Sequence[Tensor], writes: Sequence[Tensor]) -> Callable[[], None]:
            buffers = writes[0].data.view(torch.uint8), reads[0].view(torch.uint8)
            work = dist.all_to_all_single(*buffers, received, sent, group=self._data, async_op=True)
            return lambda: self._wait(work)

        return self._launch(job, [input], [output], self._all_to_all_event(input, sizes))

    def all_reduce_mean(self, tensor: Tensor) -> Work:
        def job(reads: Sequence[Tensor], writes: Sequence[Tensor]) -> Callable[[], None]:
            work, divisor = self._start_all_reduce(writes[0])

            def finish() -> None:
                self._wait(work)
                if divisor != 1:
                    kernels.reduce(writes[0], [writes[0]], scale=1 / divisor)

            return finish

        return self._launch(job, [], [tensor], self._new_event("all_reduce_mean", tensor.nbytes))

    def all_reduce_sum(self, values: Tensor) -> None:
        with self.events.begin(self._new_event("all_reduce_sum", values.nbytes)):
            if values.is_cpu:
                values.copy_(self._butterfly.all_reduce(values.detach().clone(), torch.add))
            else:
                with self._watchdog.launching():
                    work = dist.all_reduce(values, group=self._data, async_op=True)
                self._wait(work)

    def broadcast(self, buffer: Tensor, source: int) -> None:
        if buffer.numel():
            with self._watchdog.launching():
                work = dist.broadcast(buffer.view(torch.uint8), group=self._data, group_src=source, async_op=True)
            self._wait(work)

    def vote(self, values: Sequence[int]) -> list[int]:
        ballot = torch.tensor(values, dtype=torch.int64, device="cpu")
        with self.events.begin(self._new_event("vote", ballot.nbytes), on_host=True):
            return self._butterfly.all_reduce(ballot, torch.maximum).tolist()

    def _launch(self, job: Job, reads: Sequence[Tensor], writes: Sequence[Tensor], event: Event) -> Work:
        with self._watchdog.launching():
            return self._streams.launch(job, reads, writes, event)

    def _item(self, total: Tensor) -> float:
        # On a GPU, this is where a rank that never came shows.
        with self._watchdog.waiting(device_peers=self._ranks if total.is_cuda else ()):
            return total.item()

    def _wait_on_host(self, *works: Any) -> None:
        with self._watchdog.waiting():
            for work in works:
                self._watchdog.wait_for(work)

    @abstractmethod
    def _start_all_gather(self, output: Tensor, shard: Tensor) -> list[Any]:
        """Returns torch's works. Both tensors are bytes."""

    @abstractmethod
    def _start_reduce_scatter(self, input: Tensor) -> tuple[Any, Sequence[Tensor], int]:
        """Returns torch's work, the parts that it fills, and a divisor. The mean is their sum over the divisor."""

    @abstractmethod
    def _start_all_reduce(self, tensor: Tensor) -> tuple[Any, int]:
        """Returns torch's work and a divisor. The mean is what the work leaves in `tensor`, over the divisor."""

    @abstractmethod
    def _wait(self, *works: Any) -> None:
        """Order later computation after torch's works."""
