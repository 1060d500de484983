"""The logger, and the calls that log on chosen ranks."""

from shardwise._core.logging import logger
from shardwise._deepspeed.rank_logging import log_dist, print_dist, set_log_level_from_string, warning_once

__all__ = ["log_dist", "logger", "print_dist", "set_log_level_from_string", "warning_once"]
