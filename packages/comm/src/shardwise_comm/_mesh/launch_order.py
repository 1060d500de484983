"""Let our collectives run beside the model's own.

Kernels of two NCCL communicators can deadlock if GPUs start them in different orders. From version 2.26, NCCL can keep
them in the order of the host's calls. It reads the variable for that once, so it is set when this package is imported.
"""

from __future__ import annotations

import os

import torch
import torch.distributed as dist

_VARIABLE = "NCCL_LAUNCH_ORDER_IMPLICIT"
_FIRST_VERSION = (2, 26)
_RISK = "A model that calls NCCL itself may deadlock with Shardwise's gathers and reductions"


def request_launch_order() -> None:
    """Ask for the order, unless the user has chosen or NCCL may have started. ROCm would run one kernel at a time."""
    if torch.version.cuda is not None and not dist.is_initialized():
        os.environ.setdefault(_VARIABLE, "1")


def launch_order_warning() -> str | None:
    """Why NCCL keeps no order, and the cure. None if it does, or if that is the user's choice."""
    if torch.version.cuda is None or os.environ.get(_VARIABLE) == "0":
        return None
    version = torch.cuda.nccl.version()
    if tuple(version[:2]) < _FIRST_VERSION:
        return (
            f"{_RISK}, because NCCL {version[0]}.{version[1]} cannot order them. Use NCCL 2.26 or later. "
            f"If the model makes no such calls, {_VARIABLE}=0 silences this."
        )
    if _VARIABLE not in os.environ:
        return (
            f"{_RISK}, because torch.distributed was started before Shardwise was imported. "
            f"Import it first, or set {_VARIABLE}=1 for the job."
        )
    return None
