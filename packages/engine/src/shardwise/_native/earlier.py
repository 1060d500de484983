"""What the model and its optimizer hold from before `shard`, and sharding would lose."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adagrad, Optimizer


def gradients_of(params: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """As ordinary tensors, also where an earlier sharding holds them."""
    found = {param: param.grad for param in params}
    real = {param: gradient for param, gradient in found.items() if gradient is not None and not gradient.is_meta}
    return {param: each.detach().to_dense() if type(each) is Tensor else each.clone() for param, each in real.items()}


def restore_gradients(gradients: Mapping[Tensor, Tensor]) -> None:
    """Each becomes the mean over the ranks."""
    for param, gradient in gradients.items():
        param.grad = gradient.to(param.device, param.dtype)


def state_for_meta(optimizer: Optimizer | None) -> dict[Tensor, dict[str, Any]]:
    """Values, which take no memory, for state that was made on the meta device.

    Raises:
        ValueError: They are not known.
    """
    if optimizer is None:
        return {}
    states = {}
    for param, entries in optimizer.state.items():
        empty = {name for name, value in entries.items() if isinstance(value, Tensor) and value.is_meta}
        if not empty:
            continue
        if not isinstance(optimizer, Adagrad) or empty - {"sum", "step"}:
            raise ValueError(
                f"{type(optimizer).__name__} has made its state {sorted(empty)} on the meta device, so it has no "
                "values. Build the model inside shardwise.zero.Init() instead."
            )
        start = optimizer.defaults["initial_accumulator_value"] * (1 + 1j if param.is_complex() else 1)
        total = torch.full((), start, dtype=torch.promote_types(param.dtype, torch.float32), device="cpu")
        states[param] = {**entries, "step": 0, "sum": total.expand(param.shape)}
    return states
