"""Experts that are modules of their own. Each rank has a list of some, numbered from 0, and was built so."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwise_parallel._collectives import exchange
from shardwise_parallel._layout import Axis, group_of

_ATTRIBUTE = "_shardwise_share"


@dataclass(frozen=True, eq=False)
class Share:
    """Each rank of `axis` has `count` experts of one layer, and the first rank has the first ones.

    Attributes:
        name: The layer's, for messages.
        data: The ranks that run the layer together, which include those of `axis`. It must be one that `meets`.
    """

    name: str
    count: int
    axis: Axis
    data: Axis

    def record(self, experts: nn.ModuleList) -> None:
        """Note it on this rank's list, which can then load the state dict of the whole list too."""
        if _ATTRIBUTE not in vars(experts):
            experts.register_load_state_dict_pre_hook(_take_own)
        vars(experts)[_ATTRIBUTE] = self

    def dispatch(self, rows: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
        """The results for `rows`, which are (all experts, rows, features). Every rank of `data` must call it.

        `run` gets (ranks, this rank's experts, rows, features). Zeros make up for a rank that has fewer rows.
        """
        received = _uncompiled(self._send)(rows)
        results = run(torch.unflatten(received, 0, (self.axis.size, self.count))).reshape(received.shape)
        return _uncompiled(self._send_back)(results)[:, : rows.shape[1]]

    def _send(self, rows: Tensor) -> Tensor:
        self._meet("forward", rows.requires_grad and torch.is_grad_enabled())
        (longest,) = group_of(self.data).transport.vote([rows.shape[1]])
        if lacking := longest - rows.shape[1]:
            rows = F.pad(rows, (0, 0, 0, lacking))
        return self._exchange(rows)

    def _send_back(self, results: Tensor) -> Tensor:
        results = self._exchange(results)
        if results.requires_grad:
            results.register_hook(lambda _: self._meet("backward"))
        return results

    def _exchange(self, rows: Tensor) -> Tensor:
        evenly = [self.count] * self.axis.size
        return exchange(rows, evenly, evenly, self.axis)

    def _meet(self, direction: str, detail: object = "") -> None:
        """Another rank may need this one for its weights and gradients, before it comes to the exchange."""
        group_of(self.data).sequencer.meet(f"the {direction} pass of the experts {self.name}", detail)


def shares_of(model: nn.Module) -> dict[Tensor, Share]:
    """The parameters of the experts that other ranks have others in place of."""
    lists = (module for module in model.modules() if _ATTRIBUTE in vars(module))
    return {param: vars(experts)[_ATTRIBUTE] for experts in lists for param in experts.parameters()}


class ExpertNames:
    """What the entries of a model's state dict would be called if one rank had all experts.

    Args:
        model: Any model.
        state: Its state dict with `keep_vars`, in which a wrapper may have changed the beginning of the names.
    """

    def __init__(self, model: nn.Module, state: Mapping[str, Any]) -> None:
        self._shares: dict[str, Share] = {}  # By what comes before an expert's number.
        owners: dict[int, tuple[str, Share]] = {}
        for path, module in model.named_modules(remove_duplicate=False):
            if (share := vars(module).get(_ATTRIBUTE)) is not None:
                self._shares[f"{path}."] = share
                tensors = itertools.chain(module.parameters(), module.buffers())
                owners |= dict.fromkeys(map(id, tensors), (f"{path.rpartition('.')[2]}.", share))
        for name, value in state.items():
            key, share = owners.get(id(value), ("", None))
            if share is not None and key in name:
                self._shares[name.partition(key)[0] + key] = share

    def axis(self, name: str) -> Axis | None:
        """The ranks that have other experts under this name. None if it is no expert's."""
        prefix = self._prefix(name)
        return None if prefix is None else self._shares[prefix].axis

    def whole(self, name: str, rank: int | None = None) -> str:
        """The name of this rank's entry, or that of another `rank` of its axis."""
        if (prefix := self._prefix(name)) is None:
            return name
        share = self._shares[prefix]
        number, _, rest = name.removeprefix(prefix).partition(".")
        first = share.count * (share.axis.rank if rank is None else rank)
        return f"{prefix}{first + int(number)}.{rest}"

    def _prefix(self, name: str) -> str | None:
        return next(filter(name.startswith, self._shares), None)


def _take_own(experts: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """A state dict with higher numbers than this rank's is that of the whole list. torch has made a copy of it."""
    share: Share = vars(experts)[_ATTRIBUTE]
    parts = {name: name.removeprefix(prefix).partition(".") for name in state if name.startswith(prefix)}
    places = {name: (int(number), rest) for name, (number, _, rest) in parts.items() if number.isdigit()}
    if all(number < share.count for number, _ in places.values()):
        return
    values = {name: state.pop(name) for name, (number, _) in places.items() if number < share.count * share.axis.size}
    for name, value in values.items():
        number, rest = places[name]
        if number // share.count == share.axis.rank:
            state[f"{prefix}{number % share.count}.{rest}"] = value


def _uncompiled(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """As a decorator, `disable` would import the compiler."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function
