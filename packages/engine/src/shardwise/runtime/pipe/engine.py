"""The engine of a pipeline."""

from shardwise._deepspeed.pipeline_engine import PipelineEngine

__all__ = ["PipelineEngine"]
