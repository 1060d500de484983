"""Spend the memory that a budget leaves over on sending less: keep weights and gradients whole through a step.

Ranks agree at a step, and only when one of them wants a change. A rank whose inputs need the memory sooner takes it
back by itself. The room grows again only after many steps that all left more, so inputs of mixed lengths settle on what
the longest leave.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import NamedTuple

from shardwise._core.logging import reports
from shardwise._core.model import ShardedModel
from shardwise_comm import Phase

_UNKNOWN = sys.maxsize  # The room before any call has been planned.
_REVIEW_STEPS = 50  # Between two looks at whether the room has grown.
_USUAL_REDUCTIONS = 2  # That may be unfinished at a time.
_BUFFERS_OF_A_REDUCTION = 2  # What is sent, and what is received.


class Offer(NamedTuple):
    """A block's weights or a unit's gradient."""

    name: str
    is_gradient: bool
    nbytes: int  # That keeping it takes.
    saved: int  # Bytes that a rank then no longer sends in a step.


class Purchase(NamedTuple):
    offers: tuple[Offer, ...] = ()
    more_reductions: int = 0  # Unfinished ones, so that the last backward pass need not wait for the link.
    nbytes: int = 0

    @property
    def items(self) -> set[tuple[str, bool]]:
        return {(offer.name, offer.is_gradient) for offer in self.offers}

    @property
    def saved(self) -> int:
        return sum(offer.saved for offer in self.offers)


def offers_of(model: ShardedModel, passes: int) -> list[Offer]:
    """For a step of so many backward passes. All ranks have as many, in one order."""
    keeping = model.keeping
    weights, gradients = keeping.weight_bytes().items(), keeping.gradient_bytes().items()
    return [
        *(Offer(name, False, nbytes, keeping.saved_by_weights(name, passes)) for name, nbytes in weights),
        *(Offer(name, True, nbytes, keeping.saved_by_gradients(name, passes)) for name, nbytes in gradients),
    ]


def choose(offers: Iterable[Offer], room: float) -> Purchase:
    """Those that save the most for each byte come first."""
    bought = []
    spent = 0
    for offer in sorted((each for each in offers if each.saved), key=lambda each: -each.saved / each.nbytes):
        if spent + offer.nbytes <= room:
            bought.append(offer)
            spent += offer.nbytes
    sums = [offer.nbytes for offer in bought if offer.is_gradient]
    each = _BUFFERS_OF_A_REDUCTION * max(sums, default=0)
    more = max(min(len(sums) - _USUAL_REDUCTIONS, int((room - spent) // each)), 0) if sums else 0
    return Purchase(tuple(bought), more, spent + more * each)


class Spare:
    """Every rank must make one, and call `before_step` and `after_step` around the step's meeting."""

    def __init__(self, model: ShardedModel) -> None:
        self.purchase = Purchase()
        self.lacks_room = False  # Whether more of it would save more. It is the same on all ranks.
        self._model = model
        self._room = _UNKNOWN  # The least that any call has left, since the room last grew.
        self._recent_room = _UNKNOWN  # The same since the last review.
        self._steps = 0
        self._agreed: list[Offer] = []
        self._reported = {Purchase()}
        self._passes = 0  # Backward, since the last step.
        self._taken = model.gradients_taken
        self._offered: dict[int, list[Offer]] = {}  # By the passes of a step.
        self._passes_agreed_on = 0  # This rank's own, at the time.
        self._wants_change = False
        model.passes.listen(self)

    def before_call(self, room: int) -> None:
        """A call of the model is about to leave so many bytes unused."""
        keeping = self._model.keeping
        self._room = min(self._room, room)
        self._recent_room = min(self._recent_room, room)
        if self.purchase.nbytes > self._room:
            smaller = choose(self.purchase.offers, self._room)
            staying = set(smaller.offers)
            keeping.allow_reductions(_USUAL_REDUCTIONS + smaller.more_reductions)
            keeping.give_back(*_names([offer for offer in self.purchase.offers if offer not in staying]))
            self.purchase = smaller
            self._wants_change = True
        if self._passes:
            keeping.serve_before_forward()

    def before_step(self) -> None:
        if self._passes not in (0, self._passes_agreed_on) and self._room != _UNKNOWN:
            self._wants_change |= choose(self._offers(), self._room).items != self.purchase.items
            self._wants_change |= not self._agreed and any(offer.saved for offer in self._offers())
        if self._wants_change:
            self._model.group.sequencer.raise_flag()

    def after_step(self) -> None:
        if self._model.saw_flag and self._model.group.transport.vote([int(self._wants_change)])[0]:
            self._agree()
        self._steps += 1
        if self._steps % _REVIEW_STEPS == 0:
            self._review()
        self._passes = 0

    def pass_begins(self, phase: Phase) -> None:
        return None

    def pass_ends(self, phase: Phase) -> None:
        return None

    def pass_is_over(self, phase: Phase) -> None:
        self._passes += self._taken != self._model.gradients_taken
        self._taken = self._model.gradients_taken

    def _offers(self) -> list[Offer]:
        if self._passes not in self._offered:
            self._offered = {self._passes: offers_of(self._model, self._passes)}
        return self._offered[self._passes]

    def _review(self) -> None:
        recent, self._recent_room = self._recent_room, _UNKNOWN
        if self.lacks_room:
            room = -self._model.group.transport.vote([-recent])[0]
            if room != _UNKNOWN and choose(self._agreed, room).saved > self.purchase.saved:
                self._room = room
                self._agree()

    def _agree(self) -> None:
        model = self._model
        own = self._offers()
        room, *amounts = model.group.transport.vote([-self._room, *(n for o in own for n in (o.nbytes, o.saved))])
        self._agreed = [
            Offer(o.name, o.is_gradient, *pair) for o, *pair in zip(own, amounts[::2], amounts[1::2], strict=True)
        ]
        self._room = -room
        self._passes_agreed_on = self._passes
        self._wants_change = False
        self.purchase = choose(self._agreed, self._room)
        self.lacks_room = self.purchase.saved < sum(offer.saved for offer in self._agreed)
        weights, gradients = _names(self.purchase.offers)
        model.keeping.keep_nothing()
        model.keeping.keep(weights, gradients)
        model.keeping.allow_reductions(_USUAL_REDUCTIONS + self.purchase.more_reductions)
        model.group.sequencer.forget_tapes()
        if model.mesh.everyone.rank == 0 and self.purchase not in self._reported:
            self._reported.add(self.purchase)
            reports.info(
                "%s keeps %d blocks of weights and %d of gradients whole through a step. In %.1f MB, that saves a rank "
                "%.1f MB of traffic.",
                model.wording.budget,
                len(weights),
                len(gradients),
                self.purchase.nbytes / 1e6,
                self.purchase.saved / 1e6,
            )


def _names(offers: Iterable[Offer]) -> tuple[list[str], list[str]]:
    """Of the weights, and of the gradients."""
    names: tuple[list[str], list[str]] = ([], [])
    for offer in offers:
        names[offer.is_gradient].append(offer.name)
    return names
