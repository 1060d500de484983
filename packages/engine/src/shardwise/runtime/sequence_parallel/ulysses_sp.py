"""The groups of ranks that share a sequence, and the loader that deals out its tokens."""

from shardwise._deepspeed.ulysses import UlyssesSPAttentionHF, UlyssesSPDataLoaderAdapter

__all__ = ["UlyssesSPAttentionHF", "UlyssesSPDataLoaderAdapter"]
