"""Read a block's weights without changing its state, or anything else that training sees."""

from __future__ import annotations

from torch import Tensor

from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._params.all_gather import AllGatherResult
from shardwise_zero_partition._storage.unit import Segment


class Fetch:
    """A gather into private buffers, which has been started. It is None if the parameters hold their values anyway."""

    def __init__(self, result: AllGatherResult | None) -> None:
        self._result = result

    def wait(self) -> None:
        if self._result is not None:
            self._result.wait()

    def values(self, segment: Segment) -> Tensor:
        """The whole parameter, in memory that the model does not use."""
        with _torch_private.bookkeeping():
            if self._result is None:
                return _torch_private.get_data(segment.param).clone()
            self.wait()
            return segment.view(self._result.buffers[segment.unit])
