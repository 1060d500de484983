"""Work with the parameters of a stage 3 model."""

from shardwise._deepspeed.labels import ZeroParamStatus
from shardwise._deepspeed.zero import DeepSpeedTensorOverride, GatheredParameters, Init, register_external_parameter

__all__ = ["DeepSpeedTensorOverride", "GatheredParameters", "Init", "ZeroParamStatus", "register_external_parameter"]
