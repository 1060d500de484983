"""Every use of a private torch name in this package."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor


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


# Torch's own attribute, beneath the properties that subclasses put over it.
get_data: Callable[[Tensor], Tensor] = Tensor.data.__get__  # type: ignore[attr-defined]
set_data: Callable[[Tensor, Tensor], None] = Tensor.data.__set__  # type: ignore[attr-defined]
