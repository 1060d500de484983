"""A fused step whose work on the host is done during the last backward pass, on a guess.

Nobody can know then that a gradient is complete, or what the script will do before the step. So the early update goes
into spare buffers, and changes nothing. The step takes its result for a unit only if every input of the kernel is still
what it was, and otherwise updates that unit as usual.

| Input | It still holds if |
|---|---|
| Settings, step counts, the gradient's scale | They compare equal |
| The gradient, the masters | They are the same memory, at the same `revision` |
| The optimizer's state | It is the same memory, no view of it was out at the start, and none has been handed out |
| Sharded weights | The same. `Storage.loans` counts who asks for them |
| Weights that stay whole | They have the same bytes. An edit through `.data` leaves no other trace |
"""

from __future__ import annotations

import concurrent.futures
import logging
import threading
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

import shardwise_kernels as kernels
from shardwise_comm import Phase, allocate
from shardwise_precision import KernelCall
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._module.sharded_module import ShardedModule
from shardwise_zero_partition._optim.fused_update import FusedUpdate, Rows, _key_of
from shardwise_zero_partition._optim.packed import PackedPart, StatePart
from shardwise_zero_partition._optim.spares import Spares, Task, Worker, flushes_denormals, kept_by
from shardwise_zero_partition._storage.stores import Transfer
from shardwise_zero_partition._storage.unit import Segment, Unit

_PATIENCE = 100  # Steps in a row that take no early result, after which the user is told.


class _Guess(NamedTuple):
    inputs: object
    loans: int
    held: list[Tensor]  # So that no other tensor gets one of the addresses in `inputs`.
    done: concurrent.futures.Future[None]
    cancelled: threading.Event


class _Snapshots:
    """Copies of weights to the host. The device waits for them before the script can change those weights."""

    def __init__(self) -> None:
        self.copies: list[Transfer] = []

    def wait(self) -> None:
        while self.copies:
            self.copies.pop().wait()

    def pass_begins(self, phase: Phase) -> None:
        return None

    def pass_ends(self, phase: Phase) -> None:
        return None

    def pass_is_over(self, phase: Phase) -> None:
        self.wait()


class EarlyUpdate(FusedUpdate):
    """For an element-wise optimizer, at stages 1 to 3, with nothing on disk. It has the bits of `FusedUpdate`.

    Args:
        sharding: The model.
        optimizer: As for `FusedUpdate`, but not LAMB or Muon.
        expected_scale: Gives the `gradient_scale` of a step that is not clipped.
        threads: How many the early update uses. 0 is torch's number.
        host_is_device: Whether to update all units early, and not only those whose state is offloaded.
        name: What a warning calls this feature.
        forms: The other arguments of `FusedUpdate`.

    Attributes:
        taken: The units whose early result the last step took.
    """

    def __init__(
        self,
        sharding: ShardedModule,
        optimizer: optim.Optimizer,
        *,
        expected_scale: Callable[[], float] = lambda: 1.0,
        threads: int = 0,
        host_is_device: bool = False,
        name: str = "EarlyUpdate",
        **forms: Any,
    ) -> None:
        self.taken: list[Unit] = []
        self._expected_scale = expected_scale
        self._host_is_device = host_is_device
        self._name = name
        self._worker = Worker(sharding.group.device, threads or torch.get_num_threads())
        self._spares: dict[Unit, Spares] = {}
        self._guesses: dict[Unit, _Guess] = {}
        self._loans: dict[Unit, int] = {}  # `Storage.loans` when nobody was last seen to have a view of the shard.
        self._snapshots = _Snapshots()
        self._scale = self._guessed_scale = 1.0  # That of the step, and what the last backward pass expected.
        self._flushes = False
        self._misses = 0
        self._rests = False  # After a clipped step, the next is likely to be clipped too.
        super().__init__(sharding, optimizer, **forms)
        sharding.parts.reducer.in_flight.listener = weakref.WeakMethod(self._begin)
        sharding.passes.listen(self._snapshots)

    def apply(self, gradient_scale: float) -> None:
        self._scale = gradient_scale
        self._flushes = flushes_denormals()
        self._rests = gradient_scale != self._guessed_scale
        self.taken = []
        try:
            super().apply(gradient_scale)
        finally:
            self.cancel()
        self._misses = 0 if self.taken else self._misses + 1
        if self._misses == _PATIENCE and self._sharding.mesh.everyone.rank == 0:
            late = "backward ended first, or the script then changed what the update reads"
            cause = "the gradients were clipped or scaled" if self._rests else late
            logging.getLogger("shardwise").warning(
                "%s has had no effect in %d steps: %s. Turn it off to save its memory.", self._name, _PATIENCE, cause
            )
        with _torch_private.bookkeeping():
            for unit in self._sharding.units:
                self._make_spares(unit)
                self._weights_are_out(unit)  # It remembers the answer.

    def cancel(self) -> None:
        """Give up the early results, and wait until the worker holds no tensor."""
        for unit in list(self._guesses):
            self._drop(unit)
        self._snapshots.wait()
        self._worker.wait()

    def state_tensors(self, unit: Unit) -> list[Tensor]:
        spares = self._spares.get(unit)
        return super().state_tensors(unit) + ([] if spares is None else spares.tensors())

    def _parts_of(self, segment: Segment) -> dict[str, StatePart]:
        """Each is a new view, so that the state's memory shows for how long someone keeps it."""
        self._drop(segment.unit)
        length = segment.stop - segment.start
        views = {name: view.detach() for name, view in self._states.get(segment, {}).items()}
        stores = segment.unit.stores
        return {name: PackedPart(v, length, stores) if v.dtype is torch.uint8 else v for name, v in views.items()}

    def _drop(self, unit: Unit) -> None:
        if (guess := self._guesses.pop(unit, None)) is not None:
            guess.cancelled.set()

    def _kept(self, unit: Unit) -> list[Tensor]:
        return [*self._buffers.get(unit, ()), *([] if unit.masters.tensor is None else [unit.masters.tensor])]

    def _make_spares(self, unit: Unit) -> None:
        """Replicas, and the stages that share a weight, average its gradient only after backward."""
        storage = unit.storage
        is_on_host = unit.gradient_is_offloaded or self._host_is_device
        is_late = storage.mesh_info.replicate is not None or storage.mesh_info.tie is not None
        if not is_on_host or is_late or not any(self._steps[segment] for segment in unit.segments):
            return
        stores, size = unit.stores, len(storage.shard)
        is_away = stores.is_away(storage.shard)
        is_near = is_away or storage.shard.is_cpu or self._host_is_device
        is_copied = not (is_near and unit.policy.shards_parameters)
        spares = self._spares.get(unit)
        if spares is None or is_copied != (spares.before is not None):
            if is_copied:  # They are pinned only if they travel.
                store = (None if is_near else storage.state_store) or unit.allocate_state
                spares = Spares(store(size, unit.dtype), store(size, unit.dtype), [])
            elif is_away:  # It will change places with the shard.
                spares = Spares(None, (stores.for_weights(size) or unit.allocate_state)(size, unit.dtype), [])
            else:
                spares = Spares(None, allocate(size, unit.dtype, storage.shard.device), [])
            self._spares[unit] = spares
        if _forms(kept := self._kept(unit)) != _forms(spares.kept):
            spares.kept.clear()
            spares.kept.extend(unit.allocate_state(len(each), each.dtype) for each in kept)

    def _begin(self, unit: Unit, gradient: Tensor, revision: int, arrival: Transfer) -> None:
        """A reduction's result is on its way to the host."""
        sharding = self._sharding
        self._guessed_scale = scale = self._expected_scale()
        storage = unit.storage
        is_private = unit in self._guesses  # Then its state was so at that guess, whose views may still be alive.
        self._drop(unit)
        spares = self._spares.get(unit)
        if spares is None or self._rests or sharding.parts.reducer.defer or not sharding.passes.is_running:
            return
        stores, weights = unit.stores, storage.shard
        if weights.is_meta or _forms(self._kept(unit)) != _forms(spares.kept):
            return
        if spares.before is None and not weights.is_cpu:
            return
        with _torch_private.bookkeeping():
            is_private = (is_private or self._state_is_private(unit)) and not self._weights_are_out(unit)
            if not is_private or not (rows := self._expected_rows(unit)):
                return
            # The worker gets views of its own, since `park` may point these tensors at other memory.
            start, after = (weights if spares.before is None else spares.before).detach(), spares.after.detach()
            arrivals = [stores.watch(arrival), lambda: stores.wait_for_copies(after)]
            if not weights.is_cpu:
                event = torch.cuda.current_stream(unit.device).record_event()
                snapshot = stores.copy_after(start, weights, event) or stores.copy(start, weights)
                self._snapshots.copies.append(snapshot)
                arrivals.append(stores.watch(snapshot))
            keys = list(map(_key_of, rows)) if self._is_stochastic else None
            state = [buffer.detach() for buffer in self._buffers.get(unit, ())]
            master = None if unit.masters.tensor is None else unit.masters.tensor.detach()
            call = KernelCall(start, gradient.detach(), state, [*rows.values()], master, keys, unit.masters.await_edits)
            twins = [each.detach() for each in spares.kept]
            twin = None if master is None else twins[-1]
            target = call._replace(weights=after, state=twins[: len(state)], master=twin)
            to_copy = weights.detach() if weights.is_cpu and spares.before is not None else None
            cancelled = threading.Event()
            done = self._worker.start(Task(call, target, to_copy, scale, self._flushes, arrivals, cancelled))
            held = [weights.detach(), call.gradient, *kept_by(call), start, after, *twins]
            inputs = self._inputs(unit, call, revision, scale)
            self._guesses[unit] = _Guess(inputs, storage.loans, held, done, cancelled)

    def _weights_are_out(self, unit: Unit) -> bool:
        """Whether a script may have a view of sharded weights. Copies to the device have views too, within a pass."""
        storage = unit.storage
        if not unit.policy.shards_parameters or self._loans.get(unit) == storage.loans:
            return False
        bases = int(storage.shared is not None)  # There the shard is a view of all ranks' shards.
        if _torch_private.has_other_users(storage.shard, bases):
            return True
        self._loans[unit] = storage.loans
        return False

    def _state_is_private(self, unit: Unit) -> bool:
        """Whether nobody else has a view of it."""
        counts = [len(self._states.get(segment, ())) for segment in unit.segments]
        return not any(
            _torch_private.has_other_users(buffer, sum(count > index for count in counts))
            for index, buffer in enumerate(self._buffers.get(unit, ()))
        )

    def _expected_rows(self, unit: Unit) -> Rows | None:
        """What `_next_rows` would give now. None if it would have to make state, or raise."""
        groups = self._optimizer.param_groups
        segments = [segment for segment in unit.with_gradient() if segment in self._group_of]
        try:
            settings = {
                index: (self._rules.row(groups[index]), len(self._rules.initial_state(groups[index])))
                for index in {self._group_of[segment] for segment in segments}
            }
        except (LookupError, TypeError, ValueError):  # The script may yet put its groups right.
            return None
        rows: Rows = {}
        for segment in segments:
            row, state_count = settings[self._group_of[segment]]
            if len(self._states.get(segment, ())) < state_count:
                return None
            values: tuple[Any, ...] = (segment.start, segment.stop, self._steps[segment] + 1, *row[3:])
            rows[segment] = type(row)(*values)
        return rows

    def _inputs(self, unit: Unit, call: KernelCall, revision: int, scale: float) -> object:
        """All of them but the values of the weights."""
        storage = unit.storage
        tensors = (storage.shard, call.gradient, *kept_by(call), *self._spares[unit].tensors())
        addresses = [each.data_ptr() for each in tensors]
        revisions = (revision, _torch_private.version(call.gradient), unit.masters.revision, storage.generation)
        return addresses, revisions, call.rows, call.keys, call.splittable, scale, self._flushes

    def _update_elements(
        self, trained: Mapping[Unit, Rows], run: Callable[[KernelCall], None], done: Collection[Unit] = ()
    ) -> None:
        with _torch_private.bookkeeping():
            self.taken = self._good_guesses(trained)
            self.cancel()
            copies = [self._take(unit) for unit in self.taken]
            for copy in filter(None, copies):
                copy.wait()
        super()._update_elements(trained, run, {*done, *self.taken})

    def _good_guesses(self, trained: Mapping[Unit, Rows]) -> list[Unit]:
        """It waits only for one that is under way, since the ordinary update copies less.

        One that has failed is left to that update too, and so is its error.
        """
        for unit, guess in reversed([*self._guesses.items()]):
            if guess.done.cancel() or (unit.policy.shards_parameters and guess.loans != unit.storage.loans):
                self._drop(unit)
        accumulators = self._sharding.parts.reducer.accumulators
        for unit, guess in list(self._guesses.items()):
            call = self._call(unit, trained[unit]) if unit in trained else None
            if call is None or guess.inputs != self._inputs(unit, call, accumulators[unit].revision, self._scale):
                self._drop(unit)
        differ = {u: self._weights_differ(u) for u, guess in self._guesses.items() if guess.done.exception() is None}
        if on_device := {unit: flag for unit, flag in differ.items() if isinstance(flag, Tensor)}:
            differ.update(zip(on_device, torch.stack([*on_device.values()]).tolist(), strict=True))  # One wait.
        return [unit for unit, flag in differ.items() if not flag]

    def _weights_differ(self, unit: Unit) -> Tensor | bool:
        weights, before = unit.weights.data, self._spares[unit].before
        if before is None or unit.policy.shards_parameters:
            return False
        word = torch.int64  # A shard is a multiple of 16 elements.
        if weights.is_cpu:
            return not weights.view(word).equal(before.view(word))
        windows = zip(weights.split(unit.stores.window), before.split(unit.stores.window), strict=True)
        return torch.stack([(now.view(word) != unit.on_device(old).view(word)).any() for now, old in windows]).any()

    def _take(self, unit: Unit) -> Transfer | None:
        """Everything changes places with its spare, but for weights that must stay where they are."""
        before, after, kept = self._spares[unit]
        buffers = self._buffers.get(unit, [])
        for index, buffer in enumerate(buffers):
            buffers[index], kept[index] = kept[index], buffer
        if unit.masters.tensor is not None:
            unit.masters.tensor, kept[-1] = kept[-1], unit.masters.tensor
        for segment in unit.segments:
            state = self._states.get(segment, {})
            for name, buffer in zip(list(state), buffers, strict=False):
                state[name] = kernels.state_range(buffer, segment.start, segment.stop)
        weights, stores = unit.weights, unit.stores
        if not weights.is_cpu:
            return stores.copy(weights, after)
        old = weights.data
        is_alike = stores.offloads_weights == stores.is_away(weights) == stores.is_away(after)
        if before is None and unit.storage.shared is None and is_alike:
            _torch_private.set_data(weights, after.data)
            _torch_private.set_data(after, old)
        else:
            old.copy_(after)
        return None


def _forms(tensors: list[Tensor]) -> list[tuple[int, torch.dtype, torch.device]]:
    return [(len(each), each.dtype, each.device) for each in tensors]
