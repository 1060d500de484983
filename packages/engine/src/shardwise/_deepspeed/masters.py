"""The fp32 masters, as DeepSpeed shows them: for each parameter group, one flat tensor of this rank's parts.

Ours lie in units, which mix groups. So a script gets a copy, from its first request on. The copy follows each step,
and its edits are applied by the next call that reads the masters.
"""

from __future__ import annotations

import functools
import itertools

import torch
from torch import Tensor

from shardwise._core.model import ShardedModel
from shardwise_zero_partition import Segment, Unit

_EDITS = "the use of edited fp32 partitions (edit them on every rank, or call optimizer.update_lp_params())"


class _Copy:
    def __init__(self, segments: tuple[Segment, ...], device: torch.device) -> None:
        bounds = itertools.pairwise(itertools.accumulate((s.stop - s.start for s in segments), initial=0))
        self.places = {segment: slice(*pair) for segment, pair in zip(segments, bounds, strict=True)}
        dtype = functools.reduce(torch.promote_types, (segment.unit.dtype for segment in segments), torch.float32)
        self.values = torch.zeros(sum(s.stop - s.start for s in segments), dtype=dtype, device=device)
        self._given = self.values.clone()  # An edit through `.data` leaves no other trace.
        for segment in segments:
            self.follow(segment)

    @property
    def is_edited(self) -> bool:
        return bool(self._edited(slice(None)).any())

    def follow(self, segment: Segment, *, keeps_edits: bool = True) -> None:
        place = self.places[segment]
        current = segment.precise_part()
        self.values.data[place] = self.with_edits(segment, current) if keeps_edits else current
        self._given[place] = current

    def with_edits(self, segment: Segment, part: Tensor) -> Tensor:
        place = self.places[segment]
        return torch.where(self._edited(place), self.values.data[place], part.to(self.values.device))

    def _edited(self, place: slice) -> Tensor:
        return ~torch.isclose(self.values.data[place], self._given[place], rtol=0, atol=0, equal_nan=True)


class Masters:
    def __init__(self, model: ShardedModel) -> None:
        self._model = model
        self._copies: dict[tuple[Segment, ...], _Copy] = {}

    def groups(self) -> list[tuple[Segment, ...]]:
        """Each of the optimizer's groups, without its frozen parameters."""
        updater = self._model.updater
        if updater is None:
            raise RuntimeError(self._model.wording.closed)
        return [tuple(s for s in group if s.param.requires_grad) for group in updater.update.groups()]

    def by_unit(self) -> dict[Unit, list[Segment]]:
        """The same parameters, in the order of the model's units."""
        trained = set(itertools.chain(*self.groups()))
        found = {unit: [s for s in unit.segments if s in trained] for unit in self._model.units}
        return {unit: segments for unit, segments in found.items() if segments}

    def partitions(self) -> list[Tensor]:
        self.follow()
        return [self._copy_of(group).values for group in self.groups()]

    def fragment(self, segment: Segment, group: tuple[Segment, ...], *, keeps_edits: bool = True) -> Tensor:
        """One parameter's range of its group's partition."""
        copy = self._copy_of(group)
        copy.follow(segment, keeps_edits=keeps_edits)
        return copy.values.data[copy.places[segment]]

    def follow(self, only: Segment | None = None, *, keeps_edits: bool = True) -> None:
        """Bring the copies up to date."""
        for copy in self._copies.values():
            for segment in copy.places if only is None else copy.places.keys() & {only}:
                copy.follow(segment, keeps_edits=keeps_edits)

    def apply_edits(self) -> None:
        """If there are any, every rank must have some."""
        if any(copy.is_edited for copy in self._copies.values()):
            self.write_weights(_EDITS)

    def write_weights(self, label: str, *, masters_win: bool = False) -> None:
        """Apply the edits, and make all ranks' weights of the masters. Every rank must call it.

        Args:
            label: Names the call in errors.
            masters_win: Undo edits of the weights, which otherwise reach the masters.
        """
        model = self._model
        model.require_loaded(label)
        model.join(label)
        model.write_back()
        trained = self.by_unit()

        def change(unit: Unit) -> None:
            master = unit.master(refresh=not masters_win)
            for segment in trained[unit]:
                part = master[segment.start : segment.stop]
                for copy in self._copies.values():
                    if segment in copy.places:
                        part.copy_(copy.with_edits(segment, part))
                if master is not unit.weights:
                    unit.weights[segment.start : segment.stop].copy_(part)
            model.stores.evict(master, unit.weights)

        model.update(trained, change)
        self.follow(keeps_edits=False)

    def take_weights(self) -> None:
        """Give the masters the weights' values, and no finer ones. It needs no other rank."""
        self._model.require_loaded("refresh_fp32_params()")
        for unit, segments in self.by_unit().items():
            if unit.dtype.itemsize < 4:
                for segment in segments:
                    segment.set_part(segment.precise_part().to(unit.dtype))
        self.follow(keeps_edits=False)

    def close(self) -> None:
        self._copies = {}

    def _copy_of(self, group: tuple[Segment, ...]) -> _Copy:
        if group not in self._copies:
            with torch.inference_mode(False):
                self._copies[group] = _Copy(group, self._model.group.device)
        return self._copies[group]
