"""The update's kernel calls, and their replay as one CUDA graph."""

from __future__ import annotations

import bisect
import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import shardwise_kernels as kernels


class KernelCall(NamedTuple):
    """One call of the update kernel, on flat tensors of one length. `kernels.update` describes the fields."""

    weights: Tensor
    gradient: Tensor
    state: Sequence[Tensor]
    rows: Sequence[kernels.Row]
    master: Tensor | None
    keys: Sequence[int] | None = None
    splittable: bool = False

    def run(
        self,
        scale: float = 1.0,
        *,
        norms: Tensor | None = None,
        factors: Tensor | None = None,
        origins: Sequence[Tensor] | None = None,
    ) -> None:
        """Update in place, with the gradient times `scale`. The other arguments are as in `kernels.update`."""
        forms: dict[str, Any] = {"master": self.master, "keys": self.keys, "splittable": self.splittable}
        kernels.update(*self[:4], grad_scale=scale, norms=norms, factors=factors, origins=origins, **forms)

    def with_rows(self, numbers: Iterable[int]) -> KernelCall:
        """The same call with only some of its rows."""
        numbers = list(numbers)
        keys = None if self.keys is None else [self.keys[number] for number in numbers]
        return self._replace(rows=[self.rows[number] for number in numbers], keys=keys)

    def within(self, start: int, stop: int) -> KernelCall:
        """The same call on these elements only. Every row must reach into them."""
        return KernelCall(
            self.weights[start:stop],
            self.gradient[start:stop],
            [kernels.state_range(state, start, stop) for state in self.state],
            [row._replace(start=max(row.start, start) - start, stop=min(row.stop, stop) - start) for row in self.rows],
            None if self.master is None else self.master[start:stop],
            None if self.keys is None else [key + start for key in self.keys],
            self.splittable,
        )

    def windows(self, size: int) -> Iterator[KernelCall]:
        """Calls on about `size` elements each, which together do the same, if the update is element-wise."""
        if any(state.dtype is torch.uint8 for state in self.state):
            size += -size % kernels.BLOCK
        length = len(self.weights)
        bounds = [*range(0, max(length - size // 8, 1), size), length]  # A short tail joins the window before it.
        numbers: dict[int, list[int]] = {}
        for number, row in enumerate(self.rows):
            if row.stop > row.start:
                for index in range(bisect.bisect_right(bounds, row.start) - 1, bisect.bisect_left(bounds, row.stop)):
                    numbers.setdefault(index, []).append(number)
        for index, some in numbers.items():
            yield self.with_rows(some).within(*bounds[index : index + 2])


class UpdateCall(NamedTuple):
    """A `KernelCall` that rounds nothing stochastically."""

    weights: Tensor
    gradient: Tensor
    state: Sequence[Tensor]
    rows: Sequence[kernels.Row]
    master: Tensor | None

    def run(self, scale: float = 1.0, *, norms: Tensor | None = None, factors: Tensor | None = None) -> None:
        """As `KernelCall.run`."""
        KernelCall(*self).run(scale, norms=norms, factors=factors)

    def windows(self, size: int) -> Iterator[UpdateCall]:
        """As `KernelCall.windows`."""
        return (UpdateCall(*part[:5]) for part in KernelCall(*self).windows(size))


class UpdateGraph:
    """Rates, step counts and the gradient scale reach the captured kernels through a table in device memory."""

    def __init__(self) -> None:
        self._frozen: list[object] = []
        self._captured: tuple[Tensor, Callable[[], None]] | None = None

    @staticmethod
    def obstacle(weights: Sequence[Tensor]) -> str | None:
        """Why the kernels for these weights cannot be captured, or None if they can."""
        if not all(each.is_cuda for each in weights):
            return "CUDA graphs need a GPU"
        if any(each.dtype is torch.float64 for each in weights) or not kernels.status().cuda.startswith("native"):
            return "the update runs on the torch fallback, not on the CUDA kernels"
        return None

    def run(self, calls: Iterable[KernelCall | UpdateCall], gradient_scale: float) -> None:
        """Make the calls: by a replay if their tensors and ranges are those of the last time, else capturing them."""
        if some := [KernelCall(*call) for call in calls if any(row.stop > row.start for row in call.rows)]:
            self._run(some, gradient_scale)

    def _run(self, calls: Sequence[KernelCall], gradient_scale: float) -> None:
        keys = [key for call in calls for key in call.keys or [0] * len(call.rows)]
        values = kernels.pack_factors([row for call in calls for row in call.rows], gradient_scale, keys)
        frozen = [_frozen_part(call) for call in calls]
        if self._captured is not None and frozen == self._frozen:
            table, replay = self._captured
            # Pageable memory is staged before the copy returns, so `values` may be dropped at once.
            table.copy_(values, non_blocking=True)
            replay()
            return
        table = values.to(calls[0].weights.device)
        parts = table.split([len(call.rows) for call in calls])

        def launch() -> None:
            for call, part in zip(calls, parts, strict=True):
                call.run(factors=part)

        launch()  # This step's update. It also loads the kernels, which is best not left to a capture.
        self._captured = (table, capture(launch, table.device))
        self._frozen = frozen


def _frozen_part(call: KernelCall) -> object:
    """All that a capture fixes."""
    tensors = (call.weights, call.gradient, *call.state, call.master)
    return [(t.data_ptr(), t.dtype) for t in tensors if t is not None], [row[:2] for row in call.rows], call.splittable


def capture(launch: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Record the launches without running them, and give the function that replays them on the current stream."""
    graph = torch.cuda.CUDAGraph()
    # torch.cuda.graph would also wait for the device and empty the allocator's cache, and nothing is allocated here.
    with torch.cuda.stream(torch.cuda.Stream(device)), _no_garbage_collection():
        graph.capture_begin(capture_error_mode="thread_local")  # NCCL's watchdog calls CUDA meanwhile.
        try:
            launch()
        finally:
            graph.capture_end()
    return graph.replay


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Freeing pinned memory waits for the device, which would spoil a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
