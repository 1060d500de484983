"""The engine's calls for compiling."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast

import torch

from shardwise._core.compile.compilation import Compilation
from shardwise._core.compile.schedules import BUILT_IN, choose_schedule
from shardwise_compile_passes import Plan
from shardwise_zero_partition import GraphAccess

if TYPE_CHECKING:
    from shardwise._deepspeed.engine import DeepSpeedEngine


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
        torch.compile(backend=backend, **options)(_nothing)  # It refuses an unknown backend, mode or option now.
        GraphAccess.prepare_tracing()
        if self.is_deepcompile_enabled():
            chosen = choose_schedule(engine._config, schedule, self._named_passes)
            self._compilation = Compilation(engine, chosen, backend, options)
        elif schedule is not None:
            raise ValueError('A schedule needs "compile": {"deepcompile": true} in the config.')
        else:
            engine.module.compile(backend=backend, **options)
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
        return dict(BUILT_IN)


def _nothing() -> None:
    return None
