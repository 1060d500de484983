"""The fused Adagrad, under DeepSpeed's signature."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from shardwise.ops._precision import note_state_precision
from shardwise_precision import FusedAdagrad

__all__ = ["DeepSpeedCPUAdagrad"]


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
        note_state_precision(fp32_optimizer_states)
        super().__init__(model_params, lr, weight_decay=weight_decay, eps=eps)

    def initial_state(self, group: Mapping[str, Any]) -> dict[str, float]:
        return {"exp_avg_sq": super().initial_state(group)["sum"]}
