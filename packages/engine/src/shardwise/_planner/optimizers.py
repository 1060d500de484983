"""Which optimizers the plan simulates, and which the engine cannot shard."""

from __future__ import annotations

from typing import Any

from torch import optim

from shardwise._deepspeed.config import Config
from shardwise._deepspeed.optimizers import is_fused
from shardwise_precision import FusedLamb

SIMULATED = ("Adam", "AdamW", "Lamb", "Lion", "Adagrad", "SGD")
ELEMENT_WISE = ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
WHOLE_BYTES = 16  # For each parameter that is stepped whole: its weight, its gradient and AdamW's state, in fp32.


def steps_whole_tensors(config: Config, own: Any = None) -> bool:
    """`own` is the optimizer given to `initialize`. What a factory will build is not known."""
    if config.zero_allow_untested_optimizer:
        return False
    if own is not None:
        known = type(own) in [getattr(optim, name) for name in ELEMENT_WISE]
        return isinstance(own, optim.Optimizer) and not known and not is_fused(own)
    if config.optimizer is None or config.optimizer.type in (*SIMULATED, "Muon"):
        return False
    return config.optimizer.type.removeprefix("torch.") not in ELEMENT_WISE


def steps_on_device(config: Config, own: Any = None) -> bool:
    """Whether offloaded state travels to the device for the step. What a factory will build is not known."""
    if isinstance(own, optim.Optimizer):
        if is_fused(own):
            return isinstance(own, FusedLamb)
        known = type(own) in [getattr(optim, name) for name in ELEMENT_WISE]
        settings = own.defaults
    elif own is None and config.optimizer is not None:
        name, settings = config.optimizer
        known = name == "Lion" or name.removeprefix("torch.") in ELEMENT_WISE
    else:
        return False
    return not known or bool(settings.get("fused") or settings.get("capturable"))
