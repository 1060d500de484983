"""Names that scripts import from under `deepspeed.runtime.zero`."""

from shardwise.runtime.zero import partition_parameters

__all__ = ["partition_parameters"]
