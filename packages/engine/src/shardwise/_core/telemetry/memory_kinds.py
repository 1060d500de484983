"""This rank's memory by kind. Asking is quick, communicates nothing and never waits for the device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import psutil
import torch
from torch import Tensor, nn

from shardwise._core.model import ShardedModel
from shardwise._core.telemetry.memory import status_bytes
from shardwise_offload import place_of
from shardwise_zero_partition import segment_of


class MemoryKinds(NamedTuple):
    """Bytes of one rank's device."""

    weights: int  # This rank's shards, the parameters that stay whole, and the module's buffers.
    gradients: int  # With the room that is kept for them between steps.
    state: int  # The optimizer's, with the masters.
    activations: int  # All else that has been allocated since the last step, and lives.
    buffers: int  # Gathered weights, gradients in transit, and the pool that both come from.
    rest: int  # Other tensors. On a CPU also the interpreter, its libraries and what the allocator has not given back.

    @property
    def total(self) -> int:
        return sum(self)

    def of_training(self) -> dict[str, int]:
        """By name, without the rest."""
        return {name: size for name, size in self._asdict().items() if name != "rest"}


class MemoryMeter:
    """Call `settle` between steps, and `read` at any moment. While it lives, the pool notes the buffers that it lends.

    Four kinds are sums over the trainer's own tensors. The activations are what the allocator has handed out beyond
    those, and beyond what it had between two steps. Before the first `settle` they include all other tensors.

    Args:
        model: A trainer's, like `module`.
        allocated: Gives the bytes of all live tensors, in place of the device's allocator.
        others: In place of a first `settle`, what `others_now` gave between two steps.

    Attributes:
        offloaded: The bytes of weights and state in each place off the device, "cpu" or "nvme", at the last `settle`.
    """

    def __init__(
        self,
        model: ShardedModel,
        module: nn.Module,
        *,
        allocated: Callable[[], int] | None = None,
        others: int | None = None,
    ) -> None:
        self._model = model
        self._module = module
        self._device = device = model.mesh.device
        self._pool = model.group.pool
        self._process = psutil.Process() if device.type == "cpu" else None
        self._allocated = allocated or (self._on_host if device.type == "cpu" else self._on_gpu)
        self._lent = self._pool.watch()
        for unit in model.units:
            if unit.policy.shards_parameters and unit.storage.unsharded is not None and unit.storage.shared is None:
                self._lent.add(unit.storage.unsharded.untyped_storage())
        self._others = others
        self._count_lasting()

    def settle(self) -> MemoryKinds:
        """Between two steps: what is allocated now is no activation. It looks at every parameter."""
        self._count_lasting()
        self._others = 1 << 62
        return self.read()

    def others_now(self) -> int:
        """Between two steps: what the allocator has handed out beyond the trainer's own."""
        self._others = 1 << 62
        self.read()
        return self._others

    def read(self) -> MemoryKinds:
        gradients = pooled = 0
        for holder in self._holders:
            own, lent = holder.device_bytes()
            gradients += own + lent
            pooled += lent
        buffers = max(sum(storage.nbytes() for storage in self._lent) - pooled, 0)
        known = self._weights + gradients + self._state + buffers
        allocated = self._allocated()
        if self._others is None:
            activations = max(allocated - known, 0)
        else:
            self._others = min(self._others, allocated - known)  # The script may drop what it held at the step's end.
            activations = allocated - known - self._others
        total = allocated if self._process is None else self._resident()
        rest = max(total - known - activations, 0)
        return MemoryKinds(self._weights, gradients, self._state, activations, buffers, rest)

    def _count_lasting(self) -> None:
        model = self._model
        seen: set[torch.UntypedStorage] = set()
        self.offloaded: Counter[str] = Counter()
        self._holders = [unit.storage.gradient for unit in model.units if unit.storage.gradient is not None]

        def on_device(tensors: Iterator[Tensor | None]) -> int:
            total = 0
            for tensor in tensors:
                if tensor is None or tensor.layout != torch.strided or (storage := tensor.untyped_storage()) in seen:
                    continue
                seen.add(storage)
                if model.stores.is_away(tensor) or tensor.device.type != self._device.type:
                    self.offloaded[place_of(tensor) or "cpu"] += storage.nbytes()
                else:
                    total += storage.nbytes()
            return total

        shared = [unit.storage for unit in model.units if unit.storage.shared is not None]
        seen.update(storage.shard.untyped_storage() for storage in shared)
        own_shared = sum(storage.shard.nbytes for storage in shared)
        self._weights = own_shared + on_device(self._weight_tensors())
        self._state = on_device(self._state_tensors())
        # Where a host's ranks share their weights, each one's resident size has the others' shards, and its own twice.
        whole = sum(unit.numel * unit.dtype.itemsize for unit in model.units if unit.storage.shared is not None)
        self._mapped_again = min(whole, max((status_bytes("RssShmem") or 0) - own_shared, 0)) if shared else 0

    def _weight_tensors(self) -> Iterator[Tensor | None]:
        for unit in self._model.units:
            yield unit.storage.shard
            if unit.storage.secondary is not None:
                yield unit.storage.secondary.tensor
            if not unit.policy.shards_parameters:
                yield unit.storage.unsharded
        yield from (each for each in self._module.buffers() if type(each) is Tensor and segment_of(each) is None)

    def _state_tensors(self) -> Iterator[Tensor | None]:
        for unit in self._model.units:
            yield unit.masters.tensor
            yield from self._model.state_tensors.optimizer_state(unit)

    def _on_gpu(self) -> int:
        # `memory_allocated` first flattens and sorts all the statistics.
        if statistics := torch.cuda.memory_stats_as_nested_dict(self._device):
            return int(statistics["allocated_bytes"]["all"]["current"])
        return 0

    def _on_host(self) -> int:
        allocated = self._pool.host_bytes()
        return self._resident() if allocated is None else allocated

    def _resident(self) -> int:
        assert self._process is not None
        return int(self._process.memory_info().rss) - self._mapped_again
