"""Reads and validates DeepSpeed's JSON config. Start at `loading.py`; `keys.py` lists every key."""

from shardwise._deepspeed.config.findings import ConfigError
from shardwise._deepspeed.config.loading import load_config
from shardwise._deepspeed.config.models import Config

__all__ = ["Config", "ConfigError", "load_config"]
