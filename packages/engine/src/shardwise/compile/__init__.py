"""What a pass of your own works with. See `engine.compile`."""

from shardwise_compile_passes import Op, Plan, PlanError, compile_pass

__all__ = ["Op", "Plan", "PlanError", "compile_pass"]
