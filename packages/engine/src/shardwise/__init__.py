"""Shardwise: ZeRO training with DeepSpeed's config and calls. Start with `initialize`."""

from shardwise import ops, utils, zero
from shardwise._config import ConfigError
from shardwise._engine import DeepSpeedEngine
from shardwise._start import add_config_arguments, init_distributed, initialize
from shardwise._version import __version__

__all__ = [
    "ConfigError",
    "DeepSpeedEngine",
    "__version__",
    "add_config_arguments",
    "init_distributed",
    "initialize",
    "ops",
    "utils",
    "zero",
]
