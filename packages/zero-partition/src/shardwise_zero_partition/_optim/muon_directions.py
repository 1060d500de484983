"""Muon's directions for sharded matrices: each is found on one rank, its owner.

A matrix that lies in its owner's shard does not travel. The pieces of the others go to their owners in one all-to-all
for several units, and come back in another.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise_comm import Transport
from shardwise_zero_partition._optim.muon_owners import Task, choose_owners
from shardwise_zero_partition._optim.muon_rules import MuonRules, TorchMuonRules
from shardwise_zero_partition._storage.unit import Segment, Unit

_ALLOWANCE = 0.09  # What balancing may bring a rank's bytes up to, over those of one reduction and one gather.
Groups = Mapping[Segment, Mapping[str, Any]]


class _Matrix(NamedTuple):
    """A parameter, or some of the matrices that it is a batch of. Bounds are in its flat form."""

    segment: Segment
    shape: tuple[int, ...]
    dtype: torch.dtype  # In which it travels.
    pieces: dict[int, tuple[int, int]]  # By rank, ascending.

    def shaped(self, flat: Tensor) -> Tensor:
        return self.segment.shaped(flat) if self.shape == self.segment.slot.codec.shape else flat.view(self.shape)

    def flat(self, value: Tensor) -> Tensor:
        return (value.permute(self.segment.order) if self.segment.order else value).reshape(-1)

    def piece_in(self, values: Mapping[Unit, Tensor], rank: int) -> Tensor:
        """This rank's piece, within tensors that are laid out like the units' shards."""
        unit = self.segment.unit
        start, stop = self.pieces[rank]
        return values[unit].narrow(0, self.segment.slot.offset + start - unit.storage.first, stop - start)

    def length(self, rank: int) -> int:
        start, stop = self.pieces[rank]
        return stop - start


class _Exchange:
    """The matrices of one dtype that travel. Buffers hold the pieces by the other rank, and then in their order."""

    def __init__(self, owned: Sequence[tuple[_Matrix, int]], transport: Transport) -> None:
        self.dtype = owned[0][0].dtype
        self.count = len(owned)
        self._transport = transport
        rank = transport.rank
        self.held = [(number, matrix) for number, (matrix, _) in enumerate(owned) if rank in matrix.pieces]
        self.own = [(number, matrix) for number, (matrix, owner) in enumerate(owned) if owner == rank]
        self.leaving = sorted((owned[number][1], number, m) for number, m in self.held if owned[number][1] != rank)
        self.arriving = sorted((other, number, m) for number, m in self.own for other in m.pieces if other != rank)
        self._there = [[0] * transport.world_size for _ in range(transport.world_size)]
        for matrix, owner in owned:
            for other in matrix.pieces.keys() - {owner}:
                self._there[other][owner] += matrix.length(other)
        self._back = list(zip(*self._there, strict=True))

    def run(self, muon: MuonRules, groups: Groups, values: Mapping[Unit, Tensor]) -> Iterator[None]:
        """It pauses while the pieces travel to their owners."""
        transport = self._transport
        rank = transport.rank
        like = next(iter(values.values()))
        sent = like.new_empty(sum(self._there[rank]), dtype=self.dtype)
        received = like.new_empty(sum(self._back[rank]), dtype=self.dtype)
        outgoing = sent.split([matrix.length(rank) for _, _, matrix in self.leaving])
        parts = received.split([matrix.length(other) for other, _, matrix in self.arriving])
        incoming = {(number, other): part for (other, number, _), part in zip(self.arriving, parts, strict=True)}
        is_narrow = self.dtype.itemsize == 2
        norms = self._norms(values) if is_narrow and not isinstance(muon, TorchMuonRules) else None
        for (_, number, matrix), part in zip(self.leaving, outgoing, strict=True):
            piece = matrix.piece_in(values, rank)
            part.copy_(piece if norms is None else piece / norms[number])
        work = transport.all_to_all(received, sent, self._there)
        yield
        work.wait()

        def gain(matrix: _Matrix) -> float:
            return muon.gain(matrix.shape, groups[matrix.segment]) if is_narrow else 1.0

        for number, matrix in self.own:
            places = [matrix.piece_in(values, r) if r == rank else incoming[number, r] for r in matrix.pieces]
            lengths = [len(place) for place in places]
            flat = values[matrix.segment.unit].new_empty(sum(lengths))
            for other, place, part in zip(matrix.pieces, places, flat.split(lengths), strict=True):
                if norms is None:
                    part.copy_(place)
                else:  # With all pieces rounded, `direction` comes to the same values, although their norm has moved.
                    rounded = (place / norms[number]).to(self.dtype) if other == rank else place
                    part.copy_(rounded).mul_(norms[number])
            flat = matrix.flat(muon.direction(matrix.shaped(flat), groups[matrix.segment]))
            for other, place, part in zip(matrix.pieces, places, flat.split(lengths), strict=True):
                place.copy_(part / gain(matrix) if is_narrow and other != rank else part)
        transport.all_to_all(sent, received, self._back).wait()
        for (_, _, matrix), part in zip(self.leaving, outgoing, strict=True):
            matrix.piece_in(values, rank).copy_(part).mul_(gain(matrix))

    def _norms(self, values: Mapping[Unit, Tensor]) -> Tensor:
        """What `direction` divides by before it rounds. A piece that is rounded in the same way loses nothing."""
        sums = next(iter(values.values())).new_zeros(self.count, dtype=torch.float64)
        for number, matrix in self.held:
            sums[number] = torch.linalg.vector_norm(matrix.piece_in(values, self._transport.rank))
        self._transport.all_reduce_sum(sums.square_())
        return sums.sqrt_().add_(1e-7)


class Directions:
    """The plan for some matrices, of units that have one transport. It lasts from step to step.

    Args:
        muon: The rules.
        narrow: For each matrix, its `narrow_dtype`.
        transport: None if this rank has the units whole.
    """

    def __init__(
        self, muon: MuonRules, narrow: Mapping[Segment, torch.dtype | None], transport: Transport | None
    ) -> None:
        self._muon = muon
        self._rank = rank = transport.rank if transport else 0
        world_size = transport.world_size if transport else 1
        matrices = [matrix for segment, dtype in narrow.items() for matrix in _cut(muon, segment, dtype)]
        usual = 2 * (world_size - 1) * sum(unit.storage.shard.nbytes for unit in {s.unit for s in narrow})
        owners = choose_owners([_task(matrix) for matrix in matrices], world_size, _ALLOWANCE * usual)
        self._local = []
        travelling: dict[torch.dtype, list[tuple[_Matrix, int]]] = {}
        for matrix, owner in zip(matrices, owners, strict=True):
            if matrix.pieces.keys() != {owner}:
                travelling.setdefault(matrix.dtype, []).append((matrix, owner))
            elif owner == rank:
                self._local.append(matrix)
        self._exchanges = [_Exchange(owned, transport) for owned in travelling.values() if transport]

    def find(self, groups: Groups, values: Mapping[Unit, Tensor]) -> None:
        """Turn what `advance` left in `values`, each laid out like its unit's shard, into directions.

        All ranks of the transport must call it.
        """
        with torch.autocast(next(iter(values)).device.type.replace("meta", "cpu"), enabled=False):
            running = [exchange.run(self._muon, groups, values) for exchange in self._exchanges]
            for exchange in running:
                next(exchange)
            for matrix in self._local:
                whole = matrix.shaped(matrix.piece_in(values, self._rank))
                whole.copy_(self._muon.direction(whole, groups[matrix.segment]))
            for exchange in running:
                next(exchange, None)


def _cut(muon: MuonRules, segment: Segment, narrow: torch.dtype | None) -> Iterator[_Matrix]:
    """A batch is cut around each matrix that spans shards."""
    slot = segment.slot
    if not slot.numel:
        return
    size = len(segment.unit.storage.shard)
    whole = tuple(slot.codec.shape)
    each = math.prod(whole[muon.batch_dims(len(whole)) :])
    bounds = {0, slot.numel}
    if not segment.order:
        for border in range(-slot.offset % size, slot.numel, size):
            bounds |= {border // each * each, -(-border // each) * each}
    for start, stop in itertools.pairwise(sorted(bounds)):
        first, last = slot.offset + start, slot.offset + stop
        pieces = {
            rank: (max(first, rank * size) - slot.offset, min(last, (rank + 1) * size) - slot.offset)
            for rank in range(first // size, -(-last // size))
        }
        shape = whole if stop - start == slot.numel else ((stop - start) // each, *whole[-2:])
        # The matrices of a batch have a norm each, so they could not be scaled together.
        dtype = narrow if narrow and stop - start == each else torch.promote_types(segment.unit.dtype, torch.float32)
        yield _Matrix(segment, shape, dtype, pieces)


def _task(matrix: _Matrix) -> Task:
    shape = matrix.shape
    sides = (shape[0], math.prod(shape[1:])) if len(shape) == 4 else shape[-2:]
    held = {rank: matrix.length(rank) * matrix.dtype.itemsize for rank in matrix.pieces}
    return Task(math.prod(shape) * min(sides), held)
