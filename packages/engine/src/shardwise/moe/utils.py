"""Tells the parameters of experts from those that all ranks share."""

from shardwise._deepspeed.moe import (
    configure_moe_param_groups,
    is_moe_param,
    is_moe_param_group,
    split_params_into_different_moe_groups_for_optimizer,
    split_params_into_shared_and_expert_params,
)
from shardwise._deepspeed.moe_layer.layer import has_moe_layers

__all__ = [
    "configure_moe_param_groups",
    "has_moe_layers",
    "is_moe_param",
    "is_moe_param_group",
    "split_params_into_different_moe_groups_for_optimizer",
    "split_params_into_shared_and_expert_params",
]
