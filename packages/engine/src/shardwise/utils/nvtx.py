"""Show a function's calls in NVIDIA's profilers."""

from shardwise._deepspeed.script_utils import instrument_w_nvtx

__all__ = ["instrument_w_nvtx"]
