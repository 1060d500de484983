"""Make a model one stage of a pipeline, and see to the calls of it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise_comm import RankError
from shardwise_parallel._agreement import random_state, set_random_state
from shardwise_parallel._bridges import Gradients, attached, count_only_own_passes, own_backward, with_gradients
from shardwise_parallel._cuts import PartNotice
from shardwise_parallel._layout import Layout
from shardwise_parallel._messages import Message, broadcast, pack
from shardwise_parallel._plans import down_to, has_forward
from shardwise_parallel._stage import Stage
from shardwise_parallel._stage_calls import Handover, StageCalls
from shardwise_parallel._stage_plan import Placement
from shardwise_parallel._stand_ins import LayerStandIn, StandIn, empty_out
from shardwise_parallel._torch_private import keeps_graph


class PlannedStage(Stage):
    """A stage of a model that has been split by its `pp_plan`.

    A call of that model runs on each stage in turn, and all get its output. They must all make it, and all go backward
    from the same loss. Inside `receiving`, a call is only this stage's part, for `train` and `evaluate`.
    """

    def __init__(
        self, model: nn.Module, layout: Layout, placement: Placement, tied: dict[Tensor, tuple[int, ...]]
    ) -> None:
        super().__init__(model, layout.pipeline)
        self.tied = tied
        self._layout = layout
        self._inbox: list[Handover | None] = []
        self._number = 0  # Of the last call, by which the stages compare their order of backward passes.
        stages = placement.stages
        modules = {name: model.get_submodule(name) for name in stages}
        layers = [modules[name] for name in placement.layers]
        inward = down_to(model, placement.stack)
        called = list(filter(has_forward, inward))
        decoder = next((module for module in called[-1:] if getattr(module, "base_model", None) is module), None)
        self._calls = calls = StageCalls(self, placement, layers, has_decoder=decoder is not None)
        self._own = [modules[name] for name, stage in stages.items() if stage == self.axis.rank]

        answers = {name: functools.partial(calls.stand_in_before, name) for name in placement.before}
        answers |= {name: functools.partial(calls.stand_in_layer, index) for index, name in enumerate(placement.layers)}
        answers |= {name: functools.partial(calls.stand_in_after, name) for name in placement.after}
        absent = {name: stage for name, stage in stages.items() if stage != self.axis.rank}
        first, stop = placement.bounds[self.axis.rank : self.axis.rank + 2]
        for name in absent:
            kind = LayerStandIn if name in placement.layers else StandIn
            model.set_submodule(name, kind(modules[name], answers[name], tied))
        for name, stage in absent.items():
            empty_out(modules[name], name, stage, model)

        for name in placement.before if self.is_first else ():
            modules[name].register_forward_hook(functools.partial(calls.note_before, name))
        for index in range(first, stop):
            layers[index].register_forward_pre_hook(functools.partial(calls.before_own, index), with_kwargs=True)
        for module in called:
            module.forward = _Entrance(self._enter, module.forward, calls if module is decoder else None)
        notice = PartNotice()
        for module in inward:
            module.register_state_dict_pre_hook(notice)

    @property
    def layout(self) -> Layout:
        return self._layout

    @contextlib.contextmanager
    def receiving(self, received: Handover | None) -> Iterator[None]:
        """The call inside goes on from what the stage before has returned. Before the last, it returns the like."""
        self._inbox = [received]
        try:
            yield
        finally:
            self._inbox = []

    def train(self, count: int, forward: Callable[[Any], Any], backward: Callable[[Tensor], object]) -> int:
        def checked(received: Handover | None) -> Any:
            output = forward(received)
            self._calls.check_loss(output)
            return output

        return super().train(count, checked, backward)

    def unplaced(self, params: Iterable[Tensor]) -> list[Tensor]:
        """Those that no stage has for itself, and that are not known to be tied either."""
        known = {param for module in self._own for param in module.parameters()} | self.tied.keys()
        return [param for param in params if param not in known]

    def _enter(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._calls.current is not None:
            return forward(*args, **kwargs)
        if self._inbox:
            return self._calls.run(self._inbox.pop(), forward, args, kwargs)[0]
        return self._call_in_turn(forward, args, kwargs)

    def _call_in_turn(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """All stages end with the last one's random state, so that they sample alike from the output."""
        axis = self.axis
        self.meet("a call of a model that is split into stages", torch.is_grad_enabled())
        self._number = number = self._number + 1
        count_only_own_passes(param for param, stages in self.tied.items() if stages[-1] != axis.rank)
        for_previous: list[Tensor | None] = []
        received = None
        if (message := self._with_previous(receives=True)) is not None:
            received = message.outline.filled(attached(message, for_previous.extend))
        output, call = self._calls.run(received, forward, args, kwargs)
        self._calls.check_loss(output)
        own = pack((output, random_state()), own=call.cache) if self.is_last else pack(output)
        self._with_next(own)
        result = broadcast(axis, axis.size - 1, own if self.is_last else None)
        outputs = with_gradients(own.tensors)

        def back(gradients: Gradients) -> None:
            """A pass of its own, which tells this stage's gradients from those of the loss that all compute."""
            if (theirs := self._with_next(receives=True)) is not None:
                gradients = _of_call(number, theirs)
            pairs = [(x, g) for x, g in zip(outputs, gradients, strict=bool(gradients)) if g is not None]
            with own_backward():
                torch.autograd.backward([x for x, _ in pairs], [g for _, g in pairs], retain_graph=keeps_graph())
            self._with_previous(pack((number, for_previous)))
            for_previous.clear()
            if not keeps_graph():
                outputs.clear()

        output, state = result.outline.filled(attached(result, back), own=call.cache)
        set_random_state(state)
        return output


class _Entrance:
    """The forward of a module around the layers. Whichever of them a script calls begins the stage's part."""

    def __init__(self, enter: Callable[..., Any], forward: Callable[..., Any], of_decoder: StageCalls | None) -> None:
        functools.update_wrapper(self, forward, updated=())
        self._enter = enter
        self._forward = forward if of_decoder is None else functools.partial(of_decoder.run_decoder, forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._enter(self._forward, args, kwargs)


def _of_call(number: int, message: Message) -> Gradients:
    theirs, gradients = message.value()
    if theirs != number:
        raise RankError("The stages of a pipeline went backward through different calls. Give all of them one loss.")
    return list(gradients)
