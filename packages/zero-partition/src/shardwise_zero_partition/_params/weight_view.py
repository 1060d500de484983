"""A view of a frozen weight that holds no memory, and gathers the weight whenever an operator reads it.

Hazard: references. Quantisation libraries keep views of their codes where saved-tensor hooks cannot see them: inside a
wrapper subclass, on the `ctx` of an autograd function, or on the module. Real views would keep every layer gathered.

Hazard: dequantised copies. Autograd saves the float matrix that a layer makes of its codes. So within a pass, what is
computed from such views alone remembers how, and autograd saves only that.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from shardwise_comm import Phase
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._params.passes import Passes
from shardwise_zero_partition._storage.unit import ATTRIBUTE, segment_of


class _Call(NamedTuple):
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class _Stored:
    """The memory of a parameter."""

    param: Tensor
    nbytes: int
    passes: Passes

    def read(self, holds: contextlib.ExitStack, edits: bool) -> Tensor:
        segment = segment_of(self.param)
        if segment is None or segment.unit.storage.gatherer is None:  # It has become whole since.
            return _memory_of(self.param, self.nbytes)
        segment.unit.storage.gatherer.read_for_operator(holds)
        buffer = segment.unit.storage.unsharded
        assert buffer is not None
        if edits:
            torch.autograd.graph.increment_version(buffer)
        with _torch_private.bookkeeping():
            return buffer[segment.slot.offset : segment.slot.end]

    def without_values(self) -> _Stored:
        return self


@dataclass
class _Computed:
    """The memory of an operator's result. It has the values, the call that gives them, or both."""

    values: Tensor | None
    call: _Call | None
    nbytes: int
    passes: Passes

    def read(self, holds: contextlib.ExitStack, edits: bool) -> Tensor:
        values = self.values
        if values is None:
            assert self.call is not None
            values = _run(self.call)
        if edits:
            self.values = values
            self.call = None
        return _memory_of(values, self.nbytes)

    def without_values(self) -> _Computed | None:
        return None if self.call is None else _Computed(None, self.call, self.nbytes, self.passes)


class WeightView(Tensor):
    """Its strides and offset count from the start of its source."""

    source: _Stored | _Computed
    __torch_function__ = _torch_private.NO_TORCH_FUNCTION

    @classmethod
    @_torch_private.never_compile
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        call = _Call(func, args, kwargs or {})
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], WeightView):
            return _reshape_in_place(call)
        if func.is_view and isinstance(args[0], WeightView) and (views := _take_view(call)) is not None:
            if func is torch.ops.aten.detach.default and (segment := segment_of(args[0])) is not None:
                views.__dict__[ATTRIBUTE] = segment  # As on other entries of a state dict.
            return views
        if func.namespace != "aten":  # A library's kernel may call operators that autocast changes.
            view = next(each for each in _torch_private.tensors_in((args, call.kwargs)) if isinstance(each, WeightView))
            with _torch_private.callers_autocast(view.device.type):
                return _run(call)
        result = _run(call)
        return _remembering(call, result) if torch.is_grad_enabled() else result

    def to_save(self) -> Tensor:
        """What autograd should keep in its place."""
        source = self.source.without_values()
        return self if source is None else _view_of(source, self, self.device)

    def is_all_of(self, param: Tensor) -> bool:
        segment = segment_of(param)
        if segment is None or not isinstance(self.source, _Stored) or self.source.param is not param:
            return False
        codec = segment.slot.codec
        return (self.shape, self.stride(), self.dtype) == (codec.shape, codec.stride, codec.dtype)

    # What bypasses the dispatcher.

    def data_ptr(self) -> int:
        return self._addressable().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        # The compiler asks this of a tensor inside a wrapper. Its kernels would then read at an address that is null.
        _torch_private.break_graph_if_compiling("a quantised weight is sharded")
        return self._addressable().untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        return self._copy().numpy(force=force)

    def tolist(self) -> Any:
        return self._copy().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return cast(Tensor, memo.setdefault(id(self), self._copy()))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._copy().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"View of a sharded weight, shape {tuple(self.shape)}, {self.dtype}"

    def _copy(self) -> Tensor:
        with contextlib.ExitStack() as holds:
            return _values(self, holds, edits=False).clone()

    def _addressable(self) -> Tensor:
        """In a pass a kernel is about to read the address. Elsewhere a file writer keeps it, and so gets a copy."""
        if isinstance(self.source, _Computed) or self.source.passes.phase() != Phase.OUTSIDE:
            with contextlib.ExitStack() as holds:
                return _values(self, holds, edits=isinstance(self.source, _Computed))
        values = self._copy()
        kept: Tensor = self.__dict__.setdefault("_kept", values)
        return kept.copy_(values)


def weight_view(param: Tensor, like: Tensor | None = None) -> WeightView:
    """Of all of a parameter that is in a block, or of what `like`, a view of its gathered values, shows of it."""
    segment = segment_of(param)
    assert segment is not None
    unit = segment.unit
    source = _Stored(param, segment.slot.numel * unit.dtype.itemsize, unit.storage.group.companion(Passes))
    if like is None:
        codec = segment.slot.codec
        return _new(source, (codec.shape, codec.stride, 0), codec.dtype, unit.device)
    offset = int(like.storage_offset()) - segment.slot.offset * unit.dtype.itemsize // like.itemsize
    return _new(source, (like.shape, like.stride(), offset), like.dtype, unit.device)


def _new(source: _Stored | _Computed, layout: Any, dtype: torch.dtype, device: torch.device) -> WeightView:
    view: WeightView = _torch_private.wrapper_tensor(WeightView, layout, dtype, device)
    view.source = source
    return view


def _view_of(source: _Stored | _Computed, like: Tensor, device: torch.device) -> WeightView:
    return _new(source, (like.shape, like.stride(), like.storage_offset()), like.dtype, device)


def _memory_of(tensor: Tensor, nbytes: int) -> Tensor:
    with _torch_private.bookkeeping():
        return tensor.as_strided((nbytes // tensor.itemsize,), (1,))


def _laid_out(memory: Tensor, view: Tensor) -> Tensor:
    with _torch_private.bookkeeping():
        if memory.dtype != view.dtype:
            usable = memory.nbytes - memory.nbytes % view.itemsize
            memory = memory.view(torch.uint8)[:usable].view(view.dtype)
        return memory.as_strided(view.shape, view.stride(), memory.storage_offset() + view.storage_offset())


def _values(view: WeightView, holds: contextlib.ExitStack, edits: bool) -> Tensor:
    return _laid_out(view.source.read(holds, edits), view)


def _run(call: _Call) -> Any:
    written = set(map(id, _torch_private.written_arguments(*call)))
    originals: dict[int, Tensor] = {}
    with contextlib.ExitStack() as holds:

        def stand_in(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, WeightView):
                return tensor
            values = _values(tensor, holds, id(tensor) in written)
            originals[id(values)] = tensor
            return values

        args, kwargs = _torch_private.map_tensors(stand_in, (call.args, call.kwargs))
        result = call.operator(*args, **kwargs)
    return originals.get(id(result), result)  # An operator in place gives back the view itself.


def _take_view(call: _Call) -> Any:
    """The result of a view operator, with no gather. None if that cannot be had."""
    operator, (view, *args), kwargs = call
    # Under inference mode, operators that only sometimes give a view arrive here, such as `to` and `reshape`.
    if (result := operator.decompose(view, *args, **kwargs)) is not NotImplemented:
        return result
    with _torch_private.bookkeeping():
        memory = torch.empty(view.source.nbytes, dtype=torch.uint8, device="meta")
        result = operator(_laid_out(memory, view), *args, **kwargs)
    if any(each.is_conj() or each.is_neg() for each in _torch_private.tensors_in(result)):
        return None
    return _torch_private.map_tensors(lambda each: _view_of(view.source, each, view.device), result)


def _reshape_in_place(call: _Call) -> Tensor:
    """Such as `t_`. Only the view's own shape and strides change."""
    view: WeightView = call.args[0]
    if any(name in _torch_private.operator_name(call.operator) for name in ("set_", "resize")):
        raise RuntimeError(f"{call.operator} cannot give other memory to a view of a sharded weight. Clone it first.")
    with _torch_private.bookkeeping():
        call.operator(*call.args, **call.kwargs)
    return view


def _remembering(call: _Call, result: Any) -> Any:
    """The result, as a view that can be computed again if that is possible and of use."""
    operator = call.operator
    if type(result) is not Tensor or result.layout != torch.strided or result.storage_offset() or result.numel() < 2:
        return result
    if operator.is_view or operator.namespace != "aten" or torch.Tag.nondeterministic_seeded in operator.tags:
        return result
    inputs = _torch_private.tensors_in((call.args, call.kwargs))
    views = [each for each in inputs if isinstance(each, WeightView) and each.source.without_values() is not None]
    if len(views) < len(inputs) or (passes := views[0].source.passes).phase() != Phase.FORWARD:
        return result
    args, kwargs = _torch_private.map_tensors(WeightView.to_save, (call.args, call.kwargs))  # type: ignore[arg-type]
    source = _Computed(result, _Call(operator, args, kwargs), result.untyped_storage().nbytes(), passes)
    return _view_of(source, result, result.device)
