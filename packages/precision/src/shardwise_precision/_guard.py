"""Decides, from one number, whether a step is taken and by what factor its gradients are multiplied."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardwise_precision._scaler import LossScaler, NonFiniteGradients

# The same as in torch.nn.utils.clip_grad_norm_.
_CLIP_EPSILON = 1e-6


class Verdict(NamedTuple):
    """What to do with one step's gradients."""

    skip: bool
    norm: float
    """The unscaled norm before clipping; inf or NaN for a skip."""
    grad_scale: float
    """Unscales and clips in one multiplication; 0 for a skip."""
    message: str | None
    """For a skip, a line to log."""


class StepGuard:
    """Clips by global norm, skips steps whose gradients are not finite, and drives the loss scaler.

    Ranks that pass the same numbers reach the same verdicts. `max_norm=0` turns clipping off.

    Raises:
        ValueError: `max_norm` is negative or NaN, or `max_skips` is below 1.
    """

    def __init__(self, scaler: LossScaler, *, max_norm: float = 0.0, max_skips: int = 50) -> None:
        if not max_norm >= 0.0:
            raise ValueError(f"max_norm must be positive, or 0 for no clipping, not {max_norm}")
        if max_skips < 1:
            raise ValueError(f"max_skips must be at least 1, not {max_skips}")
        self.scaler = scaler
        self.max_norm = max_norm
        self.skipped_steps = 0
        self._max_skips = max_skips
        self._skips_in_a_row = 0

    def judge(self, sumsq: float) -> Verdict:
        """Judge a step by the global sum of squares of its still-scaled gradients, and update the scaler.

        Raises NonFiniteGradients on the `max_skips`-th skip in a row. Skips while a dynamic scale can still fall are
        its normal search, and do not count.
        """
        scale = self.scaler.scale
        if not math.isfinite(sumsq):
            return self._skip(float(sumsq), scale)
        norm = math.sqrt(sumsq) / scale
        clip = min(1.0, self.max_norm / (norm + _CLIP_EPSILON)) if self.max_norm > 0.0 else 1.0
        self._skips_in_a_row = 0
        self.scaler.update(False)
        return Verdict(False, norm, clip / scale, None)

    def _skip(self, sumsq: float, scale: float) -> Verdict:
        found = "NaN" if math.isnan(sumsq) else "inf"
        has_scale = self.scaler.dynamic or scale != 1.0
        self.skipped_steps += 1
        if not self.scaler.can_fall:
            self._skips_in_a_row += 1
        self.scaler.update(True)
        if self._skips_in_a_row >= self._max_skips:
            cure = f" The loss scale of {scale:g} may be too high: lower it, or use a dynamic one." if has_scale else ""
            raise NonFiniteGradients(
                f"{self._skips_in_a_row} steps in a row were skipped for non-finite gradients (last: {found}), so the "
                f"model is not training.{cure} Check the inputs and the loss for NaN, or lower the learning rate; "
                "torch.autograd.detect_anomaly() finds the operation at fault."
            )
        message = f"Skipped a step: the gradients hold {found}."
        if self.scaler.scale != scale:
            message += f" The loss scale falls from {scale:.12g} to {self.scaler.scale:.12g}."
        elif has_scale:
            message += f" The loss scale stays at {scale:.12g}."
        return Verdict(True, sumsq, 0.0, message)

    def state_dict(self) -> dict[str, Any]:
        """The counters and the scaler's state, as plain data."""
        return {
            "skipped_steps": self.skipped_steps,
            "skips_in_a_row": self._skips_in_a_row,
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.scaler.load_state_dict(state["scaler"])
        self.skipped_steps = int(state["skipped_steps"])
        self._skips_in_a_row = int(state["skips_in_a_row"])
