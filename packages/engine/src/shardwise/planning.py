"""Find out what will fit before the run, as `shardwise plan` does."""

from shardwise._deepspeed.planning import plan
from shardwise._planner.errors import PlanError
from shardwise._planner.results import Plan, Row, RowLayout, RowSavings

__all__ = ["Plan", "PlanError", "Row", "RowLayout", "RowSavings", "plan"]
