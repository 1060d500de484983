"""DeepSpeed's estimates of the memory that stage 2 needs, answered by the planner."""

from __future__ import annotations

from torch import nn

from shardwise._planner.estimates import Estimator, print_line, stack_of

__all__ = [
    "estimate_zero2_model_states_mem_needs",
    "estimate_zero2_model_states_mem_needs_all_cold",
    "estimate_zero2_model_states_mem_needs_all_live",
]


def estimate_zero2_model_states_mem_needs(
    total_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    cpu_offload: bool = True,
    additional_buffer_factor: float = 1.5,
) -> tuple[int, int]:
    """Bytes on each host and on each GPU."""
    estimator = Estimator(stack_of(total_params), num_gpus_per_node, num_nodes, additional_buffer_factor)
    return estimator.estimate(2, cpu_offload, offload_param=False, zero_init=False)


def estimate_zero2_model_states_mem_needs_all_live(
    model: nn.Module, num_gpus_per_node: int = 1, num_nodes: int = 1, additional_buffer_factor: float = 1.5
) -> None:
    """Print the needs of this model, with and without offload."""
    estimator = Estimator(model, num_gpus_per_node, num_nodes, additional_buffer_factor)
    estimator.print_heading(f"{estimator.total // 10**6}M total params")
    for offload in (True, False):
        print_line(estimator.estimate(2, offload, offload_param=False, zero_init=False), offload_optimizer=offload)


def estimate_zero2_model_states_mem_needs_all_cold(
    total_params: float, num_gpus_per_node: int = 1, num_nodes: int = 1, additional_buffer_factor: float = 1.5
) -> None:
    """The same for a model of which only the size is known."""
    model = stack_of(total_params)
    estimate_zero2_model_states_mem_needs_all_live(model, num_gpus_per_node, num_nodes, additional_buffer_factor)
