"""The loader that `initialize` returns, and one that never ends."""

from shardwise._deepspeed.data import DeepSpeedDataLoader, RepeatingLoader

__all__ = ["DeepSpeedDataLoader", "RepeatingLoader"]
