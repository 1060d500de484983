"""Find the line of the user's code at which a thread stands."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterable


def user_place(threads: Iterable[int | None]) -> str | None:
    """The innermost `file:line` of the first of these threads that is in the user's code.

    An installed library's line serves only if no thread has another. Python's, torch's and ours never do.
    """
    frames, in_library = sys._current_frames(), None
    for thread in threads:
        if thread not in frames:
            continue
        stack = list(traceback.walk_stack(frames[thread]))
        packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in stack]
        # What this package calls is not the user's place, even a wrapper that someone has put around torch.
        start = packages.index("shardwise_comm") if "shardwise_comm" in packages else 0
        for (frame, line), package in zip(stack[start:], packages[start:], strict=True):
            if package == "torch" or package.startswith("shardwise") or package in sys.stdlib_module_names:
                continue
            file = frame.f_code.co_filename
            if "site-packages" not in file and "dist-packages" not in file and not file.startswith("<"):
                return f"{file}:{line}"
            in_library = in_library or f"{file}:{line}"
    return in_library
