"""Build a model that no rank could hold whole, by sharding each parameter soon after it is made."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise_comm import Group, Mesh
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._layout.mesh_info import MeshInfo
from shardwise_zero_partition._layout.options import Options
from shardwise_zero_partition._layout.policy import BLOCK_STAGE
from shardwise_zero_partition._module import dtypes, prepare, quantised, serials
from shardwise_zero_partition._module.factories import building_on
from shardwise_zero_partition._params import state_dict
from shardwise_zero_partition._params.cache import Cache
from shardwise_zero_partition._params.classes import ParameterClasses, can_shard
from shardwise_zero_partition._params.dispatch import serve_placeholders
from shardwise_zero_partition._params.loading import load_unit
from shardwise_zero_partition._params.parameter import PYTORCH_CLASSES
from shardwise_zero_partition._params.ties import Ties
from shardwise_zero_partition._params.unsettled import Unsettled
from shardwise_zero_partition._storage.parts import is_wrapper, parts_of
from shardwise_zero_partition._storage.stores import Stores
from shardwise_zero_partition._storage.unit import Unit, segment_of


def materialize(
    model: nn.Module,
    group: Group,
    shard: Callable[[Tensor], bool],
    options: Options,
    stores: Stores,
    classes: ParameterClasses = PYTORCH_CLASSES,
) -> None:
    """Give values to what is on the meta device, one module at a time, by the module's own initialiser.

    Every rank of `group` must call it. A module is sharded at once if `shard` is true of all its parameters.

    Raises:
        ValueError: A tensor gets no values.
    """
    empty = {id(t) for t in (*model.parameters(), *model.buffers()) if t.is_meta}
    if not empty or group.device.type == "meta":
        return
    builder = Builder(group, options, stores.for_construction(), classes)
    builder.fp32.note_model(model)
    with builder.finishing():
        _initialise(model, empty, group.device, builder, shard)


def _initialise(
    model: nn.Module, empty: set[int], device: torch.device, builder: Builder, shard: Callable[[Tensor], bool]
) -> None:
    for name, module, shared_initialiser in _children_first("model", model, None, set()):
        tensors = dict((*module.named_parameters(name, recurse=False), *module.named_buffers(name, recurse=False)))
        fresh = {key: tensor for key, tensor in tensors.items() if tensor.is_meta}
        initialisers = [
            getattr(module, key) for key in ("reset_parameters", "_reset_parameters") if hasattr(module, key)
        ]
        inside = [id(t) in empty for t in (*module.parameters(), *module.buffers())]
        if not fresh and not (inside and all(inside) and (initialisers or shared_initialiser)):
            continue
        if not all(id(t) in empty for t in tensors.values()):
            raise ValueError(f"{name} is only partly on the meta device. Give {', '.join(fresh)} values first.")
        for tensor in fresh.values():
            _allocate(tensor, device)
        with torch.no_grad(), building_on(device, None):
            if initialisers:
                initialisers[0]()
            if shared_initialiser is not None:
                shared_initialiser(module)
        for key in fresh:
            tensor = getattr(module, key.rpartition(".")[2])
            if tensor.is_meta or _is_unset(tensor):
                raise ValueError(
                    f"{key} is on the meta device, and no reset_parameters() of its module gives it values. "
                    "Write that method, or build the model inside shardwise.zero.Init or sharded_construction instead."
                )
        if all(map(shard, module.parameters())):
            builder.on_module(None, name, module)


@contextlib.contextmanager
def sharding_each(group: Group, stores: Stores) -> Iterator[Callable[[str, nn.Parameter, Mesh | None], None]]:
    """Gives a function that shards one parameter at once, ahead of its `ShardedModule`. Every rank must enter it.

    That takes a name, the parameter, and for an expert the ranks that hold the same.
    """
    builder = Builder(group, Options(), stores, PYTORCH_CLASSES)
    with builder.finishing():
        yield builder.add


class Builder:
    """Makes a block of each parameter that it is told of. Every rank must tell it of the same, in the same order."""

    def __init__(
        self,
        group: Group,
        options: Options,
        stores: Stores,
        classes: ParameterClasses,
        on_sharded: Callable[[list[Tensor]], None] | None = None,
    ) -> None:
        self._group = group
        self._dtype = options.dtype
        self.fp32 = dtypes.Fp32Tensors(options.dtype, options.keep_in_fp32)
        self._stores = stores
        self._on_sharded = on_sharded
        serve_placeholders()
        self._cache = Cache(group, Options(prefetch=0), classes, reads_ahead=False)
        self._cache.unsettled = Unsettled(group)
        self._cache.adopt = self._adopt_later
        # Parameters of the module under construction, which is probably about to initialise them.
        self._fresh: list[tuple[nn.Module | None, str, Any]] = []

    @contextlib.contextmanager
    def building(self, model: nn.Module | None, *, default_device: bool, default_dtype: bool) -> Iterator[None]:
        """Shard `model`, and every module that is built inside."""
        hooks = nn.modules.module
        with (
            building_on(self._group.device if default_device else None, self._dtype if default_dtype else None),
            hooks.register_module_parameter_registration_hook(self.on_parameter),
            hooks.register_module_module_registration_hook(self.on_module),
            self.finishing(),
        ):
            if model is not None:
                self.fp32.note_model(model)
            self.on_module(None, "", model)
            yield

    def on_parameter(self, module: nn.Module, name: str, param: nn.Parameter | None) -> None:
        self.fp32.note_owner(module)
        if self._fresh and self._fresh[-1][0] is not module:
            self._shard_fresh()
        self._fresh.append((module, f"{type(module).__name__}.{name}", param))

    def on_module(self, parent: nn.Module | None, name: str, child: nn.Module | None) -> None:
        if parent is not None:
            self.fp32.note_owner(parent, name, child)
        if child is not None:
            for path, module in child.named_modules(prefix=name):
                self._fresh += [(module, key, param) for key, param in module.named_parameters(path, recurse=False)]
                self._move_buffers(module)
        self._shard_fresh()

    def add(self, name: str, param: nn.Parameter, holders: Mesh | None) -> None:
        self._shard([(None, name, param)], holders)

    @contextlib.contextmanager
    def finishing(self) -> Iterator[None]:
        """After an error ranks do not meet, now or later: some may have collected the model by then."""
        try:
            yield
            self.fp32.cast()
            self._shard_fresh()
            self._cache.settle()
            self._group.sequencer.meet("the end of the model's construction")
        finally:
            self._cache.unsettled = None
        with _torch_private.bookkeeping():
            self._cache.write_back()
        self._group.pool.clear()

    def _move_buffers(self, module: nn.Module) -> None:
        """Or the module could not run beside its weights."""
        for buffer in module.buffers(recurse=False):
            if buffer.device not in (self._group.device, torch.device("meta")):
                buffer.data = buffer.data.to(self._group.device)

    def _adopt_later(self, param: Tensor) -> None:
        if self._cache.constructing:
            self._shard_fresh()
            self._fresh.append((None, "a copied parameter", param))

    def _shard_fresh(self) -> None:
        fresh = self._fresh
        self._fresh = []
        chosen: dict[int, tuple[nn.Module | None, str, nn.Parameter]] = {}
        for module, name, param in fresh:
            if param is None or param.is_meta or isinstance(param, nn.UninitializedParameter):
                continue
            if not param.shape.numel() or not quantised.is_ready(param):
                continue
            if not can_shard(param) and not is_wrapper(param):
                continue
            if module is not None and not isinstance(module, torch.jit.ScriptModule):
                state_dict.watch(module)
            if not any(map(segment_of, (param, *parts_of(param).values()))):
                chosen.setdefault(id(param), (module, name, param))
        self._shard(chosen.values())

    def _shard(self, params: Iterable[tuple[nn.Module | None, str, nn.Parameter]], holders: Mesh | None = None) -> None:
        blocks = []
        for module, name, param in params:
            quantised.split(module, param, self._group.device)
            mesh = holders or Mesh.over(self._group)
            place = MeshInfo.on(mesh, data_parallel_size=self._group.world_size, sharded=True)
            members = prepare.members_for(name, param, self._dtype_of(module, name, param), place)
            if members := [member for member in members if member.numel and not member.stays_whole]:
                blocks.append((name, param, members))
        if blocks and not self._cache.blocks:
            serials.meet(self._group, f"the sharding of {blocks[0][0]}")
        is_alone = self._group.world_size == 1 or self._group.device.type == "meta"
        for name, param, members in blocks:
            with _torch_private.bookkeeping():
                units = [Unit([member], BLOCK_STAGE, self._group, self._stores) for member in members]
                buffers = {}
                for unit in units:
                    segment = unit.segments[0]
                    self._group.companion(Ties).before_assignment(segment, segment.param)
                    buffers[unit] = load_unit(unit, own_values=True)
                block = self._cache.add(name, units)
                serials.number(member.param for member in members)
                if not is_alone:
                    self._cache.hold_built(block, buffers)
            quantised.attach([param])
            if self._on_sharded is not None:
                self._on_sharded([param])

    def _dtype_of(self, module: nn.Module | None, name: str, param: Tensor) -> torch.dtype | None:
        if self.fp32.has(module, name, param):
            return torch.float32
        if self._dtype is not None and module is not None and dtypes.keeps_precision(module):
            return torch.float32
        return (module is not None and dtypes.needed_by(module, param)) or self._dtype


def _children_first(name: str, module: nn.Module, shared: Any, seen: set[int]) -> Iterator[tuple[str, nn.Module, Any]]:
    """Also gives the nearest `_init_weights(module)`, in which Transformers keeps the initialisers of all layers."""
    if id(module) not in seen:
        seen.add(id(module))
        own = getattr(module, "_init_weights", None)
        shared = own if own is not None and len(inspect.signature(own).parameters) == 1 else shared
        for child_name, child in module.named_children():
            yield from _children_first(f"{name}.{child_name}", child, shared, seen)
        yield name, module, shared


def _allocate(tensor: Tensor, device: torch.device) -> None:
    """Swap in memory that is marked as unset. The object stays, since optimizers and tied modules hold it."""
    real = torch.empty_like(tensor, device=device)
    if tensor.is_floating_point() or tensor.is_complex():
        real.fill_(float("nan"))
    else:
        real.fill_(_unset_integer(tensor))
    if isinstance(tensor, nn.Parameter):
        real = nn.Parameter(real, tensor.requires_grad)
    real.__dict__.update(tensor.__dict__)
    torch.utils.swap_tensors(tensor, real)


def _unset_integer(tensor: Tensor) -> int:
    return 0 if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max


def _is_unset(tensor: Tensor) -> bool:
    if tensor.is_floating_point():
        return bool(tensor.isnan().any())
    unset = tensor.isnan() if tensor.is_complex() else tensor == _unset_integer(tensor)
    return bool(tensor.numel() and unset.all())
