"""One unit's gradient on this rank, before it is reduced."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from shardwise_comm import allocate
from shardwise_zero_partition._layout.options import Options
from shardwise_zero_partition._storage.unit import Segment, Unit

_WORTH_HOLDING = 1 << 15  # Elements. A smaller gradient is copied faster than it is sent by itself.


class LocalGradient:
    """The sum of what autograd gave since the last reduction, laid out like the unsharded unit.

    `buffer` is not zeroed when it is taken: a segment's first gradient is copied, and `complete` zeroes the rest.
    Where the transport reads gradients in place, large ones are held as autograd made them, and are not in `buffer`.
    """

    def __init__(self, unit: Unit, options: Options, dtype: torch.dtype) -> None:
        self.buffer: Tensor | None = None
        self.held: dict[Segment, Tensor] = {}
        self.filled = bytearray(len(unit.segments))  # By slot: whether it has values, in `buffer` or held.
        self.fixed_buffer: Tensor | None = None  # Serves as `buffer` again and again, if the address must stay.
        self._unit = unit
        self._dtype = dtype
        self._is_fixed = options.fixed_gradients and not unit.policy.shards_state
        travels_as_it_is = unit.dtype.itemsize > 4 or options.wire_dtype in (None, unit.dtype)
        self._travels_in_pieces = (
            travels_as_it_is
            and options.predivide == 1
            and unit.policy.shards_state
            and unit.transport.saves_copy_of_pieces(unit.numel * unit.dtype.itemsize)
            and not unit.storage.is_sparse
            and not unit.storage.wire.gradients
        )
        self.sum_in(dtype)
        slots = [segment.slot for segment in unit.segments]
        # The tail grows with the number of ranks, so it is not listed.
        gaps = [i for slot, following in itertools.pairwise(slots) for i in range(slot.end, following.offset)]
        self._gaps = torch.tensor(gaps, dtype=torch.int64, device=unit.device) if gaps else None
        self._end = slots[-1].end

    def sum_in(self, dtype: torch.dtype) -> None:
        """Use this dtype from the next buffer on."""
        self._dtype = dtype
        self._may_hold = self._travels_in_pieces and dtype == self._unit.dtype

    def add(self, segment: Segment, gradient: Tensor, scale: float, owned: bool) -> None:
        """With `owned`, nobody else will touch the gradient's memory."""
        index = segment.slot.index
        if (held := self.held.get(segment)) is not None:
            _add_scaled(segment.shaped(held), gradient, scale)
        elif owned and self._may_hold and scale == 1 and not self.filled[index] and _can_hold(segment, gradient):
            self.held[segment] = gradient.detach().as_strided((segment.slot.numel,), (1,))
        else:
            self._copy_in(segment, gradient, scale)
        self.filled[index] = True

    def complete(self) -> Tensor:
        """`buffer`, with zeros wherever no gradient came."""
        buffer = self._take_buffer()
        if not any(self.filled):
            buffer.zero_()
        else:
            for segment in self._unit.segments:
                if not self.filled[segment.slot.index]:
                    segment.view(buffer).zero_()
            if self._gaps is not None:
                buffer.index_fill_(0, self._gaps, 0)
            if self._end < self._unit.numel:
                buffer[self._end :].zero_()
        self.filled = bytearray([1]) * len(self.filled)
        return buffer

    def whole(self) -> Tensor:
        """`complete`, with the held gradients in it too."""
        buffer = self.complete()
        for segment, held in self.held.items():
            segment.view(buffer).copy_(segment.shaped(held))
        self.held = {}
        return buffer

    def pieces(self) -> list[Tensor]:
        """Flat tensors that, end to end, make the whole: the held gradients, and what lies between them."""
        unit = self._unit
        buffer = None if len(self.held) == len(self.filled) else self.complete()

        def between(start: int, stop: int) -> list[Tensor]:
            if stop <= start:
                return []
            if buffer is None:  # It can only be padding.
                return [torch.zeros(stop - start, dtype=unit.dtype, device=unit.device)]
            return [buffer[start:stop]]

        pieces = []
        end = 0
        for segment in sorted(self.held, key=lambda segment: segment.slot.offset):
            pieces += [*between(end, segment.slot.offset), self.held[segment]]
            end = segment.slot.end
        return pieces + between(end, unit.numel)

    def zero(self, segment: Segment) -> None:
        if segment in self.held:
            self.held[segment].zero_()
        elif self.buffer is not None:
            segment.view(self.buffer).zero_()

    def clear(self) -> None:
        self.buffer = None
        self.held = {}
        self.filled = bytearray(len(self.filled))

    def _copy_in(self, segment: Segment, gradient: Tensor, scale: float) -> None:
        view = segment.view(self._take_buffer())
        if self.filled[segment.slot.index]:
            _add_scaled(view, gradient, scale)
        elif gradient.layout != torch.strided:
            _add_scaled(view.zero_(), gradient, scale)
        elif scale == 1:
            view.copy_(gradient)
        else:
            view.copy_(gradient).mul_(scale)

    def _take_buffer(self) -> Tensor:
        unit = self._unit
        if self.buffer is None and self._is_fixed:
            if self.fixed_buffer is None:
                self.fixed_buffer = allocate(unit.numel, self._dtype, unit.device)
            self.buffer = self.fixed_buffer
        elif self.buffer is None:
            self.buffer = unit.storage.group.pool.take(unit.numel, self._dtype)
        return self.buffer


def _add_scaled(total: Tensor, gradient: Tensor, scale: float) -> None:
    if gradient.is_sparse and not gradient.dense_dim():  # Torch's CPU kernel counts a view's offset twice for these.
        gradient = gradient.to_dense()
    if abs(scale) <= torch.finfo(total.dtype).max:
        total.add_(gradient, alpha=scale)
    else:  # A loss scale, which `alpha` cannot carry in fp16.
        total.add_(gradient.float() * scale)


def _can_hold(segment: Segment, gradient: Tensor) -> bool:
    """Whether the gradient is large, and laid out as the segment is."""
    if segment.slot.numel < _WORTH_HOLDING or gradient.layout != torch.strided or type(gradient) is not Tensor:
        return False
    same_layout = gradient.dtype == segment.unit.dtype and gradient.stride() == segment.slot.codec.stride
    return same_layout and not gradient.is_neg()
