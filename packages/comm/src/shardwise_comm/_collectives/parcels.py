"""An exchange of byte ranges by gloo's sends and receives, in which a sender neither joins its pieces nor sends zeros.

The gradient of an embedding, of an idle expert, or of a branch that only other ranks took, is mostly zeros. A receiver
cannot know that, or how the sender's range is cut, so a list of the parcels goes ahead.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise_comm._collectives.courier import TRANSFER_TAG

_MOST_PIECES = 32  # For one rank. Further ones are joined.
_MOST_PARCELS = 2 * _MOST_PIECES
_BLOCK = 1024  # Bytes that are left out together.
_SAMPLES = 64  # Blocks that tell whether to look at all of them.
_FULLEST = 0.25  # The share of blocks with values, above which a piece goes as it is.
_AS_IT_IS = -1


class _Parcel(NamedTuple):
    nbytes: int  # Of the range that it stands for.
    blocks: int  # How many of them travel, or `_AS_IT_IS`.
    messages: tuple[Tensor, ...]  # The bytes, or the numbers of the blocks and then their bytes.


def cut(pieces: Sequence[Tensor], size: int) -> list[list[Tensor]]:
    """The parts of flat pieces that lie in each range of `size` elements."""
    ranges: list[list[Tensor]] = []
    room = 0
    for piece in pieces:
        while len(piece):
            if not room:
                ranges.append([])
                room = size
            ranges[-1].append(piece[:room])
            piece = piece[room:]
            room -= len(ranges[-1][-1])
    return ranges


def trade(group: Any, inboxes: Mapping[int, Tensor], outboxes: Mapping[int, Sequence[Tensor]]) -> None:
    """A courier's job: fill each rank's inbox with the pieces that it has for this rank, end to end."""
    lists = {peer: torch.empty(_MOST_PARCELS, 2, dtype=torch.int64, device="cpu") for peer in inboxes}
    arrivals = {peer: group.recv([listed], peer, TRANSFER_TAG) for peer, listed in lists.items()}
    works = []
    for peer, pieces in outboxes.items():
        parcels = [parcel for piece in _few(pieces) for parcel in _pack(piece.view(torch.uint8))]
        rows = [parcel[:2] for parcel in parcels] + [(0, 0)] * (_MOST_PARCELS - len(parcels))
        messages = [torch.tensor(rows, device="cpu"), *itertools.chain(*(parcel.messages for parcel in parcels))]
        works += [group.send([message], peer, TRANSFER_TAG) for message in messages]
    packed = []
    for peer, arrival in arrivals.items():
        arrival.wait()
        rows = [row for row in lists[peer].tolist() if row[0]]
        places = inboxes[peer].view(torch.uint8).split([nbytes for nbytes, _ in rows])
        for place, (_, blocks) in zip(places, rows, strict=True):
            messages = [place]
            if blocks != _AS_IT_IS:
                messages = [place.new_empty(blocks, dtype=torch.int64), place.new_empty(blocks, _BLOCK)]
                packed.append((place.view(-1, _BLOCK), *messages))
            works += [group.recv([message], peer, TRANSFER_TAG) for message in messages if len(message)]
    for place, _, _ in packed:
        place.zero_()
    for work in works:
        work.wait()
    for place, numbers, values in packed:
        place.index_copy_(0, numbers, values)


def _few(pieces: Sequence[Tensor]) -> Sequence[Tensor]:
    if len(pieces) <= _MOST_PIECES:
        return pieces
    return [*pieces[: _MOST_PIECES - 1], torch.cat(list(pieces[_MOST_PIECES - 1 :]))]


def _pack(piece: Tensor) -> Iterator[_Parcel]:
    count = len(piece) // _BLOCK
    blocks = piece[: count * _BLOCK].view(count, _BLOCK)
    if count >= _SAMPLES and _with_values(blocks[:: count // _SAMPLES]).numel() <= 2 * _FULLEST * _SAMPLES:
        numbers = _with_values(blocks)
        if len(numbers) <= _FULLEST * count:
            yield _Parcel(
                blocks.numel(), len(numbers), (numbers, blocks.index_select(0, numbers)) if len(numbers) else ()
            )
            piece = piece[blocks.numel() :]
    if len(piece):
        yield _Parcel(len(piece), _AS_IT_IS, (piece,))


def _with_values(blocks: Tensor) -> Tensor:
    """The numbers of the blocks in which any bit is set."""
    return blocks.amax(dim=1).nonzero().flatten()
