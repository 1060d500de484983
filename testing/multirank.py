"""Run a test function on several real processes."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import socket
import time
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any

# Every way that data can travel between CPU ranks, as the environment that selects it.
MODES = {
    "shared": {"SHARDWISE_TRANSPORT": "auto", "SHARDWISE_STREAMS": "auto"},
    "torch": {"SHARDWISE_TRANSPORT": "torch", "SHARDWISE_STREAMS": "auto"},
    "deferred": {"SHARDWISE_TRANSPORT": "torch", "SHARDWISE_STREAMS": "deferred"},
}


class RankError(AssertionError):
    """A rank raised, died or did not finish."""


def run_ranks(
    function: Callable[..., Any],
    *args: Any,
    world: int = 2,
    mode: str = "shared",
    env: Mapping[str, str] | None = None,
    seconds: float = 180,
    may_die: bool = False,
) -> list[Any]:
    """Call a module-level `function(*args)` on `world` ranks with torchrun's variables set; return each result.

    With `may_die`, a rank that is killed gives None and the others run on. GPUs are hidden unless `env` says so.
    """
    # A fork server pays for the imports once, and unlike this process it has no thread pool to break by forking.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "pytest", "shardwise"])
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(world)}
    common |= {"LOCAL_WORLD_SIZE": str(world), "CUDA_VISIBLE_DEVICES": "", **MODES[mode], **(env or {})}
    pipes, processes = [], []
    try:
        for rank in range(world):
            ours, theirs = context.Pipe()
            variables = {**os.environ, **common, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            processes.append(context.Process(target=_rank_main, args=(function, args, variables, theirs)))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        return _collect(pipes, time.monotonic() + seconds, may_die)
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def _collect(pipes: list[Any], deadline: float, may_die: bool) -> list[Any]:
    results: dict[int, Any] = {}
    while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in results]:
        ready = wait(waiting, max(0.0, deadline - time.monotonic()))
        if not ready:
            raise RankError(f"ranks {[pipes.index(pipe) for pipe in waiting]} did not finish in time")
        for rank in map(pipes.index, ready):
            try:
                failure, results[rank] = pickle.loads(pipes[rank].recv_bytes())
            except EOFError:
                failure, results[rank] = None if may_die else "it died", None
            if failure:
                raise RankError(f"rank {rank}: {failure}")
    return [results[rank] for rank in range(len(pipes))]


def _rank_main(function: Callable[..., Any], args: tuple[Any, ...], env: dict[str, str], pipe: Connection) -> None:
    import torch

    os.environ.update(env)
    torch.set_num_threads(1)
    try:
        message = pickle.dumps((None, function(*args)))
    except BaseException:
        message = pickle.dumps((traceback.format_exc(), None))
    pipe.send_bytes(message)
    pipe.poll(600)  # Leaving now would close connections that slower ranks still read.
    os._exit(0)
