"""What a transport offers, and the transport of a single rank."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

import shardwise_kernels as kernels
from shardwise_comm._events import Event, Events
from shardwise_comm._released import ReleasedTransport, SharedRangeFields, count_traffic
from shardwise_comm._streams import Work


class SharedRange(SharedRangeFields):
    """A buffer that all ranks of a host see, so that gathering it copies nothing.

    `discard_edits()` undoes this rank's writes to `unsharded`. `free()` gives the memory back to the system, after
    which it reads as zeros.
    """

    @property
    def shard(self) -> Tensor:
        """This rank's range. Other ranks see what is written here."""
        return self.own

    @property
    def unsharded(self) -> Tensor:
        """Every range. What is written here stays private to this rank."""
        return self.whole


class Transport(ReleasedTransport, ABC):
    """Collectives over flat, contiguous buffers that split into one equal shard for each rank.

    All ranks must make the same calls in the same order. A call that waits for a dead or stuck rank raises `RankError`.

    Args:
        rank: This rank's place among those that take part.
        world: How many take part.
        events: The stream that is told of the collectives. By default, a new one.
    """

    name: str
    takes_pieces = False  # Whether `reduce_scatter_pieces` saves a copy at every size.

    def __init__(self, rank: int, world: int, events: Events | None = None) -> None:
        self.rank = rank
        self.world_size = world
        self.events = events or Events(torch.device("cpu"))
        self.traffic: Counter[str] = Counter()  # The calls and bytes in this transport's events.

    def shard_of(self, tensor: Tensor) -> Tensor:
        """This rank's range of a buffer, as a view."""
        size = tensor.numel() // self.world_size
        return tensor[self.rank * size : (self.rank + 1) * size]

    @abstractmethod
    def all_gather(self, output: Tensor, shard: Tensor) -> Work:
        """Start to fill `output` with every rank's shard.

        Args:
            output: It has `world_size` times the elements of `shard`.
            shard: It may be `shard_of(output)`.

        Returns:
            The transfer. Leave both buffers alone until it has been waited on.
        """

    def all_gather_symmetric(self, shard: Tensor) -> tuple[Tensor, Work]:
        """Start an all-gather through torch's symmetric memory, which needs the GPUs of one host.

        Returns:
            A new buffer for every rank's shard, and the transfer that fills it.

        Raises:
            NotImplementedError: There are several ranks, and the transport is not NCCL's.
        """
        if self.world_size == 1:
            return shard.clone(), Work()
        raise NotImplementedError(f"Symmetric memory needs NCCL, but the transport is {self.name}. Use all_gather.")

    @abstractmethod
    def reduce_scatter(
        self, shard: Tensor, input: Tensor, *, accumulate: bool, sumsq: Tensor, scale: float = 1.0
    ) -> Work:
        """Start to put this rank's range of the mean of `input` over ranks into `shard`.

        Args:
            shard: The result. Its dtype may be wider than that of `input`.
            input: It has `world_size` times the elements of `shard`.
            accumulate: Whether to add to `shard`, not replace it.
            sumsq: One float64 element, to which the sum of the squares of the new `shard` is added.
            scale: A factor for the mean.

        Returns:
            The transfer. Leave the three buffers alone until it has been waited on.
        """

    def reduce_scatter_pieces(
        self, shard: Tensor, pieces: Sequence[Tensor], *, accumulate: bool, sumsq: Tensor
    ) -> Work:
        """`reduce_scatter` of the buffer that these flat tensors make, end to end. Ranks may cut it differently."""
        return self.reduce_scatter(shard, torch.cat(list(pieces)), accumulate=accumulate, sumsq=sumsq)

    def saves_copy_of_pieces(self, nbytes: int) -> bool:
        """Whether `reduce_scatter_pieces` reads the pieces of so large a buffer where they are."""
        return self.takes_pieces

    def all_to_all(self, output: Tensor, input: Tensor, sizes: Sequence[Sequence[int]] | None = None) -> Work:
        """Start to send each rank its range of `input`, and to fill `output` with what they send, in rank order.

        This default is made of an all-gather, so it moves more than it must.

        Args:
            output: It has the dtype of `input`, which may be any, and shares no memory with it.
            input: One range for each rank, end to end.
            sizes: `sizes[sender][receiver]` elements go from one to the other, and all ranks give the same table.
                By default the ranges are equal.

        Returns:
            The transfer. Leave both buffers alone until it has been waited on.
        """
        table = self._size_table(input, sizes)
        everything = input.new_zeros(self.world_size, max(map(sum, table)))
        everything[self.rank, : len(input)] = input
        work = self.all_gather(everything.view(-1), everything[self.rank])

        def finish() -> None:
            work.wait()
            ranges = [sent[: sum(row)].split(list(row))[self.rank] for sent, row in zip(everything, table, strict=True)]
            torch.cat(ranges, out=output)

        return Work(finish)

    @abstractmethod
    def all_reduce_mean(self, tensor: Tensor) -> Work:
        """Start to replace `tensor` by its mean over ranks.

        Returns:
            The transfer. Leave the tensor alone until it has been waited on.
        """

    @abstractmethod
    def all_reduce_sum(self, values: Tensor) -> None:
        """Replace a few float64 values by their sums over ranks. It does not wait for the device."""

    def all_reduce_item(self, value: Tensor) -> float:
        """The sum over ranks of one float64 element, which is left as it is. It waits for the device."""
        total = value.clone()
        with self.events.begin(self._new_event("all_reduce_item", value.nbytes)):
            self.all_reduce_sum(total)
        return self._item(total)

    @abstractmethod
    def broadcast(self, buffer: Tensor, source: int) -> None:
        """Give every rank the buffer of the rank whose place in this transport is `source`."""

    @abstractmethod
    def vote(self, values: Sequence[int]) -> list[int]:
        """The greatest of each value over ranks. It runs on the host, and no rank leaves before all have come."""

    def fence(self) -> None:
        """Wait until all ranks have come, so that this one sees what they have written to `share`d memory."""
        self.vote([0])

    def share(self, buffers: Sequence[tuple[int, torch.dtype]]) -> list[SharedRange] | None:
        """Allocate zeroed buffers that all ranks see.

        Args:
            buffers: The number of elements and the dtype of each.

        Returns:
            The buffers, or None on every rank if ranks share no memory.
        """
        return None

    def _item(self, total: Tensor) -> float:
        return total.item()

    def _size_table(self, input: Tensor, sizes: Sequence[Sequence[int]] | None) -> Sequence[Sequence[int]]:
        return sizes or [[len(input) // self.world_size] * self.world_size] * self.world_size

    def _all_to_all_event(self, input: Tensor, sizes: Sequence[Sequence[int]] | None) -> Event:
        """Its bytes are those of a buffer of equal ranges that sends as much to other ranks."""
        if sizes is None or self.world_size == 1:
            return self._new_event("all_to_all", input.nbytes)
        sent = input.nbytes - sizes[self.rank][self.rank] * input.itemsize
        return self._new_event("all_to_all", sent * self.world_size // (self.world_size - 1))

    def _new_event(self, kind: str, nbytes: int) -> Event:
        event = Event(kind, self.events.unit, nbytes, None, None, self.world_size)
        count_traffic(self.traffic, event)
        if self.events.calls is not None:
            self.events.calls.append((self, kind, nbytes))
        return event


class LocalTransport(Transport):
    """One rank, which owns everything."""

    name = "one rank"

    def __init__(self, events: Events) -> None:
        super().__init__(0, 1, events)

    def all_gather(self, output: Tensor, shard: Tensor) -> Work:
        if output.data_ptr() != shard.data_ptr():
            output.copy_(shard)
        return Work()

    def reduce_scatter(
        self, shard: Tensor, input: Tensor, *, accumulate: bool, sumsq: Tensor, scale: float = 1.0
    ) -> Work:
        kernels.reduce(shard, [input], scale=scale, accumulate=accumulate, sumsq=sumsq)
        return Work()

    def all_to_all(self, output: Tensor, input: Tensor, sizes: Sequence[Sequence[int]] | None = None) -> Work:
        output.copy_(input)
        return Work()

    def all_reduce_mean(self, tensor: Tensor) -> Work:
        return Work()

    def all_reduce_sum(self, values: Tensor) -> None:
        return None

    def broadcast(self, buffer: Tensor, source: int) -> None:
        return None

    def vote(self, values: Sequence[int]) -> list[int]:
        return list(values)
