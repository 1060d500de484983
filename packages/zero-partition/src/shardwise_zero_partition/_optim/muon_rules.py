"""What a sharded step must know of a Muon, and those facts for torch's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, optim

from shardwise_kernels import Row, SgdRow
from shardwise_precision import Muon

TORCH_MUON: tuple[type[optim.Optimizer], ...] = (optim.Muon,) if hasattr(optim, "Muon") else ()
MUONS: tuple[type[optim.Optimizer], ...] = (Muon, *TORCH_MUON)


class MuonRules(Protocol):
    """`Muon` describes these."""

    def advance(self, momentum: Tensor, gradient: Tensor, group: Mapping[str, Any]) -> None: ...

    def direction(self, matrix: Tensor, group: Mapping[str, Any]) -> Tensor: ...

    def batch_dims(self, ndim: int) -> int: ...

    def narrow_dtype(self, group: Mapping[str, Any], device: torch.device) -> torch.dtype | None: ...

    def gain(self, shape: Sequence[int], group: Mapping[str, Any]) -> float: ...


class TorchMuonRules:
    """The step of `torch.optim.Muon`. Unlike ours, it rounds a matrix before it divides it by its norm."""

    def row(self, group: Mapping[str, Any]) -> Row:
        return SgdRow(0, 0, 1, float(group["lr"]), float(group["weight_decay"]), decoupled=True)

    def initial_state(self, group: Mapping[str, Any]) -> dict[str, float]:
        return {"momentum_buffer": 0.0}

    def advance(self, momentum: Tensor, gradient: Tensor, group: Mapping[str, Any]) -> None:
        momentum.lerp_(gradient, 1 - group["momentum"])
        if group["nesterov"]:
            gradient.lerp_(momentum, group["momentum"])
        else:
            gradient.copy_(momentum)

    def direction(self, matrix: Tensor, group: Mapping[str, Any]) -> Tensor:
        if matrix.ndim != 2:
            raise ValueError(f"torch.optim.Muon takes only matrices, but has a parameter of {tuple(matrix.shape)}.")
        a, b, c = group["ns_coefficients"]
        is_tall = matrix.shape[0] > matrix.shape[1]
        x = (matrix.T if is_tall else matrix).bfloat16()
        x = x / x.norm().clamp(min=group["eps"])
        for _ in range(group["ns_steps"]):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return (x.T if is_tall else x).to(matrix.dtype) * self.gain(matrix.shape, group)

    def batch_dims(self, ndim: int) -> int:
        return 0

    def narrow_dtype(self, group: Mapping[str, Any], device: torch.device) -> torch.dtype | None:
        return torch.bfloat16

    def gain(self, shape: Sequence[int], group: Mapping[str, Any]) -> float:
        if group["adjust_lr_fn"] == "match_rms_adamw":
            return 0.2 * math.sqrt(max(shape))
        return math.sqrt(max(1, shape[0] / shape[1])) if group["adjust_lr_fn"] in (None, "original") else 1.0


def has_torch_rules(optimizer: optim.Optimizer) -> bool:
    """Whether it is torch's Muon, with no setting of a later torch that these rules would ignore."""
    known = {"lr", "weight_decay", "momentum", "nesterov", "ns_coefficients", "eps", "ns_steps", "adjust_lr_fn"}
    return type(optimizer) in TORCH_MUON and optimizer.defaults.keys() - {"differentiable"} == known


def takes(rules: MuonRules, group: Mapping[str, Any]) -> bool:
    """Whether the group is Muon's own, and not left to Adam."""
    return isinstance(rules, TorchMuonRules) or bool(group["use_muon"])
