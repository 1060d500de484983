"""What Accelerate uses to save a model below stage 3."""

from shardwise._deepspeed.torch_files import clone_tensors_for_torch_save

__all__ = ["clone_tensors_for_torch_save"]
