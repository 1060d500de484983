"""DeepSpeed's optimizer for 16-bit weights with fp32 masters and a loss scale: stage 0."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._core import settings
from shardwise._deepspeed.optimizer import ShardedOptimizer
from shardwise_zero_partition import Options

# The fields of `settings.LossScale`, by DeepSpeed's names.
_SCALE_FIELDS = {
    "init_scale": "initial",
    "scale_window": "window",
    "min_scale": "minimum",
    "delayed_shift": "hysteresis",
    "consecutive_hysteresis": "consecutive_hysteresis",
}


class FP16_Optimizer(ShardedOptimizer):
    """Steps `init_optimizer` on fp32 masters. Call `backward(loss)` and `step()`; between them `.grad` is scaled.

    Every rank must make one, and starts from the first rank's weights. A step averages the gradients over ranks, so a
    loop may have done that already or not.

    Args:
        init_optimizer: A torch optimizer on the model's parameters.
        deepspeed: It is kept as an attribute, like `verbose` and `timers`.
        loss_scale_config: It must be None.
        low_precision_dtype: Only with float16 is the loss scaled.
        static_loss_scale: The scale, unless it is dynamic.
        dynamic_loss_scale: Whether the scale halves at an overflow, and doubles after many steps without.
        initial_dynamic_scale: Its first value, unless `dynamic_loss_args` has one.
        dynamic_loss_args: Any of `init_scale`, `scale_window`, `min_scale`, `delayed_shift` and
            `consecutive_hysteresis`.
        mpu: Megatron's parallel state, or its like.
        clip_grad: The greatest norm of the gradients. 0 does not clip.
        fused_adam_legacy: Either value gives the same update.
        has_moe_layers: Experts are found by their marks, with it or without.

    Raises:
        TypeError: `init_optimizer` is no torch optimizer, or is wrapped already.
        ValueError: Another argument is not valid.
    """

    def __init__(
        self,
        init_optimizer: Optimizer,
        deepspeed: Any = None,
        loss_scale_config: None = None,
        low_precision_dtype: torch.dtype = torch.float16,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        initial_dynamic_scale: float = 2**32,
        dynamic_loss_args: Mapping[str, Any] | None = None,
        verbose: bool = True,
        mpu: Any = None,
        clip_grad: float = 0.0,
        fused_adam_legacy: bool = False,
        has_moe_layers: bool = False,
        timers: Any = None,
    ) -> None:
        if loss_scale_config is not None:
            raise ValueError("loss_scale_config is not supported. Pass static_loss_scale or dynamic_loss_args.")
        scale = None
        if low_precision_dtype == torch.float16 and dynamic_loss_scale:
            scale = _dynamic_scale(initial_dynamic_scale, dynamic_loss_args or {})
        elif low_precision_dtype == torch.float16:
            scale = settings.LossScale(initial=static_loss_scale, dynamic=False)
        self.deepspeed = deepspeed
        self.verbose = verbose
        self.timers = timers
        chosen = settings.Settings(sharding=Options(stage=0), precision=settings.Precision(loss_scale=scale))
        self._start_alone(init_optimizer, {}, chosen, mpu, clip_grad)
        self._model.leave_gradients("on request")

    @property
    def fp16_groups(self) -> list[list[Tensor]]:
        """The model's own trainable parameters, by group."""
        return self._parameter_groups()

    @property
    def fp32_groups_flat(self) -> list[Tensor]:
        """The masters of each group. Edits count from the next step on."""
        return self._model.masters.partitions()

    def get_lr(self) -> Any:
        """That of the first group."""
        return self.param_groups[0]["lr"]

    def set_lr(self, lr: float) -> None:
        for group in self.param_groups:
            group["lr"] = lr

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Without a closure, it returns whether the step was skipped."""
        loss = super().step(closure)
        return self.overflow if closure is None else loss

    def _collect_gradients(self) -> None:
        if self._is_alone:
            segments = self._updater.update.segments()
            self._model.take_gradients(segments)
            for segment in segments:
                segment.param.grad = None


def _dynamic_scale(initial: float, arguments: Mapping[str, Any]) -> settings.LossScale:
    if unknown := arguments.keys() - _SCALE_FIELDS.keys():
        raise ValueError(f"dynamic_loss_args has {sorted(unknown)}. Choose from {', '.join(_SCALE_FIELDS)}.")
    fields = {"initial": initial, "hysteresis": 1} | {_SCALE_FIELDS[key]: value for key, value in arguments.items()}
    return settings.LossScale(**fields)  # type: ignore[arg-type]
