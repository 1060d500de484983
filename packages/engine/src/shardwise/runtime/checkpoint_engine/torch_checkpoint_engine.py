"""`TorchCheckpointEngine`, at the path where programs patch it."""

from shardwise._deepspeed.torch_files import TorchCheckpointEngine

__all__ = ["TorchCheckpointEngine"]
