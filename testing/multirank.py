"""Run a test function on several real processes."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import pickle
import secrets
import socket
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection, wait
from typing import Any
from unittest import mock

import pytest

import simulated_cuda

# Every way that data can travel between CPU ranks, as the environment that selects it.
MODES = {
    "shared": {"SHARDWISE_TRANSPORT": "auto", "SHARDWISE_STREAMS": "auto"},
    "torch": {"SHARDWISE_TRANSPORT": "torch", "SHARDWISE_STREAMS": "auto"},
    "deferred": {"SHARDWISE_TRANSPORT": "torch", "SHARDWISE_STREAMS": "deferred"},
}
# NCCL lets ranks share a GPU only if each names a host of its own. Their data then travels over sockets.
SHARED_GPU = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}
# The tests' models are tiny, and their references run on the CPU. So TF32 is off, and cuBLAS's workspaces are small.
LIKE_SIMULATED = {"NVIDIA_TF32_OVERRIDE": "0", "CUBLAS_WORKSPACE_CONFIG": ":16:8", "CUBLASLT_WORKSPACE_SIZE": "128"}
PRELOAD = ["torch", "torch._dynamo", "pytest", "shardwise"]
_SKIPPED = "skipped"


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
    `mode` is one of `MODES`, or "cuda" for simulated GPUs, on which any fault counts as the rank's failure.
    Under `SHARDWISE_SIMULATED_CUDA=real`, "cuda" has the ranks share the first real GPU.
    `PRETEND_HOSTS=aaba` in the environment puts each rank on the host of its letter.
    """
    # A fork server pays for the imports once, and unlike this process it has no thread pool to break by forking.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOAD)
    simulates = mode == "cuda" and not simulated_cuda.is_replaced()
    selection = MODES["shared" if mode == "cuda" else mode]
    if mode == "cuda":
        selection = selection | (simulated_cuda.environment() if simulates else real_gpu())
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(world)}
    common |= {"LOCAL_WORLD_SIZE": str(world), "CUDA_VISIBLE_DEVICES": "", **selection, **(env or {})}
    pipes, processes = [], []
    try:
        for rank in range(world):
            ours, theirs = context.Pipe()
            variables = {**os.environ, **common, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            if variables["CUDA_VISIBLE_DEVICES"] and not simulates:
                variables |= {**SHARED_GPU, "NCCL_HOSTID": f"rank-{rank}"}
            process = context.Process(target=_rank_main, args=(function, args, variables, theirs))
            with _forking_with_gpus() if simulates else contextlib.nullcontext():
                process.start()
            processes.append(process)
            theirs.close()
            pipes.append(ours)
        return _collect(pipes, time.monotonic() + seconds, may_die)
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def real_gpu() -> dict[str, str]:
    """The variables that put the first GPU in the place of the simulated ones."""
    import torch

    if not torch.cuda.is_available():  # The ranks would run on the CPU, and pass.
        pytest.fail("SHARDWISE_SIMULATED_CUDA=real needs a GPU, and torch sees none. Unset it to simulate one.")
    return LIKE_SIMULATED | {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]}


@contextlib.contextmanager
def _forking_with_gpus() -> Iterator[None]:
    """The simulated device is loaded before torch, so it needs a second fork server. Python provides for only one."""
    with mock.patch.object(forkserver, "connect_to_new_process", _server_with_gpus().connect_to_new_process):
        yield


@functools.cache
def _server_with_gpus() -> forkserver.ForkServer:
    server = forkserver.ForkServer()
    server.set_forkserver_preload(PRELOAD)
    resource_tracker.ensure_running()  # Otherwise it would start below, and import torch for nothing.
    with mock.patch.dict(os.environ, simulated_cuda.environment()):
        server.ensure_running()
    return server


def _collect(pipes: list[Any], deadline: float, may_die: bool) -> list[Any]:
    results: dict[int, Any] = {}
    skips: list[str] = []
    while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in results]:
        ready = wait(waiting, max(0.0, deadline - time.monotonic()))
        if not ready:
            raise RankError(f"ranks {[pipes.index(pipe) for pipe in waiting]} did not finish in time")
        for rank in map(pipes.index, ready):
            try:
                failure, results[rank] = pickle.loads(pipes[rank].recv_bytes())
            except EOFError:
                failure, results[rank] = None if may_die else "it died", None
            if failure == _SKIPPED:
                skips.append(results[rank])
            elif failure:
                raise RankError(f"rank {rank}: {failure}")
    if skips:
        pytest.skip(skips[0])
    return [results[rank] for rank in range(len(pipes))]


def _pretend_to_be_on(host: str) -> None:
    """Mark this rank's offers of memory with the host's letter, and open no others."""
    from shardwise_comm._collectives import shared_memory
    from shardwise_comm._mesh import hosts

    shared_memory.secrets = mock.Mock(randbits=lambda bits: secrets.randbits(bits - 8) << 8 | ord(host))
    hosts.open_offer = lambda offer, files: (
        shared_memory.open_offer(offer, files) if offer[2] % 256 == ord(host) else None
    )


def _rank_main(function: Callable[..., Any], args: tuple[Any, ...], env: dict[str, str], pipe: Connection) -> None:
    import torch

    os.environ.update(env)
    torch.set_num_threads(1)
    if layout := env.get("PRETEND_HOSTS"):
        _pretend_to_be_on(layout[int(env["RANK"])])
    try:
        result = function(*args)
        if simulated_cuda.is_active():
            simulated_cuda.check()
        message = pickle.dumps((None, result))
    except BaseException as error:
        skips = isinstance(error, pytest.skip.Exception) and simulated_cuda.is_replaced()
        message = pickle.dumps((_SKIPPED, str(error)) if skips else (traceback.format_exc(), None))
    pipe.send_bytes(message)
    pipe.poll(600)  # Leaving now would close connections that slower ranks still read.
    os._exit(0)
