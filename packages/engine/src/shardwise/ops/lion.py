"""The fused Lion, under both of DeepSpeed's signatures."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from shardwise.ops._precision import note_state_precision
from shardwise_precision import FusedLion

__all__ = ["DeepSpeedCPULion", "FusedLion"]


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
        note_state_precision(fp32_optimizer_states)
        super().__init__(model_params, lr, betas, weight_decay)
