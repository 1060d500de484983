"""Make the user's own optimizer object step the shards. Schedulers, scalers and hooks that know it go on working."""

from __future__ import annotations

import copy
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._core import _torch_private
from shardwise._native.model import Binding
from shardwise_zero_partition import OptimizerState, segment_of

_METHODS = ("step", "zero_grad", "add_param_group", "state_dict", "load_state_dict")


class _Group(MutableMapping[str, Any]):
    """One of the user's groups, with a list of parameters of its own."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self.given = list(settings["params"])
        self._params = list(self.given)

    def __getitem__(self, key: str) -> Any:
        return self._params if key == "params" else self.settings[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":
            self._params = value
        else:
            self.settings[key] = value

    def __delitem__(self, key: str) -> None:
        del self.settings[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.settings)

    def __len__(self) -> int:
        return len(self.settings)


def check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer or None, and is a {type(optimizer).__name__}.")
    if isinstance(optimizer.state, OptimizerState):
        raise TypeError("This optimizer has been through shard() already. Build a new one on the model's parameters.")
    if any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
        raise TypeError(
            f"{type(optimizer).__name__} wraps another optimizer. Pass that one to shard(), and wrap it afterwards."
        )


def twin_of(optimizer: Optimizer) -> Optimizer:
    """The optimizer that the trainer gets, and may point at shards. The user's keeps the model's parameters."""
    twin = object.__new__(type(optimizer))
    vars(twin).update({name: OrderedDict() for name in vars(optimizer) if _torch_private.is_hook_table(name)})
    _copy_attributes(optimizer, twin)
    twin.param_groups = [_Group(group) for group in optimizer.param_groups]  # type: ignore[misc]
    twin.state = defaultdict(dict, optimizer.state)
    twin.step = types.MethodType(_torch_private.step_without_hooks(type(optimizer)), twin)  # type: ignore[method-assign]
    return twin


class NativeOptimizer:
    """Its methods replace those of `optimizer`. `batch_size` is what telemetry counts for each backward pass."""

    def __init__(self, optimizer: Optimizer, binding: Binding, batch_size: int) -> None:
        self._optimizer = optimizer
        self._binding = binding
        self._trainer = trainer = binding.trainer
        self._batch_size = batch_size * trainer.mesh.data.world_size
        updater = trainer.require_updater()
        self._twin = updater.optimizer
        self._state = OptimizerState(trainer.model, updater.update)
        optimizer.state = self._state  # type: ignore[assignment]
        vars(optimizer).update({name: getattr(self, name) for name in _METHODS})
        _torch_private.replace_step(optimizer, self.step)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        trainer = self._trainer
        self._binding.end_interrupted_calls()
        self._follow_changes()
        _copy_attributes(self._optimizer, self._twin)
        result = trainer.step()
        _copy_attributes(self._twin, self._optimizer)
        trainer.counters.count(result.skipped)
        samples = self._batch_size * self._binding.backward_passes
        self._binding.backward_passes = 0
        trainer.report_step(samples=trainer.counters.steps * samples, batch_size=samples)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._binding.end_interrupted_calls()
        self._follow_changes()
        self._trainer.require_updater().update.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        groups = self._optimizer.param_groups
        known = len(groups)
        type(self._optimizer).add_param_group(self._optimizer, param_group)
        try:
            self._follow_changes()
        except ValueError:
            del groups[known:]
            raise

    def state_dict(self) -> dict[str, Any]:
        """As torch's, with the fp32 master of a 16-bit parameter beside its state. Its tensors gather when read."""
        self._follow_changes()
        _torch_private.run_state_dict_pre_hooks(self._optimizer)
        saved = self._trainer.optimizer_state_dict()
        parts = saved.pop("parts")
        params = [param for group in self._optimizer.param_groups for param in group["params"]]
        for number, entries in saved["state"].items():
            param = params[number]
            for name in parts.get(number, ()):
                entries[name] = self._state.master(param) if name == "master" else self._state[param][name]
        for group, ours in zip(saved["param_groups"], self._optimizer.param_groups, strict=True):
            group.update({name: value for name, value in ours.items() if name not in group})
        return _torch_private.run_state_dict_post_hooks(self._optimizer, saved)

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        self._follow_changes()
        with _torch_private.load_state_dict_hooks(self._optimizer, copy.copy(state_dict)) as given:
            self._trainer.load_optimizer_state_dict(given)

    def _follow_changes(self) -> None:
        """Take over groups that were added or replaced, and a `state` that was assigned."""
        update = self._trainer.require_updater().update
        groups: list[Any] = self._twin.param_groups
        ours = self._optimizer.param_groups
        if len(ours) < len(groups) or not all(_same(a.given, b["params"]) for a, b in zip(groups, ours, strict=False)):
            raise RuntimeError(
                "Parameters were removed from the optimizer's groups, or moved. Use add_param_group to add some, "
                "requires_grad_(False) to stop training one, or shard the model again with a new optimizer."
            )
        for group, settings in zip(groups, ours, strict=False):
            group.settings = settings
        for settings in ours[len(groups) :]:
            for param in settings["params"]:
                if (segment := segment_of(param)) is None or segment.unit.owner is not self._trainer.model:
                    raise ValueError(
                        f"The model did not have this parameter of shape {tuple(param.shape)} when it was sharded. "
                        "Add it to the model first, frozen if need be, or shard the model again."
                    )
            groups.append(_Group(settings))
            update.segments()
        if (assigned := self._optimizer.state) is not self._state:
            self._optimizer.state = self._state  # type: ignore[assignment]
            entries = {param: dict(each) for param, each in assigned.items()}
            self._state.clear()
            self._state.update(entries)


def _same(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _copy_attributes(source: Optimizer, target: Optimizer) -> None:
    """An optimizer may keep counts and switches on itself."""
    apart = (*_METHODS, "param_groups", "state")
    shared = {name: value for name, value in vars(source).items() if name not in apart}
    vars(target).update({name: value for name, value in shared.items() if not _torch_private.is_hook_table(name)})
