"""Autocast for meta tensors, which torch's own passes over.

The host's autocast is the switch, since recomputation restores that one whatever the device.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise._core._torch_private import import_dynamo
from shardwise._planner import _torch_private

# Of the operators that torch's autocast has for a device, these run in the low precision, and these in that of their
# widest argument. All others run in fp32.
_LOW = frozenset(
    "_convolution addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d "  # noqa: SIM905
    "conv_transpose2d conv_transpose3d convolution einsum gru_cell linalg_multi_dot linalg_vecdot linear lstm_cell "
    "matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention".split()
)
_WIDEST = frozenset(
    "addcdiv addcmul atan2 bilinear cat cross dot grid_sampler index_copy index_put scatter_add stack tensordot "  # noqa: SIM905
    "vdot".split()
)
Kernels = dict[str, Callable[..., Any]]


class SimulatedAutocast:
    """With no `dtype` it does nothing."""

    def __init__(self, dtype: torch.dtype | None, on_host: bool) -> None:
        self._dtype = dtype
        self._on_host = on_host
        self._weights: dict[int, tuple[Tensor, Tensor]] | None = None  # Torch keeps their casts until forward ends.

    def around(self, kernels: Kernels) -> Kernels:
        """These kernels for meta tensors, and all that cast."""
        if self._dtype is None:
            return kernels
        names = _torch_private.autocast_operators(self._on_host)
        plain = {name: kernels.get(name) or _torch_private.usual_kernel(name) for name in names}
        return kernels | {name: functools.partial(self._run, name.partition(".")[0], plain[name]) for name in names}

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        self._weights = {}
        try:
            with torch.autocast("cpu", self._dtype, enabled=self._dtype is not None):
                yield
        finally:
            self._weights = None

    def _run(self, name: str, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = _torch_private.leaves((args, kwargs))
        dtypes = [each.dtype for each in given if _is_eligible(each)]
        if not (dtypes and torch.is_autocast_enabled("cpu")):
            return kernel(*args, **kwargs)
        dtype = torch.get_autocast_dtype("cpu") if name in _LOW else torch.float32
        if name in _WIDEST:
            dtype = functools.reduce(torch.promote_types, dtypes)
        torch.set_autocast_enabled("cpu", False)
        try:
            if not any(isinstance(each, torch.dtype) for each in given):  # As in `softmax(x, dtype=...)`.
                args, kwargs = _torch_private.map_only(Tensor, lambda x: self._cast(x, dtype), (args, kwargs))
            return kernel(*args, **kwargs)
        finally:
            torch.set_autocast_enabled("cpu", True)

    def _cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if not _is_eligible(tensor) or tensor.dtype == dtype:
            return tensor
        if self._weights is None or not (tensor.dtype == torch.float32 and tensor.is_leaf and tensor.requires_grad):
            return tensor.to(dtype)
        if id(tensor) not in self._weights:
            self._weights[id(tensor)] = tensor, tensor.to(dtype)
        return self._weights[id(tensor)][1]


@contextlib.contextmanager
def meta_means_host() -> Iterator[None]:
    """For code that asks about autocast, or switches it, by the device of its input. Torch refuses "meta" there."""

    def for_host(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = _torch_private.map_only(str, lambda kind: "cpu" if kind == "meta" else kind, (args, kwargs))
            return function(*args, **kwargs)

        return call

    import_dynamo()  # Its tables must get torch's own functions.
    with contextlib.ExitStack() as patches:
        for owner, name in (
            (torch, "is_autocast_enabled"),
            (torch, "get_autocast_dtype"),
            (torch.autocast, "__init__"),
        ):
            patches.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, for_host(getattr(owner, name)))
        yield


def _is_eligible(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
