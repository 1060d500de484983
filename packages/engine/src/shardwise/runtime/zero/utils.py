"""Tell a parameter of a stage 3 model from other tensors."""

from shardwise._deepspeed.zero import is_zero_param

__all__ = ["is_zero_param"]
