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
        self.uncopied: list[Tensor] = []
        holders = {id(each): each for each in (*modules, *objects)}.values()
        self._attributes = [(each, _copy(vars(each), self.uncopied)) for each in holders]
        self._flags = [(param, param.requires_grad) for param in module.parameters()]
        generators = [(each.get_state, each.set_state) for each in values if isinstance(each, torch.Generator)]
        self._random = [(get, put, get()) for get, put in (*random_states, *generators)]

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """Inside, all is as it was. What changes there is thrown away."""
        with contextlib.ExitStack() as undo:
            for holder, attributes in self._attributes:
                undo.callback(_put, holder, vars(holder).copy())
                _put(holder, _copy(attributes, []))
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


def _copy(attributes: dict[str, Any], uncopied: list[Tensor]) -> dict[str, Any]:
    copied = {name: value.copy() if type(value) in _CONTAINERS else value for name, value in attributes.items()}
    for table in (copied, _torch_private.buffers_in(copied)):
        for name, tensor in table.items():
            if type(tensor) is not Tensor or tensor.layout != torch.strided:
                continue
            if tensor.grad_fn is not None:  # Otherwise each step's graph would keep that of the step before alive.
                table[name] = tensor.detach().requires_grad_()
            elif tensor.numel() > _LARGEST_COPIED:
                uncopied.append(tensor)
            else:
                table[name] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return copied
