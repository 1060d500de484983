"""Subclass `Stores` to keep weights and optimizer state off the device."""

from __future__ import annotations

from shardwise_zero_partition._storage.stores import Allocate, Job, Staged, Stores, Transfer

__all__ = ["Allocate", "Job", "Staged", "Stores", "Transfer"]
