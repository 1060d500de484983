"""Tensors that look like part of a sharded model and are not: views from before, and parameters from after."""

from __future__ import annotations

import functools
import gc
import logging
import weakref
from collections.abc import Sequence

import torch
from torch import nn

from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._layout.bucketing import Member
from shardwise_zero_partition._params.classes import ParameterClasses, to_resident
from shardwise_zero_partition._storage.parts import representative
from shardwise_zero_partition._storage.unit import ATTRIBUTE, Unit, segment_of


class OldMemory:
    """The memory that trained parameters are about to leave. A cast or a move would end their views anyway."""

    def __init__(self, members: Sequence[Member], device: torch.device) -> None:
        self._storages = {
            member.name: weakref.ref(param.untyped_storage())
            for member in members
            if segment_of(param := member.param) is None
            and type(param) is nn.Parameter
            and param.requires_grad
            and member.numel
            and not member.name.endswith("_orig")  # Torch's spectral_norm keeps a view, which each forward replaces.
            and (param.dtype, param.device, param.is_meta) == (member.dtype, device, False)
        }

    def warn_if_viewed(self) -> None:
        if self._viewed():
            gc.collect()
        if names := self._viewed():
            logging.getLogger("shardwise").warning(
                "A view of %s is left from before sharding (p.data, p.detach() or a state_dict), and will not follow "
                "the training. If it should, take it again now. If it is meant as a snapshot, clone it.",
                names[0],
            )

    def _viewed(self) -> list[str]:
        return [name for name, storage in self._storages.items() if storage() is not None]


class LateParameters:
    """Finds parameters that were put into the model after sharding. It looks only after one of its modules changed."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._shapes = {name: p.shape for name, p in model.named_parameters(remove_duplicate=False) if p.requires_grad}
        self._frozen = {name for name, p in model.named_parameters() if not p.requires_grad and _is_in_block(p)}
        self._module_ids = set(map(id, model.modules()))
        self._has_changed = False
        self._has_warned = False
        _listeners().add(self)

    def note_change(self, module: nn.Module) -> None:
        """Others change all the time: a forward that slices its `ModuleList` builds a new one."""
        self._has_changed |= id(module) in self._module_ids

    def check(self) -> None:
        """Before a step. Raises RuntimeError for a trained parameter that was replaced by one of another shape."""
        if not self._has_changed or (model := self._model()) is None:
            return
        with _torch_private.unintercepted():
            late = {name: p.shape for name, p in model.named_parameters() if p.requires_grad and not _has_owner(p)}
        for name, shape in late.items():
            if self._shapes.get(name, shape) != shape:
                raise RuntimeError(
                    f"{name} was sharded as {tuple(self._shapes[name])}, and has been replaced by a parameter of shape "
                    f"{tuple(shape)}, which would not be trained. Resize the model before sharding it."
                )
        self._module_ids = set(map(id, model.modules()))
        self._has_changed = False
        if late and not self._has_warned:
            self._has_warned = True
            logging.getLogger("shardwise").warning(
                "%s was put into the model after sharding, so its gradient is not averaged and this optimizer does "
                "not train it. Add it before sharding, or shard the model again. To replace only the values of a "
                "parameter, use p.data.copy_().",
                next(iter(late)),
            )
        self._name_replaced(model)

    def _name_replaced(self, model: nn.Module) -> None:
        """Frozen weights compute rightly even so, but no longer save memory."""
        whole = [name for name, p in model.named_parameters() if name in self._frozen and not _is_in_block(p)]
        self._frozen.difference_update(whole)
        if whole:
            logging.getLogger("shardwise").warning(
                "%d frozen weights, such as %s, were replaced after sharding, as PEFT does when it merges into a "
                "quantised base. They are whole on every rank now. To read merged weights, use stream_weights.",
                len(whole),
                whole[0],
            )


def _is_in_block(param: nn.Parameter) -> bool:
    segment = segment_of(representative(param))
    return segment is not None and segment.unit.policy.shards_parameters


def take_back_swapped(units: Sequence[Unit], classes: ParameterClasses, *, refuses: bool = True) -> None:
    """`torch.utils.swap_tensors` takes a parameter's class, hooks and attributes away, and nothing tells us of it.

    Raises:
        RuntimeError: It is sharded, or the user's code may have worked on a `.grad` that was not the mean.
    """
    for segment in (s for unit in units for s in unit.segments if s.param.__dict__.get(ATTRIBUTE) is not s):
        param = segment.param
        if segment.unit.policy.shards_parameters or (classes.shows_gradients and param.requires_grad):
            if refuses:
                raise RuntimeError(
                    f"{segment.name} was swapped for another tensor after sharding, as by torch.utils.swap_tensors, "
                    "and would not be trained. Use p.data.copy_(), and leave set_swap_module_params_on_conversion off."
                )
            continue
        param.__dict__[ATTRIBUTE] = segment
        if segment.unit.policy.shards_state:
            to_resident(segment, classes)
        _torch_private.renew_hooks(param)


def _has_owner(param: nn.Parameter) -> bool:
    segment = segment_of(param)
    return segment is not None and segment.unit.owner is not None


@functools.cache
def _listeners() -> weakref.WeakSet[LateParameters]:
    """They hear of each module in this process that is given a parameter or a child."""
    listeners: weakref.WeakSet[LateParameters] = weakref.WeakSet()

    def tell(module: nn.Module, *_: object) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        for listener in listeners:
            listener.note_change(module)

    nn.modules.module.register_module_parameter_registration_hook(tell)
    nn.modules.module.register_module_module_registration_hook(tell)
    return listeners
