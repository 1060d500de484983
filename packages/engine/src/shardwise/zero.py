"""Work with the parameters of a stage 3 model."""

from shardwise._deepspeed.labels import ZeroParamStatus
from shardwise._deepspeed.tiling import TiledLinear, TiledLinearReturnBias
from shardwise._deepspeed.zero import (
    DeepSpeedTensorOverride,
    GatheredParameters,
    Init,
    register_external_parameter,
    unwrap_model_for_generation,
)
from shardwise.runtime import zero as _package

__all__ = [
    "DeepSpeedTensorOverride",
    "GatheredParameters",
    "Init",
    "TiledLinear",
    "TiledLinearReturnBias",
    "ZeroParamStatus",
    "register_external_parameter",
    "unwrap_model_for_generation",
]


def __getattr__(name: str) -> object:
    """In DeepSpeed this is the package `runtime.zero`, so scripts also reach that one's modules through it."""
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(_package, name)
