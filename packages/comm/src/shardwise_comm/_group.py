"""The ranks that train together, with their transport and their sequencer."""

from __future__ import annotations

import hashlib
import itertools
import os
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from . import _torch_private
from ._bootstrap import DEFAULT_TIMEOUT, init_distributed, local_device
from ._memory import Pool
from ._sequencer import Sequencer
from ._shared_transport import SharedTransport
from ._streams import CudaStreams, DeferredStreams, HostStreams, Streams
from ._torch_transport import GlooTransport, TorchTransport
from ._transport import LocalTransport, Transport
from ._watch import RankError, Watch

T = TypeVar("T")

# Models that share ranks must share one sequencer, as they share torch's own process group. This finds it.
_groups: weakref.WeakKeyDictionary[Any, Group] = weakref.WeakKeyDictionary()


def connect() -> Group:
    """The group of all ranks. The first call starts torch.distributed if need be, and every rank must make it."""
    init_distributed()
    if dist.group.WORLD not in _groups:
        _groups[dist.group.WORLD] = Group()
    return _groups[dist.group.WORLD]


class Group:
    """Get one from `connect`."""

    def __init__(self) -> None:
        force_torch = _choice("SHARDWISE_TRANSPORT", "auto", "torch") == "torch"
        deferred = _choice("SHARDWISE_STREAMS", "auto", "deferred") == "deferred"
        self.rank, self.world, self.device = dist.get_rank(), dist.get_world_size(), local_device()
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.pool = Pool(self.device, poison=deferred)
        self._companions: dict[Any, Any] = {}
        timeout = _torch_private.timeout_seconds(dist.group.WORLD, self.device) or DEFAULT_TIMEOUT.total_seconds()
        store = dist.PrefixStore("shardwise", _torch_private.default_store())  # type: ignore[attr-defined]
        self._watch = Watch(store, self.rank, range(self.world), timeout)
        self.transport: Transport = LocalTransport()
        if self.world > 1 or force_torch or deferred:
            self.transport = self._torch_transport(deferred)
            (keep_torch,) = self.transport.vote([int(force_torch or deferred or self.device.type != "cpu")])
            if not keep_torch:
                self.transport = SharedTransport.open(self.transport, self._watch) or self.transport
        self.sequencer = Sequencer(self.transport, self._watch)

    def agree(self, what: str, lines: Sequence[str]) -> None:
        """Raise on every rank unless all give the same lines, and show the first that differs."""
        self.sequencer.meet(f"the comparison of {what}")
        digest = int.from_bytes(hashlib.sha256("\n".join(lines).encode()).digest()[:7], "big")
        high, low = self.transport.vote([digest, -digest])
        if high == -low:
            return
        everyone: list[Any] = [None] * self.world
        dist.all_gather_object(everyone, list(lines), self._host)
        for column in itertools.zip_longest(*everyone, fillvalue="nothing more"):
            for rank, line in enumerate(column):
                if line != column[0]:
                    raise RankError(
                        f"Ranks have different {what}: rank 0 has {column[0]}, but rank {rank} has {line}. "
                        "Give every rank the same."
                    )

    def companion(self, kind: Callable[[Group], T]) -> T:
        """This group's one `kind(self)`: state that all users of the group have in common."""
        if kind not in self._companions:
            self._companions[kind] = kind(self)
        companion: T = self._companions[kind]
        return companion

    def _torch_transport(self, deferred: bool) -> Transport:
        # Process groups of our own, so that our order of collectives is independent of the model's and the script's.
        timeout = timedelta(seconds=self._watch.timeout)
        nccl = self.device.type == "cuda" and "nccl" in dist.get_backend_config()
        with self._watch.waiting():
            self._host = dist.new_group(backend="gloo", timeout=timeout)
            data = dist.new_group(backend="nccl", timeout=timeout, pg_options=_urgent()) if nccl else self._host
        streams: Streams = CudaStreams(self.device) if self.device.type == "cuda" else HostStreams()
        kind = TorchTransport if nccl else GlooTransport
        return kind(data, self._host, DeferredStreams() if deferred else streams, self.pool, self._watch)


def _urgent() -> Any:
    """NCCL runs on a stream of its own, which should not queue behind computation."""
    return dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)  # type: ignore[attr-defined]


def _choice(variable: str, *choices: str) -> str:
    value = os.environ.get(variable, "").strip().lower() or choices[0]
    if value not in choices:
        raise ValueError(f"{variable} is '{value}'. Set it to {' or '.join(choices)}, or unset it.")
    return value
