"""A `cuda` device for a torch that was built without one. docs/simulated-device.md says what it can and cannot show.

A process gets the device by starting with `environment()`. Tests use `run_ranks(..., mode="cuda")` or `run`.
"""

from ._library import check, counting, counts, is_active, is_replaced, pinned_bytes, skip_if_replaced, take_faults
from ._processes import environment, run, watch

__all__ = [
    "check",
    "counting",
    "counts",
    "environment",
    "is_active",
    "is_replaced",
    "pinned_bytes",
    "run",
    "skip_if_replaced",
    "take_faults",
    "watch",
]
