"""The engine's counters and batch sizes, which scripts both read and set."""

from __future__ import annotations

from shardwise._core.trainer import Trainer
from shardwise._deepspeed.accumulation import Accumulation


class ProgressCalls:
    _trainer: Trainer
    _accumulation: Accumulation

    @property
    def global_steps(self) -> int:
        """The updates so far, the skipped ones included."""
        return self._trainer.counters.steps

    @global_steps.setter
    def global_steps(self, value: int) -> None:
        self._trainer.counters.steps = value

    @property
    def skipped_steps(self) -> int:
        """The updates that were skipped, because a gradient was not finite."""
        return self._trainer.counters.skipped_steps

    @skipped_steps.setter
    def skipped_steps(self, value: int) -> None:
        self._trainer.counters.skipped_steps = value

    @property
    def micro_steps(self) -> int:
        """The calls of `step` so far."""
        return self._accumulation.micro_steps

    @micro_steps.setter
    def micro_steps(self, value: int) -> None:
        self._accumulation.set_micro_steps(value)

    @property
    def global_samples(self) -> int:
        """The samples of all updates so far, on all ranks together."""
        return self._accumulation.samples

    @global_samples.setter
    def global_samples(self, value: int) -> None:
        self._accumulation.samples = value

    def train_batch_size(self) -> int:
        return self._accumulation.batch_size

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._accumulation.micro_batch_size

    def gradient_accumulation_steps(self) -> int:
        return self._accumulation.steps

    def get_batch_info(self) -> tuple[int, int, int]:
        """The global batch size, the micro-batch size and the accumulation steps."""
        return self.train_batch_size(), self.train_micro_batch_size_per_gpu(), self.gradient_accumulation_steps()

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Change the global batch by changing the number of accumulation steps, which count from the last update.

        Args:
            train_batch_size: The samples of one update, on all ranks together.

        Raises:
            ValueError: It is no positive multiple of the micro-batch size times the number of ranks.
        """
        before = self._accumulation.steps
        self._accumulation.set_batch_size(train_batch_size)
        if self._accumulation.steps != before and self._trainer.model.has_gradients:
            self._trainer.warn(
                "set_train_batch_size() was called in the middle of accumulation. The losses so far stay divided by "
                "the old number of steps, so this one update is not their mean. Call it right after an update."
            )

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        """Change the global batch by changing the micro-batch.

        Args:
            micro_batch_size: The samples of one forward pass on one rank.
        """
        self._accumulation.micro_batch_size = micro_batch_size

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` updates the weights."""
        return self._accumulation.is_boundary

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Overrule the count of micro-batches.

        Args:
            is_boundary: Whether each `step` from now on updates the weights. None goes back to counting.
        """
        self._accumulation.forced_boundary = is_boundary
