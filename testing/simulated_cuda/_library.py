"""The native side of the device, and what it has seen in this process."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections import Counter
from collections.abc import Iterator
from ctypes import c_char_p, c_int, c_long, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace

# The functions of native/, as name: (result, arguments).
_DEVICE = {
    "count": (None, [c_char_p, c_long]),
    "counts": (c_char_p, []),
    "fault": (None, [c_char_p]),
    "take_faults": (c_char_p, []),
    "device_count": (c_int, []),
    "open_context": (None, [c_int]),
    "has_context": (c_int, [c_int]),
    "begin_work": (None, [c_int]),
    "use": (None, [c_void_p, c_size_t, c_int, c_int, c_char_p]),
    "capacity": (c_size_t, []),
    "limit": (c_size_t, []),
    "set_limit": (None, [c_size_t]),
    "allocated": (c_size_t, []),
    "peak": (c_size_t, []),
    "reset_peak": (None, []),
    "host_register": (c_int, [c_void_p, c_size_t]),
    "host_unregister": (c_int, [c_void_p]),
    "pinned_bytes": (c_size_t, []),
}
_EMULATOR = {"begin_capture": (c_void_p, [c_int]), "end_capture": (None, []), "replay": (None, [c_void_p, c_int])}

gpu = SimpleNamespace()  # Holds those functions, once they are loaded.


def load(folder: Path) -> None:
    for file, prefix, functions in (("libdevice.so", "gpu", _DEVICE), ("libkernels.so", "emulator", _EMULATOR)):
        library = ctypes.CDLL(str(folder / file), ctypes.RTLD_GLOBAL if prefix == "gpu" else ctypes.RTLD_LOCAL)
        for name, (result, arguments) in functions.items():
            function = getattr(library, f"{prefix}_{name}")
            function.restype = result
            function.argtypes = arguments
            setattr(gpu, name, function)


def is_active() -> bool:
    """Whether this process has the simulated device."""
    return bool(vars(gpu))


def is_replaced() -> bool:
    """Whether the tests for this device are to run on a real GPU."""
    return os.environ.get("SHARDWISE_SIMULATED_CUDA") == "real"


def skip_if_replaced() -> None:
    if is_replaced():
        import pytest

        pytest.skip("only the simulated device can tell this")


def take_faults() -> list[str]:
    """The faults since the last call. Each begins with its kind, such as "race:"."""
    skip_if_replaced()
    return list(_table(gpu.take_faults()))


def check() -> None:
    """Raise if there has been a fault since the last call."""
    if faults := take_faults():
        raise AssertionError("On the simulated device:\n  " + "\n  ".join(faults))


def counts() -> Counter[str]:
    """What this process has done so far. docs/simulated-device.md lists the keys."""
    skip_if_replaced()
    return _table(gpu.counts())


@contextlib.contextmanager
def counting() -> Iterator[Counter[str]]:
    """Gives a counter that, after the block, holds what the block did."""
    before, during = counts(), Counter[str]()
    yield during
    during.update(counts() - before)


def pinned_bytes() -> int:
    """What is pinned now. torch's own blocks count as torch takes them: rounded up to a power of two."""
    skip_if_replaced()
    return gpu.pinned_bytes()


def _table(text: bytes) -> Counter[str]:
    rows = (line.rsplit("\t", 1) for line in text.decode().splitlines())
    return Counter({key: int(amount) for key, amount in rows})
