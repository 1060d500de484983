"""A config as an object, for scripts that read their settings."""

from shardwise._deepspeed.config import ConfigError
from shardwise._deepspeed.config_views import DeepSpeedConfig

__all__ = ["DeepSpeedConfig", "DeepSpeedConfigError"]

DeepSpeedConfigError = ConfigError
