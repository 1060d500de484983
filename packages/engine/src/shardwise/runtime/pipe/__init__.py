"""Pipeline parallelism."""

from shardwise._deepspeed.pipe.module import LayerSpec, PipelineModule, TiedLayerSpec
from shardwise._deepspeed.pipe.topology import ProcessTopology

__all__ = ["LayerSpec", "PipelineModule", "ProcessTopology", "TiedLayerSpec"]
