"""Start torch.distributed."""

from __future__ import annotations

import os
import time
from datetime import timedelta
from typing import Any
from urllib.parse import urlparse

import torch
import torch.distributed as dist

from shardwise_comm._mesh.device import chosen_gpu, local_device, local_rank, make_current
from shardwise_comm._mesh.launch_order import request_launch_order
from shardwise_comm._mesh.network import choose_interface, reserve_sockets
from shardwise_comm._watchdog.errors import RankError

DEFAULT_TIMEOUT = timedelta(minutes=10)


def init_distributed(
    backend: str | None = None,
    *,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Start the default process group unless it is running. With no launcher, this process is the only rank.

    Args:
        backend: By default "nccl" where a GPU is visible, and else "gloo".
        timeout: The limit on any wait for other ranks. By default ten minutes.
        init_method: As for torch's `init_process_group`. By default the launcher's variables are read.
        rank: This process's rank, if no launcher says.
        world_size: The number of ranks, if no launcher says.

    Raises:
        RuntimeError: The backend is "nccl" and this rank has no GPU of its own, or too few files may be opened.
        RankError: After a restart, another rank did not come back in time.
    """
    if dist.is_initialized():
        return
    device = local_device()
    backend = backend or ("nccl" if device.type == "cuda" else "gloo")
    if backend == "nccl" and device.type != "cuda":
        raise RuntimeError("The nccl backend needs a GPU, and none is visible. Pass the backend 'gloo', or none.")
    # One visible GPU may be each rank's own, as under Slurm. If it is not, NCCL says so.
    if backend == "nccl" and chosen_gpu() is None and 1 < torch.cuda.device_count() <= local_rank():
        raise RuntimeError(
            f"Local rank {local_rank()} has no GPU of its own: {torch.cuda.device_count()} are visible. "
            "Start fewer ranks per node, or pass the backend 'gloo' to share a GPU."
        )
    if device.type == "cuda":
        make_current(device)
        request_launch_order()
    timeout = timeout or DEFAULT_TIMEOUT
    size = world_size if world_size > 0 else int(os.environ.get("WORLD_SIZE", "1"))
    if size > 1:
        url = urlparse(init_method or "")
        choose_interface(url.hostname if url.scheme == "tcp" else os.environ.get("MASTER_ADDR"), size)
        # The store has a socket for each rank, on the rank that hosts it, and so has a gloo group.
        reserve_sockets(size * (("gloo" in backend) + _hosts_store(rank)))
    if size == 1 and init_method is None:
        for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
            os.environ.setdefault(name, value)  # Scripts read these, whichever way they were started.
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1, timeout=timeout)
    elif init_method in (None, "env://") and _store_outlives_ranks():
        meeting = dist.rendezvous("env://", rank, world_size, timeout=timeout)  # type: ignore[attr-defined]
        shared, rank, size = next(meeting)
        fresh = store_of_this_attempt(shared, rank, size, timeout.total_seconds())
        dist.init_process_group(backend, store=fresh, rank=rank, world_size=size, timeout=timeout)
    else:
        dist.init_process_group(backend, init_method, timeout, world_size, rank)


def store_of_this_attempt(store: Any, rank: int, size: int, seconds: float) -> Any:
    """The store, without the keys that ranks left in it before a restart. Every rank must call it."""
    if not _store_outlives_ranks():
        return store
    attempt = _agree_on_attempt(store, rank, size, seconds)
    return dist.PrefixStore(f"attempt/{attempt}", store)  # type: ignore[attr-defined]


def _hosts_store(rank: int) -> bool:
    first = rank == 0 or (rank < 0 and os.environ.get("RANK") == "0")
    return first and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def _store_outlives_ranks() -> bool:
    """torchrun keeps its store across restarts, with the addresses of the dead ranks in it."""
    may_restart = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    return may_restart and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _agree_on_attempt(store: Any, rank: int, size: int, seconds: float) -> str:
    """A name that these ranks share and no earlier ones had. torchrun's count of restarts differs between nodes.

    Each process draws a ticket. Rank 0 offers its own to every rank's latest, and only a living process accepts.
    """
    ticket = str(store.add("shardwise/tickets", 1))
    if rank:
        store.set(f"shardwise/latest/{rank}", ticket)
        name: str = store.get(f"shardwise/offer/{ticket}").decode()
        store.set(f"shardwise/accepted/{name}/{rank}", "")
        return name
    deadline = time.monotonic() + seconds
    absent = list(range(1, size))
    while absent := [other for other in absent if not store.check([f"shardwise/accepted/{ticket}/{other}"])]:
        if time.monotonic() > deadline:
            raise RankError(f"Rank {absent[0]} did not start within {seconds:.0f} s. Look for an error on its node.")
        for other in absent:
            if store.check([latest := f"shardwise/latest/{other}"]):
                store.set(f"shardwise/offer/{store.get(latest).decode()}", ticket)
        time.sleep(0.05)
    return ticket
