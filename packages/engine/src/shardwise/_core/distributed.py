"""Start torch.distributed, however the process was launched."""

from __future__ import annotations

import os
from datetime import timedelta

import torch.distributed as dist

import shardwise_comm
from shardwise._scheduler.environment import adopt_mpi_task, refuse_lone_tasks

DEFAULT_PORT = 29500


def start_distributed(
    backend: str | None = None,
    *,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    rank: int = -1,
    world_size: int = -1,
    port: int = DEFAULT_PORT,
    discover_mpi: bool = True,
) -> None:
    """Start it, unless it is running. With no launcher, this process is the only rank.

    The arguments that are not listed are those of `shardwise_comm.init_distributed`.

    Args:
        port: Rank 0's, where only MASTER_ADDR is set.
        discover_mpi: Whether the tasks of mpirun become the ranks.

    Raises:
        SchedulerError: This is one of several tasks, and nothing makes them the ranks of one job.
    """
    if dist.is_initialized():
        return
    if discover_mpi and world_size != 1:
        adopt_mpi_task(
            (timeout or shardwise_comm.DEFAULT_TIMEOUT).total_seconds(),
            needs_address=init_method in (None, "env://"),
            use_job_port=port == DEFAULT_PORT,
        )
    if world_size < 0:
        refuse_lone_tasks()
    if "MASTER_ADDR" in os.environ:
        os.environ.setdefault("MASTER_PORT", str(port))
    shardwise_comm.init_distributed(backend, timeout=timeout, init_method=init_method, rank=rank, world_size=world_size)
