"""Shard any model's optimizer state, gradients and parameters across ranks (ZeRO stages 0 to 3)."""

from ._access import gathered, segment_of
from ._construction import sharded_construction
from ._graph_access import GraphAccess
from ._layout import Options, keep_together
from ._module_hooks import gather_with
from ._sharding import Sharding
from ._torch_update import TorchUpdate
from ._unit import Segment, Unit

__all__ = [
    "GraphAccess",
    "Options",
    "Segment",
    "Sharding",
    "TorchUpdate",
    "Unit",
    "gather_with",
    "gathered",
    "keep_together",
    "segment_of",
    "sharded_construction",
]
