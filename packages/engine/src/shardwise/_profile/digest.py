"""From one rank's events to its sums. Every moment of a step is counted once."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardwise._profile import tracer
from shardwise._profile.report import LETTERS, MOST_SPANS, STRIP_LENGTH, Activity, Layer, Span
from shardwise_comm import Event

# Where events overlap, the one that comes first here names the moment.
_ACTIVITIES: dict[str, Activity] = {
    **dict.fromkeys(("host_wait", "device_wait", tracer.STALL, "exchange"), "waiting"),
    "step": "optimizer",
    **dict.fromkeys(("backward", tracer.BACKWARD_PASS, tracer.MODEL_BACKWARD, tracer.LAYER_BACKWARD), "backward"),
    **dict.fromkeys(("forward", tracer.MODEL_CALL, tracer.LAYER_FORWARD), "forward"),
}
_PHASES: tuple[Activity, ...] = ("optimizer", "backward", "forward")
_LAYER_KINDS = {tracer.LAYER_FORWARD: "forward", tracer.LAYER_BACKWARD: "backward"}
_CAUSES = {
    "all_gather": "gathers",
    "reduce_scatter": "reductions",
    "all_to_all": "reductions",
    "all_reduce_mean": "reductions",
}


@dataclass(kw_only=True)
class StepSums:
    """One step of one rank, in seconds."""

    seconds: dict[Activity, float]
    loading: float  # The part of "outside" that comes just before a micro-batch's first forward.
    waits: dict[str, float]  # By cause: "gathers", "reductions", "exchanges", "pipeline" or "agreement".
    communication: float
    backward_passes: int
    gathered_bytes: int

    @property
    def length(self) -> float:
        return sum(self.seconds.values())

    @property
    def busy(self) -> float:
        return self.length - self.seconds["waiting"]


class _Timed(NamedTuple):
    kind: str
    unit: str
    bytes: int
    start: float
    end: float


class _Piece(NamedTuple):
    """A stretch in which no event begins or ends."""

    start: float
    end: float
    phase: Activity
    layer: _Timed | None
    wait: _Timed | None
    communicates: bool

    @property
    def activity(self) -> Activity:
        return self.phase if self.wait is None else "waiting"


class Step:
    """The events of one step, with times from its start."""

    def __init__(self, events: Sequence[_Timed], length: float) -> None:
        self.length = length
        self._events = events
        self._collectives = sorted((each for each in events if each.kind in tracer.COLLECTIVES), key=lambda e: e.end)
        self._ends = [each.end for each in self._collectives]
        self._pieces = list(self._cut())

    def sums(self) -> StepSums:
        seconds = dict.fromkeys(LETTERS, 0.0)
        waits: dict[str, float] = defaultdict(float)
        loading = communication = gap = 0.0
        # Between two forwards a script generates, or works on another model's output. Only a pipeline loads there.
        is_pipeline = any(each.kind == "exchange" and each.unit == "pipeline" for each in self._events)
        previous: Activity = "outside"
        for piece in self._pieces:
            length = piece.end - piece.start
            seconds[piece.activity] += length
            communication += length * piece.communicates
            if piece.wait is not None:
                waits[self._cause(piece.wait)] += length
            elif piece.phase == "outside":
                gap += length
            if piece.phase != "outside":
                loading += gap * (piece.phase == "forward" and (previous != "forward" or is_pipeline))
                previous, gap = piece.phase, 0.0
        return StepSums(
            seconds=seconds,
            loading=loading,
            waits=dict(waits),
            communication=communication,
            backward_passes=sum(each.kind == tracer.BACKWARD_PASS for each in self._events),
            gathered_bytes=sum(size for cause, _, size in self.traffic() if cause == "gathers"),
        )

    def layer_seconds(self) -> Iterator[tuple[str, str, float]]:
        """The layer, the activity and its length."""
        for piece in self._pieces:
            if piece.layer is not None:
                activity = _LAYER_KINDS[piece.layer.kind] if piece.wait is None else "waiting"
                yield piece.layer.unit, activity, piece.end - piece.start

    def traffic(self) -> Iterator[tuple[str, str, int]]:
        """For each gather and reduction: which it is, the name of what travelled, and its bytes."""
        for each in self._collectives:
            if each.kind in _CAUSES:
                yield _cause_of(each), each.unit.partition(" of ")[2], each.bytes

    def strip(self) -> str:
        """What a slice does not show is owed to the next ones, so that many short waits add up to their true share."""
        width = self.length / STRIP_LENGTH
        slices: list[dict[Activity, float]] = [defaultdict(float) for _ in range(STRIP_LENGTH)]
        for piece in self._pieces:
            for index in range(int(piece.start / width), min(int(piece.end / width) + 1, STRIP_LENGTH)):
                slices[index][piece.activity] += min(piece.end, (index + 1) * width) - max(piece.start, index * width)
        owed = dict.fromkeys(LETTERS, 0.0)
        letters = []
        for each in slices:
            owed.update({activity: owed[activity] + seconds for activity, seconds in each.items()})
            shown = max(each, key=owed.__getitem__) if each else "outside"
            owed[shown] -= width
            letters.append(LETTERS[shown])
        return "".join(letters)

    def spans(self) -> tuple[Span, ...]:
        spans = []
        for phase, group in itertools.groupby(self._pieces, key=lambda piece: piece.phase):
            pieces = list(group)
            spans.append(Span(lane="phase", kind=phase, label="", start=pieces[0].start, end=pieces[-1].end))
        for each in self._events:
            if each.kind in _LAYER_KINDS:
                spans.append(_span("layer", _LAYER_KINDS[each.kind], each))
            if each.kind in tracer.COLLECTIVES:
                spans.append(_span("communication", each.kind, each))
            if _ACTIVITIES.get(each.kind) == "waiting":
                kind = "device_wait" if each.kind == "device_wait" else "host_wait"
                spans.append(_span("wait", kind, each._replace(bytes=0)))
        spans.sort(key=lambda span: span.start)
        reach = self.length / MOST_SPANS
        while len(spans) > MOST_SPANS:
            spans = _joined(spans, reach)
            reach *= 2
        return tuple(spans)

    def _cut(self) -> Iterator[_Piece]:
        edges = [(each.start, True, index) for index, each in enumerate(self._events) if each.end > each.start]
        edges += [(each.end, False, index) for index, each in enumerate(self._events) if each.end > each.start]
        running: dict[int, _Timed] = {}
        now = 0.0
        for time, begins, index in (*sorted(edges), (self.length, False, -1)):
            if time > now:
                # The outermost event of each activity, so that a wait within an exchange is the exchange's.
                activities = {_ACTIVITIES.get(each.kind): each for each in reversed(running.values())}
                phase = next((each for each in _PHASES if each in activities), None) or "outside"
                layer = next((each for each in running.values() if each.kind in _LAYER_KINDS), None)
                communicates = any(each.kind in tracer.COLLECTIVES for each in running.values())
                yield _Piece(now, time, phase, layer, activities.get("waiting"), communicates)
                now = time
            if begins:
                running[index] = self._events[index]
            else:
                running.pop(index, None)

    def _cause(self, wait: _Timed) -> str:
        """A wait is for the collective that ends with it. On a GPU a vote has the host's times, so it is left out."""
        if wait.kind == "exchange":
            return "pipeline" if wait.unit == "pipeline" else "exchanges"
        if wait.kind == tracer.STALL or not self._ends:
            return "agreement"
        place = bisect.bisect_left(self._ends, wait.end)
        if wait.kind == "host_wait":
            return _cause_of(self._collectives[min(place, len(self._ends) - 1)])
        earlier = (self._collectives[index] for index in range(min(place, len(self._ends) - 1), -1, -1))
        return next(
            (_cause_of(each) for each in earlier if each.unit == wait.unit and each.kind in _CAUSES), "agreement"
        )


def steps_in(events: Sequence[Event]) -> list[Step]:
    """Those whose ends have been heard of."""
    timed = [
        _Timed(each.kind, each.unit, each.bytes, each.start, each.end)
        for each in events
        if each.start is not None and each.end is not None
    ]
    bounds = [each.end for each in timed if each.kind == tracer.STEP_ENDS]
    members: list[list[_Timed]] = [[] for _ in bounds[1:]]
    for each in timed:
        index = bisect.bisect_right(bounds, each.start) - 1
        if 0 <= index < len(members):
            began = bounds[index]
            members[index].append(each._replace(start=each.start - began, end=min(each.end, bounds[index + 1]) - began))
    lengths = [max(end - start, 1e-9) for start, end in itertools.pairwise(bounds)]
    return list(itertools.starmap(Step, zip(members, lengths, strict=True)))


def layer_sums(
    steps: Sequence[Step], weight_bytes: Mapping[str, int], kept_bytes: Mapping[str, int], *, by_name: bool
) -> tuple[Layer, ...]:
    """`weight_bytes` has every layer. What travels in buckets, and not `by_name`, is shared out by those sizes."""
    seconds: dict[tuple[str, str], float] = defaultdict(float)
    traffic: Counter[tuple[str | None, str]] = Counter()
    for step in steps:
        for name, activity, length in step.layer_seconds():
            seconds[name, activity] += length / len(steps)
        for cause, name, size in step.traffic():
            # A block's name begins with "model.", and that of a tied weight does not.
            layer = layer_holding(name.removeprefix("model."), weight_bytes) or layer_holding(name, weight_bytes)
            traffic[layer if by_name else None, cause] += size
    total = max(sum(weight_bytes.values()), 1)

    def sent(name: str, cause: str) -> int:
        return (traffic[name, cause] + traffic[None, cause] * weight_bytes[name] // total) // len(steps)

    return tuple(
        Layer(
            name=name,
            forward=seconds[name, "forward"],
            backward=seconds[name, "backward"],
            waiting=seconds[name, "waiting"],
            weight_bytes=size,
            activation_bytes=kept_bytes.get(name, 0),
            gathered_bytes=sent(name, "gathers"),
            reduced_bytes=sent(name, "reductions"),
        )
        for name, size in weight_bytes.items()
    )


def layer_holding(name: str, layers: Mapping[str, object]) -> str | None:
    """Of a parameter or a module."""
    while name and name not in layers:
        name = name.rpartition(".")[0]
    return name or None


def _cause_of(collective: _Timed) -> str:
    if collective.unit.startswith("the reduction"):  # In shared memory a mean ends with an all-gather.
        return "reductions"
    return _CAUSES.get(collective.kind, "agreement")


def _span(lane: Literal["layer", "communication", "wait"], kind: str, of: _Timed) -> Span:
    return Span(lane=lane, kind=kind, label=of.unit, start=round(of.start, 7), end=round(of.end, 7), bytes=of.bytes)


def _joined(spans: Sequence[Span], reach: float) -> list[Span]:
    """Spans of one kind that begin within `reach` become one. It is as long as they were together."""
    joined: list[Span] = []
    latest: dict[tuple[str, str], int] = {}
    for span in spans:
        index = latest.get((span.lane, span.kind))
        if index is None or span.start - joined[index].start > reach:
            latest[span.lane, span.kind] = len(joined)
            joined.append(span)
        else:
            first = joined[index]
            end = min(first.end + span.end - span.start, max(first.end, span.end))
            label = first.label if first.label == span.label else first.label.removesuffix(" and more") + " and more"
            joined[index] = dataclasses.replace(first, label=label, end=end, bytes=first.bytes + span.bytes)
    return joined
