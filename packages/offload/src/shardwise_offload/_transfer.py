"""A copy in flight."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable


class Transfer:
    """Until `wait`, the caller must not change the source or look at the target."""

    def __init__(self, finish: Callable[[], None] | None = None) -> None:
        self._finish = finish

    def wait(self) -> None:
        """Order all later work, on the host and on the device, after the copy. Waiting again costs nothing."""
        finish, self._finish = self._finish, None
        if finish is not None:
            finish()


def wait_for_all(transfers: Iterable[Transfer]) -> None:
    """Wait for each, even if one fails."""
    with contextlib.ExitStack() as waits:
        for transfer in reversed(list(transfers)):
            waits.callback(transfer.wait)
