"""What a face calls the things that the planner's messages name."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class PlanWording:
    """The defaults are the names in `shardwise.shard`."""

    auto_stage: str = 'stage="auto"'
    tokens: str = "tokens"
    device_memory: str = "device_memory"
    autocast: str = "autocast"
    sparse_embeddings: str = "sparse_embeddings"
    train: str = "model.train()"
