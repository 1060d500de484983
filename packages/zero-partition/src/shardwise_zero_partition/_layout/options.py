"""What a user chooses about sharding."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from shardwise_zero_partition._layout.policy import Policy


@dataclass(frozen=True, kw_only=True)
class Quantise:
    """What travels rounded, of the parameters that stage 3 shards. The shards stay exact.

    Raises:
        ValueError: `error_feedback` is not between 0 and 1, or `feedback_steps` is less than 1.
    """

    weights: bool = False  # A pass gathers them in 8 bits.
    frozen_weights: bool = False  # The same for only those that are frozen when the model is sharded.
    gradients: bool = False  # They are sent in 4 bits.
    error_feedback: float | None = None  # Send later what gradients lose. It is the decay of that error's running mean.
    feedback_steps: int = 1024  # The error starts from zero again after so many steps.

    def __post_init__(self) -> None:
        if self.error_feedback is not None and not 0 <= self.error_feedback <= 1:
            raise ValueError(f"error_feedback is {self.error_feedback!r}. Choose from 0 to 1, such as 0.8, or None.")
        if self.feedback_steps < 1:
            raise ValueError(f"feedback_steps is {self.feedback_steps!r}, and must be at least 1.")


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to shard. Sizes count elements.

    Raises:
        ValueError: The stage is not 0, 1, 2 or 3.
    """

    stage: int = 3  # 1 shards optimizer state, 2 gradients too, 3 parameters too.
    dtype: torch.dtype | None = None  # Cast floating-point parameters to this.
    keep_in_fp32: tuple[str, ...] | None = None  # But not those with one of these in their names. None asks the model.
    accumulate_dtype: torch.dtype | None = None  # Of gradient sums; by default the parameter's.
    wire_dtype: torch.dtype | None = None  # Of gradients in transit.
    quantise: Quantise = Quantise()  # What travels in fewer bits still.
    predivide: float = 1.0  # Divide gradients by this before they travel, and multiply afterwards.
    sparse_embeddings: bool = False  # Send only the touched rows of their gradients.
    shard_size: int = 0  # Shard inside groups of this many ranks, with replicas across them. 0 means all ranks.
    secondary_size: int = 0  # At stage 3, each so many consecutive ranks of the job also share a copy of the weights.
    sequence_size: int = 1  # So many ranks share each sample. Their gradients are summed, and not averaged.
    alignment: int = 1  # Shards cut a parameter only at multiples of this, as state that is kept in blocks needs.
    fixed_gradients: bool = False  # Keep gradient buffers at one address from step to step, as a CUDA graph needs.
    reduce_bucket: int = 500_000_000  # Bounds a bucket, and all reductions in flight. It never splits a layer.
    gather_bucket: int = 500_000_000  # Bounds one gather of updated weights at stages 1 and 2.
    overlap: bool = True  # Whether backward goes on while a reduction is in flight.
    reduce_late: bool = False  # Reduce only after backward, which then never waits for another rank below stage 3.
    prefetch: int = 50_000_000  # Gather ahead until this much is waiting.
    resident_size: int = 100_000  # A parameter of at most this size stays whole at stage 3 ...
    resident_total: int = 1 << 62  # ... until all such add up to this.
    max_live: int = 1_000_000_000  # Bounds the gathered parameters, but one gather ahead is always allowed.
    max_reuse_distance: int = 0  # Keep a block gathered if less than this is used before it is needed again.

    def __post_init__(self) -> None:
        if self.stage not in (0, 1, 2, 3):
            raise ValueError(f"stage is {self.stage!r}. Choose 0, 1, 2 or 3.")

    @property
    def mesh_shard_size(self) -> int:
        """What to give `Mesh.over`: `shard_size`, or 0 at a stage that shards nothing."""
        return self.shard_size if Policy.of_stage(self.stage).shards_state else 0

    @property
    def mesh_secondary_size(self) -> int:
        """`secondary_size`, or 0 if it asks for no groups or the stage gathers no weights in a pass."""
        return self.secondary_size if self.secondary_size > 1 and Policy.of_stage(self.stage).shards_parameters else 0
