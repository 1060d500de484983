"""What the calls of a sharded module work on."""

from __future__ import annotations

import dataclasses

from shardwise_comm import Group, Mesh
from shardwise_zero_partition._grads.hidden import HiddenGradients
from shardwise_zero_partition._grads.left import LeftGradients
from shardwise_zero_partition._grads.reducer import Reducer
from shardwise_zero_partition._grads.visible import VisibleGradients
from shardwise_zero_partition._layout.policy import Policy
from shardwise_zero_partition._module.audit import Audit
from shardwise_zero_partition._module.strays import LateParameters
from shardwise_zero_partition._params.assigned import Visitors
from shardwise_zero_partition._params.cache import Cache
from shardwise_zero_partition._params.classes import ParameterClasses
from shardwise_zero_partition._params.module_hooks import ModuleHooks
from shardwise_zero_partition._params.passes import Passes
from shardwise_zero_partition._storage.stores import Stores
from shardwise_zero_partition._storage.unit import Unit


@dataclasses.dataclass
class Parts:
    """What a sharded module is made of. Only this package uses them."""

    cache: Cache
    hooks: ModuleHooks
    reducer: Reducer
    gradients: VisibleGradients | HiddenGradients | LeftGradients
    audit: Audit
    late_parameters: LateParameters
    visitors: Visitors = dataclasses.field(default_factory=Visitors)


class Assembly:
    """`ShardedModule` sets these."""

    group: Group
    mesh: Mesh
    parts: Parts
    passes: Passes
    policy: Policy
    stores: Stores
    units: list[Unit]
    _classes: ParameterClasses
    _closed: bool

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError(
                "This model is no longer trained here: it was closed or destroyed, or a newer sharding has taken over "
                "some of its parameters. Use the newer one, or give each its own parameters."
            )
