"""Shard any model's optimizer state, gradients and parameters across ranks (ZeRO stages 0 to 3)."""

from shardwise_zero_partition._layout.bucketing import is_kept_together, keep_apart, keep_together
from shardwise_zero_partition._layout.options import Options, Quantise
from shardwise_zero_partition._layout.policy import Policy
from shardwise_zero_partition._module.access import gathered, gathering_in_batches, showing
from shardwise_zero_partition._module.construction import materialize, sharding_each
from shardwise_zero_partition._module.copies import whole_copies
from shardwise_zero_partition._module.dtypes import kept_in_fp32
from shardwise_zero_partition._module.graph_access import GraphAccess
from shardwise_zero_partition._module.sharded_module import ShardedModule, make_plain
from shardwise_zero_partition._optim.early_update import EarlyUpdate
from shardwise_zero_partition._optim.fused_update import FusedUpdate
from shardwise_zero_partition._optim.packed import PackedPart
from shardwise_zero_partition._optim.state_view import OptimizerState
from shardwise_zero_partition._optim.torch_update import TorchUpdate
from shardwise_zero_partition._optim.traits import state_alignment, takes_slices, update_traits
from shardwise_zero_partition._optim.update import Update
from shardwise_zero_partition._params.module_hooks import gather_with
from shardwise_zero_partition._released import Sharding, sharded_construction
from shardwise_zero_partition._storage.parts import map_parts, parts_of
from shardwise_zero_partition._storage.unit import Segment, Unit, segment_of

__all__ = [
    "EarlyUpdate",
    "FusedUpdate",
    "GraphAccess",
    "OptimizerState",
    "Options",
    "PackedPart",
    "Policy",
    "Quantise",
    "Segment",
    "ShardedModule",
    "Sharding",
    "TorchUpdate",
    "Unit",
    "Update",
    "gather_with",
    "gathered",
    "gathering_in_batches",
    "is_kept_together",
    "keep_apart",
    "keep_together",
    "kept_in_fp32",
    "make_plain",
    "map_parts",
    "materialize",
    "parts_of",
    "segment_of",
    "sharded_construction",
    "sharding_each",
    "showing",
    "state_alignment",
    "takes_slices",
    "update_traits",
    "whole_copies",
]
