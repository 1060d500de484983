"""DeepCompile for a script that calls `torch.compile` itself."""

from shardwise._core.compile.schedules import WARM_UP as WARMUP
from shardwise._deepspeed.compile.init_z3 import init_z3

__all__ = ["WARMUP", "init_z3"]
