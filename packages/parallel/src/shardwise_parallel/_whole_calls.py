"""Calls that a rank runs by itself: those of `generate`, and those that ought to have been split."""

from __future__ import annotations

import functools
import sys
import weakref
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

is_generating: ContextVar[bool] = ContextVar("is_generating", default=False)
given_slices: weakref.WeakSet[object] = weakref.WeakSet()  # The hooks of each model that gets only this rank's tokens.
_parts: deque[tuple[torch.Size, int]] = deque(maxlen=1024)  # Trainer fetches all of a step's batches ahead.
_CURE = (
    "Give a teacher or a reference model an initialize of its own, with the same mpu. To evaluate a cut batch, pass "
    "its position_ids or shift_labels, and leave disable_in_eval off."
)


def note_part(input_ids: Tensor) -> None:
    """Say that these are only this rank's part of a batch. A call that gets them and is not split then raises."""
    _parts.append((input_ids.shape, _digest(input_ids)))


def is_part(input_ids: object) -> bool:
    """A part is known by its values, since a move to the device makes a new tensor."""
    if not isinstance(input_ids, Tensor) or all(input_ids.shape != shape for shape, _ in _parts):
        return False
    return (input_ids.shape, _digest(input_ids)) in _parts


def require_no_part(model: nn.Module, input_ids: object) -> None:
    """For a call that is not split."""
    if not is_generating.get() and is_part(input_ids):
        kind = type(model).__name__
        raise ValueError(f"A {kind} got one rank's part of a batch, in a call that is not split. {_CURE}")


def _digest(ids: Tensor) -> int:
    return hash(tuple(ids.flatten().tolist()))


@functools.cache
def watch_other_models(is_split: Callable[[nn.Module], bool]) -> None:
    """Without position_ids, nothing that reaches a teacher's attention shows that it has only a part."""
    base: Any = sys.modules["transformers"].PreTrainedModel

    def call(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and given_slices and not is_split(model):
            require_no_part(model, args[0] if args else kwargs.get("input_ids"))
        return super(base, model).__call__(*args, **kwargs)

    base.__call__ = call


@functools.cache
def watch_generate() -> None:
    """Without a cache, nothing in its calls tells them from others."""
    mixin: Any = sys.modules["transformers"].GenerationMixin
    original = mixin.generate

    @functools.wraps(original)
    def generate(*args: Any, **kwargs: Any) -> Any:
        token = is_generating.set(True)
        try:
            return original(*args, **kwargs)
        finally:
            is_generating.reset(token)

    mixin.generate = generate


def require_whole(args: tuple[Any, ...], positions: object) -> None:
    """For the arguments of an attention that is not split. Given a part of a sequence, it would miss the rest."""
    if torch.compiler.is_compiling() or not given_slices or is_generating.get():
        return
    match args:
        case (nn.Module() as module, Tensor() as query, Tensor() as key, *_) if query.shape[2:3] == key.shape[2:3]:
            # Padding on the left may have the position 1.
            if isinstance(positions, Tensor) and positions.numel() and positions[..., 0].min() > 1:
                kind = type(module).__name__
                raise ValueError(f"A {kind} got only a later part of a sequence, in a call that is not split. {_CURE}")
