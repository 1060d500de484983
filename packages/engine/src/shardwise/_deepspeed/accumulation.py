"""DeepSpeed's count of micro-batches, and the batch sizes that a script may change as it runs."""

from __future__ import annotations

from shardwise._core.checkpoint.contents import Contents
from shardwise._core.checkpoint.plan import LoadPlan
from shardwise._deepspeed.config import Config


class Accumulation:
    """It is also the part of a checkpoint that holds these counts."""

    def __init__(self, config: Config, world_size: int) -> None:
        self.micro_batch_size = config.train_micro_batch_size_per_gpu
        self.steps = config.gradient_accumulation_steps
        self.micro_steps = 0
        self.since_update = 0  # The micro-batches that have ended since the last update.
        self.samples = 0
        self.forced_boundary: bool | None = None  # It overrules the count.
        # The model's `gradients_taken` when a micro-batch last ended without an update. None after an update.
        self.gradients_at_pause: int | None = None
        self.world_size = world_size

    @property
    def batch_size(self) -> int:
        """The samples of one update, on all ranks together."""
        return self.micro_batch_size * self.steps * self.world_size

    @property
    def is_boundary(self) -> bool:
        """Whether the running micro-batch is the last before an update."""
        if self.forced_boundary is not None:
            return self.forced_boundary
        return self.since_update + 1 >= self.steps

    def count_micro_step(self, *, updated: bool) -> None:
        self.micro_steps += 1
        self.since_update = 0 if updated else self.since_update + 1

    def set_micro_steps(self, count: int) -> None:
        """A script's own count says where in an update it is, as if the accumulation steps had never changed."""
        if count != self.micro_steps:
            self.micro_steps = count
            self.since_update = count % self.steps

    def set_batch_size(self, batch_size: int) -> None:
        unit = self.micro_batch_size * self.world_size
        if batch_size <= 0 or batch_size % unit:
            raise ValueError(f"The batch size {batch_size} must be a multiple of micro-batch x ranks, {unit}.")
        self.steps = batch_size // unit

    def save(self, contents: Contents) -> None:
        contents.counters["global_samples"] = self.samples
        contents.counters["micro_steps"] = self.micro_steps
        contents.counters["micro_steps_since_update"] = self.since_update
        contents.counters["accumulation_steps"] = self.steps

    def plan_load(self, plan: LoadPlan) -> None:
        """A count that was made with other accumulation steps, or none, starts again at the last update.

        Saved gradients are then refused, since nothing says which share of this run's update they are.
        """
        saved = plan.counters
        same_steps = saved.get("accumulation_steps") == self.steps
        plan.restores_gradients &= same_steps
        if not saved:
            return
        samples = saved.get("global_samples", saved["global_steps"] * self.batch_size)
        if same_steps and plan.restores_gradients == plan.has_gradients:
            micro_steps = saved["micro_steps"]
            since_update = saved.get("micro_steps_since_update", micro_steps % self.steps)
        else:
            micro_steps = saved["global_steps"] * self.steps
            since_update = 0

        def restore() -> None:
            self.samples = int(samples)
            self.micro_steps = int(micro_steps)
            self.since_update = int(since_update)

        plan.writes.append(restore)
