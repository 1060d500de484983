"""Which class the engine's optimizer has."""

from __future__ import annotations

import torch

from shardwise._core.trainer import Trainer
from shardwise._deepspeed.bf16_optimizer import BF16_Optimizer
from shardwise._deepspeed.config import Config
from shardwise._deepspeed.fp16_optimizer import FP16_Optimizer
from shardwise._deepspeed.optimizer import ShardedOptimizer
from shardwise_precision import FusedAdam


def wrap_optimizer(trainer: Trainer, config: Config, **arguments: object) -> ShardedOptimizer:
    """A `BF16_Optimizer` or an `FP16_Optimizer` where DeepSpeed's is one. Those keep `arguments` as attributes."""
    zero = config.zero_optimization
    kind: type[ShardedOptimizer] = ShardedOptimizer
    if config.has_bf16_optimizer:
        kind = BF16_Optimizer
    elif zero.stage == 0 and config.dtype in (torch.float16, torch.bfloat16):
        kind = FP16_Optimizer if isinstance(trainer.require_updater().optimizer, FusedAdam) else kind
    wrapper = object.__new__(kind)
    if kind is not ShardedOptimizer:
        vars(wrapper).update(arguments)
    ShardedOptimizer.__init__(wrapper, trainer, config)  # Theirs are for one that is built alone.
    return wrapper
