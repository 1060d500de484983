"""The parts of a quantised parameter: the plain tensors that it keeps, such as codes and scales.

Each part is a frozen parameter of its own, which no module lists. So it has a codec and a segment like any other, and
units, offload and checkpoints need to know nothing of quantisation.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

PARTS = "_shardwise_parts"


class Place(NamedTuple):
    """An attribute in which someone else's code looks for a tensor."""

    holder: Any
    name: str

    def get(self) -> Any:
        return getattr(self.holder, self.name, None)


@dataclass
class Part:
    path: str  # From the parameter, such as "qdata" or "quant_state.absmax".
    param: nn.Parameter
    places: list[Place]


@dataclass
class Parts:
    """What is kept on a quantised parameter."""

    parts: list[Part]
    aliases: list[Place]  # Of the parameter's own memory.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the parameter has ordinary tensors in these places.


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it only looks like a tensor of its shape and dtype, and computes from others that it holds."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_flattenable(tensor: Tensor) -> bool:
    return is_wrapper(tensor) and hasattr(tensor, "__tensor_flatten__")


def is_bitsandbytes(param: Tensor) -> bool:
    """Whether it is one of that package's frozen parameters, which hold codes whatever their dtype says."""
    is_theirs = any(kind.__module__.startswith("bitsandbytes.") for kind in type(param).__mro__)
    return is_theirs and not getattr(param, "has_fp16_weights", False)


def parts_of(param: Tensor) -> dict[str, nn.Parameter]:
    """The plain tensors in which a sharded model keeps a quantised parameter's codes or scales, by their paths.

    Each has a segment. A wrapper subclass, as torchao's are, has none itself. Other parameters have no parts.
    """
    found: Parts | None = param.__dict__.get(PARTS)
    return {part.path: part.param for part in found.parts} if found else {}


def with_parts(params: Iterable[Tensor]) -> Iterator[Tensor]:
    for param in params:
        yield param
        yield from parts_of(param).values()


def representative(param: Tensor) -> Tensor:
    """What has the parameter's place in an optimizer: itself, or the first part of a wrapper."""
    return next(iter(parts_of(param).values()), param) if is_wrapper(param) else param


def inner_places(wrapper: Any, prefix: str = "") -> Iterator[tuple[str, Place]]:
    """Where a wrapper holds its plain tensors, also inside further wrappers."""
    for name in wrapper.__tensor_flatten__()[0]:
        if is_flattenable(inner := getattr(wrapper, name)):
            yield from inner_places(inner, f"{prefix}{name}.")
        else:
            yield prefix + name, Place(wrapper, name)


def map_parts(tensor: Any, function: Callable[[Tensor], Tensor]) -> Tensor:
    """A wrapper subclass like this one, made of what `function` gives for each plain tensor inside it.

    For a tensor without `__tensor_flatten__`, that is `function(tensor)`.
    """
    if not is_flattenable(tensor):
        return function(tensor)
    names, context = tensor.__tensor_flatten__()
    inner = {name: map_parts(getattr(tensor, name), function) for name in names}
    rebuilt: Tensor = type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())
    return rebuilt
