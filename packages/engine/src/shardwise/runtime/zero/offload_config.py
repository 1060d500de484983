"""The arguments of `engine.offload_states`."""

from shardwise._deepspeed.offload_calls import OffloadDeviceEnum, OffloadStateTypeEnum

__all__ = ["OffloadDeviceEnum", "OffloadStateTypeEnum"]
