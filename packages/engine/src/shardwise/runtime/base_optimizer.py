"""The class by which libraries recognise the optimizer that `initialize` returns."""

from __future__ import annotations

import torch

from shardwise._deepspeed.shim._trl import NoHooks

__all__ = ["DeepSpeedOptimizer"]


class DeepSpeedOptimizer(torch.optim.Optimizer):
    @property
    def parameter_offload(self) -> NoHooks:
        """For TRL, which looks here for the hooks of stage 3."""
        return NoHooks()
