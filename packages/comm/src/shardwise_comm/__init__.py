"""Collectives for sharded training, and the sequencer that puts them in one order on every rank."""

from shardwise_comm._collectives.transport import SharedRange, Transport
from shardwise_comm._environment import streams_are_deferred
from shardwise_comm._events import Event, Events
from shardwise_comm._memory import allocate
from shardwise_comm._mesh.bootstrap import DEFAULT_TIMEOUT, init_distributed
from shardwise_comm._mesh.group import Group
from shardwise_comm._mesh.launch_order import request_launch_order as _request_launch_order
from shardwise_comm._mesh.mesh import Mesh
from shardwise_comm._mesh.world import connect, use_gpu
from shardwise_comm._ordering.ops import Phase, Registration
from shardwise_comm._ordering.sequencer import Sequencer
from shardwise_comm._released import alias_moved_classes as _alias_moved_classes
from shardwise_comm._streams import Work
from shardwise_comm._watchdog.errors import RankError

__all__ = [
    "DEFAULT_TIMEOUT",
    "Event",
    "Events",
    "Group",
    "Mesh",
    "Phase",
    "RankError",
    "Registration",
    "Sequencer",
    "SharedRange",
    "Transport",
    "Work",
    "allocate",
    "connect",
    "init_distributed",
    "streams_are_deferred",
    "use_gpu",
]

_alias_moved_classes(__name__)
_request_launch_order()
