"""DeepSpeed's activation checkpointing calls, on torch's non-reentrant checkpoint, and Megatron's random states."""

from shardwise._deepspeed import random_states as _random_states
from shardwise._deepspeed.checkpointing import (
    checkpoint,
    configure,
    is_configured,
    model_parallel_cuda_manual_seed,
    model_parallel_reconfigure_tp_seed,
    non_reentrant_checkpoint,
    reset,
)
from shardwise._deepspeed.random_states import CudaRNGStatesTracker, get_cuda_rng_tracker

__all__ = [
    "CudaRNGStatesTracker",
    "checkpoint",
    "configure",
    "get_cuda_rng_tracker",
    "is_configured",
    "model_parallel_cuda_manual_seed",
    "model_parallel_reconfigure_tp_seed",
    "non_reentrant_checkpoint",
    "reset",
]

# gpt-neox and its copies take these three as they are imported.
_CUDA_RNG_STATE_TRACKER = _random_states.tracker
_MODEL_PARALLEL_RNG_TRACKER_NAME = _random_states.MODEL_PARALLEL
_set_cuda_rng_state = _random_states.set_generator_state
