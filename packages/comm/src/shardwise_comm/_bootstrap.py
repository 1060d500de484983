"""Start torch.distributed and choose this rank's device."""

from __future__ import annotations

import os
from datetime import timedelta

import torch
import torch.distributed as dist

DEFAULT_TIMEOUT = timedelta(minutes=10)


def init_distributed(
    backend: str | None = None,
    *,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Start the default process group unless it is running. With no launcher, this process is the only rank."""
    if dist.is_initialized():
        return
    device = local_device()
    backend = backend or ("nccl" if device.type == "cuda" else "gloo")
    if backend == "nccl" and device.type != "cuda":
        raise RuntimeError("The nccl backend needs a GPU, and none is visible. Pass the backend 'gloo', or none.")
    # One visible GPU may be each rank's own, as under Slurm. If it is not, NCCL says so.
    if backend == "nccl" and 1 < torch.cuda.device_count() <= _local_rank():
        raise RuntimeError(
            f"Local rank {_local_rank()} has no GPU of its own: {torch.cuda.device_count()} are visible. "
            "Start fewer ranks per node, or pass the backend 'gloo' to share a GPU."
        )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    timeout = timeout or DEFAULT_TIMEOUT
    size = world_size if world_size > 0 else int(os.environ.get("WORLD_SIZE", "1"))
    if size == 1 and init_method is None:
        for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
            os.environ.setdefault(name, value)  # Scripts read these, whichever way they were started.
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1, timeout=timeout)
    else:
        dist.init_process_group(backend, init_method, timeout, world_size, rank)


def local_device() -> torch.device:
    """The GPU of this local rank, or the CPU where no GPU is visible."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if "LOCAL_RANK" not in os.environ:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cuda", _local_rank() % torch.cuda.device_count())


def _local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))
