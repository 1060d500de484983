"""Where the shards of weights and the optimizer's state live, as a plan says.

What lives on the host is offloaded just as if the settings had put it there, so the update, accessors and checkpoints
need not know of plans. Only its gradient stays on the device.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from shardwise._core.model import ShardedModel
from shardwise._core.offload.tensors import storage_bytes
from shardwise._core.settings import Offload
from shardwise_comm import allocate
from shardwise_compile_passes import Plan, UpdateProfile
from shardwise_offload import relocate
from shardwise_zero_partition import FusedUpdate, GraphAccess, Unit, update_traits

_STAGED_AT_ONCE = 3  # A walk reads one window, computes one and writes one.
_TORCH_COPIES = 2  # Of a unit's masters, that the step of a torch optimizer is taken to need before it is measured.


def state_names(model: ShardedModel) -> dict[str, Unit]:
    return {f"state {index}": unit for index, unit in enumerate(model.units)}


class Homes:
    """`shards` and `states` name what lives on the host now. On a CPU nothing can, since the host is the device."""

    def __init__(self, model: ShardedModel, access: GraphAccess) -> None:
        self._model = model
        self._access = access
        self._pinned = model.stores.open(Offload(device="cpu", pin_memory=True))
        self._pageable = model.stores.open(Offload(device="cpu"))
        self._blocks = access.block_units() if self._pinned else {}
        self._shard_bytes = {name: sum(u.weights.nbytes for u in units) for name, units in self._blocks.items()}
        self._units: dict[str, Unit] = {}  # Those whose state can live on the host.
        self._steps_on_host = False
        self._update = UpdateProfile()
        if self._pinned and model.updater is not None:
            self._describe_update()

        place = model.settings.offload.parameters
        wanted = model.settings.compile
        self._may_return = place is None or (
            place.device == "cpu" and wanted.offload_parameters and wanted.memory_budget > 0
        )
        self._first_shards = frozenset(() if place is None else self._blocks)
        self.shards = self._first_shards
        self.states: frozenset[str] = frozenset()
        self._waiting: Plan | None = None

    @property
    def can_offload(self) -> bool:
        return self._pinned is not None

    def describe(self, facts: Plan) -> Plan:
        """With what can live on the host, and what does until a pass says otherwise."""
        return facts.replace(
            shards=self._shard_bytes,
            masters={name: storage_bytes(unit.tensors()["masters"]) for name, unit in self._units.items()},
            host_shards=self._first_shards,
            weights_on_host=not self._may_return,
            update=self._update_with(facts),
        )

    def prepare(self) -> None:
        """Call it if a pass will choose. The update then takes the same memory for a unit, wherever the others are."""
        if self._units and self._model.updater is not None:
            self._model.updater.update.by_unit = True
            self._model.stores.pin_staging()

    def follow(self, plan: Plan) -> None:
        """Move what the plan has elsewhere, between steps. While the script has offloaded state, `catch_up` does it."""
        self._waiting = plan
        self.catch_up()

    def catch_up(self) -> None:
        plan = self._waiting
        if plan is None or self._model.offloaded.kinds:
            return
        self._waiting = None
        self._access.expect_shards(offloaded=bool(plan.host_shards), planned=any(o.kind == "fetch" for o in plan.ops))
        # First out, to make room.
        self._move_states(plan.host_states - self.states, to_host=True)
        self._move_shards(plan.host_shards - self.shards, to_host=True)
        self._move_states(self.states - plan.host_states, to_host=False)
        self._move_shards(self.shards - plan.host_shards, to_host=False)

    def _describe_update(self) -> None:
        model = self._model
        assert model.updater is not None
        update = model.updater.update
        fused = isinstance(update, FusedUpdate)
        traits = update_traits(model.updater.optimizer, fused=fused, element_wise=False)
        trained = {segment.unit for segment in update.segments() if segment.param.requires_grad}
        self._steps_on_host = traits.steps_on_host
        staging = {}
        for name, units in self._blocks.items():
            most = _STAGED_AT_ONCE * model.stores.window if fused and traits.steps_on_host else None
            staging[name] = sum(unit.weights[:most].nbytes for unit in units if unit in trained)
        if not traits.steps_by_unit:  # All would be staged at once, so state is better off returning during backward.
            self._update = UpdateProfile(staging=staging, depth=len(staging))
            return
        names = state_names(model)
        self._units = {name: unit for name, unit in names.items() if unit in trained and not unit.state_is_offloaded}
        workspace = {} if fused else {name: _torch_workspace(unit) for name, unit in self._units.items()}
        self._update = UpdateProfile(workspace=workspace, staging=staging, depth=_STAGED_AT_ONCE)

    def _update_with(self, facts: Plan) -> UpdateProfile:
        """State has a size only once the optimizer has made it."""
        if self._steps_on_host:
            return self._update
        staging = dict(self._update.staging)
        for name, unit in self._units.items():
            staging[name] = facts.states.get(name, 0) + storage_bytes(unit.tensors()["masters"])
        return UpdateProfile(0, self._update.workspace, staging, self._update.depth)

    def _move_states(self, names: Collection[str], *, to_host: bool) -> None:
        store = self._pageable if self._steps_on_host else self._pinned
        for name in sorted(self._units.keys() & names):
            assert self._model.updater is not None and store is not None
            unit = self._units[name]
            relocator = self._relocator(unit.allocate_state)
            self._model.updater.update.move_state(unit, store.allocate if to_host else None, relocator)
            self.states = self.states | {name} if to_host else self.states - {name}

    def _move_shards(self, names: Collection[str], *, to_host: bool) -> None:
        device = self._model.group.device
        for name in sorted(self._blocks.keys() & names):
            assert self._pinned is not None
            move = self._relocator(self._pinned.allocate if to_host else lambda n, dtype: allocate(n, dtype, device))
            for unit in self._blocks[name]:
                if self._model.updater is not None:
                    self._model.updater.update.let_go(unit)
                move([unit.weights])
            self.shards = self.shards | {name} if to_host else self.shards - {name}

    def _relocator(self, memory: Callable[[int, torch.dtype], Tensor]) -> Callable[[list[Tensor]], object]:
        return lambda tensors: relocate(tensors, lambda nbytes: memory(nbytes, torch.uint8), self._model.stores.mover)


def _torch_workspace(unit: Unit) -> int:
    """A 16-bit gradient is copied too."""
    return (_TORCH_COPIES + (unit.dtype.itemsize < 4)) * len(unit.weights) * max(unit.dtype.itemsize, 4)
