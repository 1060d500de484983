"""Pass the arguments of `optimizer.step(...)` on to a step that the user wrote, which runs in the middle of ours."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwise._core._torch_private import map_tensors
from shardwise._core.trainer import Trainer, trained_parameters

_CURE = (
    "A sharded model cannot run in the middle of a step. Run forward and backward first, and call step() without it."
)


class OwnStep:
    """One call. A closure runs now, and the step gets one in its place that gives the ranks' mean loss, once.

    Raises:
        TypeError: An argument cannot be passed on.
        RankError: The ranks have different arguments.
    """

    def __init__(self, trainer: Trainer, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._optimizer = trainer.require_updater().optimizer
        self._step = self._optimizer.step
        self._kind = type(self._optimizer).__name__
        self._args = args
        self._kwargs = kwargs
        self._before_closure = contextlib.ExitStack()
        self._has_replayed = False
        given = {**{f"argument {index + 1}": value for index, value in enumerate(args)}, **kwargs}
        self._closure: Callable[[], Any] | None = next(filter(callable, given.values()), None)
        others = {name: value for name, value in given.items() if value is not self._closure and value is not None}
        for name, value in others.items():
            if not (isinstance(value, str) or _is_number(value)):
                raise TypeError(
                    f"{name} of {self._kind}.step is a {type(value).__name__}. The step runs on this rank's part of "
                    "the model, so it can take only a closure, numbers and strings. Put gradients in p.grad."
                )
        with torch.enable_grad():
            self.result = self._loss = self._mean_loss = None if self._closure is None else self._closure()
        ranks = trainer.mesh.data
        if ranks.world_size > 1 and (others or self._closure is not None):
            lines = [f"{name}={float(each) if _is_number(each) else each}" for name, each in others.items()]
            trainer.model.join("the optimizer step")
            ranks.agree("arguments of the optimizer step", [*lines, f"a loss: {_is_number(self._loss)}"])
            if _is_number(self._loss):
                self._mean_loss = self._mean(self._loss, trainer)

    def __call__(self) -> None:
        def passed(value: Any) -> Any:
            return self._replay if callable(value) else value

        with self._before_closure:
            if self._closure is not None:
                self._before_closure.enter_context(_Untouched(trained_parameters(self._optimizer), self._kind))
            result = self._step(*map(passed, self._args), **{key: passed(each) for key, each in self._kwargs.items()})
        self.result = self._loss if result is self._mean_loss else result

    def _replay(self, *args: Any, **kwargs: Any) -> Any:
        if self._has_replayed or args or kwargs:
            raise RuntimeError(f"{self._kind}.step calls its closure more than once, or with arguments. {_CURE}")
        self._has_replayed = True
        self._before_closure.close()
        return self._mean_loss

    @staticmethod
    def _mean(loss: Any, trainer: Trainer) -> Any:
        ranks = trainer.mesh.data
        own = torch.as_tensor(loss, dtype=torch.float64, device=ranks.device).detach().reshape(())
        mean = ranks.transport.all_reduce_item(own) / ranks.world_size
        return torch.full_like(loss, mean) if isinstance(loss, Tensor) else mean


class _Untouched(TorchFunctionMode):
    """Running the closure ahead of the step is right only if the step leaves its parameters alone until it calls it."""

    def __init__(self, params: Sequence[Tensor], kind: str) -> None:
        super().__init__()
        self._ids = set(map(id, params))
        self._kind = kind

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, bool | torch.Size | torch.dtype | torch.device):  # Those tell nothing of the values.
            map_tensors(self._check, (args, kwargs))
        return result

    def _check(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._ids:
            raise RuntimeError(f"{self._kind}.step uses its parameters before it calls its closure. {_CURE}")
        return tensor


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
