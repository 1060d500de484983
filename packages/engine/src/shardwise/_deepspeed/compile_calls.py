"""The engine's calls for compiling."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import shardwise_compile_passes as passes
from shardwise._core.trainer import Trainer
from shardwise._deepspeed.accumulation import Accumulation
from shardwise._deepspeed.compile.graph_passes import GraphPasses
from shardwise._deepspeed.compile.hooks import PreBackward
from shardwise_compile_passes import Plan

_BUILT_IN = {
    "zero1_compile": passes.reduce_gradients,
    "zero2_compile": passes.reduce_gradients,
    "zero3_compile": passes.gather_and_release,
    "prefetch": passes.prefetch,
    "selective_gather": passes.selective_gather,
    "keep_gradients": passes.keep_gradients,
    "free_activation": passes.free_activations,
    "offload_parameters": passes.offload_parameters,
    "offload_activation_floor": passes.offload_all_activations,
    "offload_activation": passes.offload_activations,
    "offload_adam_states_for_init": passes.offload_all_states,
    "offload_adam_states": passes.offload_states,
    "offload_adam_states_sync": passes.offload_states_sync,
}


class CompileCalls:
    _trainer: Trainer
    _accumulation: Accumulation
    _pre_backward: PreBackward | None = None
    is_compiled = False

    def compile(
        self,
        backend: str | Callable[..., Any] | None = "inductor",
        compile_kwargs: Mapping[str, Any] | None = None,
        schedule: Iterable[Any] | None = None,
        compiled_autograd_enabled: bool = False,
    ) -> None:
        """Compile the model at its next call. Every rank must call this, and a second call changes nothing.

        Args:
            backend: As for `torch.compile`.
            compile_kwargs: The other arguments of `torch.compile`.
            schedule: (step, passes), counting steps from here. It needs `compile.deepcompile` in the config.
            compiled_autograd_enabled: It has no effect.

        Raises:
            PlanError: The schedule cannot run.
            ValueError: There is a schedule, but the config has no `compile.deepcompile`.
        """
        trainer = self._trainer
        if self.is_compiled:
            trainer.warn("compile() was called again, which has no effect: the engine is already compiled.")
            return
        options = {name: value for name, value in (compile_kwargs or {}).items() if value is not None}
        given = options.pop("backend", None)
        backend = backend or given or "inductor"
        if given not in (None, backend):
            trainer.warn("The backend in compile_kwargs is not used. Pass it as compile(backend=).")
        if compiled_autograd_enabled:
            trainer.warn("compiled_autograd_enabled has no effect: each compiled graph has a compiled backward.")
        entries = None if schedule is None else self._passes.translate(schedule)
        trainer.compile(backend, options, schedule=entries, named_passes=self._passes.named)
        if trainer.compilation is not None:
            self._pre_backward = PreBackward(trainer, self._accumulation)
        self.is_compiled = True

    def is_deepcompile_enabled(self) -> bool:
        return self._trainer.settings.compile.schedule_communication

    def is_deepcompile_active(self) -> bool:
        return self._trainer.compilation is not None

    def register_compile_pass(self, pass_name: str, pass_fn: Callable[..., Any], contract: Any = None) -> None:
        """Let this engine's schedule give a pass by name.

        Args:
            pass_name: The name.
            pass_fn: A function from a plan to a plan, or a function of a graph module in DeepSpeed's form.
            contract: Its `requires`, `provides` and `conflicts_with` are checked against the schedule.

        Raises:
            TypeError: They are no name and no function.
            PlanError: The function needs DeepSpeed's own operators.
        """
        if not isinstance(pass_name, str) or not callable(pass_fn):
            raise TypeError("register_compile_pass takes a name, and a function of a plan or of a graph module.")
        self._passes.register(pass_name, pass_fn, contract)

    def get_compile_time(self) -> list[tuple[str, float]]:
        """(what, seconds) for the kernels of each piece of a graph, and for each plan."""
        compilation = self._trainer.compilation
        return list(compilation.backend.times) if compilation else []

    def get_compile_plan(self) -> Plan | None:
        """The plan in force, once a step has been profiled for it."""
        compilation = self._trainer.compilation
        return compilation.backend.plan if compilation else None

    @functools.cached_property
    def _passes(self) -> GraphPasses:
        return GraphPasses(_BUILT_IN)
