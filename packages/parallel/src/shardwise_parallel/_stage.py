"""This rank's stage of a pipeline, and the order in which it works on the micro-batches of a batch."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise_comm import Group, connect
from shardwise_parallel._bridges import attached, bridge, own_backward, with_gradients
from shardwise_parallel._collectives import all_reduce, explained
from shardwise_parallel._layout import Axis, group_of, link
from shardwise_parallel._messages import Message, Outline, broadcast, pack, trade, trade_on_host

_ATTRIBUTE = "_shardwise_stage"
_END = Message(Outline(b"", []), [])  # In place of an activation, when the data has run out.


class _InFlight(NamedTuple):
    """A micro-batch between its two passes."""

    loss: Tensor  # Before the last stage, it only leads backward to the stage's outputs.
    from_next: list[Tensor | None]  # It is filled before the backward pass.
    for_previous: list[Tensor | None]  # That fills it.


class Stage:
    """Marks a model as this rank's part of a larger one. Every process of the job must make one.

    Args:
        model: The part. `stage_of` finds the stage on it.
        axis: One rank of each stage, in their order.

    Attributes:
        tied: The parameters that several stages hold, each with the numbers of those. The stages must list them in the
            same order. Whoever updates them must sum their gradients first.
    """

    def __init__(self, model: nn.Module, axis: Axis) -> None:
        self.axis = axis
        self.tied: dict[Tensor, tuple[int, ...]] = {}
        link(axis)
        all_reduce(torch.zeros(1, device=connect().device), axis)  # NCCL needs all ranks in a group's first call.
        vars(model)[_ATTRIBUTE] = self

    @property
    def is_first(self) -> bool:
        return self.axis.rank == 0

    @property
    def is_last(self) -> bool:
        return self.axis.rank == self.axis.size - 1

    def meet(self, label: str, detail: object = "") -> None:
        """Wait for the other stages. RankError says if one has made another call, or has another `detail`."""
        group_of(self.axis).sequencer.meet(label, detail)

    def tied_groups(self) -> dict[Tensor, Group]:
        """For each of `tied`, the ranks of this pipeline that hold it. Every process of the job must call it."""
        lists = [[self.axis.ranks[number] for number in numbers] for numbers in self.tied.values()]
        return dict(zip(self.tied, connect().parts(lists), strict=True))

    @staticmethod
    def remove_from(optimizer: Optimizer, params: Collection[Tensor]) -> None:
        """For the parameters of other stages. A group stays even if it is empty, so that all stages have the same."""
        for group in optimizer.param_groups:
            kept = [param not in params for param in group["params"]]
            for key in group.keys() & {"params", "param_names"}:
                group[key] = list(itertools.compress(group[key], kept))
        for param in params:
            optimizer.state.pop(param, None)

    def train(self, count: int, forward: Callable[[Any], Any], backward: Callable[[Tensor], object]) -> int:
        """Run micro-batches, one forward and one backward in turn. At most as many are in flight as there are stages.

        Args:
            count: How many. Every stage must give the same.
            forward: It gets what the stage before has returned, or None. On the last stage it returns the loss. The
                first stage's may raise StopIteration, which ends the batch early on all.
            backward: Runs backward on a loss. Whatever the earlier stages multiply theirs by has no effect.

        Returns:
            How many were run.
        """
        ahead = self.axis.size - 1 - self.axis.rank
        waiting: collections.deque[_InFlight] = collections.deque()

        def go_back(gradients: Message | None) -> Message:
            oldest = waiting.popleft()
            oldest.from_next[:] = () if gradients is None else gradients.value()
            with own_backward():
                backward(oldest.loss)
            oldest.from_next.clear()
            return pack(oldest.for_previous)

        done = 0
        received = self._with_previous(receives=count > 0)
        while done < count:
            sent = self._go_forward(forward, received, waiting)
            has_ended = sent is _END
            is_due = done >= ahead and bool(waiting)
            gradients = self._with_next(sent, receives=is_due)
            del sent, received
            done += not has_ended
            gradients = go_back(gradients) if is_due else None
            received = self._with_previous(gradients, receives=done < count and not has_ended)
            del gradients
            if has_ended:
                break
        while waiting:
            self._with_previous(go_back(self._with_next(receives=True)))
        return done

    @torch.no_grad()
    def evaluate(self, count: int, forward: Callable[[Any], Any]) -> int:
        """`train`, with no backward passes."""
        for done in range(count):
            sent = self._go_forward(forward, self._with_previous(receives=True), None)
            self._with_next(sent)
            if sent is _END:
                return done
        return count

    def from_last(self, value: Any) -> Any:
        """The last stage's value, which may have tensors in it. Every stage must call it."""
        if self.axis.size == 1:
            return value
        return broadcast(self.axis, self.axis.size - 1, pack(value) if self.is_last else None).value()

    def join_state_dicts(self, state: dict[str, Any]) -> dict[str, Any] | None:
        """On the first stage, the entries of all. They are on the host, and travel one by one."""
        host = group_of(self.axis).host_group
        names: dict[int, list[str]] = {}
        for name, value in state.items():
            names.setdefault(id(value), []).append(name)
        with explained(self.axis.ranks):
            if not self.is_first:
                for some in names.values():
                    trade_on_host(host, 0, (some, state[some[0]]))
                trade_on_host(host, 0, ((), getattr(state, "_metadata", {})))
                return None
            for peer in range(1, self.axis.size):
                while (entry := trade_on_host(host, peer, None, receives=True))[0]:
                    state.update({name: entry[1] for name in entry[0] if name not in state})
                getattr(state, "_metadata", {}).update(entry[1])
        return state

    def _go_forward(
        self, forward: Callable[[Any], Any], received: Message | None, waiting: collections.deque[_InFlight] | None
    ) -> Message | None:
        """Returns what the next stage is to get."""
        if received is not None and received.outline == _END.outline:
            return _END
        from_next: list[Tensor | None] = []
        for_previous: list[Tensor | None] = []
        try:
            output = forward(received and received.outline.filled(attached(received, for_previous.extend)))
        except StopIteration:
            if self.is_first:
                return _END
            raise RuntimeError(
                f"The data of stage {self.axis.rank} has run out before that of the first. Give the stages of a "
                "pipeline the same batches."
            ) from None
        sent = None if self.is_last else pack(output)
        if waiting is not None:
            if sent is not None:
                outputs = with_gradients(sent.tensors)
                unused = [None] * len(outputs)
                (output,) = bridge([torch.zeros((), device=connect().device)], outputs, lambda _: from_next or unused)
            waiting.append(_InFlight(output, from_next, for_previous))
        return sent

    def _with_previous(self, message: Message | None = None, *, receives: bool = False) -> Message | None:
        return None if self.is_first else trade(self.axis, self.axis.rank - 1, message, receives=receives)

    def _with_next(self, message: Message | None = None, *, receives: bool = False) -> Message | None:
        return None if self.is_last else trade(self.axis, self.axis.rank + 1, message, receives=receives)


def stage_of(model: nn.Module) -> Stage | None:
    """None unless the model, or a module inside it, is one stage of a pipeline."""
    return next((vars(module)[_ATTRIBUTE] for module in model.modules() if _ATTRIBUTE in vars(module)), None)
