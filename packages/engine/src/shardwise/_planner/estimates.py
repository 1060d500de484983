"""DeepSpeed's estimates of model state: mixed precision with Adam, and no activations."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import nn

from shardwise._deepspeed.config import load_config
from shardwise._planner.planner import Hardware, Planner, Way
from shardwise._planner.subject import Subject

_MOST_LAYERS = 256  # A model that is known only by its size gets larger layers rather than more.
_FP32 = 4


class Estimate(NamedTuple):
    per_host: int
    per_gpu: int


class Estimator:
    def __init__(self, model: nn.Module, gpus_per_node: int, nodes: int, buffer_factor: float) -> None:
        for name, value in {"num_gpus_per_node": gpus_per_node, "num_nodes": nodes}.items():
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} is {value!r}, but must be a whole number of at least 1.")
        self._gpus, self._nodes, self._factor = gpus_per_node, nodes, buffer_factor
        self.total = sum(param.shape.numel() for param in model.parameters())
        self.largest = max(sum(p.shape.numel() for p in module.parameters(recurse=False)) for module in model.modules())
        config = load_config({"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}, world_size=None)
        self._planner = Planner(Subject(model), config, Hardware(gpus_per_node * nodes, memory=0))

    def estimate(self, stage: int, offload_optimizer: bool, offload_param: bool, zero_init: bool) -> Estimate:
        """The host holds what is offloaded, or before that the fp32 model that each rank builds, or one layer of it."""
        row = self._planner.row(Way(stage, "cpu" if offload_optimizer else "none", "cpu" if offload_param else "none"))
        built = _FP32 * (self.largest if zero_init else self.total)
        return Estimate(int(max(row.host_bytes, built) * self._gpus * self._factor), row.device_bytes)

    def print_heading(self, model: str) -> None:
        nodes, gpus = "node" + "s" * (self._nodes > 1), "GPU" + "s" * (self._gpus > 1)
        print("Estimated memory needed for params, optim states and gradients for a:")
        print(f"HW: Setup with {self._nodes} {nodes}, {self._gpus} {gpus} per node.")
        print(f"SW: Model with {model}.")
        print("  per CPU  |  per GPU |   Options")


def print_line(estimate: Estimate, zero_init: bool | None = None, **offloads: bool) -> None:
    options = [f"{name}={'cpu ' if away else 'none'}" for name, away in offloads.items()]
    options += [] if zero_init is None else [f"zero_init={int(zero_init)}"]
    print(f" {estimate.per_host / 2**30:7.2f}GB | {estimate.per_gpu / 2**30:6.2f}GB | {', '.join(options)}")


def stack_of(total: float, largest: float | None = None) -> nn.Module:
    """A model of which only the size is known, as layers of the largest size."""
    for name, value in {"total_params": total, "largest_layer_params": total if largest is None else largest}.items():
        if not 1 <= value <= total < math.inf:
            raise ValueError(f"{name} is {value!r}, but must be at least 1, and no more than the model has.")
    total = int(total)
    size = max(int(largest or 0), math.ceil(total / _MOST_LAYERS))
    sizes = [min(size, total - start) for start in range(0, total, size)]
    with torch.device("meta"):
        return nn.ModuleList(nn.LayerNorm(numel, bias=False) for numel in sizes)  # A layer with one flat weight.
