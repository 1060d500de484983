"""A tensor that behaves as the whole, although each rank has only its part. `p.grad` is one.

Every operator gives what it would give on the whole tensor. Those of clipping and scaling work on the parts. Any other
gathers the values, and one that writes in place then keeps this rank's part of the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._grads.source import Magnitude, Source
from shardwise_zero_partition._params.state_dict import refuse_torch_checkpoint

View = Callable[[Tensor], Tensor]
_Layout = tuple[torch.Size, tuple[int, ...], int]
_aten = torch.ops.aten
_ALIASES = (_aten.detach.default, _aten.alias.default)
# Views that show every element once, in the same dtype.
_REARRANGEMENTS = frozenset(
    f"aten::{name}" for name in ("view", "_reshape_alias", "t", "transpose", "permute", "squeeze", "unsqueeze")
)
_FILLS = frozenset({"aten::zero_", "aten::fill_", "aten::copy_"})  # Element-wise, though torch does not tag them so.
_UNROLLED = frozenset({"mul_", "div_", "add_", "sub_", "zero_", "neg_", "clamp_min_", "clamp_max_", "copy_"})


class ShardedTensor(Tensor):
    """`views` lead from the source's values to this tensor's. With `shows_all`, they only rearrange them."""

    source: Source
    views: tuple[View, ...]
    shows_all: bool

    __torch_function__ = _torch_private.NO_TORCH_FUNCTION

    @classmethod
    def over(cls, source: Source) -> ShardedTensor:
        codec = source.segment.slot.codec
        return _wrap(source, (), True, (codec.shape, codec.stride, 0), source.dtype)

    def full_tensor(self) -> Tensor:
        """The values, in an ordinary tensor of their own."""
        return self.seen_in(self.source.whole())

    def seen_in(self, whole: Tensor) -> Tensor:
        for view in self.views:
            whole = view(whole)
        return whole

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.shape != self.shape:
            raise ValueError(f"A sharded tensor of shape {tuple(self.shape)} cannot become {tuple(value.shape)}.")
        if isinstance(value, ShardedTensor) and value.source is self.source and value.views == self.views:
            return
        if not self.source.set_data(self, value):
            self.copy_(value.detach())

    def numpy(self, *, force: bool = False) -> Any:
        array = self.full_tensor().numpy(force=force)
        array.flags.writeable = False  # It is a copy, so a write would be lost.
        return array

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def data_ptr(self) -> int:
        raise RuntimeError(
            f"This tensor of {self.source.segment.name} is sharded, so this rank has no memory that holds it. "
            "Work on a clone, and copy_ the result back."
        )

    def __create_write_items__(self, *_: Any) -> NoReturn:
        refuse_torch_checkpoint(self.source.segment)

    __create_chunk_list__ = __create_write_items__

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.full_tensor())

    def __format__(self, format_spec: str) -> str:
        return format(self.full_tensor(), format_spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.full_tensor()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full_tensor().clone().__reduce_ex__(protocol)

    @classmethod
    @_torch_private.never_compile
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        name = _torch_private.operator_name(func)
        first = args[0] if args else None
        if isinstance(first, ShardedTensor):
            if func in _ALIASES:
                return _wrap(first.source, first.views, first.shows_all, _layout(first), first.dtype)
            result = _without_gathering(func, name, first, args[1:], kwargs)
        else:
            result = _over_a_list(name, args, kwargs)
        if result is not NotImplemented:
            return result
        # Under inference mode, operators such as reshape arrive before torch has split them into others.
        if torch.is_inference_mode_enabled() and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if torch.Tag.inplace_view in func.tags:
            raise RuntimeError(f"{name} cannot change the shape or the memory of a sharded tensor. Assign a new one.")
        if func.is_view and isinstance(first, ShardedTensor):
            return _view(func, name, first, args[1:], kwargs)
        return _call_gathered(func, args, kwargs)


_torch_private.allow_foreach(ShardedTensor)


def _wrap(
    source: Source, views: tuple[View, ...], shows_all: bool, layout: _Layout, dtype: torch.dtype
) -> ShardedTensor:
    tensor: ShardedTensor = _torch_private.wrapper_tensor(ShardedTensor, layout, dtype, source.segment.unit.device)
    tensor.source = source
    tensor.views = views
    tensor.shows_all = shows_all
    return tensor


def _without_gathering(func: Any, name: str, tensor: ShardedTensor, rest: tuple[Any, ...], kwargs: Any) -> Any:
    """The result, or NotImplemented if the operator needs the whole."""
    if name in ("aten::zeros_like", "aten::ones_like", "aten::empty_like", "aten::randn_like", "aten::rand_like"):
        return func(torch.empty_like(_meta(tensor), device=tensor.device), *rest, **kwargs)
    if not _shows_all_reals(tensor):
        return NotImplemented
    if name.endswith("_") and (name in _FILLS or torch.Tag.pointwise in func.tags):
        return _edit_parts(func, name, tensor, rest, kwargs)
    if name in ("aten::linalg_vector_norm", "aten::sum", "aten::max", "aten::amax"):
        return _reduce(func, tensor, rest, kwargs)
    return _derive(func, tensor, rest, kwargs)


def _edit_parts(func: Any, name: str, tensor: ShardedTensor, rest: tuple[Any, ...], kwargs: Any) -> Any:
    source = tensor.source
    is_scalar = len(rest) == 1 and not kwargs and _is_scalar(rest[0])
    if name == "aten::mul_" and is_scalar:
        source.scale(rest[0])
        return tensor
    operands = [operand for operand in _torch_private.tensors_in((rest, kwargs)) if not _is_scalar(operand)]
    if operands and tensor.views:
        return NotImplemented

    def own_part(operand: Tensor) -> Tensor:
        if _is_scalar(operand):
            return operand
        if isinstance(operand, ShardedTensor):
            if operand.source.segment is source.segment and not operand.views:
                return operand.source.part()
            operand = operand.full_tensor()
        return source.segment.part_of(operand.expand(tensor.shape))

    own_rest, own_kwargs = _torch_private.map_tensors(own_part, (rest, kwargs))
    source.edit(lambda part: func(part, *own_rest, **own_kwargs))
    leaves = _torch_private.leaves((rest, kwargs))
    source.note_edit(name, [leaf.source if isinstance(leaf, ShardedTensor) else leaf for leaf in leaves])
    return tensor


def _reduce(func: Any, tensor: ShardedTensor, rest: tuple[Any, ...], kwargs: Any) -> Any:
    """Norms over all elements, and what is one in disguise: the sum or the maximum of values that are not negative."""
    source = tensor.source
    if func is _aten.linalg_vector_norm.default:
        defaults: tuple[Any, ...] = (2, None, False)
        order, dims, keepdim = rest + defaults[len(rest) :]
        is_over_all = not keepdim and (dims is None or len(dims) == tensor.ndim)
    else:
        order = 1 if func is _aten.sum.default else math.inf
        is_over_all = (
            source.is_nonnegative and not rest and func in (_aten.sum.default, _aten.max.default, _aten.amax.default)
        )
    if not is_over_all or not tensor.numel() or kwargs.keys() - {"dtype"}:
        return NotImplemented
    norm = source.norm(order)
    if norm is None:
        return NotImplemented
    dtype = kwargs.get("dtype") or tensor.dtype
    if isinstance(norm, Tensor):
        return source.shown(norm.to(dtype, copy=True))
    norm = math.inf if norm > torch.finfo(dtype).max else norm
    return source.shown(torch.full((), norm, dtype=dtype, device=tensor.device))


def _derive(func: Any, tensor: ShardedTensor, rest: tuple[Any, ...], kwargs: Any) -> Any:
    """The element-wise functions that come before a norm, or scale a gradient out of place."""
    source = tensor.source
    dtype = tensor.dtype
    number = rest[0] if len(rest) == 1 and isinstance(rest[0], int | float) and not kwargs else None
    is_self = len(rest) == 1 and isinstance(rest[0], ShardedTensor) and rest[0].source is source
    if func is _aten.abs.default:
        magnitude = Magnitude(is_nonnegative=True)
    elif func is _aten.pow.Tensor_Scalar and number == 2:
        magnitude = Magnitude(power=2, is_nonnegative=True)
    elif func is _aten.mul.Tensor and is_self and rest[0].views == tensor.views:
        func, rest = _aten.pow.Tensor_Scalar, (2,)
        magnitude = Magnitude(power=2, is_nonnegative=True)
    elif func in (_aten.mul.Tensor, _aten.div.Tensor) and number:
        factor = number if func is _aten.mul.Tensor else 1 / number
        magnitude = Magnitude(factor=abs(factor), is_nonnegative=source.is_nonnegative and factor > 0)
    elif _torch_private.operator_name(func) == "aten::_to_copy" and _only_widens(tensor, kwargs):
        dtype = kwargs["dtype"]
        magnitude = Magnitude(is_nonnegative=source.is_nonnegative)
    else:
        return NotImplemented
    derived = source.derive(lambda values: func(values, *rest, **kwargs), dtype, magnitude)
    if derived is None:
        return NotImplemented
    derived.note_edit(_torch_private.operator_name(func), [number])
    return _wrap(derived, tensor.views, True, _layout(tensor), dtype)


def _only_widens(tensor: Tensor, kwargs: Any) -> bool:
    dtype = kwargs.get("dtype")
    stays = kwargs.get("device") in (None, tensor.device) and kwargs.get("memory_format") in (
        None,
        torch.preserve_format,
    )
    return stays and dtype is not None and dtype.is_floating_point and dtype.itemsize > tensor.dtype.itemsize


def _over_a_list(name: str, args: tuple[Any, ...], kwargs: Any) -> Any:
    """Torch's operators on lists of tensors, one tensor at a time."""
    if name == "aten::_amp_foreach_non_finite_check_and_unscale_":  # For torch.amp.GradScaler.
        tensors, found_inf, inverse_scale = args
        for tensor in tensors:
            wide = torch.promote_types(tensor.dtype, torch.float64)
            if type(norm := torch.linalg.vector_norm(tensor, dtype=wide)) is not Tensor:
                raise NotImplementedError(
                    "A GradScaler would see only this stage's gradients overflow. In a pipeline, pass dtype or "
                    "autocast to shard, and go backward from shardwise.scale_loss(model, loss)."
                )
            found_inf.masked_fill_(~norm.isfinite(), 1)
            tensor.mul_(inverse_scale.reshape(()))
        return None
    method = name.removeprefix("aten::_foreach_")
    if method == "norm":
        order = args[1] if len(args) > 1 else 2
        dtype = args[2] if len(args) > 2 else kwargs.get("dtype")
        return _norms(args[0], order, dtype)
    if method == "mul_" and _is_scalar(args[1]) and all(map(_shows_all_reals, args[0])):
        for tensor in args[0]:
            tensor.source.scale(args[1])
        return None
    if method not in _UNROLLED:
        return NotImplemented
    for index, tensor in enumerate(args[0]):
        operands = [operand[index] if isinstance(operand, Sequence) else operand for operand in args[1:]]
        getattr(tensor, method)(*operands, **kwargs)
    return None


def _norms(tensors: Sequence[Any], order: float, dtype: torch.dtype | None) -> Sequence[Tensor]:
    """Where the host knows them all, as it does where state is sharded, one copy brings them to the device."""
    on_host = all(_shows_all_reals(tensor) and tensor.source.segment.unit.policy.shards_state for tensor in tensors)
    if on_host and len({(tensor.dtype, tensor.device) for tensor in tensors}) == 1:
        norms = [tensor.source.norm(order) for tensor in tensors]
        if all(isinstance(norm, float) for norm in norms):
            values = torch.tensor(norms, dtype=dtype or tensors[0].dtype, device=tensors[0].device).unbind()
            return [tensor.source.shown(value) for tensor, value in zip(tensors, values, strict=True)]
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


def _shows_all_reals(tensor: Tensor) -> bool:
    return isinstance(tensor, ShardedTensor) and tensor.shows_all and tensor.dtype.is_floating_point


def _view(func: Any, name: str, tensor: ShardedTensor, rest: tuple[Any, ...], kwargs: Any) -> Any:
    """A view stays tied to the source, so that a write to it reaches the gradient."""
    layouts = func(_meta(tensor), *rest, **kwargs)
    if isinstance(layouts, Tensor):
        views = (*tensor.views, lambda whole: func(whole, *rest, **kwargs))
        shows_all = tensor.shows_all and name in _REARRANGEMENTS and layouts.dtype == tensor.dtype
        return _wrap(tensor.source, views, shows_all, _layout(layouts), layouts.dtype)

    def piece(index: int) -> View:
        return lambda whole: func(whole, *rest, **kwargs)[index]

    return [
        _wrap(tensor.source, (*tensor.views, piece(index)), False, _layout(layout), layout.dtype)
        for index, layout in enumerate(layouts)
    ]


def _call_gathered(func: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    wholes: dict[Source, Tensor] = {}
    originals: dict[int, Tensor] = {}

    def stand_in(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, ShardedTensor):
            return tensor
        if tensor.source not in wholes:
            wholes[tensor.source] = tensor.source.whole()
        values = tensor.seen_in(wholes[tensor.source])
        originals[id(values)] = tensor
        return values

    is_collective = func.namespace == "c10d"  # Their schemas do not say what they write.
    written = _torch_private.tensors_in(args) if is_collective else _torch_private.written_arguments(func, args, kwargs)
    plain_args, plain_kwargs = _torch_private.map_tensors(stand_in, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    if is_collective:
        dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    for source in dict.fromkeys(tensor.source for tensor in written if isinstance(tensor, ShardedTensor)):
        source.overwrite(source.segment.part_of(wholes[source]))
        source.note_edit(_torch_private.operator_name(func), [wholes[source]])
    if not written:
        return result
    return _torch_private.map_tensors(lambda tensor: originals.get(id(tensor), tensor), result)


def _is_scalar(value: object) -> bool:
    if isinstance(value, Tensor):
        return not value.ndim and not isinstance(value, ShardedTensor) and not value.is_complex()
    return isinstance(value, int | float)


def _layout(tensor: Tensor) -> _Layout:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset())


def _meta(tensor: Tensor) -> Tensor:
    """The same layout, with no values."""
    memory = torch.empty(tensor.untyped_storage().nbytes() // tensor.itemsize, dtype=tensor.dtype, device="meta")
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
