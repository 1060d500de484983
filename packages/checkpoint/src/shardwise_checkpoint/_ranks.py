"""The processes that save or open a checkpoint together."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ._coordinator import Coordinator
from ._torch_private import default_store, default_timeout, prefixed
from ._types import CheckpointError


class Ranks:
    """All ranks of torch.distributed, which make one together. Without torch.distributed, just this process.

    They talk by gloo's sends and receives. So a background save neither interleaves with training's collectives nor
    ends with `destroy_process_group`. Keep the object: it also keeps the background save's buffer.

    Args:
        alone: Be just this process, even under torch.distributed.
        group: A gloo group of all ranks on which nobody else sends or receives. Without it they make one, which costs
            a socket for each rank.
        failure: Called when a connection breaks. It may tell which rank is at fault.
        allocate_pinned: Gives a buffer of so many bytes, for a background save of tensors on a GPU. torch's own
            allocator, the default, rounds it up to a power of two.

    Attributes:
        rank: This process's rank.
        world: The number of ranks.
        coordinator: What `save` and `open_checkpoint` work through. Its members are not public.

    Raises:
        ValueError: `group` does not have all ranks.
        CheckpointError: Not every rank made this call.
    """

    def __init__(
        self,
        *,
        alone: bool = False,
        group: Any = None,
        failure: Callable[[], str | None] = lambda: None,
        allocate_pinned: Callable[[int], Tensor] | None = None,
    ) -> None:
        joined = not alone and dist.is_available() and dist.is_initialized()
        self.rank: int = dist.get_rank() if joined else 0
        self.world: int = dist.get_world_size() if joined else 1
        if group is None and self.world > 1:
            group = _connect(self.rank, self.world)
        elif group is not None and group.size() != self.world:
            raise ValueError(f"group has {group.size()} of the {self.world} ranks. Pass a gloo group of all of them.")
        self.coordinator = Coordinator(self.rank, self.world, group, failure, allocate_pinned)

    def exchange(self, value: Any) -> list[Any]:
        """All-gather one object from each rank.

        Args:
            value: This rank's object, which must pickle.

        Returns:
            Every rank's value, in rank order.

        Raises:
            CheckpointError: On all ranks, if one failed, died or made another call.
        """
        return self.coordinator.all_gather("exchange", lambda: value)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A block that all ranks leave together.

        Raises:
            CheckpointError: On all ranks, if the block raised on any of them.
        """
        with self.coordinator.together():
            yield


def _connect(rank: int, world_size: int) -> Any:
    store = default_store()
    prefix = "shardwise_checkpoint"  # Not with torchrun's count of restarts, on which nodes disagree.
    try:
        number = store.add(f"{prefix}/made_by_{rank}", 1)
        return dist.ProcessGroupGloo(prefixed(f"{prefix}/{number}", store), rank, world_size, default_timeout())
    except RuntimeError as error:
        raise CheckpointError(f"The ranks did not meet. Every rank must take part in a checkpoint: {error}") from error
