"""Keep the caller's own optimizer object useful while an engine steps it: its `state`, and its class's methods."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from shardwise._core.trainer import Trainer
from shardwise_zero_partition import OptimizerState, TorchUpdate, segment_of


class LiveState:
    """Makes `optimizer.state` answer for the model's parameters, until `close`."""

    def __init__(self, trainer: Trainer) -> None:
        updater = trainer.require_updater()
        view = OptimizerState(trainer.model, updater.update)
        self._view: OptimizerState | None = view
        self._optimizer: Any = updater.optimizer
        self._state: Any = view
        if isinstance(updater.update, TorchUpdate):
            self._state = _StateOfStandIns(view, updater.optimizer.state)
        self._optimizer.state = self._state

    def current(self) -> Any:
        """The state, which first takes over one that was assigned in its place."""
        assigned = self._optimizer.state
        if assigned is not self._state and self._view is not None:
            self._optimizer.state = self._state
            self._state.assign(assigned)
        return self._state

    def let_go(self) -> None:
        """Call it before a load replaces the state."""
        self.current()
        if self._view is not None:
            self._view.let_go()

    def close(self) -> None:
        self._view = None
        self._state = self._optimizer.state = defaultdict(dict)


class _StateOfStandIns(defaultdict[Tensor, Any]):
    """What a torch optimizer keeps for the tensors in its groups. A parameter of the model finds its own as a whole."""

    def __init__(self, view: OptimizerState, state: Any) -> None:
        super().__init__(dict, state)
        self._view = view

    def __missing__(self, key: Tensor) -> Any:
        return self._view[key] if _is_parameter(key) else super().__missing__(key)

    def __setitem__(self, key: Tensor, value: Any) -> None:
        self._holder(key).__setitem__(key, value)

    def __delitem__(self, key: Tensor) -> None:
        self._holder(key).__delitem__(key)

    def __contains__(self, key: object) -> bool:
        return bool(self._holder(key).__contains__(key))

    def get(self, key: Tensor, default: Any = None) -> Any:
        return self._holder(key).get(key, default)

    def pop(self, key: Tensor, *default: Any) -> Any:
        return self._holder(key).pop(key, *default)

    def assign(self, state: Any) -> None:
        entries = {key: dict(each) for key, each in state.items()}
        self._view.clear()
        self.clear()
        for key, each in entries.items():
            self[key] = each

    def copy(self) -> Any:
        return defaultdict(dict, self)

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict, dict(self))

    def _holder(self, key: object) -> Any:
        return self._view if _is_parameter(key) else super()


def _is_parameter(key: object) -> bool:
    return isinstance(key, Tensor) and segment_of(key) is not None


def own_methods(trainer: Trainer) -> dict[str, Callable[..., Any]]:
    """The public methods that the optimizer's class adds to torch's, in a form whose edits reach the weights."""
    optimizer = trainer.require_updater().optimizer
    names = [name for name in dir(type(optimizer)) if not (name.startswith("_") or hasattr(Optimizer, name))]
    return {
        name: _on_weights(weakref.ref(trainer), getattr(optimizer, name))
        for name in names
        if inspect.isfunction(inspect.getattr_static(type(optimizer), name)) and name not in vars(optimizer)
    }


def _on_weights(reference: weakref.ref[Trainer], method: Callable[..., Any]) -> Callable[..., Any]:
    label = f"optimizer.{method.__name__}()"

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (trainer := reference()) is None:
            return method(*args, **kwargs)
        result = trainer.call_optimizer(functools.partial(method, *args, **kwargs), label)
        if isinstance(result, contextlib.AbstractContextManager):
            return _entered_on_weights(trainer, result, label)
        return result

    return call


@contextlib.contextmanager
def _entered_on_weights(trainer: Trainer, context: contextlib.AbstractContextManager[Any], label: str) -> Iterator[Any]:
    """For `with optimizer.averaged_weights():`, whose code runs only on entry and exit."""

    def leave(*error: Any) -> Any:
        return trainer.call_optimizer(functools.partial(context.__exit__, *error), label, repeatable=False)

    with contextlib.ExitStack() as stack:
        entered = trainer.call_optimizer(context.__enter__, label, repeatable=False)
        stack.push(leave)
        yield entered
