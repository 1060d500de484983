"""Shardwise: ZeRO training with DeepSpeed's config and calls. Start with `initialize`."""

from shardwise import accelerator, checkpointing, comm, moe, ops, planning, runtime, utils, zero
from shardwise._deepspeed.config import ConfigError
from shardwise._deepspeed.engine import DeepSpeedEngine
from shardwise._deepspeed.shim import replace_deepspeed
from shardwise._deepspeed.start import add_config_arguments, init_distributed, initialize
from shardwise._released import alias_moved_modules as _alias_moved_modules
from shardwise._version import __version__
from shardwise.accelerator import get_accelerator

DeepSpeedConfigError = ConfigError

__all__ = [
    "ConfigError",
    "DeepSpeedConfigError",
    "DeepSpeedEngine",
    "__version__",
    "accelerator",
    "add_config_arguments",
    "checkpointing",
    "comm",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "moe",
    "ops",
    "planning",
    "replace_deepspeed",
    "runtime",
    "utils",
    "zero",
]

_alias_moved_modules()
