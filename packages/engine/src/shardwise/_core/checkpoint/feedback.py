"""The error feedback of quantised gradients. Each rank has its own, which fits only the layout that made it."""

from __future__ import annotations

import functools
import zlib

from shardwise._core.checkpoint.contents import Contents
from shardwise._core.checkpoint.inventory import whole
from shardwise._core.checkpoint.plan import LoadPlan
from shardwise._core.model import ShardedModel
from shardwise_zero_partition import Unit


class FeedbackPart:
    """It starts from zero wherever a checkpoint has none that fits, as it does every so often anyway."""

    def __init__(self, model: ShardedModel) -> None:
        self._model = model

    def save(self, contents: Contents) -> None:
        steps = {}
        for unit, feedback in self._model.error_feedback.items():
            if feedback.tensor is not None:
                steps[self._name(unit)] = feedback.finished_steps
                contents.ranges.append(whole(self._name(unit), feedback.tensor))
        if steps:
            contents.objects["feedback_steps"] = steps

    def plan_load(self, plan: LoadPlan) -> None:
        fits = plan.options.optimizer and plan.source.same_world
        steps = (plan.source.own("feedback_steps") if fits else None) or {}

        def restore(unit: Unit, name: str) -> None:
            plan.read(self._model.error_feedback[unit].restart(steps[name]), name, 0, ())

        for unit, feedback in self._model.error_feedback.items():
            if (name := self._name(unit)) in steps:
                plan.reads.append((name, 0, feedback.nbytes))
                plan.writes.append(functools.partial(restore, unit, name))
            elif feedback.tensor is not None:
                plan.writes.append(feedback.restart)

    def _name(self, unit: Unit) -> str:
        layout = [(segment.name, segment.slot.offset, segment.order) for segment in unit.segments]
        placement = () if unit.storage.hops is None else unit.storage.hops.placement
        ranks = (unit.transport.rank, unit.transport.world_size, *placement)
        digest = zlib.crc32(repr((layout, unit.numel, *ranks)).encode())
        return f"feedback/{self._model.group.everyone.rank}/{unit.segments[0].name}/{digest:08x}"
