"""Keep a torch optimizer's state in a store, and step a few parameters at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from . import _torch_private
from ._mover import Mover
from ._stores import Store, place_of
from ._system import PAGE
from ._transfer import wait_for_all
from ._walk import Window

_Item = TypeVar("_Item")
_Member = tuple[int, Tensor]  # A parameter, after the index of its group.


class OffloadedOptimizer(torch.optim.Optimizer):
    """Use this in place of `optimizer`, whose state then lives in `store`. The results are the same.

    A step calls the optimizer once for each window: whole parameters with about `window_bytes` of state, which is
    brought to their device for the call. So the optimizer must update each parameter without regard to the others,
    and hooks belong on this object, where they run once. State tensors under a page, such as counters, stay put.

    Args:
        optimizer: Any torch optimizer but L-BFGS.
        store: Where its state lives.
        window_bytes: About how much state one call of `optimizer` works on.
        mover: What copies the state. By default it serves the parameters' device.

    Raises:
        TypeError: The optimizer is L-BFGS, or `store` is no store.
        ValueError: `window_bytes` is below 1.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, store: Store, *, window_bytes: int = 1 << 26, mover: Mover | None = None
    ) -> None:
        if isinstance(optimizer, torch.optim.LBFGS):
            raise TypeError("LBFGS updates all parameters together, so its state cannot be offloaded in windows.")
        if not isinstance(store, Store):
            raise TypeError(f"store is {store!r}. Pass HostStore() or FileStore(folder).")
        if window_bytes < 1:
            raise ValueError(f"window_bytes is {window_bytes}, but must be at least 1.")
        super().__init__([dict(group) for group in optimizer.param_groups], optimizer.defaults)
        self.param_groups = optimizer.param_groups
        self.state = optimizer.state
        params = [param for group in self.param_groups for param in group["params"]]
        self._inner = optimizer
        self._store = store
        self._window_bytes = window_bytes
        self._mover = mover or Mover(params[0].device if params else "cpu", pin_memory=True)
        for state in self.state.values():
            self._send(state, list(state))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """As the wrapped optimizer's, one window at a time.

        Raises:
            ValueError: A parameter with a gradient is on another kind of device than the mover.
            OffloadError: A store has no room for new state, or its file cannot be read or written.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        members = [(i, p) for i, group in enumerate(self.param_groups) for p in group["params"] if p.grad is not None]
        if any(param.device.type != self._mover.device.type for _, param in members):
            raise ValueError(f"All parameters must be on {self._mover.device}. Move the model before wrapping.")
        stepped: dict[int, dict[str, Any]] = {}
        batches = _batches(members, lambda member: self._state_bytes(member[1]), self._window_bytes)
        self._mover.walk((self._window(batch, stepped) for batch in batches), on="device")
        for index, group in stepped.items():  # Some optimizers count their steps in the group.
            self.param_groups[index].update({key: value for key, value in group.items() if key != "params"})
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_inner"):
            self._inner.add_param_group(param_group)
        else:  # The base class's constructor.
            super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load one window at a time, since torch brings all that it loads to the parameters' device."""
        before, after = _torch_private.load_hooks(self)
        state_dict = dict(state_dict)
        for hook in before:
            state_dict = hook(self, state_dict) or state_dict
        loaded: dict[Tensor, Any] = {}
        try:
            for batch in _batches(state_dict["state"].items(), lambda item: _bytes_in(item[1]), self._window_bytes):
                self._inner.load_state_dict({**state_dict, "state": dict(batch)})
                for param, state in self._inner.state.items():
                    self._send(state, list(state))
                    loaded[param] = state
            self.state.clear()
            self.state.update(loaded)
            self.param_groups = self._inner.param_groups
        finally:
            self._inner.state = self.state
            self._inner.param_groups = self.param_groups
        for hook in after:
            hook(self)

    def __getstate__(self) -> NoReturn:
        raise TypeError("An OffloadedOptimizer cannot be pickled or copied. Save its state_dict() instead.")

    def _state_bytes(self, param: Tensor) -> int:
        return _bytes_in(self.state[param]) if self.state.get(param) else 2 * param.nbytes  # As Adam's will be.

    def _window(self, members: list[_Member], stepped: dict[int, dict[str, Any]]) -> Window:
        states = [self.state[param] for _, param in members if param in self.state]
        offloaded = [
            (state, key, value)
            for state in states
            for key, value in state.items()
            if _movable(value) and place_of(value)
        ]
        compute = functools.partial(self._step_window, members, offloaded, stepped)
        return Window((), [_flat(stored) for _, _, stored in offloaded], compute)

    def _step_window(
        self,
        members: list[_Member],
        offloaded: list[tuple[dict[str, Any], str, Tensor]],
        stepped: dict[int, dict[str, Any]],
        reads: list[Tensor],
        updates: list[Tensor],
    ) -> None:
        groups = {index: {**self.param_groups[index], "params": []} for index, _ in members}
        for index, param in members:
            groups[index]["params"].append(param)
        stand_ins = []
        for (state, key, stored), flat in zip(offloaded, updates, strict=True):
            state[key] = flat.as_strided(stored.shape, stored.stride())
            stand_ins.append(state[key])
        self._inner.param_groups = list(groups.values())
        try:
            self._inner.step()
        finally:
            self._inner.param_groups = self.param_groups
            for (state, key, stored), stand_in in zip(offloaded, stand_ins, strict=True):
                if state.get(key) is stand_in:
                    state[key] = stored
        stepped.update(groups)
        for _, param in members:  # What the optimizer has just made, or replaced.
            state = self.state.get(param, {})
            fresh = [key for key, value in state.items() if _movable(value) and not place_of(value)]
            self._send(state, fresh, short_lived=bool(offloaded))

    def _send(self, state: dict[str, Any], keys: Iterable[str], *, short_lived: bool = False) -> None:
        allocate = self._store.borrow if short_lived else self._store.allocate
        transfers = []
        try:
            for key in keys:
                if _movable(value := state[key]):
                    stored = allocate(value.numel(), value.dtype)
                    transfers.append(self._mover.copy(stored, _flat(value)))
                    state[key] = stored.as_strided(value.shape, value.stride())
        finally:
            wait_for_all(transfers)


def _movable(value: object) -> bool:
    if type(value) is not Tensor or value.layout != torch.strided or value.nbytes < PAGE:
        return False
    return value.permute(sorted(range(value.dim()), key=value.stride, reverse=True)).is_contiguous()


def _flat(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided((tensor.numel(),), (1,))


def _bytes_in(state: dict[str, Any]) -> int:
    return sum(value.nbytes for value in state.values() if _movable(value))


def _batches(items: Iterable[_Item], size: Callable[[_Item], int], limit: int) -> Iterator[list[_Item]]:
    """At least one batch, even if it is empty."""
    batch: list[_Item] = []
    total = 0
    for item in items:
        nbytes = size(item)
        if batch and total + nbytes > limit:
            yield batch
            batch = []
            total = 0
        batch.append(item)
        total += nbytes
    yield batch
