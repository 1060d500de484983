"""Functions that run before the backward pass of every engine in this process that runs under DeepCompile."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardwise._core._torch_private import map_tensors
from shardwise._core.compile._torch_private import backward_number
from shardwise._core.trainer import Trainer
from shardwise._deepspeed.accumulation import Accumulation

pre_backward_hooks: list[Callable[[bool], object]] = []


def add_pre_backward_hook(hook: Callable[[bool], object]) -> None:
    """Have `hook(is_gradient_accumulation_boundary)` called before each backward pass under DeepCompile.

    Raises:
        TypeError: It is no function.
    """
    if not callable(hook):
        raise TypeError(f"add_pre_backward_hook takes a function of one argument, and got {hook!r}.")
    pre_backward_hooks.append(hook)


class PreBackward:
    """Runs the hooks for one engine: in its `backward`, or when a script's own backward pass reaches its output."""

    def __init__(self, trainer: Trainer, accumulation: Accumulation) -> None:
        self._passes = trainer.model.passes
        self._accumulation = accumulation
        self._last_backward: int | None = None

    def run(self) -> None:
        for hook in pre_backward_hooks:
            hook(self._accumulation.is_boundary)

    def watch(self, output: Any) -> None:
        if pre_backward_hooks:
            map_tensors(self._watch_tensor, output)

    def _watch_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(self._run_once)
        return tensor

    def _run_once(self, _: object) -> None:
        if self._passes.driver is None and self._last_backward != backward_number():
            self._last_backward = backward_number()
            self.run()
