"""Which pass comes next. All that is noted here is a result of a vote, so all ranks guess alike.

A right guess saves a vote, and a wrong one costs a pass of traffic. So each place in a step has a `_Habit` of its own,
which learns after how many steps something else comes, such as a save, and grows wary if it cannot.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from shardwise_comm._ordering.ops import Phase, Registration
from shardwise_comm._ordering.player import Pass

_PLACES = 4096  # A program may run passes for ever without a step.
_WARIER = 4  # How much longer a run must be, after each further surprise.
_FREE_SURPRISES = 2  # The first run of a periodic program is often shorter than the rest.
_SCAN = 4  # Fewer reads in a row may well be all that the script wants.


@dataclass
class _Habit:
    last: Pass | None = None  # None if no pass came next.
    run: int = 0  # How often in a row that came.
    breaks: set[int] = field(default_factory=set)  # The lengths of the runs that ended in a wrong guess.
    seen: set[int] = field(default_factory=set)  # The keys of all that ever came, and 0 for no pass.

    def guess(self) -> Pass | None:
        enough = 2 * _WARIER ** max(0, len(self.breaks) - _FREE_SURPRISES)
        return self.last if self.run >= enough and self.run not in self.breaks else None

    def note(self, came: Pass | None) -> None:
        if came != self.last:
            if self.guess() is not None:
                self.breaks.add(self.run)
            self.run = 0
        self.run += 1
        self.last = came


class Forecast:
    def __init__(self) -> None:
        self._habits: dict[tuple[int, int, int], _Habit] = {}
        self._open: _Habit | None = None  # It waits to hear what came.
        self._step = 0  # The tag of the last step's meeting.
        self._passes = 0  # Since then.
        self._is_as_usual = True  # Since then too. Otherwise another model may be running.

    def reach(self, phase: int, tag: int) -> Pass | None:
        """All ranks go on together, from a training pass or, outside, from a step. Returns the guess, if any."""
        guess = self.peek(phase, tag)
        self._step, self._passes, _ = place = self._place(phase, tag)
        self._is_as_usual |= phase == Phase.OUTSIDE
        if place not in self._habits:
            if len(self._habits) >= _PLACES:
                self._habits.clear()
            self._habits[place] = _Habit()
        self._open = self._habits[place]
        return guess

    def peek(self, phase: int, tag: int) -> Pass | None:
        """What `reach` would guess."""
        habit = self._habits.get(self._place(phase, tag))
        return habit.guess() if habit is not None and (self._is_as_usual or phase == Phase.OUTSIDE) else None

    def note(self, came: Pass | None) -> None:
        """Only the first call after `reach` counts."""
        habit, self._open = self._open, None
        if habit is not None:
            key = came.key if came else 0
            self._is_as_usual &= key in habit.seen
            habit.seen.add(key)
            habit.note(came)

    def _place(self, phase: int, tag: int) -> tuple[int, int, int]:
        return (tag, 0, phase) if phase == Phase.OUTSIDE else (self._step, self._passes + 1, phase)


class Scan:
    """Reads outside a pass that walk through a model, as `load_state_dict` does. Each vote doubles their number."""

    def __init__(self) -> None:
        self._last = self._stride = self._count = 0

    def extend(self, op: int, owner: Registration) -> list[int]:
        """The operation that a rank has asked for, and those that are likely to follow."""
        if not self._count or op - self._last != self._stride:
            self._stride = op - self._last
            self._count = min(self._count, 1)
        ops = [op]
        if self._count >= _SCAN and self._stride > 0 and owner.has_size(op):
            while len(ops) < self._count and owner.has_size(ops[-1] + self._stride):
                ops.append(ops[-1] + self._stride)
        self._count += len(ops)
        self._last = ops[-1]
        return ops

    def end(self) -> None:
        self._count = 0
