"""Helpers for scripts that compile, and for passes over FX graphs."""

from shardwise._deepspeed.compile.graphs import (
    add_mem_profile_nodes,
    count_inflight_values,
    dtype_to_elem_size,
    exclude_from_act_offload,
    get_activation_node_names,
    get_index_by_graph_id,
    get_input_nodes,
    get_last_uses,
    get_no_copy_ops,
    get_param_nodes,
    get_real_uses,
    is_backend_inductor,
    is_comm_op,
    is_deepcompile_supported,
    is_release_node,
    log_rank0,
    materialize_fake,
    tensor_meta_size,
)
from shardwise._deepspeed.compile.hooks import add_pre_backward_hook, pre_backward_hooks
from shardwise._deepspeed.compile.offloading import NodeValueOffloadHelper, TensorOffloadHelper
from shardwise_compile_passes import pad_tensors

__all__ = [
    "NodeValueOffloadHelper",
    "TensorOffloadHelper",
    "add_mem_profile_nodes",
    "add_pre_backward_hook",
    "count_inflight_values",
    "dtype_to_elem_size",
    "exclude_from_act_offload",
    "get_activation_node_names",
    "get_index_by_graph_id",
    "get_input_nodes",
    "get_last_uses",
    "get_no_copy_ops",
    "get_param_nodes",
    "get_real_uses",
    "is_backend_inductor",
    "is_comm_op",
    "is_deepcompile_supported",
    "is_release_node",
    "log_rank0",
    "materialize_fake",
    "pad_tensors",
    "pre_backward_hooks",
    "tensor_meta_size",
]
