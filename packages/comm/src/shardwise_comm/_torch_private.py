"""Every use of a private torch name in this package."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def store_host() -> str | None:
    """Where the default store is served, if that is over TCP."""
    store = default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None)


@contextlib.contextmanager
def default_group_unbound() -> Iterator[None]:
    """Hide the default group's `device_id` while a gloo group is made.

    With it, ranks outside any new group split the default NCCL communicator, and wait for members that never do.
    """
    world: Any = dist.group.WORLD
    bound = world.bound_device_id
    world.bound_device_id = None
    try:
        yield
    finally:
        world.bound_device_id = bound


def high_priority_nccl(timeout: timedelta) -> Any:
    """Options for a group whose stream does not queue behind computation. torch warns unless they have its timeout."""
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timeout
    return options


def nccl_groups() -> list[Any]:
    """All process groups that have an NCCL backend, in an order that is the same on every rank."""
    configs = dist.distributed_c10d._world.pg_backend_config.copy()
    return [group for group, config in configs.items() if "nccl" in config]


def abort_together(groups: Sequence[Any]) -> None:
    """Abort NCCL groups in one NCCL group call. One by one, each abort could wait for the next one's kernels."""
    backends = [group._get_backend(torch.device("cuda")) for group in groups]
    backends = [getattr(backend, "wrapped_pg", backend) for backend in backends]  # Under TORCH_DISTRIBUTED_DEBUG.
    if not backends:
        return
    backends[0]._group_start()
    try:
        for backend in backends:
            backend.abort()
    finally:
        backends[0]._group_end()


def symmetric_gather(shard: torch.Tensor, process_group: Any) -> tuple[torch.Tensor, Callable[[], Any]]:
    """Start an all-gather through torch's symmetric memory. Returns the result and the function that waits for it."""
    importlib.import_module("torch.distributed._symmetric_memory")
    output: torch.Tensor = torch.ops.symm_mem._low_contention_all_gather(shard, process_group.group_name)
    return output, lambda: torch.ops._c10d_functional.wait_tensor(output)


def mesh_without_groups(device_type: str, ranks: torch.Tensor, names: tuple[str, ...], rank: int) -> DeviceMesh:
    """A DeviceMesh that one rank can make alone, even where torch.distributed does not run."""
    return DeviceMesh(device_type, ranks, mesh_dim_names=names, _init_backend=False, _rank=rank)


def timeout_seconds(group: Any, device: torch.device) -> float | None:
    """The time limit that the group was made with, if its backend tells."""
    try:
        return float(group._get_backend(device).options._timeout.total_seconds())
    except (AttributeError, RuntimeError):
        return None


def labelled(name: str) -> contextlib.AbstractContextManager[Any]:
    """A range in the profiler's trace, at no cost while nobody profiles."""
    if torch.autograd._profiler_enabled():  # type: ignore[attr-defined]
        return torch.profiler.record_function(f"shardwise: {name}")
    return contextlib.nullcontext()


def users(storage: torch.UntypedStorage) -> int:
    """How many tensors use the storage."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1  # The Python object counts as one.


def has_used_gpu(index: int) -> bool:
    """Whether this process has a context there. Asking makes none."""
    ask = getattr(torch._C, "_cuda_hasPrimaryContext", None)
    return ask is not None and bool(ask(index))
