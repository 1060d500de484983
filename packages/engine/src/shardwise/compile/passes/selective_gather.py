"""Keep weights and gradients whole until the step."""

from shardwise_compile_passes import keep_gradients as keep_gradients
from shardwise_compile_passes import selective_gather as selective_gather

__all__ = ["keep_gradients", "selective_gather"]
