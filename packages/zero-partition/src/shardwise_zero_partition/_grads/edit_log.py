"""Each rank edits only its part of a gradient, so edits that differ would be mixed unseen. The step compares them."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from shardwise_comm import Group, RankError
from shardwise_zero_partition._storage.unit import Segment

_TOLERANCE = 1e-3  # Of an operand's norm. Ranks may round differently while they compute the same operand.
_EDITS_DIFFER = (
    "The ranks have changed {} in different ways since the last step. p.grad is one mean over all ranks, so every rank "
    "must run backward, and then make the same edits with the same values. To weigh this rank's share, scale its loss, "
    "and to add a gradient of its own, assign it to p.grad. With experts, clip by max_norm."
)


class EditLog:
    """What the user's code has done to each gradient. Experts differ among ranks anyway, and are left out."""

    def __init__(self) -> None:
        self._calls: defaultdict[Segment, list[object]] = defaultdict(list)
        self._operands: defaultdict[Segment, list[Tensor]] = defaultdict(list)  # The sum and the norm of each.

    def note(self, segment: Segment, call: object, operands: Iterable[Tensor] = ()) -> None:
        """`call` is compared as text."""
        if not segment.unit.storage.mesh_info.is_expert:
            self._calls[segment].append(call)
            for operand in operands:
                self._operands[segment].append(_summary(operand).to(segment.unit.device))
                self._calls[segment].append(operand.shape)

    def forget(self, segment: Segment) -> None:
        self._calls.pop(segment, None)
        self._operands.pop(segment, None)

    def clear(self) -> None:
        self._calls.clear()
        self._operands.clear()

    def compare(self, group: Group, segments: list[Segment], pending: object, settings: object) -> None:
        """Raise RankError on all ranks, which must have met, unless they agree.

        Args:
            group: The data-parallel ranks.
            segments: Those that have a gradient.
            pending: More about their edits, compared as text.
            settings: The optimizer's, likewise.
        """
        edits = _checksum([pending, [self._calls.get(segment) for segment in segments]])
        rates = _checksum(settings)
        votes = group.transport.vote([edits, -edits, rates, -rates])
        if votes[0] != -votes[1]:
            raise RankError(_EDITS_DIFFER.format("their gradients"))
        if votes[2] != -votes[3]:
            raise RankError(
                f"The ranks have different learning rates; this one has {settings}. Step the scheduler alike on every "
                "rank. If it follows a loss, average that over the ranks first."
            )
        owners = [segment for segment in segments for _ in self._operands.get(segment, ())]
        if not owners or group.world_size == 1:
            return
        mine = torch.stack([summary for segment in segments for summary in self._operands.get(segment, ())])
        everyone = torch.tensor(group.all_gather_object(mine.tolist()), dtype=torch.float64, device="cpu")
        allowed = _TOLERANCE * everyone[0, :, 1:]
        differs = ((everyone - everyone[0]).abs() > allowed) | (everyone.isfinite() != everyone[0].isfinite())
        for segment, is_different in zip(owners, differs.any(2).any(0).tolist(), strict=True):
            if is_different:
                raise RankError(_EDITS_DIFFER.format(f"the gradient of {segment.name}"))


def _checksum(value: object) -> int:
    return zlib.crc32(str(value).encode())


def _summary(operand: Tensor) -> Tensor:
    values = torch.view_as_real(operand.resolve_conj()) if operand.is_complex() else operand
    values = values.detach().to(torch.promote_types(values.dtype, torch.float32))
    return torch.stack([values.sum(), torch.linalg.vector_norm(values)]).double()
