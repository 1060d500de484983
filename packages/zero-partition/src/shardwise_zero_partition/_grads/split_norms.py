"""The norms of `.grad` in a model that is split over ranks, so that clipping finds what one process would.

The norm of a slice is that of the whole tensor. A pipeline's stage cannot list the parameters of the others, so there
each norm is a `_StageNorm`, and a total of all of them takes in those of the other stages.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise_comm import Group, RankError
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._grads.reducer import Reducer
from shardwise_zero_partition._grads.source import Norm
from shardwise_zero_partition._storage.unit import Segment

_OF_SLICES = "the norm of a split parameter's gradient, which every rank must ask for"
_OF_STAGES = "the norm of all stages' gradients (if a stage has none, clip by max_norm)"
_OF_ONE_STAGE = (
    "A sum of gradients' norms that the script makes itself has only this stage's parameters. For the whole model's "
    "norm, give all gradients to torch.nn.utils.get_total_norm or clip_grad_norm_, or clip by max_norm."
)
_TOTALS = (torch.linalg.vector_norm, torch.linalg.norm, torch.norm, Tensor.norm)
_TOTALS += (torch.sum, Tensor.sum, torch.max, Tensor.max)  # type: ignore[assignment]


class SplitNorms:
    """`slices` has the ranks that hold the rest of each parameter that is cut. `stages` has one rank of each stage."""

    def __init__(self, reducer: Reducer, slices: Mapping[Segment, Group], stages: Group | None) -> None:
        self.slices = slices
        self.stages = stages
        self._reducer = reducer
        self._by_ranks: dict[Group, list[Segment]] = {}
        for segment in sorted(slices, key=lambda segment: (slices[segment].ranks, segment.name)):
            self._by_ranks.setdefault(slices[segment], []).append(segment)

    def of_wholes(self, of_slice: Callable[[Segment], Norm], order: float) -> dict[Segment, float]:
        """For all of `slices`. The ranks meet, so one that asks alone gets an error."""
        self._reducer.group.sequencer.meet(_OF_SLICES, order)
        own = {segment: of_slice(segment) for some in self._by_ranks.values() for segment in some}
        norms: dict[Segment, float] = {}
        for ranks, segments in self._by_ranks.items():
            values: list[Any] = [own[segment] for segment in segments]
            values = torch.stack(values).tolist() if isinstance(values[0], Tensor) else values
            ranks.sequencer.meet(_OF_SLICES, order)
            table = torch.tensor(ranks.all_gather_object(values), dtype=torch.float64, device="cpu")
            norms.update(zip(segments, torch.linalg.vector_norm(table, order, dim=0).tolist(), strict=True))
        return norms

    def marked(self, norm: Tensor, segment: Segment) -> Tensor:
        """What the user's code gets for the norm of this segment's gradient."""
        return norm if self.stages is None else _StageNorm.of(norm, self, [segment])

    def of_all_stages(self, norms: Tensor, segments: list[Segment | None]) -> Tensor:
        """The same list on every stage, with each tied parameter once."""
        assert self.stages is not None
        self.stages.sequencer.meet(_OF_STAGES)
        expected = {each for unit in self._reducer.accumulators for each in unit.with_gradient() if each.slot.numel}
        ties = [None if segment is None else segment.unit.storage.mesh_info.tie for segment in segments]
        counted = [norm for norm, tie in zip(norms.tolist(), ties, strict=True) if tie is None or tie.ranks.rank == 0]
        everyone = self.stages.all_gather_object((counted, [each.name for each in expected.difference(segments)]))
        if missing := [name for _, names in everyone for name in names]:
            raise RuntimeError(
                f"In a pipeline, a total of gradients' norms must have all of them, and this one lacks {min(missing)}. "
                "Give it model.parameters(), or clip by max_norm, which counts those of the optimizer."
            )
        return norms.new_tensor([norm for some, _ in everyone for norm in some])

    def warn_of_one_stage(self) -> None:
        if self._reducer.group.everyone.rank == 0:
            self._reducer.notices.warn(_OF_ONE_STAGE)

    def compare(self, factors: Collection[float]) -> None:
        """At the step. A rank that has scaled all its gradients otherwise than the rest has seen only its own norm.

        `factors` are what this rank's were multiplied by. It is empty if that is no longer known.
        """
        code = zlib.crc32(str(list(factors)).encode())
        for ranks in [*self._by_ranks, *filter(None, [self.stages])]:
            ranks.sequencer.meet("the optimizer step")
            most, least, is_mixed = ranks.transport.vote([code, -code, int(len(factors) != 1)])
            if most != -least and not is_mixed:
                raise RankError(
                    f"Ranks {list(ranks.ranks)} split one model, and have multiplied their gradients by different "
                    "numbers, as a norm of only their own part would make them. Clip by max_norm or clip_grad_norm_."
                )


class _StageNorm(Tensor):
    """One norm or a stack of them. Any other use than that of `get_total_norm` gives a plain tensor, and a warning."""

    owner: SplitNorms
    segments: list[Segment | None]

    @classmethod
    def of(cls, values: Tensor, owner: SplitNorms, segments: list[Segment | None]) -> Tensor:
        marked = values.as_subclass(cls)
        marked.owner = owner
        marked.segments = segments
        return marked

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = next(each for each in _torch_private.tensors_in((args, kwargs)) if isinstance(each, cls))
        with _torch_private.unintercepted():
            if func in _TOTALS and args and args[0] is first and first.ndim == 1:
                return func(first.owner.of_all_stages(first, first.segments), *args[1:], **kwargs)
            result = func(*args, **kwargs)
            if func in (Tensor.to, Tensor.float, Tensor.detach) and args[0] is first:
                return cls.of(result, first.owner, first.segments)
            if func is torch.stack and args and result.ndim == 1:
                return cls.of(result, first.owner, [getattr(each, "segments", [None])[0] for each in args[0]])
        if func.__name__ != "__get__":  # Such as its device.
            first.owner.warn_of_one_stage()
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)
