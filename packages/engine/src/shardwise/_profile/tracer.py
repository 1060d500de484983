"""Adds to the stream of events what a profile needs, and keeps all that comes. It never waits for the device."""

from __future__ import annotations

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._core._torch_private import in_backward
from shardwise._core.compile.regions import regions_of
from shardwise._core.hooks import Hook
from shardwise._core.telemetry.memory import memory_in_use
from shardwise._core.telemetry.memory_kinds import MemoryKinds, MemoryMeter
from shardwise._core.telemetry.work import Tally
from shardwise._core.trainer import Trainer
from shardwise._profile import _torch_private
from shardwise._profile.high_water import HighWater
from shardwise_comm import Event, Phase

# The kinds that exist only while a tracer does.
STEP_ENDS = "profiled_step_ends"
MODEL_CALL = "model_call"  # With or without gradients, and whichever face has the model.
BACKWARD_PASS = "backward_pass"  # Also one that the script has started itself.
MODEL_BACKWARD = "model_backward"  # From the gradient of the model's output on.
LAYER_FORWARD = "layer_forward"
LAYER_BACKWARD = "layer_backward"
STALL = "stall"  # The part of a host's wait in which its GPU had nothing left to do.

COLLECTIVES = ("all_gather", "reduce_scatter", "all_to_all", "all_reduce_mean", "all_reduce_sum", "vote", "exchange")
_OWN = (STEP_ENDS, MODEL_CALL, BACKWARD_PASS, MODEL_BACKWARD, LAYER_FORWARD, LAYER_BACKWARD, STALL)
_KEPT = (*_OWN, *COLLECTIVES, "forward", "backward", "step", "device_wait")
_LEAST_SPIKE = 0.02  # Of the training's memory.
_End = Callable[[], None]


def layers_of(trainer: Trainer) -> dict[str, nn.Module]:
    """What can be timed one by one. In the script's own graphs a mark would change what is compiled."""
    module = trainer.module
    if trainer.compilation is None and _torch_private.has_compiled_anything():
        return {}
    found = set(regions_of(module))
    if module in found and trainer.compilation is None:
        found = {region for child in module.children() for region in regions_of(child, is_layer=True)}
    return {name: each for name, each in module.named_modules() if name and each in found}


class StepEnd(NamedTuple):
    samples: int | None  # Of all ranks.
    work: Tally
    bytes_in_use: int


class Tracer:
    """It works from its creation until `close`, and reads memory until its first `end_step`.

    Args:
        trainer: Whose layers are timed. It is not kept.
        modules: All sharded models of the process, since a call of another one is no time of the loader's.

    Attributes:
        events: In the order in which they have ended.
        ends: One for each step.
        readings: The time, the place and the memory there.
        spikes: The same for what was higher between two readings, on a CPU.
        kept_bytes: For each layer, the most activations that one forward has added.
    """

    def __init__(self, trainer: Trainer, modules: Iterable[nn.Module]) -> None:
        self.events: list[Event] = []
        self.ends: list[StepEnd] = []
        self.readings: list[tuple[float, str, MemoryKinds]] = []
        self.spikes: list[tuple[float, str, MemoryKinds]] = []
        self.kept_bytes: Counter[str] = Counter()
        self.layers = tuple(layers := layers_of(trainer))
        self._stream = stream = trainer.mesh.data.events
        self._open: dict[str, _End] = {}  # By kind, what ends the event that is under way.
        self._backward_of: str | None = None
        self._is_closed = False
        self._meter: MemoryMeter | None = MemoryMeter(trainer.model, trainer.module)
        self._high_water: HighWater | None = None
        self._closing = closing = contextlib.ExitStack()

        for name, layer in layers.items():
            closing.callback(_torch_private.wrap_calls(layer, functools.partial(self._call_layer, name)))
            if trainer.model.stage is not None:  # A stage's last layer returns a blank in the place of what it sends.
                closing.enter_context(layer.register_forward_hook(Hook(functools.partial(self._watch_output, name))))
        _torch_private.leave_uncompiled(_call_model)
        around = functools.partial(_call_model, *map(torch.compiler.disable, (self._enter, self._leave)))
        for module in modules:
            if not isinstance(module, torch.jit.ScriptModule):
                closing.callback(_torch_private.wrap_calls(module, around))
        trainer.model.passes.listen(self)
        closing.callback(stream.subscribe(self.events.append, _KEPT))
        closing.callback(stream.subscribe(lambda _: self._read("before the optimizer"), ["step"], timed=False))
        if (device := trainer.mesh.device).type == "cuda":
            begin = functools.partial(self._begin_stall, torch.cuda.current_stream(device))
            closing.callback(stream.subscribe(begin, ["host_wait"], timed=False))
            closing.callback(stream.subscribe(lambda _: self._end(STALL), ["host_wait"]))
        else:
            closing.callback(stream.subscribe(self.events.append, ["host_wait"]))
        self._tally = trainer.work.tally()
        self.readings.append((time.perf_counter(), "start", self._meter.settle()))
        if device.type == "cpu":
            self._high_water = HighWater(trainer.model.group.pool.host_bytes)
        stream.begin(Event(STEP_ENDS)).end()

    def end_step(self, trainer: Trainer, samples: int | None) -> None:
        self._read("after the optimizer")
        self._stop_reading()
        self.ends.append(StepEnd(samples, self._tally, memory_in_use(trainer.mesh.device)))
        self._tally = trainer.work.tally()  # Reading the old one now would wait for the device.
        self.ends[-1].work.close()
        self._open.clear()  # After an error some may be left.
        self._backward_of = None
        self._stream.begin(Event(STEP_ENDS)).end()

    def close(self) -> None:
        self._is_closed = True
        self._stop_reading()
        self._tally.close()
        self._closing.close()

    def pass_begins(self, phase: Phase) -> None:
        if phase == Phase.BACKWARD:
            self._begin(BACKWARD_PASS)

    def pass_ends(self, phase: Phase) -> None:
        return None

    def pass_is_over(self, phase: Phase) -> None:
        if phase == Phase.BACKWARD:
            self._end(BACKWARD_PASS)
            self._read("after backward")

    def _enter(self) -> _End:
        return self._stream.begin(Event(MODEL_CALL)).end

    def _leave(self, end: _End, output: Any) -> None:
        end()
        self._read("after forward")
        # A pass that the script starts is noticed only at its first gradient, which in a compiled graph is its end.
        if not in_backward() and (node := _node_of(output)) is not None:
            node.register_prehook(self._notice_backward)

    def _notice_backward(self, _: Any) -> None:
        if not self._is_closed and MODEL_BACKWARD not in self._open:
            self._begin(MODEL_BACKWARD)
            _torch_private.after_backward(lambda: self._end(MODEL_BACKWARD))

    def _call_layer(self, name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return call(*args, **kwargs)
        if in_backward():  # It is recomputed.
            self._begin_backward(name)
            return call(*args, **kwargs)
        before = 0 if self._meter is None else self._meter.read().activations
        with self._stream.begin(Event(LAYER_FORWARD, name)):
            output = call(*args, **kwargs)
        if self._meter is not None:
            self._read(f"after forward of {name}")
            self.kept_bytes[name] = max(self.kept_bytes[name], self.readings[-1][2].activations - before)
        self._watch_output(name, output)
        return output

    def _watch_output(self, name: str, *values: Any) -> None:
        """It is the last of `values`, as in a forward hook."""
        if not in_backward() and (node := _node_of(values[-1])) is not None:
            node.register_prehook(lambda _: self._begin_backward(name))

    def _begin_backward(self, name: str) -> None:
        """A layer's backward lasts from the arrival of its output's gradient until the next layer's begins."""
        if self._backward_of == name or self._is_closed:
            return
        if self._backward_of is None:
            _torch_private.after_backward(self._end_backward)
        self._end(LAYER_BACKWARD)
        if self._meter is not None:
            self._read(f"before backward of {name}")
        self._backward_of = name
        self._begin(LAYER_BACKWARD, name)

    def _end_backward(self) -> None:
        self._backward_of = None
        self._end(LAYER_BACKWARD)

    def _begin_stall(self, compute: torch.cuda.Stream, wait: Event) -> None:
        """The first mark is passed when the device's queue is empty, and the second is made when the host goes on."""
        if torch.cuda.current_stream(compute.device) == compute:
            self._begin(STALL, wait.unit)

    def _begin(self, kind: str, unit: str = "") -> None:
        self._open[kind] = self._stream.begin(Event(kind, unit)).end

    def _end(self, kind: str) -> None:
        if (end := self._open.pop(kind, None)) is not None:
            end()

    def _read(self, place: str) -> None:
        if self._meter is None:
            return
        kinds = self._meter.read()
        if self._high_water is not None and (spike := self._high_water.take()) is not None:
            when, more = spike
            if more > _LEAST_SPIKE * (kinds.total - kinds.rest):
                self.spikes.append(
                    (when, f"highest until {place}", kinds._replace(activations=kinds.activations + more))
                )
        self.readings.append((time.perf_counter(), place, kinds))

    def _stop_reading(self) -> None:
        self._meter = None
        if self._high_water is not None:
            self._high_water.close()


def _call_model(
    enter: Callable[[], _End],
    leave: Callable[[_End, Any], None],
    call: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Inside a graph it does nothing, and so ends none, which under `fullgraph` would be an error."""
    if torch.compiler.is_compiling():
        return call(*args, **kwargs)
    end, output = enter(), None
    try:
        output = call(*args, **kwargs)
    finally:
        leave(end, output)
    return output


def _node_of(output: Any) -> Any:
    """Autograd's node of a layer's first result that has one. A subclass is not asked, as that may compute it."""
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else [output]
    return next((part.grad_fn for part in parts if type(part) is Tensor and part.grad_fn is not None), None)
