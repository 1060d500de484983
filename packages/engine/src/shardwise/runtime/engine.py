"""The engine's class, at the path from which scripts import it."""

from shardwise._deepspeed.engine import DeepSpeedEngine

__all__ = ["DeepSpeedEngine"]
