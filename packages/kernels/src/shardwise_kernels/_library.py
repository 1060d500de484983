"""Finds and loads the native libraries. The signatures mirror csrc/common/abi.h."""

import ctypes
import functools
import json
import os
import struct
from ctypes import c_char_p, c_float, c_int, c_int64, c_uint32, c_void_p
from pathlib import Path
from typing import Literal

ABI = 4
MAX_PARTIALS = 2048
MIN_TILE = 1024
LAUNCH = struct.Struct("qqPP")
FACTORS = struct.Struct("13f")  # Without the seed, which follows them.
SEED = struct.Struct("I")
ROW = struct.Struct(f"2q{FACTORS.size}sI")
UPDATE = struct.Struct("5i7P")
QUANTISATION = struct.Struct("3Pq2if4x")
DEQUANTISATION = struct.Struct("4Pq6if4x")
FOLDER = Path(__file__).parent / "_lib"

Kind = Literal["cpu", "cuda"]


def path(kind: Kind) -> Path:
    return FOLDER / f"libshardwise_{kind}.so"


def why_absent(kind: Kind) -> str | None:
    """Why the library is not to be loaded, with the cure; None if it is. Loads nothing."""
    choice = os.environ.get("SHARDWISE_KERNELS", "")
    if choice not in ("", "native", "baseline", "torch"):
        raise ValueError(f"SHARDWISE_KERNELS must be native, baseline or torch, not {choice!r}")
    if choice == "torch":
        return "SHARDWISE_KERNELS=torch is set; unset it to use the native kernels"
    if path(kind).exists():
        return None
    try:
        return str(json.loads((FOLDER / "missing.json").read_text(encoding="utf-8"))[kind])
    except (OSError, ValueError, KeyError):
        tool = "a C++ compiler" if kind == "cpu" else "nvcc"
        return f"the library was not built; reinstall with {tool} present, or run `python csrc/build.py` in a checkout"


@functools.cache
def load(kind: Kind) -> ctypes.CDLL | str:
    """The library, or the reason why there is none. Loading starts no thread and touches no device."""
    if (reason := why_absent(kind)) is not None:
        return reason
    cure = "reinstall shardwise-kernels on this machine, or run `python csrc/build.py` in a checkout"
    try:
        library = ctypes.CDLL(str(path(kind)))
        abi = library.sw_abi()
    except (OSError, AttributeError) as error:
        return f"the library does not load ({error}); {cure}"
    if abi != ABI:
        return f"the library has ABI {abi} but this package needs {ABI}; {cure}"
    _declare(library)
    return library


def _declare(library: ctypes.CDLL) -> None:
    table = c_char_p
    pointer = c_void_p
    error = c_char_p
    signatures = {
        "sw_reduce": (error, [table, pointer, c_int, table, c_int, c_int, c_int64, c_float, c_int, pointer]),
        "sw_sum_of_squares": (error, [table, pointer, c_int, c_int64, pointer]),
        "sw_update": (error, [table, table, table, c_int64]),
        "sw_refresh_master": (error, [table, pointer, pointer, c_int, c_int64]),
        "sw_quantise": (error, [table, table]),
        "sw_dequantise": (error, [table, table]),
        # The rest are in one library or on one system only.
        "sw_update_from": (error, [table, table, table, c_int64, table, c_int64]),
        "sw_variant": (c_char_p, []),
        "sw_probe": (error, [table]),
        "sw_signal": (None, [pointer, c_uint32]),
        "sw_wait": (c_int, [pointer, c_uint32, c_int64]),
    }
    for name, (result, arguments) in signatures.items():
        if (function := getattr(library, name, None)) is not None:
            function.restype = result
            function.argtypes = arguments
