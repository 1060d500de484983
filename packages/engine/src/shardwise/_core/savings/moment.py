"""What a module's `forward` may read and change beside its tensors, so that it can run again as if for the first time.

torch's checkpoint replays its own generators and autocast. But nobody has vouched for these modules.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import random
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardwise._core.savings import _torch_private

_LARGEST_COPIED = 1 << 18  # Elements. Larger tensors are masks, tables and quantised weights, which stay the same.
_CONTAINERS = frozenset({list, dict, set, collections.OrderedDict})  # Hooks are kept in the last.
_RECORDS = (types.SimpleNamespace, argparse.Namespace, collections.UserDict)

# How to get and set each random state of the process, beside torch's.
random_states: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    (random.getstate, random.setstate),
    (np.random.get_state, np.random.set_state),
]


class Moment:
    """As they are now: the attributes, buffers and hooks inside a module, what is frozen, and the random states.

    Also the attributes of its configs, and of the objects among `arguments`.
    """

    def __init__(self, module: nn.Module, arguments: Iterable[object] = ()) -> None:
        modules = list(module.modules())
        values = [value for each in modules for value in vars(each).values() if type(value) not in _CONTAINERS]
        objects = filter(_is_scripts, [*filter(_is_record, values), *arguments])
        holders = {id(each): each for each in (*modules, *objects)}.values()
        copy = _Copier()
        self._attributes = [(each, copy(vars(each)), copy(_torch_private.buffers_in(vars(each)))) for each in holders]
        for _, attributes, buffers in self._attributes:
            if type(table := _torch_private.buffers_in(attributes)) in _CONTAINERS:
                table.update(buffers)  # The originals may keep a graph alive.
        self.uncopied = copy.uncopied
        self._flags = [(param, param.requires_grad) for param in module.parameters()]
        generators = [(each.get_state, each.set_state) for each in values if isinstance(each, torch.Generator)]
        self._random = [(get, put, get()) for get, put in (*random_states, *generators)]

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """Inside, all is as it was. What changes there is thrown away."""
        copy = _Copier()
        with contextlib.ExitStack() as undo:
            for holder, attributes, buffers in self._attributes:
                undo.callback(_put, holder, vars(holder).copy())
                _put(holder, copy(attributes))
                table = _torch_private.buffers_in(vars(holder))  # That of a scripted module is still the live one.
                for name, buffer in copy(buffers).items():
                    undo.callback(table.__setitem__, name, table[name])
                    table[name] = buffer
            for param, requires_grad in self._flags:
                if param.requires_grad != requires_grad:
                    undo.callback(param.requires_grad_, not requires_grad)
                    param.requires_grad_(requires_grad)
            for get, put, state in self._random:
                undo.callback(put, get())
                put(state)
            yield


def _is_record(value: object) -> bool:
    """Other objects, such as loggers and queues, may be in use by another thread."""
    return isinstance(value, _RECORDS) or dataclasses.is_dataclass(value)


def _is_scripts(value: object) -> bool:
    if callable(value) or isinstance(value, Tensor | types.ModuleType) or not hasattr(value, "__dict__"):
        return False
    return not type(value).__module__.startswith(("torch.", "shardwise"))


def _put(holder: object, attributes: dict[str, Any]) -> None:
    own = vars(holder)
    own.update(attributes)
    for name in own.keys() - attributes.keys():
        del own[name]


class _Copier:
    """It copies each container and tensor once, so that what two holders share stays shared."""

    def __init__(self) -> None:
        self.uncopied: list[Tensor] = []
        self._copies: dict[int, tuple[Any, Any]] = {}  # The original, which keeps its id taken, and the copy.

    def __call__(self, attributes: dict[str, Any]) -> dict[str, Any]:
        return {name: self._value(value) for name, value in attributes.items()}

    def _value(self, value: Any) -> Any:
        is_tensor = type(value) is Tensor and value.layout == torch.strided
        if not is_tensor and type(value) not in _CONTAINERS:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, self._tensor(value) if is_tensor else value.copy()
        return self._copies[id(value)][1]

    def _tensor(self, tensor: Tensor) -> Tensor:
        if tensor.grad_fn is not None:  # Otherwise each step's graph would keep that of the step before alive.
            tensor = tensor.detach().requires_grad_()
        if tensor.numel() > _LARGEST_COPIED:
            self.uncopied.append(tensor)
            return tensor
        with torch.enable_grad():  # A leaf could not be edited in place, as in `self.penalty += ...`.
            return tensor.clone()
