"""The fused optimizers: their arguments, and the kernel rows that those become."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from shardwise_kernels import AdagradRow, AdamRow, LambRow, LionRow, Row, SgdRow, lamb_moments, update
from shardwise_precision._fused import FusedOptimizer, refuse_variants


def adam_row(group: Mapping[str, Any], start: int, stop: int, step: int) -> AdamRow:
    """The kernel's row for elements [start, stop), from a param group of FusedAdam or of torch's Adam or AdamW."""
    refuse_variants(group, "Adam", "AdamW")
    beta1, beta2 = group["betas"]
    return AdamRow(
        start,
        stop,
        step,
        float(group["lr"]),
        float(beta1),
        float(beta2),
        float(group["eps"]),
        float(group["weight_decay"]),
        bool(group.get("adam_w_mode", group.get("decoupled_weight_decay", True))),
        bool(group.get("bias_correction", True)),
    )


class FusedAdam(FusedOptimizer):
    """AdamW, or Adam if `adam_w_mode` is False, in one pass over memory. Takes DeepSpeed's FusedAdam arguments."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        refuse_variants({"amsgrad": amsgrad}, "Adam", "AdamW")
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "adam_w_mode": adam_w_mode,
            "weight_decay": weight_decay,
        }
        super().__init__(params, defaults)
        self.set_grad_none = set_grad_none

    def row(self, group: Mapping[str, Any]) -> AdamRow:
        return adam_row(group, 0, 0, 1)

    def initial_state(self, group: Mapping[str, Any]) -> dict[str, float]:
        return {"exp_avg": 0.0, "exp_avg_sq": 0.0}

    def _complete(self, group: dict[str, Any]) -> None:
        group.setdefault("adam_w_mode", group.get("decoupled_weight_decay", self.defaults["adam_w_mode"]))
        group.setdefault("bias_correction", True)


class FusedLamb(FusedOptimizer):
    """LAMB, with the arguments and the arithmetic of DeepSpeed's FusedLamb."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
    ) -> None:
        refuse_variants({"amsgrad": amsgrad}, "LAMB")
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "eps_inside_sqrt": eps_inside_sqrt,
            "weight_decay": weight_decay,
            "max_grad_norm": max_grad_norm,
            "max_coeff": max_coeff,
            "min_coeff": min_coeff,
        }
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.pop("_norms", None)

    def row(self, group: Mapping[str, Any]) -> LambRow:
        refuse_variants(group, "LAMB")
        if group["max_grad_norm"] > 0:
            raise ValueError(
                "The fused LAMB has no max_grad_norm. Clip before the step instead: call clip_grad_norm_, give "
                "max_norm to StepGuard or shardwise.shard, or set gradient_clipping in the engine's config."
            )
        low, high = _floats(group, "min_coeff", "max_coeff")
        if not low <= high:
            raise ValueError(f"min_coeff must not exceed max_coeff, but they are {low} and {high}")
        (lr, eps, decay), (beta1, beta2) = _floats(group, "lr", "eps", "weight_decay"), map(float, group["betas"])
        corrected, inside = bool(group["bias_correction"]), bool(group["eps_inside_sqrt"])
        return LambRow(0, 0, 1, lr, beta1, beta2, eps, decay, corrected, inside, low, high)

    def initial_state(self, group: Mapping[str, Any]) -> dict[str, float]:
        return {"exp_avg": 0.0, "exp_avg_sq": 0.0}

    def get_lamb_coeffs(self) -> list[float]:
        """The latest trust ratio of each parameter that has been updated, in order. It waits for the device."""
        ratios = []
        for group in self.param_groups:
            for parameter in group["params"]:
                if (norms := self.__dict__.get("_norms", {}).get(id(parameter))) is not None:
                    weight, direction = map(math.sqrt, norms.tolist())
                    known = weight != 0 and direction != 0
                    ratios.append(min(max(weight / direction, group["min_coeff"]), group["max_coeff"]) if known else 1)
        return [float(ratio) for ratio in ratios]

    def note_norms(self, parameter: Tensor, norms: Tensor) -> None:
        """Keep a parameter's two sums of squares for `get_lamb_coeffs`."""
        self.__dict__.setdefault("_norms", {})[id(parameter)] = norms

    def _run(
        self, parameter: Tensor, weights: Tensor, grad: Tensor, state: Sequence[Tensor], row: Row, master: Tensor | None
    ) -> None:
        assert isinstance(row, LambRow)
        norms = weights.new_zeros(2, dtype=torch.float64)
        lamb_moments(weights, grad, state, [row], master=master, norms=norms)
        update(weights, grad, state, [row], master=master, norms=norms)
        self.note_norms(parameter, norms)


class FusedLion(FusedOptimizer):
    """Lion, with the arguments of DeepSpeed's FusedLion. The sign of zero is zero."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})
        self.set_grad_none = set_grad_none

    def row(self, group: Mapping[str, Any]) -> LionRow:
        refuse_variants(group, "Lion")
        beta1, beta2 = map(float, group["betas"])
        return LionRow(0, 0, 1, float(group["lr"]), beta1, beta2, float(group["weight_decay"]))

    def initial_state(self, group: Mapping[str, Any]) -> dict[str, float]:
        return {"exp_avg": 0.0}


class FusedAdagrad(FusedOptimizer):
    """The arguments, arithmetic and state of torch.optim.Adagrad."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
    ) -> None:
        defaults = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        super().__init__(params, {**defaults, "initial_accumulator_value": initial_accumulator_value})

    def row(self, group: Mapping[str, Any]) -> AdagradRow:
        refuse_variants(group, "Adagrad", None if group.get("amsgrad") else "Adagrad")
        return AdagradRow(0, 0, 1, *_floats(group, "lr", "eps", "weight_decay", "lr_decay"))

    def initial_state(self, group: Mapping[str, Any]) -> dict[str, float]:
        return {"sum": float(group["initial_accumulator_value"])}

    def _dense(self, grad: Tensor, settings: Row) -> Tensor:
        # Without decay a zero gradient changes nothing, so the dense update is the sparse one.
        return super()._dense(grad.to_dense() if settings.weight_decay == 0 else grad, settings)


class FusedSGD(FusedOptimizer):
    """The arguments, arithmetic and state of torch.optim.SGD."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("nesterov needs a momentum and no dampening")
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "nesterov": nesterov})

    def row(self, group: Mapping[str, Any]) -> SgdRow:
        refuse_variants(group, "SGD", "SGD")
        lr, decay, momentum, dampening = _floats(group, "lr", "weight_decay", "momentum", "dampening")
        return SgdRow(0, 0, 1, lr, decay, momentum, dampening, bool(group["nesterov"]))

    def initial_state(self, group: Mapping[str, Any]) -> dict[str, float]:
        return {"momentum_buffer": 0.0} if group["momentum"] else {}


def _floats(group: Mapping[str, Any], *names: str) -> list[float]:
    return [float(group[name]) for name in names]
