"""One stage's part of a call of an unchanged model.

Every stage runs the model's own forward on the same inputs, and so builds its own masks and positions. Stand-ins answer
for what it lacks. The one before its first layer gives what that layer's stage has sent, and the others give blanks.
A blank marks its results and refuses a gradient, so code that needs more than the last layer's output is noticed.

Stand-ins also leave torch's generators as their modules did. So all stages draw the numbers that one process would.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shardwise_parallel import _caches
from shardwise_parallel._agreement import describe_inputs, random_state, require_same_inputs, set_random_state
from shardwise_parallel._blanks import Blank, blanks
from shardwise_parallel._bridges import Gradients
from shardwise_parallel._kept_losses import require_no_kept_loss, warn_of_direct_reads
from shardwise_parallel._messages import Outline, pack
from shardwise_parallel._stage import Stage
from shardwise_parallel._stage_plan import WITHOUT, Placement, refuse
from shardwise_parallel._torch_private import number_of_node, tensors_in

Handover = dict[str, Any]  # What a stage sends to the next.
_EVERYWHERE = "Leave that module out of the pp_plan, so that every stage runs it, or train without a pipeline."
_FROM_BLANK = "is computed from the output of a module in an earlier stage, which is not the layer just before"


class _Done(Exception):
    """Ends the model's forward where this stage has nothing more to do."""


@dataclass
class Call:
    received: Handover | None
    has_gradients: bool = field(default_factory=torch.is_grad_enabled)
    position: int = -1  # The last layer that was seen to begin.
    has_taken: bool = False  # Whether the received output has gone into the model.
    sent: Handover = field(default_factory=dict)
    # For each call of a module before the layers: its name, its output and the random state after it.
    before: list[tuple[str, Outline, Any]] = field(default_factory=list)
    containers: dict[str, Any] = field(default_factory=dict)  # Empty ones that the layers got, to tell each other.
    blank: Any = None  # What the stand-ins of layers give.
    given: Any = None  # In a call that is searched for kept losses, the first layer's arguments. One may have it.
    cache: Any = None


class StageCalls:
    """Its methods are the hooks of this stage's modules, and the forwards of the stand-ins."""

    def __init__(self, stage: Stage, placement: Placement, layers: list[nn.Module], *, has_decoder: bool) -> None:
        self.current: Call | None = None
        self._stage = stage
        self._names = placement.layers
        self._first, stop = placement.bounds[stage.axis.rank : stage.axis.rank + 2]
        self._last = stop - 1
        self._last_layer = layers[self._last]
        self._layers = dict(zip(self._names[self._first : stop], layers[self._first : stop], strict=True))
        self._unchecked = {False, True}  # Values of `training`: a loss may need either.
        self._ends: set[Any] | None = None  # From a call that is checked on the last stage, until its loss is.
        # Transformers' decoder adds what it has recorded, such as the routers' logits, to its output as it ends.
        self._runs_to_end = has_decoder

    def run(self, received: Handover | None, forward: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Call]:
        """The model's output on the last stage, and elsewhere what the next is to receive."""
        axis = self._stage.axis
        inputs = describe_inputs(args, kwargs)
        call = Call(received)
        if received is not None:
            require_same_inputs("pipeline", (axis.ranks[0], axis.ranks[axis.rank]), received["inputs"], inputs)
            call.before = list(received["before"])
            set_random_state(received["random at start"])
        call.sent = {"inputs": inputs, "random at start": random_state()}
        self.current = call
        output = None
        first_node = number_of_node()
        try:
            with contextlib.ExitStack() as stack, contextlib.suppress(_Done):
                if not self._stage.is_last:  # After every hook that the script has put on the layer.
                    stack.enter_context(self._last_layer.register_forward_hook(self._after_last))
                elif call.has_gradients and self._last_layer.training in self._unchecked:
                    self._ends = set()
                    stack.enter_context(self._last_layer.register_forward_hook(lambda *each: self._note_ends(each[2])))
                output = forward(*args, **kwargs)
        finally:
            self.current = None
        if received is not None and not call.has_taken:
            refuse(self._names[self._first - 1], "the model has not called it")
        if self._stage.is_last:
            if _has_blank(_first_of(output)):
                refuse("The model", f"its output {_FROM_BLANK}", _EVERYWHERE)
            self._note_ends(call.containers)
            return output, call
        if "output" not in call.sent:
            refuse(self._names[self._last], "the model has not called it")
        if call.given is not None:
            sent = pack(call.sent).tensors
            require_no_kept_loss(self._layers, sent, call.sent["output"], self._stage.tied, first_node)
            self._unchecked.remove(self._last_layer.training)
        call.sent["before"] = call.before if received is None else received["before"]
        return call.sent, call

    def check_loss(self, output: object) -> None:
        """On the last stage, with the output of a call or the loss that was made of it."""
        ends = self._ends
        self._ends = None
        if ends is not None and isinstance(loss := _first_of(output), Tensor):
            self._unchecked.discard(self._last_layer.training)
            warn_of_direct_reads(loss, self._layers, ends, self._stage.tied)

    def run_decoder(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Around Transformers' module that has the layers. What each records travels on with the activation."""
        call = self._require_call("The decoder")
        length = _caches.length_of(_caches.cache_in(kwargs))
        if isinstance(kwargs.get("output_hidden_states"), list | tuple):
            refuse("A choice of hidden states", "a stage counts only its own", "Pass output_hidden_states=True.")
        output = forward(*args, **kwargs)
        if not isinstance(output, MutableMapping):
            if isinstance(output, tuple) and not all(isinstance(each, Tensor | None) for each in output):
                refuse("The decoder's output", "it is a tuple with more than tensors", "Pass return_dict=True.")
            return output if self._stage.is_last else self._stop()
        call.cache = _caches.cache_in(output)
        if call.cache is not None:
            _caches.catch_up(call.cache, length, output["last_hidden_state"])
        records = dict(call.received["records"]) if call.received else {}
        for key, value in output.items():
            if isinstance(value, tuple):
                own = value[:-1] if key == "hidden_states" and not self._stage.is_last else value
                own = tuple(each for each in own if not isinstance(each, Blank))
                records[key] = records.get(key, ()) + own
        if not self._stage.is_last:
            call.sent["records"] = records
            self._stop()
        self._note_ends(records)
        for key, value in records.items():
            output[key] = value
        return output

    # The modules around the layers.

    def note_before(self, name: str, module: nn.Module, args: object, output: object) -> None:
        if self.current is not None:
            self.current.before.append((name, pack(output).outline, random_state()))

    def stand_in_before(self, name: str, args: object, kwargs: object) -> Any:
        call = self._require_call(name)
        if not call.before or call.before[0][0] != name or call.position >= 0:
            refuse(name, "the pp_plan has it before the layers, and the model calls it after them", _EVERYWHERE)
        _, outline, state = call.before.pop(0)
        set_random_state(state)
        return self._blank(call, outline, name, _EVERYWHERE)

    def stand_in_after(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self._require_call(name)
        if "output" not in call.sent:
            refuse(name, "the pp_plan has it after the layers, and the model calls it earlier", _EVERYWHERE)
        return next(iter((*args, *kwargs.values()))) if self._runs_to_end else self._stop()

    # The layers.

    def before_own(self, index: int, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (call := self.current) is None:  # It is being recomputed.
            return
        if index == self._first:
            self._begin_layer(call, index, args, kwargs)
            if call.has_gradients and self._last_layer.training in self._unchecked:
                call.given = args, kwargs
        if _has_blank((args, kwargs)):
            refuse(self._names[index], f"an argument of it {_FROM_BLANK}", _EVERYWHERE)

    def _after_last(self, layer: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        """The model goes on with a blank, so nothing can edit what is sent."""
        name = self._names[self._last]
        call = self._require_call(name)
        if call.has_gradients and not torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in args):
            refuse(name, "it runs without gradients, as in reentrant checkpointing", "Pass use_reentrant=False.")
        call.sent |= {"output": output, "random": random_state()}
        filled = {key: some for key, some in call.containers.items() if some}
        call.sent["containers"] = {key: dict(x) if isinstance(x, Mapping) else list(x) for key, x in filled.items()}
        call.blank = self._blank(call, pack(output).outline, name)
        return call.blank

    def stand_in_layer(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self._require_call(self._names[index])
        self._begin_layer(call, index, args, kwargs)
        if index > self._last:
            return call.blank if self._runs_to_end and "output" in call.sent else self._stop()
        assert call.received is not None
        output = call.received["output"]
        if index < self._first - 1:
            if call.blank is None:
                call.blank = self._blank(call, pack(output).outline, "an earlier layer than the one before")
            return call.blank
        for key, content in call.received["containers"].items():
            container = call.containers[key]
            fill = container.update if isinstance(container, MutableMapping) else container.extend
            fill(content)
        set_random_state(call.received["random"])
        call.has_taken = True
        return output

    def _begin_layer(self, call: Call, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if index <= call.position:
            refuse(self._names[index], "the model does not run its layers once each, in their order")
        if call.position < 0:
            given = {str(key): value for key, value in (*enumerate(args), *kwargs.items())}
            call.containers = {key: x for key, x in given.items() if isinstance(x, list | MutableMapping) and not x}
        call.position = index

    def _blank(self, call: Call, outline: Outline, name: str, cure: str = WITHOUT) -> Any:
        def refuse_gradients(gradients: Gradients) -> None:
            if any(gradient is not None for gradient in gradients):
                refuse("The model", f"a later stage computes with the output of {name}", cure)

        return outline.filled(blanks(outline, refuse_gradients))

    def _note_ends(self, value: object) -> None:
        if self._ends is not None:
            self._ends.update(tensor.grad_fn for tensor in tensors_in(value))

    def _require_call(self, name: str) -> Call:
        if self.current is None:
            raise RuntimeError(
                f"{name} is in another stage of the pipeline, and cannot be called by itself. Call the whole model on "
                "every stage. For activation checkpointing, wrap one layer at a time, with use_reentrant=False."
            )
        return self.current

    @staticmethod
    def _stop() -> NoReturn:
        raise _Done


def _has_blank(value: object) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_has_blank, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Blank)


def _first_of(output: object) -> object:
    """A model's loss or logits. Nothing need read the rest."""
    if isinstance(output, Mapping):
        return output.get("loss", next(iter(output.values()), None))
    return output[0] if isinstance(output, list | tuple) and output else getattr(output, "loss", output)
