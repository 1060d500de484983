"""The engine of a pipeline."""

from shardwise._deepspeed.pipe.engine import PipelineEngine

__all__ = ["PipelineEngine"]
