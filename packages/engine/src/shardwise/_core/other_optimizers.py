"""Notice when an optimizer that the trainer does not drive steps parameters of its model."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwise._core.trainer import Trainer, trained_parameters
from shardwise_zero_partition import segment_of

_WATCHES: weakref.WeakSet[Watch] = weakref.WeakSet()


class Finding(NamedTuple):
    params: list[tuple[int, bool, int]]  # The id of each, whether it is trained, and the id of its segment.
    sharded: str | None  # The name of one that the model's sharding holds.
    late: str | None  # The name of one that joined the model after it was sharded, if there are other ranks.


class Watch:
    """Sees every optimizer step of the process, for as long as the trainer lives and this is not closed.

    Args:
        trainer: It is not kept alive.
        judge: Warns or raises, before the step of an optimizer that has parameters of the model.
        is_exempt: Whether an optimizer needs no look.
    """

    def __init__(
        self,
        trainer: Trainer,
        judge: Callable[[Trainer, Optimizer, Finding], None],
        is_exempt: Callable[[Optimizer], bool],
    ) -> None:
        self._trainer = weakref.ref(trainer)
        self._judge = judge
        self._is_exempt = is_exempt
        self._findings: weakref.WeakKeyDictionary[Optimizer, Finding] = weakref.WeakKeyDictionary()
        _install()
        _WATCHES.add(self)

    def close(self) -> None:
        _WATCHES.discard(self)

    def check(self, optimizer: Optimizer) -> None:
        trainer = self._trainer()
        if trainer is None or self._is_exempt(optimizer):
            return
        finding = self._examine(trainer, optimizer)
        if finding.sharded or finding.late:
            self._judge(trainer, optimizer, finding)

    def _examine(self, trainer: Trainer, optimizer: Optimizer) -> Finding:
        params = trained_parameters(optimizer)
        key = [(id(param), param.requires_grad, id(segment_of(param))) for param in params]
        finding = self._findings.get(optimizer)
        if finding is None or finding.params != key:
            names = {id(param): name for name, param in trainer.module.named_parameters()}
            trained = [(param, segment_of(param)) for param in params if param.requires_grad]
            sharded = (each.name for _, each in trained if each and each.unit.owner is trainer.model)
            late = (names[id(param)] for param, each in trained if each is None and id(param) in names)
            has_peers = trainer.mesh.data.world_size > 1
            finding = Finding(key, next(sharded, None), next(late, None) if has_peers else None)
            self._findings[optimizer] = finding
        return finding


def wraps_another(optimizer: Optimizer) -> bool:
    return any(isinstance(value, Optimizer) for value in vars(optimizer).values())


@functools.cache
def _install() -> None:
    """The hook stays: a model may be collected while torch walks its table of hooks, which must not change then."""
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    # A wrapper is judged by the step of the optimizer inside it.
    if _WATCHES and not wraps_another(optimizer):
        for watch in list(_WATCHES):
            watch.check(optimizer)
