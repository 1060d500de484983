"""Join a stage's graph to those of its neighbours, which autograd on this rank cannot see."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from shardwise_parallel._messages import Message

Gradients = Sequence[Tensor | None]

_own_passes: list[object] = []  # Those that are running. Autograd's threads must see it too.
_guarded: WeakIdKeyDictionary = WeakIdKeyDictionary()


def attached(message: Message, on_gradients: Callable[[Gradients], object]) -> list[Tensor]:
    """The message's tensors. Those that required gradients where they came from do so here, and hand theirs over."""
    flags = [spec.requires_grad and torch.is_grad_enabled() for spec in message.outline.specs]

    def back(gradients: Gradients) -> Gradients:
        on_gradients(gradients)
        return ()

    made = iter(bridge([t for t, flag in zip(message.tensors, flags, strict=True) if flag], (), back))
    return [next(made) if flag else tensor for tensor, flag in zip(message.tensors, flags, strict=True)]


def bridge(
    values: Sequence[Tensor], inputs: Sequence[Tensor], back: Callable[[Gradients], Gradients]
) -> tuple[Tensor, ...]:
    """`values`, as if computed from `inputs`. `back` turns the gradients of the first into those of the second."""
    if not values:
        return ()
    anchor = torch.empty(0, device=values[0].device, requires_grad=True)
    detached = [value.detach() for value in values]
    result: tuple[Tensor, ...] = _Bridge.apply(detached, back, anchor, *inputs)  # type: ignore[no-untyped-call]
    return result


def with_gradients(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.requires_grad]


def count_only_own_passes(params: Iterable[Tensor]) -> None:
    """For tied parameters, on all of their stages but one. They take gradients only inside `own_backward`.

    Every stage computes the script's loss. If that reads such a parameter, the sum would have the term several times.
    """
    for param in params:
        if param.requires_grad and param not in _guarded:
            _guarded[param] = param.register_hook(_guard)


@contextlib.contextmanager
def own_backward() -> Iterator[None]:
    """Around a backward pass through what only this stage has computed."""
    _own_passes.append(None)
    try:
        yield
    finally:
        _own_passes.pop()


@unserializable_hook  # type: ignore[untyped-decorator]
def _guard(gradient: Tensor | None) -> Tensor | None:
    return None if _own_passes or gradient is None else torch.zeros_like(gradient)


class _Bridge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: list[Tensor], back: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.back = back
        ctx.set_materialize_grads(False)
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("create_graph=True does not work across the stages of a pipeline.")
        return None, None, None, *ctx.back(gradients)
