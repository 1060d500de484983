"""The class by which libraries recognise the optimizer that `initialize` returns."""

from shardwise._deepspeed.optimizer import DeepSpeedOptimizer

__all__ = ["DeepSpeedOptimizer"]
