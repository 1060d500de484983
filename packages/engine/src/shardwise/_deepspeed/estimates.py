"""DeepSpeed's estimates of model state: mixed precision with Adam, and no activations."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import nn

from shardwise._deepspeed.config import load_config
from shardwise._deepspeed.planning import planner_for
from shardwise._planner.candidates import Candidate
from shardwise._planner.hardware import Hardware
from shardwise._planner.workload import Workload

_MOST_LAYERS = 256  # A model that is known only by its size gets larger layers rather than more.
_FP32 = 4


class Estimate(NamedTuple):
    per_host: int
    per_gpu: int


class _Estimator:
    def __init__(self, model: nn.Module, gpus_per_node: int, nodes: int, buffer_factor: float) -> None:
        for name, value in {"num_gpus_per_node": gpus_per_node, "num_nodes": nodes}.items():
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} is {value!r}, but must be a whole number of at least 1.")
        self._gpus = gpus_per_node
        self._nodes = nodes
        self._factor = buffer_factor
        self.total = sum(param.shape.numel() for param in model.parameters())
        self.largest = max(sum(p.shape.numel() for p in module.parameters(recurse=False)) for module in model.modules())
        config = load_config({"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}, world_size=None)
        self._planner = planner_for(Workload(model), config, Hardware(gpus_per_node * nodes, memory=0))

    def estimate(self, stage: int, offload_optimizer: bool, offload_param: bool, zero_init: bool) -> Estimate:
        """The host holds what is offloaded, or before that the fp32 model that each rank builds, or one layer of it."""
        row = self._planner.row(
            Candidate(stage, "cpu" if offload_optimizer else "none", "cpu" if offload_param else "none")
        )
        built = _FP32 * (self.largest if zero_init else self.total)
        return Estimate(int(max(row.host_bytes, built) * self._gpus * self._factor), row.device_bytes)

    def print_heading(self, model: str) -> None:
        nodes = "nodes" if self._nodes > 1 else "node"
        gpus = "GPUs" if self._gpus > 1 else "GPU"
        print("Estimated memory needed for params, optim states and gradients for a:")
        print(f"HW: Setup with {self._nodes} {nodes}, {self._gpus} {gpus} per node.")
        print(f"SW: Model with {model}.")
        print("  per CPU  |  per GPU |   Options")


def _print_line(estimate: Estimate, zero_init: bool | None = None, **offloads: bool) -> None:
    options = [f"{name}={'cpu ' if away else 'none'}" for name, away in offloads.items()]
    if zero_init is not None:
        options.append(f"zero_init={int(zero_init)}")
    print(f" {estimate.per_host / 2**30:7.2f}GB | {estimate.per_gpu / 2**30:6.2f}GB | {', '.join(options)}")


def _stack_of(total: float, largest: float | None = None) -> nn.Module:
    """A model of which only the size is known, as layers of the largest size."""
    for name, value in {"total_params": total, "largest_layer_params": total if largest is None else largest}.items():
        if not 1 <= value <= total < math.inf:
            raise ValueError(f"{name} is {value!r}, but must be at least 1, and no more than the model has.")
    total = int(total)
    size = max(int(largest or 0), math.ceil(total / _MOST_LAYERS))
    sizes = [min(size, total - start) for start in range(0, total, size)]
    with torch.device("meta"):
        return nn.ModuleList(nn.LayerNorm(numel, bias=False) for numel in sizes)  # A layer with one flat weight.


def estimate_zero2_model_states_mem_needs(
    total_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    cpu_offload: bool = True,
    additional_buffer_factor: float = 1.5,
) -> tuple[int, int]:
    """Estimate the memory of stage 2.

    Args:
        total_params: The elements of all parameters.
        num_gpus_per_node: The GPUs of each host.
        num_nodes: The hosts.
        cpu_offload: Whether the optimizer's state is on the host.
        additional_buffer_factor: A margin, by which the host's bytes are multiplied.

    Returns:
        The bytes on each host, and on each GPU.

    Raises:
        ValueError: A count is less than 1.
    """
    estimator = _Estimator(_stack_of(total_params), num_gpus_per_node, num_nodes, additional_buffer_factor)
    return estimator.estimate(2, cpu_offload, offload_param=False, zero_init=False)


def estimate_zero2_model_states_mem_needs_all_live(
    model: nn.Module, num_gpus_per_node: int = 1, num_nodes: int = 1, additional_buffer_factor: float = 1.5
) -> None:
    """Print the needs of this model, with and without offload."""
    estimator = _Estimator(model, num_gpus_per_node, num_nodes, additional_buffer_factor)
    estimator.print_heading(f"{estimator.total // 10**6}M total params")
    for offload in (True, False):
        _print_line(estimator.estimate(2, offload, offload_param=False, zero_init=False), offload_optimizer=offload)


def estimate_zero2_model_states_mem_needs_all_cold(
    total_params: float, num_gpus_per_node: int = 1, num_nodes: int = 1, additional_buffer_factor: float = 1.5
) -> None:
    """The same for a model of which only the size is known."""
    model = _stack_of(total_params)
    estimate_zero2_model_states_mem_needs_all_live(model, num_gpus_per_node, num_nodes, additional_buffer_factor)


def estimate_zero3_model_states_mem_needs(
    total_params: float,
    largest_layer_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    cpu_offload: bool = True,
    cpu_offload_params: bool = True,
    zero_init: bool = True,
    additional_buffer_factor: float = 1.5,
) -> tuple[int, int, int]:
    """Estimate the memory of stage 3.

    Args:
        total_params: The elements of all parameters.
        largest_layer_params: The elements of the largest layer.
        num_gpus_per_node: The GPUs of each host.
        num_nodes: The hosts.
        cpu_offload: Whether the optimizer's state is on the host.
        cpu_offload_params: Whether the weights are there too.
        zero_init: Whether the model is built under `zero.Init`.
        additional_buffer_factor: A margin, by which the host's bytes are multiplied.

    Returns:
        The bytes on each host, on each GPU, and of the largest layer's 16-bit weights and gradients.

    Raises:
        ValueError: A count is less than 1, or the largest layer is larger than the model.
    """
    model = _stack_of(total_params, largest_layer_params)
    estimator = _Estimator(model, num_gpus_per_node, num_nodes, additional_buffer_factor)
    estimate = estimator.estimate(3, cpu_offload, cpu_offload and cpu_offload_params, zero_init)
    return *estimate, 4 * int(largest_layer_params)


def estimate_zero3_model_states_mem_needs_all_live(
    model: nn.Module, num_gpus_per_node: int = 1, num_nodes: int = 1, additional_buffer_factor: float = 1.5
) -> None:
    """Print the needs of this model, with and without offload and `zero.Init`."""
    estimator = _Estimator(model, num_gpus_per_node, num_nodes, additional_buffer_factor)
    _print_table(estimator, estimator.largest)


def estimate_zero3_model_states_mem_needs_all_cold(
    total_params: float,
    largest_layer_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    """The same for a model of which only the sizes are known."""
    model = _stack_of(total_params, largest_layer_params)
    _print_table(_Estimator(model, num_gpus_per_node, num_nodes, additional_buffer_factor), int(largest_layer_params))


def _print_table(estimator: _Estimator, largest: int) -> None:
    estimator.print_heading(f"{estimator.total // 10**6}M total params, {largest // 10**6}M largest layer params")
    for state, weights in ((True, True), (True, False), (False, False)):
        for zero_init in (True, False):
            estimate = estimator.estimate(3, state, weights, zero_init)
            _print_line(estimate, zero_init, offload_param=weights, offload_optimizer=state)
