"""The values of a stage 3 parameter's `ds_status`."""

from shardwise._labels import ZeroParamStatus

__all__ = ["ZeroParamStatus"]
