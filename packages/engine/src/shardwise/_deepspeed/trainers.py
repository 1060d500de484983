"""From an engine to its trainer, for the adapter's own code. A method for this would be public for ever."""

from __future__ import annotations

import weakref

from shardwise._core.trainer import Trainer

# Weak on both sides, since a trainer's module may refer to the engine.
_trainers: weakref.WeakKeyDictionary[object, weakref.ref[Trainer]] = weakref.WeakKeyDictionary()


def register(engine: object, trainer: Trainer) -> None:
    _trainers[engine] = weakref.ref(trainer)


def trainer_of(engine: object) -> Trainer:
    """Raises TypeError if `engine` is no engine."""
    trainer = _trainers[engine]() if engine in _trainers else None
    if trainer is None:
        raise TypeError(f"Expected the engine that initialize returned, and got a {type(engine).__name__}.")
    return trainer
