"""The logger, at the path from which Lightning sets its level."""

from shardwise._core.logging import logger

__all__ = ["logger"]
