"""DeepSpeed's writer and reader of single files."""

from shardwise._deepspeed.torch_files import TorchCheckpointEngine

__all__ = ["TorchCheckpointEngine"]
