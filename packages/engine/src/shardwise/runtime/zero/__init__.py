"""Work with the parameters of a stage 3 model. `shardwise.zero` is a shorter path to all of it."""

from shardwise._deepspeed.labels import ZeroParamStatus
from shardwise._deepspeed.tiling import TiledLinear, TiledLinearReturnBias
from shardwise._deepspeed.zero import (
    DeepSpeedTensorOverride,
    GatheredParameters,
    Init,
    register_external_parameter,
    unwrap_model_for_generation,
)
from shardwise.runtime.zero import partition_parameters

__all__ = [
    "DeepSpeedTensorOverride",
    "GatheredParameters",
    "Init",
    "TiledLinear",
    "TiledLinearReturnBias",
    "ZeroParamStatus",
    "partition_parameters",
    "register_external_parameter",
    "unwrap_model_for_generation",
]
