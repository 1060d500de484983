"""The process groups of the newest open engine that has an mpu, and those of the MoE layers."""

from shardwise._deepspeed.layout_mpu import sequence_group as _get_sequence_parallel_group
from shardwise._deepspeed.layout_mpu import sequence_rank as _get_sequence_parallel_rank
from shardwise._deepspeed.layout_mpu import sequence_world_size as _get_sequence_parallel_world_size
from shardwise._deepspeed.layout_mpu import tensor_group as get_tensor_model_parallel_group
from shardwise._deepspeed.moe_layer.groups import expert_group as _get_expert_parallel_group
from shardwise._deepspeed.moe_layer.groups import expert_groups as _get_expert_parallel_group_dict
from shardwise._deepspeed.moe_layer.groups import expert_rank as _get_expert_parallel_rank
from shardwise._deepspeed.moe_layer.groups import expert_size as _get_expert_parallel_world_size
from shardwise._deepspeed.moe_layer.groups import expert_tensor_size as _get_expert_model_parallel_world_size
from shardwise._deepspeed.moe_layer.groups import holder_group as _get_expert_data_parallel_group
from shardwise._deepspeed.moe_layer.groups import holder_groups as _get_expert_data_parallel_group_dict
from shardwise._deepspeed.moe_layer.groups import holder_rank as _get_expert_data_parallel_rank
from shardwise._deepspeed.moe_layer.groups import holder_size as _get_expert_data_parallel_world_size
from shardwise._deepspeed.moe_layer.groups import largest_group as _get_max_expert_parallel_group
from shardwise._deepspeed.moe_layer.groups import largest_name as _get_max_expert_size_name
from shardwise._deepspeed.moe_layer.groups import largest_size as _get_max_expert_size

__all__ = [
    "_get_expert_data_parallel_group",
    "_get_expert_data_parallel_group_dict",
    "_get_expert_data_parallel_rank",
    "_get_expert_data_parallel_world_size",
    "_get_expert_model_parallel_world_size",
    "_get_expert_parallel_group",
    "_get_expert_parallel_group_dict",
    "_get_expert_parallel_rank",
    "_get_expert_parallel_world_size",
    "_get_max_expert_parallel_group",
    "_get_max_expert_size",
    "_get_max_expert_size_name",
    "_get_sequence_parallel_group",
    "_get_sequence_parallel_rank",
    "_get_sequence_parallel_world_size",
    "get_tensor_model_parallel_group",
]
