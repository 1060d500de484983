"""Keep tensors in host memory or on disk, and walk them in windows."""

from ._activations import OffloadActivations
from ._errors import OffloadError
from ._host_memory import host_memory
from ._mover import Mover
from ._offloaded_activation import OffloadedActivation
from ._optimizer import OffloadedOptimizer
from ._parking import is_parked, park, unpark
from ._relocate import relocate
from ._stores import FileStore, HostStore, Store, evict, place_of, wait_for_copies
from ._transfer import Transfer
from ._walk import Window

__all__ = [
    "FileStore",
    "HostStore",
    "Mover",
    "OffloadActivations",
    "OffloadError",
    "OffloadedActivation",
    "OffloadedOptimizer",
    "Store",
    "Transfer",
    "Window",
    "evict",
    "host_memory",
    "is_parked",
    "park",
    "place_of",
    "relocate",
    "unpark",
    "wait_for_copies",
]
