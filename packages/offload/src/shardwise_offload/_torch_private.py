"""Every use of a private torch name in this package."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

SavedHooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]
_Function = TypeVar("_Function", bound=Callable[..., Any])


@contextlib.contextmanager
def bookkeeping() -> Iterator[None]:
    """Hide our own tensor operations from autograd, from subclasses and from whichever modes the model runs under."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C.DisableTorchFunction(),
    ):
        yield


def has_storage(tensor: Tensor) -> bool:
    return bool(torch._C._has_storage(tensor))


def storage(tensor: Tensor) -> torch.UntypedStorage:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def version(tensor: Tensor) -> int:
    return tensor._version


def top_saved_hooks() -> SavedHooks | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def load_hooks(optimizer: torch.optim.Optimizer) -> tuple[list[Any], list[Any]]:
    """Those that run before `load_state_dict`, and after it."""
    before = optimizer._optimizer_load_state_dict_pre_hooks
    after = optimizer._optimizer_load_state_dict_post_hooks
    return list(before.values()), list(after.values())


def untraced(function: _Function) -> _Function:
    """Keep torch.compile out of a function, without importing the compiler before it is needed."""
    return cast(_Function, torch._disable_dynamo(function))  # type: ignore[attr-defined]


# Torch's own attribute, beneath the properties that subclasses put over it.
get_data: Callable[[Tensor], Tensor] = Tensor.data.__get__  # type: ignore[attr-defined]
set_data: Callable[[Tensor, Tensor], None] = Tensor.data.__set__  # type: ignore[attr-defined]
