"""The values of a stage 3 parameter's `ds_status`."""

from shardwise._deepspeed.labels import ZeroParamStatus

__all__ = ["ZeroParamStatus"]

# Transformers swaps this out and back around each `zero.Init`, to keep `torch.arange` exact. Ours always does.
zero_wrapper_for_fp_tensor_constructor = None
