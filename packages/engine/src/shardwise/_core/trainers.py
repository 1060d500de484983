"""From an engine or an optimizer to its trainer, for our own code. A method for this would be public for ever."""

from __future__ import annotations

import weakref

from shardwise._core.trainer import Trainer

# Weak on both sides, since a trainer's module may refer to the engine.
_trainers: weakref.WeakKeyDictionary[object, weakref.ref[Trainer]] = weakref.WeakKeyDictionary()


def register(holder: object, trainer: Trainer) -> None:
    _trainers[holder] = weakref.ref(trainer)


def find(holder: object) -> Trainer | None:
    """That of an engine, or of an optimizer that a trainer steps."""
    return _trainers[holder]() if holder in _trainers else None


def trainer_of(engine: object) -> Trainer:
    """Raises TypeError if `engine` is no engine."""
    trainer = find(engine)
    if trainer is None:
        raise TypeError(f"Expected the engine that initialize returned, and got a {type(engine).__name__}.")
    return trainer
