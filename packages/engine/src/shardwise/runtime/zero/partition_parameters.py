"""The contexts that shard and gather parameters, and the values of a parameter's `ds_status`."""

from shardwise._deepspeed.labels import ZeroParamStatus
from shardwise._deepspeed.zero import GatheredParameters, Init, is_zero_param, register_external_parameter

__all__ = ["GatheredParameters", "Init", "ZeroParamStatus", "is_zero_param", "register_external_parameter"]

# Transformers swaps this out and back around each `zero.Init`, to keep `torch.arange` exact. Ours always does.
zero_wrapper_for_fp_tensor_constructor = None
