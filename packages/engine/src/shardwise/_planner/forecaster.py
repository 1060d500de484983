"""Simulate the calls of a model that is being trained, as it is now."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import nn

from shardwise._core.savings.choice import Savings, Sites
from shardwise._core.savings.wrappers import recomputes_itself
from shardwise._core.savings.writes import noticing_writes
from shardwise._core.settings import Settings
from shardwise._planner.errors import PlanError
from shardwise._planner.forecast import Forecast
from shardwise._planner.ladder import Footprint
from shardwise._planner.saving import Saving
from shardwise._planner.simulation import Simulator
from shardwise._planner.tracer import Tracer
from shardwise._planner.workload import Call, Workload


class _State(NamedTuple):
    """What scripts change as they go."""

    frozen: frozenset[str]
    recomputing: frozenset[str]
    sites: Sites
    autocast: torch.dtype | None


class Forecaster:
    """`workload` has a copy of `module` that was made before it was split and sharded."""

    def __init__(
        self,
        workload: Workload,
        module: nn.Module,
        settings: Settings,
        world_size: int,
        *,
        on_host: bool,
        ranks_per_host: int,
        warn: Callable[[str], None],
    ) -> None:
        self._warn = warn
        self._workload = workload
        self._settings = settings
        self._world_size = world_size
        self._on_host = on_host
        self._ranks_per_host = ranks_per_host
        self._params = dict(module.named_parameters())
        self._switches = {
            name: each for name, each in module.named_modules() if hasattr(each, "gradient_checkpointing")
        }
        self._tracer = Tracer()
        self._forecasts: dict[Hashable, Forecast] = {}
        self._failures: dict[Hashable, str] = {}

    def forecast(self, kind: Hashable, sites: Sites, device: torch.device) -> Forecast:
        """For calls of this kind. Its estimates raise PlanError if the model cannot be simulated."""
        ambient = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        state = _State(
            frozenset(name for name, param in self._params.items() if not param.requires_grad),
            frozenset(name for name, module in self._switches.items() if recomputes_itself(module)),
            sites,
            self._settings.precision.autocast or ambient,
        )
        if (kind, state) not in self._forecasts:
            self._forecasts[kind, state] = Forecast(functools.partial(self._simulate, kind, state))
        return self._forecasts[kind, state]

    def _simulate(self, kind: Hashable, state: _State, call: Call, savings: Savings) -> list[Footprint]:
        if (kind, state) not in self._failures:
            try:
                # The thread has none of the caller's modes, hooks and autocast.
                with ThreadPoolExecutor(1) as thread:
                    return thread.submit(self._run, state, call, savings).result()
            except PlanError as error:
                self._failures[kind, state] = str(error)
        raise PlanError(self._failures[kind, state])

    def _warn_of_write(self, name: str) -> None:
        self._warn(
            f"the model changes {name} in its forward, and so did the simulation of it. If that matters, keep the "
            'value in an attribute of the model, or use "min", which simulates nothing.'
        )

    def _run(self, state: _State, call: Call, savings: Savings) -> list[Footprint]:
        model = self._workload.model
        for name, param in model.named_parameters():
            if name in self._params and param.is_floating_point():
                param.requires_grad_(name not in state.frozen)
        for name, module in model.named_modules():
            if name in self._switches and hasattr(module, "_gradient_checkpointing_func"):
                vars(module)["gradient_checkpointing"] = name in state.recomputing
        workload = dataclasses.replace(self._workload, inputs=call, saving=Saving(state.sites, savings))
        precision = dataclasses.replace(self._settings.precision, autocast=state.autocast)
        simulator = Simulator(
            workload, self._world_size, self._on_host, tracer=self._tracer, ranks_per_host=self._ranks_per_host
        )
        with noticing_writes(model, self._warn_of_write):
            usages = simulator.run(dataclasses.replace(self._settings, precision=precision), recompute=False)
        return [usage.footprint for usage in usages if usage.footprint is not None]
