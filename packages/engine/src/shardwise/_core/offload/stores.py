"""The stores that the settings ask for."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from shardwise._core.settings import Offload, Offloading
from shardwise_comm import Group, Work, streams_are_deferred
from shardwise_offload import FileStore, HostStore, Mover, OffloadError, Store, Window, evict, place_of, wait_for_copies
from shardwise_offload import Transfer as Move
from shardwise_zero_partition.stores import Allocate, Job, Stores, Transfer

_WINDOW = 1 << 22  # Elements. Larger windows gain no speed, and each takes some 70 MB while it is in flight.


class _Copy(Work):
    def __init__(self, move: Move) -> None:
        super().__init__(move.wait_on_device)
        self.watch = move.watch


class ConfiguredStores(Stores):
    """With `state` off, only weights are offloaded: there is no optimizer."""

    def __init__(self, offloading: Offloading, device: torch.device, *, state: bool = True) -> None:
        super().__init__()
        self._offloading = offloading
        self._device = device
        self._is_on_gpu = device.type == "cuda"
        self._deferred = streams_are_deferred()
        self.window = max(min(offloading.window or _WINDOW, _WINDOW), 64) // 64 * 64

        self._weights: Store | None = None
        self._weights_in_memory: Store | None = None
        self._room_in_memory = 0
        if (target := offloading.parameters) is not None:
            self._weights = self.open(target)
            if target.device == "nvme":
                self._weights_in_memory = self.open(Offload(device="cpu", pin_memory=target.pin_memory))
                self._room_in_memory = offloading.parameters_in_memory
        self.offloads_weights = self._weights is not None

        self._state: Store | None = None
        self._unpinned_state: Store | None = None
        self._state_taken = 0
        if state and (target := offloading.optimizer) is not None:
            self._state = self._open_for_state(target)
            if target.device == "cpu":
                self._unpinned_state = self._open_for_state(Offload(device="cpu"))

    @functools.cached_property
    def mover(self) -> Mover:
        offloading = self._offloading
        places = [place for place in (offloading.optimizer, offloading.parameters) if place is not None]
        disk = {
            "block_size": offloading.block_size,
            "queue_depth": offloading.queue_depth,
            "threads": offloading.threads,
        }
        return Mover(
            self._device,
            buffer_count=max(offloading.buffer_count, 1),
            pin_memory=offloading.pin_buffers or any(place.pin_memory for place in places),
            pipeline_read=offloading.pipeline_read,
            pipeline_write=offloading.pipeline_write,
            deferred=self._deferred,
            **{name: value for name, value in disk.items() if value is not None},
        )

    def open(self, target: Offload) -> Store | None:
        """None if that place is the device, as the host is in a CPU run."""
        if target.device == "nvme":
            return FileStore(os.path.expanduser(target.path or ""))
        if self._device.type != "cpu" or self._deferred:
            return HostStore(pin_memory=target.pin_memory)
        return None

    @property
    def host_is_device(self) -> bool:
        return self.open(Offload(device="cpu")) is None

    def pin_staging(self) -> None:
        """From now on, pin the windows in which the host updates what lies on the device."""
        self._offloading = dataclasses.replace(self._offloading, pin_buffers=True)
        if (mover := self.__dict__.pop("mover", None)) is not None:
            mover.close()

    def _open_for_state(self, target: Offload) -> Store | None:
        return self.open(target)

    def reserve_state(self, nbytes: int) -> None:
        if self._state is not None:
            self._state.reserve(nbytes)

    def close(self) -> None:
        self._state = None
        self._unpinned_state = None
        if (mover := self.__dict__.pop("mover", None)) is not None:
            mover.close()

    def for_construction(self) -> Stores:
        return ConfiguredStores(self._offloading, self._device, state=False)

    def for_weights(self, numel: int) -> Allocate | None:
        store = self._weights
        if self._room_in_memory and numel <= self._room_in_memory:
            self._room_in_memory -= numel
            store = self._weights_in_memory
        return None if store is None else store.allocate

    def for_state(self, numel: int, total: int) -> Allocate | None:
        ratio = self._offloading.optimizer_ratio
        if self._state is None or not ratio or self._state_taken + numel / 2 > ratio * total:
            return None
        self._state_taken += numel
        return self._state.allocate

    def for_host_update(self) -> Allocate | None:
        return None if self._unpinned_state is None else self._unpinned_state.allocate

    def is_away(self, tensor: Tensor) -> bool:
        return place_of(tensor) is not None

    def copy(self, target: Tensor, source: Tensor) -> Transfer:
        return _Copy(self.mover.copy(target, source))

    def copy_after(self, target: Tensor, source: Tensor, event: torch.cuda.Event) -> Transfer | None:
        return _Copy(self.mover.copy(target, source, after=event))

    def watch(self, transfer: Transfer) -> Callable[[], object]:
        return transfer.watch() if isinstance(transfer, _Copy) else super().watch(transfer)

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


def open_stores(offloading: Offloading, group: Group, *, state: bool) -> ConfiguredStores:
    """A folder that is missing on one host stops every rank."""
    places = (offloading.optimizer, offloading.parameters)
    if not any(place is not None and place.device == "nvme" for place in places):
        return ConfiguredStores(offloading, group.device, state=state)
    with on_every_rank(group):
        return ConfiguredStores(offloading, group.device, state=state)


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
