"""The callable that we register on a user's modules, and which therefore ends up in copies and pickles of them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any


class Hook:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets a hook that does nothing, and that loads without Shardwise."""
        return getattr, (contextlib.nullcontext(), "__exit__")
