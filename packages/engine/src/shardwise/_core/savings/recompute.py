"""Run a layer a second time in backward, as it was the first time, and so that the second time leaves no trace.

torch's checkpoint replays its own generators and autocast. But nobody has vouched for this layer, so its attributes,
its buffers and the other generators are replayed too.
"""

from __future__ import annotations

import contextlib
import copy
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwise._core.savings import _torch_private

_LARGEST_COPIED_BUFFER = 1 << 18  # Elements. Larger ones are masks, tables and quantised weights, which stay the same.
_CURE = "Leave out the memory budget, and recompute with the model's own switch or torch.utils.checkpoint."

# How to get and set each random state of the process, beside torch's.
random_states: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    (random.getstate, random.setstate),
    (np.random.get_state, np.random.set_state),
]


def recomputed(layer: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `forward`, and keep only its arguments. Of those, saved-tensor hooks get the first floating-point tensor."""
    leaves, structure = _torch_private.flatten((args, kwargs))
    tensors = [(place, leaf) for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    main = next((place for place, tensor in tensors if tensor.is_floating_point()), None)
    if main is None:
        return forward(*args, **kwargs)
    call = _Call(layer, forward, (args, kwargs), leaves, structure, main)
    # A copy, since the layer may edit its input in place.
    return checkpoint(call, leaves[main].clone(), use_reentrant=False)


class _Call:
    """The first call gets the caller's own arguments, and later ones get new lists and dicts of the same."""

    def __init__(
        self, layer: nn.Module, forward: Callable[..., Any], given: Any, leaves: list[Any], structure: Any, main: int
    ) -> None:
        self._name = type(layer).__name__
        self._forward = forward
        self._given = [(*given, leaves[main])]
        self._leaves = [None if place == main else leaf for place, leaf in enumerate(leaves)]
        self._structure = structure
        self._main = main
        self._edits_input = False
        self._moment = Moment(layer)
        shared = [*(leaf for leaf in self._leaves if isinstance(leaf, Tensor)), *self._moment.uncopied]
        self._versions = [(tensor, _torch_private.version(tensor)) for tensor in shared]

    def __call__(self, hidden: Tensor) -> Any:
        if self._given:
            args, kwargs, original = self._given.pop()
            version = _torch_private.version(original)
            output = self._forward(*args, **kwargs)
            self._edits_input = _torch_private.version(original) != version
            return output
        for tensor, version in self._versions:
            if _torch_private.version(tensor) != version:
                raise RuntimeError(
                    f"A {self._name} cannot be recomputed: an argument or a buffer of shape {tuple(tensor.shape)} was "
                    f"edited in place after the layer began. Edit a copy. Or else: {_CURE}"
                )
        leaves = list(self._leaves)
        leaves[self._main] = hidden.clone() if self._edits_input else hidden
        args, kwargs = _torch_private.unflatten(leaves, self._structure)
        with self._moment.again():
            return self._forward(*args, **kwargs)


class Moment:
    """The attributes of a module and of all inside it, and the random states, as they are now."""

    def __init__(self, layer: nn.Module) -> None:
        self.uncopied: list[Tensor] = []
        self._attributes = {module: _copy(vars(module)) for module in layer.modules()}
        sources = list(random_states)
        for attributes in self._attributes.values():
            buffers = _torch_private.buffers_in(attributes).values()
            self.uncopied += [buffer for buffer in buffers if buffer is not None and _is_large(buffer)]
            for value in attributes.values():
                if isinstance(value, torch.Generator):
                    sources.append((value.get_state, value.set_state))
        self._random = [(get, put, get()) for get, put in sources]

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """Inside, all is as it was. What changes there is thrown away."""
        with contextlib.ExitStack() as undo:
            for module, attributes in self._attributes.items():
                undo.callback(object.__setattr__, module, "__dict__", vars(module))
                object.__setattr__(module, "__dict__", _copy(attributes))
            for get, put, state in self._random:
                undo.callback(put, get())
                put(state)
            yield


def _copy(attributes: dict[str, Any]) -> dict[str, Any]:
    copied = {name: copy.copy(value) if type(value) in (list, dict) else value for name, value in attributes.items()}
    buffers = _torch_private.buffers_in(copied)
    for name, buffer in buffers.items():
        if buffer is not None and not _is_large(buffer):
            buffers[name] = buffer.detach().clone().requires_grad_(buffer.requires_grad)
    return copied


def _is_large(buffer: Tensor) -> bool:
    return buffer.numel() > _LARGEST_COPIED_BUFFER
