"""Calls that a rank runs by itself: those of `generate`, and those that ought to have been split."""

from __future__ import annotations

import functools
import sys
import weakref
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

is_generating: ContextVar[bool] = ContextVar("is_generating", default=False)
given_slices: weakref.WeakSet[object] = weakref.WeakSet()  # The hooks of each model that gets only this rank's tokens.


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
                raise ValueError(
                    f"A {type(module).__name__} got only a later part of a sequence, in a call that is not split. Give "
                    "a teacher or a reference model an initialize of its own, with the same mpu. To evaluate a cut "
                    "batch, pass its shift_labels and leave disable_in_eval off."
                )
