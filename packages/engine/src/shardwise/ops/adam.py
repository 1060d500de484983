"""The fused Adam, under both of DeepSpeed's signatures."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from shardwise.ops._precision import note_state_precision
from shardwise_precision import FusedAdam

__all__ = ["DeepSpeedCPUAdam", "FusedAdam"]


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
        note_state_precision(fp32_optimizer_states)
        super().__init__(model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad)
