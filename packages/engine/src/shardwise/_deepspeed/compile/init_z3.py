"""DeepCompile for a script that calls `torch.compile` itself."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from shardwise._core import trainers
from shardwise._core.compile.regions import is_opaque, leave_to_caller
from shardwise._deepspeed.config.models import Compile
from shardwise._deepspeed.translate import to_compile


def init_z3(
    engine: Any,
    backend: str | Callable[..., Any],
    compile_config: Any,
    compile_kwargs: Mapping[str, Any] | None,
    schedule: Iterable[Any] | None = None,
) -> Callable[..., Any]:
    """Prepare a stage 3 engine as `engine.compile` does, but leave it to the caller to compile the model.

    Every rank must call it.

    Args:
        engine: It must not be compiled yet.
        backend: What compiles the pieces of each graph.
        compile_config: The keys of the config's `compile` section, as attributes or as a dict. They replace the
            engine's own. None keeps those.
        compile_kwargs: Inductor's `mode` and `options` are taken from here. Give the others to `torch.compile`.
        schedule: As for `engine.compile`.

    Returns:
        The backend for `engine.module.compile(backend=...)` or `torch.compile(engine.module, backend=...)`.

    Raises:
        ValueError: The engine is compiled or not at stage 3, or the arguments ask for what cannot go together.
        PlanError: The schedule cannot run.
    """
    given = _keys(compile_config)
    if given.get("offload_opt_states") and engine.zero_use_cpu_optimizer():
        raise ValueError("offload_opt_states and zero_optimization.offload_optimizer move the same state. Keep one.")
    if given.get("offload_activation") and (given.get("offload_opt_states") or given.get("offload_parameters")):
        raise ValueError("As in DeepSpeed, init_z3 takes offload_activation alone. engine.compile() combines them.")
    if (stage := engine.zero_optimization_stage()) != 3:
        raise ValueError(f"init_z3 is for stage 3, and this engine is at stage {stage}. Call engine.compile().")
    if engine.is_compiled:
        raise ValueError("The engine is already compiled. Call either init_z3 or engine.compile(), and only once.")
    if (compile_kwargs or {}).get("fullgraph"):
        raise ValueError("With init_z3 the model's hooks break the graph. For fullgraph, call engine.compile().")
    trainer = trainers.trainer_of(engine)
    if any(map(is_opaque, trainer.module.parameters())):
        raise ValueError("init_z3 cannot schedule quantised weights. engine.compile() compiles the other layers.")
    if unknown := sorted(name for name in given if name not in Compile.model_fields and given[name]):
        trainer.warn(f"init_z3: {', '.join(unknown)} in compile_config has no effect.")
    before = trainer.settings
    wanted = before.compile
    if compile_config is not None:
        wanted = to_compile(Compile.model_validate(given), wanted.memory_budget)
    settings = dataclasses.replace(before, compile=dataclasses.replace(wanted, schedule_communication=True))
    trainer.settings = trainer.model.settings = settings
    try:
        engine.compile(backend, compile_kwargs, schedule)
    except BaseException:
        trainer.settings = trainer.model.settings = before
        raise
    assert trainer.compilation is not None
    scheduling = trainer.compilation.backend
    trainer.on_close(leave_to_caller(trainer.module, scheduling.runtime))
    return scheduling


def _keys(config: Any) -> dict[str, Any]:
    if config is None or isinstance(config, Mapping):
        return dict(config or {})
    known = {name: getattr(config, name) for name in Compile.model_fields if hasattr(config, name)}
    return {name: value for name, value in getattr(config, "__dict__", {}).items() if not name.startswith("_")} | known
