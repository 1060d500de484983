"""Watch the optimizers that did not go through `shard`, and stop those that would train a sharded model wrongly."""

from __future__ import annotations

import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwise._core import _torch_private
from shardwise._core.trainer import Trainer, trained_parameters
from shardwise._native.optimizer import is_sharded, wraps_another
from shardwise_zero_partition import segment_of

_WATCHES: weakref.WeakSet[Watch] = weakref.WeakSet()


class _Finding(NamedTuple):
    params: list[tuple[int, bool, int]]  # The id of each, whether it is trained, and the id of its segment.
    sharded: str | None  # The name of one that the model's sharding holds.
    late: str | None  # The name of one that joined the model after `shard`.


class Watch:
    """Sees every optimizer step of the process, for as long as the sharded model lives and is not taken over."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._findings: weakref.WeakKeyDictionary[Optimizer, _Finding] = weakref.WeakKeyDictionary()
        _install()
        _WATCHES.add(self)

    def close(self) -> None:
        _WATCHES.discard(self)

    def check(self, optimizer: Optimizer) -> None:
        trainer = self._trainer
        kind = type(optimizer).__name__
        _, sharded, late = self._examine(optimizer)
        has_peers = trainer.mesh.data.world_size > 1
        if late and has_peers:
            raise RuntimeError(
                f"{kind} steps {late}, which joined the model after shard(), so its gradient is not averaged and the "
                "ranks would drift apart. Finish the model first, or shard it again with a new optimizer."
            )
        if not sharded:
            return
        if has_peers and _torch_private.in_backward():
            raise RuntimeError(
                f"{kind} steps {sharded} inside backward, where it has this rank's gradient alone. Step after "
                "backward. To save the memory of gradients, use stage 2 or 3."
            )
        scale = trainer.settings.precision.loss_scale
        if trainer.updater is not None and scale is not None and (scale.dynamic or scale.initial != 1):
            raise RuntimeError(
                f"{kind} steps {sharded}, but only the optimizer that shard() got skips a step in which the loss scale "
                "overflows. Give that one all parameters, or use bf16, or your own torch.autocast and GradScaler."
            )
        trainer.warn(
            f"{kind} steps parameters of a sharded model, and was not passed to shard(). It works, but slowly and with "
            "whole state on every rank. If you can, build one optimizer for all parameters, and pass it to shard()."
        )

    def _examine(self, optimizer: Optimizer) -> _Finding:
        params = trained_parameters(optimizer)
        key = [(id(param), param.requires_grad, id(segment_of(param))) for param in params]
        finding = self._findings.get(optimizer)
        if finding is None or finding.params != key:
            names = {id(param): name for name, param in self._trainer.module.named_parameters()}
            trained = [(param, segment_of(param)) for param in params if param.requires_grad]
            sharded = (each.name for _, each in trained if each and each.unit.owner is self._trainer.model)
            late = (names[id(param)] for param, each in trained if each is None and id(param) in names)
            finding = self._findings[optimizer] = _Finding(key, next(sharded, None), next(late, None))
        return finding


@functools.cache
def _install() -> None:
    """The hook stays: a model may be collected while torch walks its table of hooks, which must not change then."""
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    # A wrapper is judged by the step of the optimizer inside it.
    if _WATCHES and not is_sharded(optimizer) and not wraps_another(optimizer):
        for watch in list(_WATCHES):
            watch.check(optimizer)
