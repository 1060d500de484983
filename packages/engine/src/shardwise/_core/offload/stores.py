"""The stores that a config asks for."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from shardwise._deepspeed.config import Config
from shardwise._deepspeed.config.models import Offload
from shardwise_comm import Group, Work
from shardwise_offload import FileStore, HostStore, Mover, OffloadError, Store, Window, evict, place_of, wait_for_copies
from shardwise_zero_partition.stores import Allocate, Job, Stores, Transfer

_WINDOW = 1 << 22  # Elements. Larger windows gain no speed, and each takes some 70 MB while it is in flight.


class ConfiguredStores(Stores):
    def __init__(self, config: Config, device: torch.device, *, state: bool = True) -> None:
        super().__init__()
        zero = config.zero_optimization
        self._config, self._device = config, device
        self._is_on_gpu = device.type == "cuda"
        self._deferred = os.environ.get("SHARDWISE_STREAMS", "").strip().lower() == "deferred"
        self.window = max(min(zero.sub_group_size or _WINDOW, _WINDOW), 64) // 64 * 64
        self._weights = self.open(zero.offload_param) if zero.stage == 3 else None
        self._nearer = self.open(Offload(device="cpu", pin_memory=zero.offload_param.pin_memory))
        self._room_in_memory = zero.offload_param.max_in_cpu if zero.offload_param.device == "nvme" else 0
        self._state = self.open(zero.offload_optimizer) if state else None
        self._unpinned_state = self._open_unpinned(zero.offload_optimizer) if self._state is not None else None
        self._ratio, self._state_taken = zero.offload_optimizer.ratio, 0
        self.offloads_weights = self._weights is not None

    @functools.cached_property
    def mover(self) -> Mover:
        zero, aio = self._config.zero_optimization, self._config.aio
        given = {"block_size": aio.block_size, "queue_depth": aio.queue_depth, "threads": aio.intra_op_parallelism}
        return Mover(
            self._device,
            buffer_count=max(zero.offload_optimizer.buffer_count, 1),
            pin_memory=zero.offload_optimizer.pin_memory or zero.offload_param.pin_memory,
            pipeline_read=zero.offload_optimizer.pipeline_read,
            pipeline_write=zero.offload_optimizer.pipeline_write,
            deferred=self._deferred,
            **{name: value for name, value in given.items() if value is not None},
        )

    def open(self, target: Offload) -> Store | None:
        """None if that place is the device, as the host is in a CPU run."""
        if target.device == "nvme":
            return FileStore(os.path.expanduser(target.nvme_path or ""))
        if target.device == "cpu" and (self._device.type != "cpu" or self._deferred):
            return HostStore(pin_memory=target.pin_memory)
        return None

    def _open_unpinned(self, target: Offload) -> Store | None:
        return self.open(target.model_copy(update={"pin_memory": False})) if target.device == "cpu" else None

    def reserve_state(self, nbytes: int) -> None:
        if self._state is not None:
            self._state.reserve(nbytes)

    def close(self) -> None:
        self._ahead.cancel()
        self._state = self._unpinned_state = None
        if (mover := self.__dict__.pop("mover", None)) is not None:
            mover.close()

    def for_construction(self) -> Stores:
        return ConfiguredStores(self._config, self._device, state=False)

    def for_weights(self, numel: int) -> Allocate | None:
        store = self._weights
        if store is not None and numel <= self._room_in_memory:
            self._room_in_memory -= numel
            store = self._nearer
        return None if store is None else store.allocate

    def for_state(self, numel: int, total: int) -> Allocate | None:
        if self._state is None or not self._ratio or self._state_taken + numel / 2 > self._ratio * total:
            return None
        self._state_taken += numel
        return self._state.allocate

    def for_host_update(self) -> Allocate | None:
        return None if self._unpinned_state is None else self._unpinned_state.allocate

    def is_away(self, tensor: Tensor) -> bool:
        return place_of(tensor) is not None

    def copy(self, target: Tensor, source: Tensor) -> Transfer:
        return Work(self.mover.copy(target, source).wait_on_device)

    def wait_for_copies(self, *tensors: Tensor | None) -> None:
        if self._is_on_gpu:
            for tensor in tensors:
                if tensor is not None:
                    wait_for_copies(tensor)

    def evict(self, *tensors: Tensor | None) -> None:
        for tensor in tensors:
            if tensor is not None:
                evict(tensor)

    def walk(self, jobs: Iterable[Job], on_host: bool) -> None:
        if self._weights is None and self._state is None and "mover" not in self.__dict__:
            super().walk(jobs, on_host)
        else:
            self.mover.walk(map(_window, jobs), "host" if on_host else "device")


def open_stores(config: Config, group: Group, *, state: bool) -> ConfiguredStores:
    """A folder that is missing on one host stops every rank."""
    zero = config.zero_optimization
    if "nvme" not in (zero.offload_optimizer.device, zero.offload_param.device):
        return ConfiguredStores(config, group.device, state=state)
    with on_every_rank(group):
        return ConfiguredStores(config, group.device, state=state)


@contextlib.contextmanager
def on_every_rank(group: Group) -> Iterator[None]:
    """If one rank finds no room, the others stop too."""
    group.sequencer.meet("a claim on the offload stores")
    try:
        yield
    except Exception:
        group.transport.vote([group.ranks[group.rank]])
        raise
    if (rank := group.transport.vote([-1])[0]) >= 0:
        raise OffloadError(f"Rank {rank} cannot offload. Its own error says why.")


def _window(job: Job) -> Window:
    def compute(reads: list[Tensor], updates: list[Tensor]) -> None:
        staged = dict(zip(map(id, [*job.reads, *job.updates]), [*reads, *updates], strict=True))
        job.run(lambda tensor: staged[id(tensor)])

    return Window(job.reads, job.updates, compute)
