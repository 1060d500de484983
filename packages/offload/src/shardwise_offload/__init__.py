"""Keep tensors in host memory or on disk, and walk them in windows."""

from ._errors import OffloadError
from ._mover import Mover
from ._relocate import relocate
from ._stores import FileStore, HostStore, Store, evict, place_of
from ._transfer import Transfer
from ._walk import Window

__all__ = [
    "FileStore",
    "HostStore",
    "Mover",
    "OffloadError",
    "Store",
    "Transfer",
    "Window",
    "evict",
    "place_of",
    "relocate",
]
