"""Follow a schedule: profile the step before each of its entries, and plan where all ranks meet, at the update."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from shardwise._core.compile import _torch_private
from shardwise._core.compile.regions import compile_regions
from shardwise._core.compile.runtime import ShardedRuntime
from shardwise._core.compile.schedules import Schedule
from shardwise._core.logging import logger
from shardwise._core.optimizer import _weakly
from shardwise._deepspeed.config.models import Offload
from shardwise_comm import Group, Phase, Work
from shardwise_compile_passes import Backend, MemoryProbe, Pass, Plan, Profiler, merge_profiles
from shardwise_offload import host_memory

if TYPE_CHECKING:
    from shardwise._deepspeed.engine import DeepSpeedEngine

_FIRST_PLAN = 2  # Step 0 compiles and has no optimizer state yet, so step 1 is the first that is worth measuring.
_SHARE = 0.9  # Of the device's memory. The rest is for fragmentation and for longer inputs.
_LOG_FOLDER = "compile_log"


class Compilation:
    def __init__(
        self, engine: DeepSpeedEngine, schedule: Schedule, backend: str | Callable[..., Any], options: Mapping[str, Any]
    ) -> None:
        config, self._model = engine._config, engine._model
        self._group, self._budget = self._model.group, config.shardwise.compile_memory_budget
        self._group.agree(
            "compile schedules", [f"{step} {[each.name for each in chosen]}" for step, chosen in schedule]
        )
        self._runtime = runtime = ShardedRuntime(self._model, config)
        runtime.access.configure(
            reductions_in_flight=1 + config.compile.double_buffer, symmetric_memory=_symmetric_memory(engine)
        )
        rest = dict(options)
        self.backend = Backend(
            runtime,
            schedule[0][1],
            backend,
            options=_inductor_options(engine, backend, rest.pop("mode", None), rest.pop("options", None)),
            marker=runtime.access.marker,
            log_folder=os.path.join(_LOG_FOLDER, f"rank{engine.global_rank}") if config.compile.debug_log else None,
        )
        self._steps, self._passes, self._states = 0, schedule[0][1], runtime.states.sizes()
        self._entries = dict(schedule)
        early = self._entries[max(step for step in self._entries if step <= _FIRST_PLAN)]
        if not all(each.local for each in early):
            self._entries[_FIRST_PLAN] = early
        _warn_of_idle_passes(engine, schedule)
        regions = compile_regions(engine.module, runtime.access, backend=self.backend, **rest)
        runtime.access.passes.listen(self)
        if engine.optimizer is not None:
            engine.optimizer.register_step_pre_hook(_weakly(self._before_step))
            engine.optimizer.register_step_post_hook(_weakly(self._after_step))
        self.close = weakref.finalize(engine, _close, regions, self.backend, runtime)
        self.close.atexit = False

    def pass_begins(self, phase: Phase) -> None:
        return None

    def pass_ends(self, phase: Phase) -> None:
        return None

    def pass_is_over(self, phase: Phase) -> None:
        """Outside a pass anyone may read the state, so no copy stays in flight."""
        self._runtime.states.settle()
        if phase == Phase.BACKWARD:
            self.backend.end_micro_batch()
            self._runtime.activations.forget()

    def _before_step(self, *_: Any) -> None:
        self._runtime.activations.forget()
        self._runtime.states.reload()
        self._runtime.states.settle()

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if optimizer.overflow and not self._steps:
            return  # fp16 often skips its first steps. A profile without the optimizer's state would promise its room.
        self._steps += 1
        profiler, self.backend.profiler = self.backend.profiler, None
        if (passes := self._entries.get(self._steps)) is not None:
            start = time.perf_counter()
            self._group.sequencer.meet("the planning of compiled graphs", self._steps)
            plan = None if profiler is None else self._plan(passes, profiler)
            gathers = [op.items for op in plan.ops if op.kind == "gather"] if plan else []
            self._runtime.access.start_plan(names for names in gathers if len(names) > 1)
            self._passes = passes
            self.backend.adopt(passes, plan)
            self.backend.times.append((f"the plan of step {self._steps}", time.perf_counter() - start))
        elif self.backend.plan is None and (states := self._runtime.states.sizes()) != self._states:
            self._states = states  # An optimizer makes its state in its first update.
            self.backend.adopt(self._passes, None)
        following = self._entries.get(self._steps + 1, ())
        if not all(each.local for each in following):
            self.backend.profiler = Profiler(MemoryProbe(self._group.device))

    def _plan(self, passes: list[Pass], profiler: Profiler) -> Plan:
        group, probe = self._group, MemoryProbe(self._group.device)
        measured = profiler.result(self._runtime.facts())
        if group.device.type == "cpu":
            room = host_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", group.world))
        else:
            room = probe.available()
        budget = self._budget or int(_SHARE * (probe.current() + room))
        gathers, reductions = _collective_costs(group, probe, max(unit.numel for unit in self._model.units))
        mine = measured.replace(budget=budget, gather_costs=gathers, reduce_costs=reductions)
        plan = self.backend.make_plan(passes, merge_profiles(group._exchange(mine)), f"step-{self._steps}")
        group.agree("compile plans", plan.lines())
        if group.ranks[group.rank] == 0:
            _report(plan, self._steps)
        return plan


def _collective_costs(group: Group, probe: MemoryProbe, largest: int) -> list[tuple[tuple[int, float], ...]]:
    """The time of a gather and of a reduction by size, on buffers no larger than a step's own."""
    transport, sumsq = group.transport, torch.zeros(1, dtype=torch.float64, device=group.device)
    top = max(min(-transport.vote([-largest])[0] // 2, 1 << 23) // transport.world, 16)
    starts: list[Callable[[torch.Tensor, torch.Tensor], Work]] = [
        transport.gather,
        lambda whole, own: transport.reduce(own, whole, accumulate=False, sumsq=sumsq),
    ]
    tables: list[list[tuple[int, float]]] = [[], []]
    for size in sorted({max(top >> shift, 16) for shift in (0, 3, 6, 9, 30)}):
        whole, own = (group.pool.take(n, torch.float32).zero_() for n in (size * transport.world, size))
        for start, table in zip(starts, tables, strict=True):
            times = []
            for _ in range(3):
                began = probe.clock()
                start(whole, own).wait()
                times.append(probe.clock() - began)
            table.append((whole.nbytes, max([min(times), *(seconds for _, seconds in table)])))
    return [tuple(table) for table in tables]


def _report(plan: Plan, step: int) -> None:
    peak, budget = plan.peak() / 2**20, (plan.budget or 0) / 2**20
    logger.info(
        "From step %d, %d of %d blocks of weights and %d of %d of gradients stay whole: %.0f of %.0f MiB.",
        *(step, len(plan.kept_weights), len(plan.weights), len(plan.kept_gradients), len(plan.gradients), peak, budget),
    )
    read = {name for op in plan.ops if op.kind == "compute" for name in op.items}
    if unplanned := [name for name in plan.weights if name not in read]:
        logger.warning(
            "No compiled graph read %s or %d other blocks in the measured step, so the passes cannot schedule them. "
            "If they are in use, TORCH_LOGS=graph_breaks shows why they run eagerly.",
            *(unplanned[0], len(unplanned) - 1),
        )
    if peak > budget:
        logger.warning(
            "The compiled step needs %.0f MiB, which is over its budget of %.0f MiB. Raise "
            "shardwise.compile_memory_budget, offload more, or use a smaller micro-batch.",
            *(peak, budget),
        )


def _symmetric_memory(engine: DeepSpeedEngine) -> bool:
    if not engine._config.compile.symmetric_memory:
        return False
    one_host = int(os.environ.get("LOCAL_WORLD_SIZE", engine.world_size)) == engine.world_size
    usable = one_host and engine._model.group.transport.name == "nccl" and engine._model.options.stage == 3
    if not usable:
        engine._warn_once("compile.symmetric_memory has no effect: it needs stage 3 on the CUDA devices of one host.")
    return usable


def _inductor_options(engine: DeepSpeedEngine, backend: object, mode: str | None, options: Any) -> dict[str, Any]:
    if backend != "inductor":
        if mode not in (None, "default") or options:
            engine._warn_once("The mode and options in compile_kwargs have no effect: they are Inductor's.")
        return {}
    chosen = _torch_private.inductor_options(mode, options)
    if chosen.get("triton.cudagraphs"):
        engine._warn_once("CUDA graphs are not used with DeepCompile, since gathered weights change their addresses.")
    if not chosen.get("fallback_random", True):
        engine._warn_once("fallback_random stays on with DeepCompile: torch's own kernels draw the random numbers.")
    return chosen


def _warn_of_idle_passes(engine: DeepSpeedEngine, schedule: Schedule) -> None:
    names = {each.name for _, chosen in schedule for each in chosen}
    offloading = sorted(name for name in names if name.startswith("offload_"))
    if offloading and engine._model.stores.open(Offload(device="cpu")) is None:
        engine._warn_once(f"{', '.join(offloading)}: nothing moves, since the device is the host.")
    wanted = engine._config.compile
    if engine._config.shardwise.compile_memory_budget and all(each.local for _, chosen in schedule for each in chosen):
        engine._warn_once("shardwise.compile_memory_budget has no effect, because no scheduled pass plans memory.")
    for key, word in (("offload_opt_states", "states"), ("offload_activation", "activations")):
        if getattr(wanted, key) and not any(word in name for name in offloading):
            engine._warn_once(f"compile.{key} has no effect, because the schedule has no pass for it.")


def _close(regions: list[nn.Module], backend: Backend, runtime: ShardedRuntime) -> None:
    """The model runs eagerly again."""
    for module in regions if runtime.access.is_current else ():  # Otherwise a newer engine has them.
        _torch_private.route_calls(module, None)
    backend.close()
    runtime.access.close()
