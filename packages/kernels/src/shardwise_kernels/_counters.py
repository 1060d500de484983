"""32-bit counters in shared memory, on which processes wait for each other."""

import ctypes
import sys
import time

from shardwise_kernels import _library

# A signal that lands on another thread does not interrupt the sleep, so come up for Ctrl-C this often.
_SLICE_SECONDS = 0.05
_MASK = 0xFFFFFFFF


def can_signal() -> bool:
    """Whether `signal` and `wait` work here: they need Linux and the native CPU library."""
    return sys.platform == "linux" and not isinstance(_library.load("cpu"), str)


def signal(address: int, value: int) -> None:
    """Store a value in a counter and wake its waiters. They see every earlier write of this thread.

    Args:
        address: Of the counter.
        value: It is stored modulo 2**32.

    Raises:
        RuntimeError: `can_signal()` is False.
        ValueError: The address is null or not a multiple of 4.
    """
    _library_for(address).sw_signal(address, value & _MASK)


def wait(address: int, value: int, seconds: float) -> bool:
    """Wait, without the GIL, until a counter has reached a value.

    Args:
        address: Of the counter.
        value: The counter may wrap around: it has reached `value` when it is ahead by less than 2**31, modulo 2**32.
        seconds: The longest wait.

    Returns:
        False if the time passed first.

    Raises:
        RuntimeError: `can_signal()` is False.
        ValueError: The address is null or not a multiple of 4.
    """
    library = _library_for(address)
    deadline = time.monotonic() + seconds
    while not library.sw_wait(address, value & _MASK, int(min(max(seconds, 0.0), _SLICE_SECONDS) * 1e9)):
        seconds = deadline - time.monotonic()
        if seconds <= 0.0:
            return False
    return True


def _library_for(address: int) -> ctypes.CDLL:
    library = _library.load("cpu")
    if isinstance(library, str) or sys.platform != "linux":
        reason = library if isinstance(library, str) else "they need Linux"
        raise RuntimeError(f"signal and wait are unavailable (see can_signal): {reason}")
    if address <= 0 or address % 4:
        raise ValueError(f"a counter needs a non-null address that is a multiple of 4, not {address:#x}")
    return library
