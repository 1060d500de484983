"""The fused optimizers under the signatures of DeepSpeed's CPU optimizers."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from shardwise_precision import FusedAdagrad, FusedAdam, FusedLion


class DeepSpeedCPUAdam(FusedAdam):
    """`FusedAdam` with other argument names. It runs wherever the parameters are."""

    def __init__(
        self,
        model_params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        _note_state_precision(fp32_optimizer_states)
        super().__init__(model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad)


class DeepSpeedCPULion(FusedLion):
    """`FusedLion` with other argument names. It runs wherever the parameters are."""

    def __init__(
        self,
        model_params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        fp32_optimizer_states: bool = True,
    ) -> None:
        _note_state_precision(fp32_optimizer_states)
        super().__init__(model_params, lr, betas, weight_decay)


class DeepSpeedCPUAdagrad(FusedAdagrad):
    """Adagrad whose sum of squares is called `exp_avg_sq`, as in DeepSpeed. It runs wherever the parameters are."""

    def __init__(
        self,
        model_params: ParamsT,
        lr: float | Tensor = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        fp32_optimizer_states: bool = True,
    ) -> None:
        if amsgrad:
            raise ValueError("Adagrad has no amsgrad; leave it out.")
        _note_state_precision(fp32_optimizer_states)
        super().__init__(model_params, lr, weight_decay=weight_decay, eps=eps)

    def initial_state(self, group: Mapping[str, Any]) -> dict[str, float]:
        return {"exp_avg_sq": super().initial_state(group)["sum"]}


def _note_state_precision(fp32_optimizer_states: bool) -> None:
    if not fp32_optimizer_states:
        warnings.warn("fp32_optimizer_states=False has no effect: bf16.bf16_optimizer_states decides.", stacklevel=3)
