"""Run a layer a second time in backward, as it was the first time, and so that the second time leaves no trace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwise._core.savings import _torch_private
from shardwise._core.savings.moment import Moment

_CURE = "Leave out the memory budget, and recompute with the model's own switch or torch.utils.checkpoint."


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
        self._moment = Moment(layer, leaves)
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
        try:
            with self._moment.again():
                return self._forward(*args, **kwargs)
        except RuntimeError as error:
            # The checkpoint ends this call by an exception without words, which TorchScript turns into its own.
            if "TorchScript" not in str(error) or not str(error).rstrip().endswith("RuntimeError:"):
                raise
            return None
