"""What a ZeRO stage means. This is the only place that compares its number."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class Release(enum.Enum):
    """When gathered parameters are given up."""

    UNLESS_REUSED = enum.auto()  # After their use, unless the last step used them again within the reuse distance.
    AFTER_USE = enum.auto()
    AFTER_UPDATE = enum.auto()


@dataclass
class Policy:
    """What is sharded, and when to reduce and to release. Each unit has its own.

    The first three fields are fixed. The others may change between passes, alike on all ranks.
    """

    shards_state: bool  # Masters, optimizer state and the reduced gradient.
    shards_gradients: bool  # No whole gradient outlives its backward pass.
    shards_parameters: bool
    accumulates_locally: bool  # While more backward passes are to come, gradients are summed whole and not reduced.
    reduces_in_backward: bool = True  # Otherwise the reduction waits for the end of the pass.
    release: Release = Release.UNLESS_REUSED

    @classmethod
    def of_stage(cls, stage: int) -> Policy:
        return cls(
            shards_state=stage >= 1,
            shards_gradients=stage >= 2,
            shards_parameters=stage >= 3,
            accumulates_locally=stage < 2,
        )

    @property
    def gathers_after_update(self) -> bool:
        """Whether every rank holds the parameters whole, but updates only its shard."""
        return self.shards_state and not self.shards_parameters


BLOCK_STAGE = 3  # Of the units that are gathered when they are used.


def bucket_stage(stage: int) -> int:
    """The stage of the units that stay whole in a model of this stage."""
    return min(stage, BLOCK_STAGE - 1)
