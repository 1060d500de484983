"""The engine's calls for compiling."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast

import shardwise_compile_passes as passes
from shardwise._core.compile.compilation import Compilation
from shardwise._core.compile.start import compile_model
from shardwise._core.compile.terms import Terms
from shardwise_compile_passes import Plan

if TYPE_CHECKING:
    from shardwise._deepspeed.engine import DeepSpeedEngine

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
_TERMS = Terms(
    scheduling="DeepCompile",
    turn_on_scheduling='"compile": {"deepcompile": true} in the config',
    turn_on_offloaded_parameters='"offload_parameters": true in the config\'s "compile"',
    compile_options="compile_kwargs",
    gather_pass="zero3_compile",
    memory_budget="shardwise.compile_memory_budget",
    symmetric_memory="compile.symmetric_memory",
    offload_optimizer="compile.offload_opt_states",
    offload_activations="compile.offload_activation",
)


class CompileCalls:
    _compilation: Compilation | None = None
    is_compiled = False

    def compile(
        self,
        backend: str | Callable[..., Any] | None = "inductor",
        compile_kwargs: Mapping[str, Any] | None = None,
        schedule: Iterable[Any] | None = None,
        compiled_autograd_enabled: bool = False,
    ) -> None:
        """Compile the model at its next call. Every rank must call this, and a second call changes nothing.

        With `compile.deepcompile` in the config, `schedule` lists (step, passes), counting steps from here.
        """
        engine = cast("DeepSpeedEngine", self)
        if self.is_compiled:
            engine._warn_once("compile() was called again, which has no effect: the engine is already compiled.")
            return
        options = {name: value for name, value in (compile_kwargs or {}).items() if value is not None}
        given = options.pop("backend", None)
        backend = backend or given or "inductor"
        if given not in (None, backend):
            engine._warn_once("The backend in compile_kwargs is not used. Pass it as compile(backend=).")
        if compiled_autograd_enabled:
            engine._warn_once("compiled_autograd_enabled has no effect: each compiled graph has a compiled backward.")
        self._compilation = compile_model(
            engine.module,
            engine._model,
            warn=engine._warn_once,
            backend=backend,
            options=options,
            schedule=schedule,
            named_passes=self._named_passes,
            terms=_TERMS,
        )
        if self._compilation is not None:
            _attach(self._compilation, engine)
        self.is_compiled = True

    def is_deepcompile_enabled(self) -> bool:
        return cast("DeepSpeedEngine", self)._config.compile.deepcompile

    def is_deepcompile_active(self) -> bool:
        return self._compilation is not None

    def register_compile_pass(self, pass_name: str, pass_fn: Callable[[Plan], Plan]) -> None:
        """Let this engine's schedule give a pass by name."""
        if not isinstance(pass_name, str) or not callable(pass_fn):
            raise TypeError("register_compile_pass takes a name, and a function from a plan to a plan.")
        self._named_passes[pass_name] = pass_fn

    def get_compile_time(self) -> list[tuple[str, float]]:
        """(what, seconds) for the kernels of each piece of a graph, and for each plan."""
        return list(self._compilation.backend.times) if self._compilation else []

    def get_compile_plan(self) -> Plan | None:
        """The plan in force, once a step has been profiled for it."""
        return self._compilation.backend.plan if self._compilation else None

    @functools.cached_property
    def _named_passes(self) -> dict[str, Callable[[Plan], Plan]]:
        return dict(_BUILT_IN)


def _attach(compilation: Compilation, engine: DeepSpeedEngine) -> None:
    """The optimizer tells the compilation of each step, for as long as the engine keeps that."""
    weakref.finalize(engine, compilation.close).atexit = False
    reference = weakref.ref(compilation)

    def before_step(*_: Any) -> None:
        if (live := reference()) is not None:
            live.before_step()

    def after_step(optimizer: Any, *_: Any) -> None:
        if (live := reference()) is not None:
            live.after_step(skipped=optimizer.overflow)

    if engine.optimizer is not None:
        engine.optimizer.register_step_pre_hook(before_step)
        engine.optimizer.register_step_post_hook(after_step)
