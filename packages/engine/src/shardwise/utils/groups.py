"""The process groups of the newest open engine that has an mpu."""

from shardwise._deepspeed.layout_mpu import expert_group as _get_expert_parallel_group
from shardwise._deepspeed.layout_mpu import sequence_group as _get_sequence_parallel_group
from shardwise._deepspeed.layout_mpu import sequence_rank as _get_sequence_parallel_rank
from shardwise._deepspeed.layout_mpu import sequence_world_size as _get_sequence_parallel_world_size
from shardwise._deepspeed.layout_mpu import tensor_group as get_tensor_model_parallel_group

__all__ = [
    "_get_expert_parallel_group",
    "_get_sequence_parallel_group",
    "_get_sequence_parallel_rank",
    "_get_sequence_parallel_world_size",
    "get_tensor_model_parallel_group",
]
