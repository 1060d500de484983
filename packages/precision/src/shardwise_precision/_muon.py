"""Muon: which parameters it takes, and the direction in which it moves them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shardwise_kernels import Row, SgdRow
from shardwise_precision._fused import FusedOptimizer
from shardwise_precision._optimizers import adam_row

_MUON = {"lr": 0.02, "momentum": 0.95, "weight_decay": 0.0, "ns_method": "gram"}
_ADAM = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-10, "weight_decay": 0.0, "adam_w_mode": True}
_LEFT_TO_ADAM = ("embed", "lm_head")
_QUINTIC = (3.4445, -4.7750, 2.0315)
# Five Newton-Schulz steps, cut into runs, and the dtype on a GPU. The steps of a run work on the small Gram matrix
# alone, where rounding errors grow, so a run cannot be long.
_METHODS = {"gram": ((2, 3), torch.float16), "standard": ((1,) * 5, torch.bfloat16)}


class Muon(FusedOptimizer):
    """Muon for matrices and Adam for the rest: each param group is split in two. Only a sharded update can step it.

    Args:
        params: Parameters or groups. A `use_muon` on either overrules the choice by shape and name.
        model: It gives the names. Embeddings and the head are left to Adam.
        settings: lr, weight_decay, muon_lr and adam_lr; momentum and ns_method for Muon; betas and eps for Adam.
    """

    def __init__(self, params: Sequence[Any], model: nn.Module, **settings: Any) -> None:
        self._names = {id(p): name.lower() for name, p in model.named_parameters()}
        self._halves = {
            label: {key: settings.get(key, value) for key, value in defaults.items()}
            | ({"lr": settings[f"{label}_lr"]} if f"{label}_lr" in settings else {})
            for label, defaults in (("muon", _MUON), ("adam", _ADAM))
        }
        super().__init__(params, {})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        items = [given] if isinstance(given, Tensor) else list(given)
        # torch also takes (name, parameter) pairs.
        marks = [self._takes(item[1] if isinstance(item, tuple) else item, param_group) for item in items]
        for label, use_muon, foreign in (("muon", True, _ADAM.keys() - _MUON), ("adam", False, _MUON.keys() - _ADAM)):
            if half := [item for item, mark in zip(items, marks, strict=True) if mark == use_muon]:
                own = {key: value for key, value in param_group.items() if key not in foreign}
                name = "-".join(filter(None, (own.get("name"), label, "params")))
                if own.get("moe"):  # Such a group's name says which ranks hold its experts.
                    name = own.get("name", name)
                super().add_param_group(
                    self._halves[label] | own | {"params": half, "use_muon": use_muon, "name": name}
                )

    def row(self, group: Mapping[str, Any]) -> Row:
        """For Muon's groups, plain descent with decoupled decay: the direction stands in for the gradient."""
        if not group["use_muon"]:
            return adam_row(group, 0, 0, 1)
        if group["ns_method"] not in _METHODS:
            raise ValueError(f"ns_method must be 'gram' or 'standard', not {group['ns_method']!r}")
        return SgdRow(0, 0, 1, float(group["lr"]), float(group["weight_decay"]), decoupled=True)

    def initial_state(self, group: Mapping[str, Any]) -> dict[str, float]:
        return {"momentum_buffer": 0.0} if group["use_muon"] else {"exp_avg": 0.0, "exp_avg_sq": 0.0}

    def step(self, closure: object = None) -> NoReturn:
        raise RuntimeError(
            "This Muon has no step of its own: only a sharded update runs it. Pass it to shardwise.shard with the "
            "model, or call step() on its engine or on its shardwise_zero_partition.FusedUpdate."
        )

    def advance(self, momentum: Tensor, gradient: Tensor, group: Mapping[str, Any]) -> None:
        """Update the momentum, and turn `gradient` into its Nesterov form. Both may be any part of a matrix."""
        momentum.lerp_(gradient, 1 - group["momentum"])
        gradient.lerp_(momentum, group["momentum"])

    def direction(self, matrix: Tensor, group: Mapping[str, Any]) -> Tensor:
        """The step for a whole matrix, from what `advance` left in place of its gradient."""
        runs, narrow = _METHODS[group["ns_method"]]
        # 16-bit products are no faster on most CPUs.
        return orthogonalised(matrix, runs, matrix.dtype if matrix.is_cpu else narrow)

    def narrow_dtype(self, group: Mapping[str, Any], device: torch.device) -> torch.dtype | None:
        """The 16-bit dtype to which `direction` rounds a matrix once it has divided it by its norm, if it does."""
        is_known = type(self).direction is Muon.direction
        return _METHODS[group["ns_method"]][1] if is_known and device.type != "cpu" else None

    @staticmethod
    def gain(shape: Sequence[int], group: Mapping[str, Any]) -> float:
        """The factor by which `direction` multiplies its result in the end."""
        return _gain(*((shape[0], math.prod(shape[1:])) if len(shape) == 4 else shape[-2:]))

    @staticmethod
    def batch_dims(ndim: int) -> int:
        """How many leading dimensions of such a tensor only count matrices, which `direction` treats apart."""
        return 0 if ndim == 4 else ndim - 2

    def _takes(self, param: Tensor, group: Mapping[str, Any]) -> bool:
        name = self._names.get(id(param), "")
        is_matrix = param.ndim >= 2 and not param.dtype.is_complex
        chosen = getattr(param, "use_muon", group.get("use_muon"))
        if chosen and not is_matrix:
            raise ValueError(f"{name or 'a parameter'} has use_muon set, but is not a real matrix")
        if chosen is not None:
            return bool(chosen)
        return is_matrix and not any(word in name for word in _LEFT_TO_ADAM)


def orthogonalised(values: Tensor, runs: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Bring the singular values near 1. A 4-D filter is one matrix, and any other shape a batch of them."""
    x = values.flatten(1) if values.ndim == 4 else values
    rows, columns = x.shape[-2:]
    x = x.mT if rows > columns else x
    x = (x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-7)).to(dtype)
    if rows == columns:  # Its Gram matrix is no smaller, so runs would only add work.
        runs = [1] * sum(runs)
    for length in runs:
        x = _newton_schulz(x, length)
    x = x.mT if rows > columns else x
    return (x.to(values.dtype) * _gain(rows, columns)).reshape(values.shape)


def _gain(rows: int, columns: int) -> float:
    return math.sqrt(max(1, rows / columns))


def _newton_schulz(x: Tensor, steps: int) -> Tensor:
    """A step multiplies x by a + bG + cG², where G is its Gram matrix. The factors are multiplied up first."""
    a, b, c = _QUINTIC
    gram = x @ x.mT
    product = x if steps == 1 else torch.eye(gram.shape[-1], dtype=x.dtype, device=x.device)
    for step in range(steps):
        # Adding `a` to the diagonal instead would round the small terms away.
        rest = b * gram + c * (gram @ gram)
        product = a * product + (rest if step == 0 and steps > 1 else rest @ product)
        if step + 1 < steps:
            half = a * gram + rest @ gram
            gram = a * half + rest @ half
    return product if steps == 1 else product @ x
