"""The groups of ranks that share a sequence, the loader that deals out its tokens, and tiles of them."""

from shardwise._deepspeed.tiled_compute import TiledFusedLogitsLoss, TiledMLP, sequence_tiled_compute
from shardwise._deepspeed.ulysses import UlyssesSPAttentionHF, UlyssesSPDataLoaderAdapter

__all__ = [
    "TiledFusedLogitsLoss",
    "TiledMLP",
    "UlyssesSPAttentionHF",
    "UlyssesSPDataLoaderAdapter",
    "sequence_tiled_compute",
]
