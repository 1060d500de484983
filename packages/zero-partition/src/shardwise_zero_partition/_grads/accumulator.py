"""One unit's gradient, from autograd's hands to this rank's shard of its mean."""

from __future__ import annotations

import torch
from torch import Tensor

from shardwise_comm import Transport, Work, allocate
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._grads.in_flight import InFlight
from shardwise_zero_partition._grads.local import LocalGradient
from shardwise_zero_partition._grads.sparse import add_rows, mean_rows
from shardwise_zero_partition._layout.options import Options
from shardwise_zero_partition._storage import wire
from shardwise_zero_partition._storage.stores import Transfer
from shardwise_zero_partition._storage.unit import Segment, Unit


class Accumulator:
    """Gradients are whole and local until `reduce` adds their mean to the result.

    Where state is sharded, the result is a shard. Otherwise it is the local buffer, averaged in place: adding to that
    and averaging again gives the mean of the sums.
    """

    def __init__(self, unit: Unit, options: Options, in_flight: InFlight, sumsq: Tensor) -> None:
        self.unit = unit
        self.got = bytearray(len(unit.segments))
        self.has_unreduced = False
        self.revision = 0  # Grows whenever the result may change.
        self.dtype = unit.dtype if unit.dtype.itemsize > 4 else options.accumulate_dtype or unit.dtype
        self.local = LocalGradient(unit, options, self.dtype if unit.policy.accumulates_locally else unit.dtype)
        feeds_back = unit.storage.wire.gradients and options.quantise.error_feedback is not None
        self.feedback = wire.ErrorFeedback(unit, options.quantise) if feeds_back else None
        self._options = options
        self._in_flight = in_flight
        self._wire_dtype = options.wire_dtype if unit.dtype.itemsize <= 4 else None
        self._is_sharded = unit.policy.shards_state
        self._shard: Tensor | None = None
        self._has_result = False
        self._replicas_differ = False
        self._sumsq = sumsq
        self._sumsq_is_current = False
        self._work = Work()
        self._storing: Transfer = Work()

    @property
    def known_sum_of_squares(self) -> Tensor | None:
        """Of the result, if its reduction has already taken it."""
        return self._sumsq if self._sumsq_is_current else None

    @property
    def has_result(self) -> bool:
        """Unlike `result`, it waits for nothing."""
        return self._has_result

    @property
    def is_empty(self) -> bool:
        return not self.has_unreduced and self.result() is None

    def twin(self) -> Accumulator:
        """An empty accumulator for the same unit."""
        return Accumulator(self.unit, self._options, self._in_flight, torch.zeros_like(self._sumsq))

    def add(self, segment: Segment, gradient: Tensor, scale: float, *, owned: bool = False) -> None:
        """With `owned`, nobody else will touch the gradient's memory."""
        if not self._is_sharded:
            self._work.wait()
        self.local.add(segment, gradient, scale, owned)
        self.got[segment.slot.index] = True
        self.has_unreduced = True

    def reduce(self) -> None:
        """Start the reduction of what has arrived, with zeros for the rest. All of the unit's ranks must do so."""
        unit = self.unit
        self._wait()
        self.revision += 1
        self._in_flight.make_room(unit.numel)
        if self._is_sharded and self._shard is None:
            self._shard = self._new_shard()
        self._sumsq_is_current = False
        if unit.storage.is_sparse and self._reduce_rows():
            pass
        elif self._is_sharded:
            self._reduce_scatter()
        else:
            self._all_reduce(self.local.complete(), unit.transport)
        if self._is_sharded:
            self.local.clear()
        self.has_unreduced = False
        self._has_result = True
        self._replicas_differ = True
        self._in_flight.add(unit.numel, self._work)
        # Autograd's freed gradients would stay resident, up to a whole model's.
        if unit.device.type == "cpu" and unit.is_offloaded:
            unit.storage.group.pool.trim(unit.numel * unit.dtype.itemsize)

    def join_replicas(self) -> None:
        """Average with the other copies of this shard. That may be done more than once."""
        replicate = self.unit.storage.mesh_info.replicate
        if replicate is not None and self._replicas_differ and self._shard is not None:
            self._average_result(self._shard, replicate)
            self._replicas_differ = False

    def join_stages(self, transport: Transport) -> None:
        """Average a tied parameter's result with the other stages'. One of them has a gradient."""
        self.got = bytearray([True])
        self._average_result(self.result_to_edit(), transport)

    def result(self) -> Tensor | None:
        """The mean so far. If it is offloaded, the host may read it."""
        self._wait_on_host()
        if not self._has_result:
            return None
        return self._shard if self._is_sharded else self.local.buffer

    def result_to_edit(self) -> Tensor:
        """`result`, or zeros in its place, for the caller to change. All ranks must have a result afterwards."""
        self.revision += 1
        if not self._has_result:
            if not self._is_sharded:
                self.local.complete()
            elif self._shard is None:
                self._shard = self._new_shard()
            else:
                self._wait_on_host()
                self.unit.stores.evict(self._shard.zero_())
            self._has_result = True
        self._sumsq_is_current = False
        result = self.result()
        assert result is not None
        return result

    def merge(self, other: Accumulator) -> None:
        """Add the result of a twin's reductions."""
        if (result := other.result()) is not None:
            self.unit.stores.evict(self.result_to_edit().add_(result))
            self._replicas_differ = True
            self.has_unreduced |= not self._is_sharded  # The ranks' buffers are no longer alike.

    def forget(self, segment: Segment) -> None:
        """Throw away one parameter's gradient."""
        self.revision += 1
        self._wait_on_host()
        self.got[segment.slot.index] = False
        self.local.zero(segment)
        if self._has_result and self._shard is not None:
            self.unit.stores.evict(self._shard[segment.start : segment.stop].zero_())
            self._sumsq_is_current = False

    def clear(self) -> None:
        self.revision += 1
        self._wait()
        self.local.clear()
        if self.feedback is not None:
            self.feedback.note_cleared()
        self.got = bytearray(len(self.got))
        self.has_unreduced = False
        self._has_result = False
        if self.unit.device.type != "cpu" and not self._options.fixed_gradients and not self.unit.gradient_is_offloaded:
            self._shard = None  # The next forward pass can use the room. On the host, new pages would cost too much.

    def free_idle_buffer(self) -> None:
        """Let go of a buffer that holds no gradient."""
        self._wait()
        if not self._has_result and not self.unit.gradient_is_offloaded:
            self._shard = None
            if self.local.buffer is None:
                self.local.fixed_buffer = None

    def close(self) -> None:
        self.clear()
        self.feedback = None
        self._shard = None
        self.local.fixed_buffer = None

    def tensors(self) -> dict[str, list[Tensor | None]]:
        self._wait()
        lasting = self._shard if self._is_sharded else self.local.fixed_buffer
        gradients = [self.local.buffer, *self.local.held.values()]
        if self.feedback is not None:
            gradients.append(self.feedback.tensor)
        if not self._is_sharded:
            gradients += [_torch_private.get_grad(segment.param) for segment in self.unit.segments]
        if self._has_result:
            return {"gradients": [*gradients, lasting], "buffers": []}
        return {"gradients": gradients, "buffers": [lasting]}

    def device_bytes(self) -> tuple[int, int]:
        local = self.local
        own = 0 if self._shard is None or self.unit.gradient_is_offloaded else self._shard.nbytes
        if self.feedback is not None and self.feedback.tensor is not None:
            own += self.feedback.nbytes
        if local.held:
            own += sum(held.nbytes for held in local.held.values())
        if local.fixed_buffer is not None:
            return own + local.fixed_buffer.nbytes, 0
        return own, 0 if local.buffer is None else local.buffer.nbytes

    def _average_result(self, result: Tensor, transport: Transport) -> None:
        unit = self.unit
        self._wait()
        self.revision += 1
        if unit.gradient_is_offloaded:  # Only a few shards may be on the device at a time.
            self._in_flight.make_room(len(result))
        working = unit.on_device(result)
        self._all_reduce(working, transport)
        if self._is_sharded:
            self._store(working)
        if unit.gradient_is_offloaded:
            self._in_flight.add(len(working), self._work)
        self._sumsq_is_current = False

    def _wait(self) -> None:
        self._work.wait()
        self._storing.wait()

    def _wait_on_host(self) -> None:
        if self.unit.gradient_is_offloaded:
            self._in_flight.wait()  # That starts the other units' copies too, so that the host waits once for all.
        self._wait()
        self.unit.stores.wait_for_copies(self._shard, self.local.buffer, *self.local.held.values())

    def _new_shard(self) -> Tensor:
        storage = self.unit.storage
        if storage.state_store is not None and self.unit.gradient_is_offloaded:
            return storage.state_store(len(storage.shard), self.dtype)
        return allocate(len(storage.shard), self.dtype, self.unit.device)

    def _working_shard(self) -> Tensor:
        """On the device. It has the sum so far, if there is one."""
        assert self._shard is not None
        if self._has_result or not self.unit.gradient_is_offloaded:
            return self.unit.on_device(self._shard)
        return self.unit.storage.group.pool.take(len(self._shard), self._shard.dtype)

    def _store(self, shard: Tensor) -> None:
        """Have the working shard go back to its place, once the work on it is done. A GPU sees to that by itself."""
        work = self._work
        place = self._shard
        in_flight = self._in_flight
        if shard is place and in_flight.listener is None:
            return
        assert place is not None
        stores = self.unit.stores
        revision = self.revision

        def announce(transfer: Transfer) -> None:
            listener = in_flight.listener and in_flight.listener()
            if listener and self.unit.storage.gradient is self:  # Not a twin.
                listener(self.unit, place, revision, transfer)

        started = None if shard is place or work.event is None else stores.copy_after(place, shard, work.event)

        def finish() -> None:
            work.wait()
            if shard is not place:
                in_flight.make_room_to_write()
                self._storing = started or stores.copy(place, shard)
                in_flight.add_write(self._storing)
            if started is None:
                announce(self._storing)

        self._work = Work(finish)
        if started is not None:
            announce(started)

    def _to_wire(self, local: Tensor) -> Tensor:
        """The form in which a gradient travels. The mean of these, times `predivide`, is the mean gradient."""
        if self._options.predivide != 1:
            local.div_(self._options.predivide)
        return local.to(self._wire_dtype or local.dtype)

    def _all_reduce(self, local: Tensor, transport: Transport) -> None:
        sent = self._to_wire(local)
        predivide = self._options.predivide
        work = transport.all_reduce_mean(sent)

        def finish() -> None:
            work.wait()
            if sent is not local or predivide != 1:
                local.copy_(sent).mul_(predivide)

        self._work = Work(finish)

    def _reduce_scatter(self) -> None:
        shard = self._working_shard()
        transport = self.unit.transport
        sumsq = self._sumsq.zero_()
        adds = self._has_result
        if self.unit.storage.wire.gradients:
            # With no gradient it plays for other ranks, and sends zeros unless it sends its host's sum.
            feedback = self.feedback if self.has_unreduced or self.unit.storage.hops else None
            self._work = wire.reduce_scatter(
                self.unit, shard, self.local.whole(), feedback, accumulate=adds, sumsq=sumsq
            )
        elif self.local.held:
            self._work = transport.reduce_scatter_pieces(shard, self.local.pieces(), accumulate=adds, sumsq=sumsq)
        else:
            sent = self._to_wire(self.local.complete())
            scale = self._options.predivide
            self._work = transport.reduce_scatter(shard, sent, accumulate=adds, sumsq=sumsq, scale=scale)
        self._store(shard)
        self._sumsq_is_current = True

    def _reduce_rows(self) -> bool:
        """False, with nothing done, if too many rows were touched."""
        unit = self.unit
        table = unit.segments[0].view(self.local.complete())
        found = mean_rows(table, unit.transport, self._wire_dtype or table.dtype, self._options.predivide)
        if found is None:
            return False
        rows, means = found
        if not self._is_sharded:
            table[rows] = means.to(table.dtype)
            return True
        shard = self._working_shard()
        if not self._has_result:
            shard.zero_()
        add_rows(shard, unit.storage.first, table, rows, means)
        self._store(shard)
        return True
