"""Each rank edits only its part of a gradient, so edits that differ would be mixed unseen. The step compares them."""

from __future__ import annotations

import hashlib
import zlib
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shardwise_comm import Group, RankError
from shardwise_zero_partition._storage.unit import Segment

_TOLERANCE = 1e-3  # Of an operand's norm. Ranks may round differently while they compute the same operand.
_SUMMING_ERROR = 1e-6
_KEPT_OPERANDS = 8
_EDITS_DIFFER = (
    "The ranks have changed {} in different ways since the last step. p.grad is one mean over all ranks, so every rank "
    "must run backward, and then make the same edits with the same values. To weigh this rank's share, scale its loss, "
    "and to add a gradient of its own, assign it to p.grad. With experts, clip by max_norm."
)


@dataclass
class Edits:
    """What has been done to some values."""

    calls: list[object] = field(default_factory=list)  # Operators and numbers, to be compared as text.
    operands: list[Tensor] = field(default_factory=list)  # A `summary` of each tensor.

    def __add__(self, later: Edits) -> Edits:
        """Of bounded size, since a running average may be edited for the whole run."""
        operands = self.operands + later.operands
        if len(operands) > _KEPT_OPERANDS:
            operands = [torch.stack(operands[:-_KEPT_OPERANDS]).sum(0), *operands[-_KEPT_OPERANDS:]]
        return Edits([_checksum(self.calls + later.calls)], operands)


class EditLog:
    """What the user's code has done to each gradient. Experts differ among ranks anyway, and are left out."""

    def __init__(self) -> None:
        self._edits: defaultdict[Segment, Edits] = defaultdict(Edits)

    def note(self, segment: Segment, edits: Edits) -> None:
        if not segment.unit.storage.mesh_info.is_expert:
            self._edits[segment].calls += edits.calls
            self._edits[segment].operands += edits.operands

    def so_far(self, segment: Segment) -> Edits:
        return Edits() + self._edits.get(segment, Edits())

    def forget(self, segment: Segment) -> Edits:
        return self._edits.pop(segment, None) or Edits()

    def clear(self) -> None:
        self._edits.clear()

    def fingerprint(self, settings: object) -> int:
        """If all ranks have the same, and it is not 0, there is nothing to `compare`."""
        if any(log.operands for log in self._edits.values()):
            return 0
        return digest(str([settings, [(segment.serial, log.calls) for segment, log in self._edits.items()]]).encode())

    def compare(self, group: Group, model: int, segments: list[Segment], pending: object, settings: object) -> None:
        """Meet for the step, and raise RankError on all ranks unless they agree.

        Args:
            group: The data-parallel ranks.
            model: A number that tells it from others.
            segments: Those that have a gradient.
            pending: More about their edits, compared as text.
            settings: The optimizer's, likewise.
        """
        logs = {segment: self._edits.get(segment) or Edits() for segment in segments}
        edits = _checksum([pending, [(log.calls, len(log.operands)) for log in logs.values()]])
        rates = _checksum(settings)
        votes = group.sequencer.meet(
            "the optimizer step", model, ballot=lambda: [edits, -edits, rates, -rates], is_step=True
        )
        if votes[0] != -votes[1]:
            raise RankError(_EDITS_DIFFER.format("their gradients"))
        if votes[2] != -votes[3]:
            raise RankError(
                f"The ranks have different learning rates; this one has {settings}. Step the scheduler alike on every "
                "rank. If it follows a loss, average that over the ranks first."
            )
        owners = [segment for segment, log in logs.items() for _ in log.operands]
        compare_operands(group, owners, [operand for log in logs.values() for operand in log.operands])


def compare_operands(group: Group, owners: list[Segment], operands: list[Tensor]) -> None:
    """Raise RankError on all ranks, which must have met, unless each `summary` is the same on all."""
    if not operands or group.world_size == 1:
        return
    everyone = torch.tensor(group.all_gather_object(torch.stack(operands).tolist()), dtype=torch.float64, device="cpu")
    allowed = everyone[0, :, -1:]
    differs = ((everyone - everyone[0]).abs() > allowed) | (everyone.isfinite() != everyone[0].isfinite())
    for segment, is_different in zip(owners, differs.any(2).any(0).tolist(), strict=True):
        if is_different:
            raise RankError(_EDITS_DIFFER.format(f"the gradient of {segment.name}"))


def digest(data: bytes) -> int:
    """A positive number that fits in a vote, and is wide enough to stand for the data."""
    return 1 + int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "little")


def _checksum(value: object) -> int:
    return zlib.crc32(str(value).encode())


def summary(operand: Tensor, device: torch.device) -> Tensor:
    """Its sum, its norm, a sum that depends on the order, and how far those of another rank may be off.

    Counts and single numbers must be exact.
    """
    if operand.is_sparse:
        operand = operand.to_dense()
    is_exact = operand.numel() == 1 or not (operand.is_floating_point() or operand.is_complex())
    values = torch.view_as_real(operand.resolve_conj()) if operand.is_complex() else operand
    values = values.detach().to(torch.promote_types(values.dtype, torch.float32))
    norm = torch.linalg.vector_norm(values)
    allowed = norm * (_SUMMING_ERROR if is_exact else _TOLERANCE)
    ordered = torch.arange(values.numel(), dtype=values.dtype, device=values.device).cos_().dot(values.reshape(-1))
    return torch.stack([values.sum(), norm, ordered, allowed]).to(device, torch.float64)
