"""What a transport offers, and the transport of a single rank."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import shardwise_kernels as kernels

from ._streams import Work


@dataclass(frozen=True)
class SharedRange:
    """A buffer that all ranks of a host see, so that gathering it copies nothing."""

    own: Tensor  # This rank's range. Others see what is written here.
    whole: Tensor  # Every range. What is written here stays private to this rank, until `discard_edits`.
    discard_edits: Callable[[], None]
    free: Callable[[], None] = lambda: None  # Give the memory back to the system. It then reads as zeros.


class Transport(ABC):
    """Collectives over flat, contiguous buffers that split into one equal range per rank.

    All ranks must make the same calls in the same order. `traffic` counts calls by kind, and the whole buffers' bytes.
    """

    name: str
    takes_pieces = False  # Whether `reduce_pieces` saves a copy.

    def __init__(self, rank: int, world: int) -> None:
        self.rank, self.world = rank, world
        self.traffic: Counter[str] = Counter()

    def own(self, whole: Tensor) -> Tensor:
        """This rank's range of a buffer."""
        size = whole.numel() // self.world
        return whole[self.rank * size : (self.rank + 1) * size]

    @abstractmethod
    def gather(self, whole: Tensor, own: Tensor) -> Work:
        """Fill `whole` with every rank's `own`, which may be its range of `whole`."""

    @abstractmethod
    def reduce(self, own: Tensor, whole: Tensor, *, accumulate: bool, sumsq: Tensor, scale: float = 1.0) -> Work:
        """Put or add this rank's range of `scale` times the mean of `whole` into `own`; add its squares to `sumsq`."""

    def reduce_pieces(self, own: Tensor, pieces: Sequence[Tensor], *, accumulate: bool, sumsq: Tensor) -> Work:
        """`reduce` of the buffer that these flat tensors would make, end to end. Ranks may cut it differently."""
        return self.reduce(own, torch.cat(list(pieces)), accumulate=accumulate, sumsq=sumsq)

    @abstractmethod
    def average(self, whole: Tensor) -> Work:
        """Replace `whole` by its mean over ranks."""

    @abstractmethod
    def broadcast(self, buffer: Tensor, source: int) -> None:
        """Give every rank the buffer of rank `source`."""

    @abstractmethod
    def vote(self, values: Sequence[int]) -> list[int]:
        """The greatest of each value over ranks. It runs on the host, and no rank leaves before all have come."""

    @abstractmethod
    def sum(self, values: Tensor) -> None:
        """Replace a few float64 values by their sums over ranks. It does not wait for the device."""

    def total(self, value: Tensor) -> float:
        """The sum over ranks of one float64 element. It waits for the device."""
        self.traffic["total"] += 1
        self.sum(value := value.clone())
        return value.item()

    def share(self, buffers: Sequence[tuple[int, torch.dtype]]) -> list[SharedRange] | None:
        """Zeroed buffers of these sizes that all ranks see, or None where ranks share no memory."""
        return None

    def _count(self, kind: str, *whole: Tensor) -> None:
        self.traffic[kind] += 1
        self.traffic[f"{kind} bytes"] += sum(piece.nbytes for piece in whole)


class LocalTransport(Transport):
    """One rank, which owns everything."""

    name = "one rank"

    def __init__(self) -> None:
        super().__init__(0, 1)

    def gather(self, whole: Tensor, own: Tensor) -> Work:
        if whole.data_ptr() != own.data_ptr():
            whole.copy_(own)
        return Work()

    def reduce(self, own: Tensor, whole: Tensor, *, accumulate: bool, sumsq: Tensor, scale: float = 1.0) -> Work:
        kernels.reduce(own, [whole], scale=scale, accumulate=accumulate, sumsq=sumsq)
        return Work()

    def average(self, whole: Tensor) -> Work:
        return Work()

    def broadcast(self, buffer: Tensor, source: int) -> None:
        return None

    def vote(self, values: Sequence[int]) -> list[int]:
        return list(values)

    def sum(self, values: Tensor) -> None:
        return None
