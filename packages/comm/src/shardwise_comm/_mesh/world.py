"""The owner of this package's only global state: the group of all ranks, from which everything else is reached."""

from __future__ import annotations

import weakref
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist

from shardwise_comm._mesh.bootstrap import init_distributed
from shardwise_comm._mesh.device import bound_gpu, make_current
from shardwise_comm._mesh.group import Group
from shardwise_comm._mesh.process import Process

# By torch's default process group. Models that share ranks must share one sequencer, as they share that group.
_worlds: weakref.WeakKeyDictionary[Any, Group] = weakref.WeakKeyDictionary()
simulated_world: ContextVar[Group | None] = ContextVar("simulated_world", default=None)


def connect() -> Group:
    """The group of all ranks. The first call starts torch.distributed if need be, and every rank must make it.

    Raises:
        ValueError: `SHARDWISE_TRANSPORT` or `SHARDWISE_STREAMS` has an unknown value.
        RankError: Another rank died or did not come.
    """
    if (simulated := simulated_world.get()) is not None:
        return simulated
    init_distributed()
    if dist.group.WORLD not in _worlds:
        process = Process.start()
        ranks = tuple(range(dist.get_world_size()))
        links = process.new_transport(ranks)
        assert links is not None
        _worlds[dist.group.WORLD] = Group(process, ranks, *links)
    return _worlds[dist.group.WORLD]


def use_gpu(index: int) -> None:
    """Make a GPU this rank's, in place of that of its local rank. Call it before `connect`.

    Args:
        index: The GPU's number among those that are visible.

    Raises:
        ValueError: There is no such GPU, or this rank already communicates from another.
    """
    count = torch.cuda.device_count()
    if isinstance(index, bool) or not isinstance(index, int) or not 0 <= index < count:
        raise ValueError(f"GPU {index!r} was asked for, but {count} are visible. They are numbered from 0.")
    gpu = torch.device("cuda", index)
    running = _worlds.get(dist.group.WORLD) if dist.is_initialized() else None
    taken = running.device if running else bound_gpu()
    if taken not in (None, gpu):
        raise ValueError(
            f"{gpu} was asked for, but this rank already communicates from {taken}. "
            f"Call torch.cuda.set_device({index}) first in the script, and give no other device_id."
        )
    make_current(gpu)
