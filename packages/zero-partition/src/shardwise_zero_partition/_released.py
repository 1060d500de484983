"""Released names and behaviour, as thin forms of today's. Nothing else in this package looks at who its caller is."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from shardwise_comm import Group, Mesh, Phase
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._layout.options import Options
from shardwise_zero_partition._module import construction, sharded_module
from shardwise_zero_partition._module.graph_access import GraphAccess
from shardwise_zero_partition._module.sharded_module import ShardedModule
from shardwise_zero_partition._optim.torch_update import TorchUpdate
from shardwise_zero_partition._params.cache import find_block
from shardwise_zero_partition._params.classes import Managed, ParameterClasses, Resident, current_segment, restore_class
from shardwise_zero_partition._params.hook import Hook
from shardwise_zero_partition._params.parameter import (
    PYTORCH_CLASSES,
    InBlock,
    ShardedEntry,
    ShardedParameter,
    UnshardedParameter,
    shared_values,
)
from shardwise_zero_partition._params.shard_tensor import assign_shard, shard_tensor
from shardwise_zero_partition._storage.stores import Stores
from shardwise_zero_partition._storage.unit import Segment, Unit, segment_of

# Their `zero_grad` and `to` look at every `.grad`, and lose nothing by seeing None.
_HOUSEKEEPERS = (nn.Module.__module__, torch.optim.Optimizer.__module__)


class _HidesGradient(Managed):
    @property
    def grad(self: Any) -> Tensor | None:
        if _caller().f_globals.get("__name__") in _HOUSEKEEPERS:
            if _is_plain_zero_grad(_caller()):
                self.grad = None
            with _torch_private.unintercepted():
                return _torch_private.get_grad(self)
        gradient = super().grad
        # Torch would fail on the empty list, with a message that says nothing.
        if gradient is None and self.requires_grad and _is_clipping_by_value(_caller()):
            raise RuntimeError(
                "clip_grad_value_ cannot reach the gradients, which the engine keeps apart. Clamp what "
                'safe_get_full_grad gives and hand it to safe_set_full_grad, or set "gradient_clipping" for a norm.'
            )
        return gradient

    @grad.setter
    def grad(self: Any, value: Tensor | None) -> None:
        vars(Managed)["grad"].__set__(self, value)

    @grad.deleter
    def grad(self: Any) -> None:
        self.grad = None


class _Count(int):
    """The number of a sharded parameter's elements, which also equals 0.

    Code that was written for DeepSpeed knows a sharded parameter by `numel() == 0`. Every other use gets the truth.
    """

    def __eq__(self, other: object) -> bool:
        return (isinstance(other, int) and int(other) == 0) or int(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class _LooksEmpty(_HidesGradient):
    def numel(self: Any) -> int:
        """A plain number wherever an empty parameter would be skipped: in a pass, while building, and in torch."""
        count = int(self.shape.numel())
        if torch.compiler.is_dynamo_compiling():
            return count
        cached = find_block(current_segment(self).unit)
        if cached is None or cached.cache.constructing or cached.cache.passes.phase() != Phase.OUTSIDE:
            return count
        return count if _caller().f_globals.get("__name__", "").startswith("torch.") else _Count(count)

    nelement = numel


class _Resident(_HidesGradient, Resident):
    pass


class _Unsharded(_HidesGradient, UnshardedParameter):
    pass


class _Sharded(_LooksEmpty, ShardedParameter):  # type: ignore[misc]
    pass


class _Entry(_LooksEmpty, ShardedEntry):  # type: ignore[misc]
    pass


class Sharding(ShardedModule):
    """A `ShardedModule` whose parameters behave as DeepSpeed's do.

    `.grad` is None from stage 1 on, a step clears the gradients, and a sharded parameter's `numel()` also equals 0
    outside a pass. `group` has the data-parallel ranks, and `experts` maps a parameter that differs among
    them to the ranks that share it.
    """

    parameter_classes = ParameterClasses(_Resident, _Unsharded, _Sharded, _Entry, shows_gradients=False)

    def __init__(
        self,
        model: nn.Module,
        options: Options | None = None,
        *,
        extra: Iterable[Tensor] = (),
        gradients: bool = True,
        group: Group | None = None,
        experts: Mapping[Tensor, Group] | None = None,
        stores: Stores | None = None,
    ) -> None:
        options = options or Options()
        shard_size = options.mesh_shard_size
        mesh = Mesh.over(group, shard_size)
        holders = list((experts or {}).values())
        meshes = mesh.submeshes([each.ranks for each in holders]) if shard_size else list(map(Mesh.over, holders))
        super().__init__(
            model,
            options,
            mesh=mesh,
            experts=dict(zip(experts or (), meshes, strict=True)),
            extra=extra,
            gradients=gradients,
            stores=stores,
            parameter_classes=self.parameter_classes,
        )

    def settle(self) -> None:
        """`write_back`."""
        self.write_back()

    def known_sum_of_squares(self, unit: Unit) -> Tensor | None:
        """Of the unit's finished gradient, if its reduction has already taken it."""
        accumulator = self.parts.reducer.accumulators.get(unit)
        return accumulator.known_sum_of_squares if accumulator else None


@contextlib.contextmanager
def sharded_construction(
    dtype: torch.dtype | None = None,
    model: nn.Module | None = None,
    on_sharded: Callable[[list[Tensor]], None] | None = None,
    group: Group | None = None,
    *,
    stores: Stores | None = None,
    default_device: bool = True,
    default_dtype: bool = True,
    keep_in_fp32: tuple[str, ...] | None = None,
) -> Iterator[None]:
    """Shard the parameters of modules as they are built inside the block. Nothing in torch is patched.

    Every rank must run the same code inside. Initialisers see whole tensors, and rank 0's values are kept. Until
    the model is given to a `ShardedModule`, its parameters behave as those of a `Sharding`.

    Args:
        dtype: Floating-point parameters are cast to this.
        model: A model that exists already, and is sharded at once.
        on_sharded: It is told of each parameter.
        group: The data-parallel ranks; by default all.
        stores: Where the shards are offloaded to.
        default_device: Make new tensors on the group's device.
        default_dtype: Make new tensors in `dtype`.
        keep_in_fp32: As in `Options`.
    """
    classes = Sharding.parameter_classes
    options = Options(dtype=dtype, keep_in_fp32=keep_in_fp32)
    builder = construction.Builder(Mesh.over(group).data, options, stores or Stores(), classes, on_sharded)
    with builder.building(model, default_device=default_device, default_dtype=default_dtype):
        yield


def _caller() -> FrameType:
    """The frame that called the function which calls this."""
    return sys._getframe(2)


def _stage_3_segment(param: Tensor) -> Segment:
    segment = segment_of(param)
    is_deepspeeds = isinstance(param, _HidesGradient) or "ds_id" in param.__dict__
    if segment is None or not is_deepspeeds or not (segment.unit.owner or segment.unit).policy.shards_parameters:
        raise AttributeError("Only a parameter that is sharded at stage 3 has a ds_tensor.")
    return segment


def _get_ds_tensor(param: Tensor) -> Tensor:
    return shard_tensor(_stage_3_segment(param))


def _set_ds_tensor(param: Tensor, value: Tensor) -> None:
    assign_shard(_stage_3_segment(param), value)


def _is_plain_zero_grad(caller: FrameType) -> bool:
    """That of a module which lacks ours, such as one around the model. It would skip a gradient that it cannot see."""
    is_zero_grad = caller.f_code is nn.Module.zero_grad.__code__
    return is_zero_grad and (caller.f_back or caller).f_globals is not vars(sharded_module)


def _is_clipping_by_value(caller: FrameType) -> bool:
    frames = (caller, caller.f_back or caller)  # Before Python 3.12, a comprehension has a frame of its own.
    return any(frame.f_code.co_name == nn.utils.clip_grad_value_.__name__ for frame in frames)


def _detach(param: Any) -> Tensor:
    """`nn.Parameter(param)` insists on getting the class of `param` back. It then sets `_is_param`, which sheds it."""
    if _caller().f_code is not nn.Parameter.__new__.__code__:
        return Tensor.detach(param)
    values = shared_values(param) if issubclass(type(param), InBlock) else Tensor.detach(param)
    values = nn.Parameter(values, requires_grad=False)
    values.__class__ = type(param)
    return values


def _shed_class(param: Tensor, _: bool) -> None:
    if segment_of(param) is None:
        restore_class(param)


def _keep_name(value: Any, module: str, name: str) -> None:
    """Pickled models name this, so it is found and written under the name that it was released with."""
    value.__module__ = f"{__package__}.{module}"
    value.__qualname__ = name
    _alias(module, **{name: value})


def _alias(module: str, **values: object) -> None:
    """Let pickle find these in the module that they were released in. It looks in `sys.modules` first."""
    name = f"{__package__}.{module}"
    vars(sys.modules.setdefault(name, ModuleType(name))).update(values)


def _add_members(kind: type, **members: object) -> None:
    for name, member in members.items():
        setattr(kind, name, member)


# That `nn.Parameter(p)` works was released, and torch offers a subclass no other way. So all our classes get it.
_add_members(Managed, detach=_detach, _is_param=property(lambda _: False, _shed_class))
_add_members(Managed, ds_tensor=property(_get_ds_tensor, _set_ds_tensor))
# torchao saves only what is exactly a Tensor, and its error has no more than the name of the class.
for _kind in (_Entry, PYTORCH_CLASSES.entry):
    _kind.__qualname__ += " (sharded: for plain tensors, take the state dict inside zero.GatheredParameters)"
_add_members(Segment, is_released=Segment.is_sharded)
_add_members(Unit, is_away=Unit.is_offloaded, state_is_away=Unit.state_is_offloaded)
_keep_name(Hook, "_module_hooks", "_Hook")
_keep_name(sharded_module.zero_grad, "_sharding", "_zero_grad")
_alias("_graph_access", GraphAccess=GraphAccess)
_alias("_layout", Options=Options)
_alias("_sharding", Sharding=Sharding)
_alias("_torch_update", TorchUpdate=TorchUpdate)
_alias("_unit", Segment=Segment, Unit=Unit)
