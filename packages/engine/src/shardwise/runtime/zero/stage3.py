"""DeepSpeed's estimates of the memory that stage 3 needs, answered by the planner."""

from __future__ import annotations

from torch import nn

from shardwise._planner.estimates import Estimator, print_line, stack_of

__all__ = [
    "estimate_zero3_model_states_mem_needs",
    "estimate_zero3_model_states_mem_needs_all_cold",
    "estimate_zero3_model_states_mem_needs_all_live",
]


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
    """Bytes on each host, on each GPU, and of the largest layer's 16-bit weights and gradients."""
    model = stack_of(total_params, largest_layer_params)
    estimator = Estimator(model, num_gpus_per_node, num_nodes, additional_buffer_factor)
    estimate = estimator.estimate(3, cpu_offload, cpu_offload and cpu_offload_params, zero_init)
    return *estimate, 4 * int(largest_layer_params)


def estimate_zero3_model_states_mem_needs_all_live(
    model: nn.Module, num_gpus_per_node: int = 1, num_nodes: int = 1, additional_buffer_factor: float = 1.5
) -> None:
    """Print the needs of this model, with and without offload and `zero.Init`."""
    estimator = Estimator(model, num_gpus_per_node, num_nodes, additional_buffer_factor)
    _print_table(estimator, estimator.largest)


def estimate_zero3_model_states_mem_needs_all_cold(
    total_params: float,
    largest_layer_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    """The same for a model of which only the sizes are known."""
    model = stack_of(total_params, largest_layer_params)
    _print_table(Estimator(model, num_gpus_per_node, num_nodes, additional_buffer_factor), int(largest_layer_params))


def _print_table(estimator: Estimator, largest: int) -> None:
    estimator.print_heading(f"{estimator.total // 10**6}M total params, {largest // 10**6}M largest layer params")
    for state, weights in ((True, True), (True, False), (False, False)):
        for zero_init in (True, False):
            estimate = estimator.estimate(3, state, weights, zero_init)
            print_line(estimate, zero_init, offload_param=weights, offload_optimizer=state)
