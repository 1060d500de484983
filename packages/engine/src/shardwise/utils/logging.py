"""The logger, at the path from which Lightning sets its level."""

from shardwise._logging import logger

__all__ = ["logger"]
