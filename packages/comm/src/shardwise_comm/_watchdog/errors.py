"""The error that blames another rank, and what this rank's own errors mean."""

from __future__ import annotations

import ctypes
import sys

import torch


class RankError(RuntimeError):
    """Another rank died, is stuck, or is doing something else."""


class _Interrupted(RankError):
    def __init__(self, message: str = "Another rank died or failed. The log above says which.") -> None:
        super().__init__(message)


def interrupt(thread: int) -> None:
    """Have the thread raise a `RankError` as soon as it runs Python again."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(_Interrupted))


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def is_device_error(error: RuntimeError) -> bool:
    """A kernel's fault shows at the next wait for the device, and is no fault of another rank."""
    if isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError):
        return True
    return first_line(error).startswith(("CUDA error", "CUDA driver error", "HIP error"))


def uncaught_error() -> BaseException | None:
    """The error that has ended the main thread. The process may take long to end after it, or never end."""
    trace = getattr(sys, "last_traceback", None)
    if trace is None or hasattr(sys, "ps1"):
        return None
    # Python also notes errors that it only prints. Those did not come from the program's outermost frame.
    frame = trace.tb_frame
    outermost = frame.f_back is None and frame.f_code.co_name in ("<module>", "_run_module_as_main")
    return getattr(sys, "last_value", None) if outermost else None
