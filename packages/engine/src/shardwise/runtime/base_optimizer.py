"""The class by which libraries recognise the engine's optimizer."""

from torch.optim import Optimizer

__all__ = ["DeepSpeedOptimizer"]


class DeepSpeedOptimizer(Optimizer):
    pass
