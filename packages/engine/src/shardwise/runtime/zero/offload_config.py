"""The arguments of `engine.offload_states`."""

from shardwise._core.offload.states import OffloadDeviceEnum, OffloadStateTypeEnum

__all__ = ["OffloadDeviceEnum", "OffloadStateTypeEnum"]
