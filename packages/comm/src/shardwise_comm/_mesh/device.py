"""Which device is this rank's."""

from __future__ import annotations

import logging
import os
import threading

import torch
import torch.distributed as dist

from shardwise_comm import _torch_private

_thread = threading.local()  # As the current device is.


def local_device() -> torch.device:
    """The GPU that the script chose, or else that of this local rank. The CPU where no GPU is visible."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if chosen := chosen_gpu():
        return chosen
    index = local_rank() % torch.cuda.device_count()
    if index != 0 and _torch_private.has_used_gpu(0):
        logging.getLogger("shardwise").warning(
            "Local rank %d has already touched GPU 0, and now takes GPU %d. If it is meant to use GPU 0, say so with "
            "args.device_rank or init_process_group(device_id=...): set_device(0) looks like no choice.",
            local_rank(),
            index,
        )
    return torch.device("cuda", index)


def chosen_gpu() -> torch.device | None:
    """The default group's GPU, or else the current one. Every thread starts on GPU 0, so that alone is no choice."""
    if bound := bound_gpu():
        return bound
    current = torch.cuda.current_device()
    if current != 0 or getattr(_thread, "has_chosen", False):
        return torch.device("cuda", current)
    return None


def bound_gpu() -> torch.device | None:
    """The `device_id` that torch.distributed was started with."""
    bound: torch.device | None = getattr(dist.group.WORLD, "bound_device_id", None)
    return bound if bound is not None and bound.type == "cuda" else None


def make_current(gpu: torch.device) -> None:
    torch.cuda.set_device(gpu)
    _thread.has_chosen = True


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))
