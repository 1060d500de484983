"""What stands in for the `forward` of a layer, an MLP and a head. A copy of the model gets the original."""

from __future__ import annotations

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwise._core._torch_private import in_backward
from shardwise._core.savings import _torch_private
from shardwise._core.savings.formula import Watcher, autocast_dtype
from shardwise._core.savings.logits import lazy_linear
from shardwise._core.savings.loss import is_worth_tiling
from shardwise._core.savings.recompute import recomputed
from shardwise._core.savings.tiles import tiled_mlp
from shardwise._core.savings.writes import noticing_writes
from shardwise_zero_partition import parts_of

_UNTRACED = "A memory budget tiles the loss outside of graphs. Compile without fullgraph, or with deepcompile"
_PLAIN = (Tensor, tuple, list, dict, int, float, str, type(None))  # Asking for their bases would break a graph.


class Wrapper:
    """It takes the place of the module's `forward` until `remove`, and does nothing while it is off."""

    def __init__(self, module: nn.Module) -> None:
        functools.update_wrapper(self, module.forward, updated=())
        self.module = module
        self._forward = module.forward
        self._of_class = type(module).forward
        self.is_on = False
        self.was_on: dict[torch.Size, bool] = {}  # By the input's shape, for calls that backward has yet to reach.
        self._had_own = "forward" in vars(module)
        vars(module)["forward"] = self

    @property
    def is_patched(self) -> bool:
        """Whether the class has got another `forward` since, of which nothing is known."""
        return not self._had_own and type(self.module).forward is not self._of_class

    @property
    def forward(self) -> Callable[..., Any]:
        return types.MethodType(type(self.module).forward, self.module) if self.is_patched else self._forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def remove(self) -> None:
        self.is_on = False
        self.was_on.clear()
        attributes = vars(self.module)
        if attributes.get("forward") is self:  # Otherwise someone has wrapped this in turn.
            del attributes["forward"]
            if self._had_own:
                attributes["forward"] = self.forward

    def applies_to(self, hidden: Tensor) -> bool:
        """A checkpoint around us calls again in backward, and must find the same choice."""
        if torch.compiler.is_compiling():
            return self.is_on
        if _torch_private.is_transforming():
            return False
        return self.was_on.setdefault(hidden.shape, self.is_on) if torch.is_grad_enabled() else self.is_on

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.forward,), 0)


class Layer(Wrapper):
    def __init__(self, module: nn.Module, warn: Callable[[str], None]) -> None:
        super().__init__(module)
        self.to_host: contextlib.AbstractContextManager[object] | None = None
        self._warn = warn
        self._is_checked = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hidden = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        if not hidden or not torch.is_grad_enabled():
            return self.forward(*args, **kwargs)
        if not torch.compiler.is_compiling() and not in_backward():
            self.was_on.pop(hidden[0].shape, None)  # A second call before backward may have to save more.
        if not self.applies_to(hidden[0]):
            return self.forward(*args, **kwargs)
        if self.to_host is None:
            return self._recompute(args, kwargs)
        with self.to_host:
            return self._recompute(args, kwargs)

    def _recompute(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if recomputes_itself(self.module):
            return self.forward(*args, **kwargs)
        if has_cache(args, kwargs):
            self._warn(
                f"A {type(self.module).__name__} is not recomputed, because it would fill its cache twice. Call the "
                "model with use_cache=False, and without a cache."
            )
            return self.forward(*args, **kwargs)
        if torch.compiler.is_compiling():
            return checkpoint(functools.partial(self._in_checkpoint, kwargs), *args, use_reentrant=False)
        if self._is_checked:
            return recomputed(self.module, self.forward, args, kwargs)
        self._is_checked = True
        with noticing_writes(self.module, self._warn_of_write):
            return recomputed(self.module, self.forward, args, kwargs)

    def _warn_of_write(self, name: str) -> None:
        self._warn(
            f"A {type(self.module).__name__} changes {name} in its forward, and does so again when it is recomputed. "
            "If that matters, keep the value in an attribute or a buffer of the layer, or return it."
        )

    def _in_checkpoint(self, kwargs: dict[str, Any], *args: Any) -> Any:
        """If the compiler gives up, as at a graph break, torch's checkpoint runs eagerly, and replays too little."""
        if torch.compiler.is_compiling():
            return _torch_private.with_side_effects(self.forward, *args, **kwargs)
        return recomputed(self.module, self.forward, args, kwargs)


class Mlp(Wrapper):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not isinstance(hidden := args[0], Tensor) or hidden.ndim < 2:
            return self.forward(*args, **kwargs)
        if not hidden.numel() or self.is_patched or not self.applies_to(hidden):
            return self.forward(hidden)
        return tiled_mlp(self.module, self.forward, hidden)


class Head(Wrapper):
    """`width` is the model's, which the second matrix of LoRA does not show."""

    def __init__(self, module: nn.Module, watcher: Watcher, width: int) -> None:
        super().__init__(module)
        self._watcher = watcher
        watcher.has_idle_head = True
        self._width = width
        self._untraced = torch.compiler.disable(self._call, reason=_UNTRACED)

    @staticmethod
    def accepts(module: nn.Module) -> bool:
        """A slice of a linear layer counts, if every rank gets all outputs."""
        is_whole = getattr(module.forward, "__func__", None) is nn.Linear.forward
        is_gathered = getattr(module.forward, "gathered", None) is not None
        return (is_whole or is_gathered) and not any(map(parts_of, module.parameters()))

    def __call__(self, input: Tensor) -> Any:
        return self._untraced(input)

    def _call(self, hidden: Tensor) -> Any:
        head: Any = self.module
        self._watcher.has_idle_head = False
        is_plain = type(hidden) is Tensor and hidden.ndim > 1 and hidden.layout == torch.strided
        if self.is_patched:
            return self.forward(hidden)
        if not (is_plain and is_worth_tiling(hidden.shape[:-1].numel(), self._width) and self.applies_to(hidden)):
            return self.forward(hidden)
        gather = getattr(self.forward, "whole_weights", None)
        weight, bias = (head.weight, head.bias) if gather is None else gather()
        if hidden.shape[-1] != weight.shape[1] or autocast_dtype(hidden) != autocast_dtype(weight):
            return self.forward(hidden)  # It raises.
        return lazy_linear(hidden, weight, bias, self._watcher)


@contextlib.contextmanager
def offloading_around(module: nn.Module) -> Iterator[None]:
    """For a compiled call of a layer, whose graph would break where the layer itself turns to the host."""
    layer = vars(module).get("forward")
    if not isinstance(layer, Layer) or (to_host := layer.to_host) is None or not torch.is_grad_enabled():
        yield
        return
    layer.to_host = None
    try:
        with to_host:
            yield
    finally:
        layer.to_host = to_host


def is_lazy_head(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), Head)


def recomputes_itself(module: nn.Module) -> bool:
    """By the switch that the models of Transformers have."""
    return getattr(module, "gradient_checkpointing", False) is True and module.training


def has_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    objects = [each for each in (*args, *kwargs.values()) if not isinstance(each, _PLAIN)]
    return any(kind.__name__.endswith("Cache") for each in objects for kind in type(each).__mro__)
