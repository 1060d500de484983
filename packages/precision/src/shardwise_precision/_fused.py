"""What the fused optimizers share: one parameter at a time through the update kernel, with float32 masters."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer

from shardwise_kernels import Row, update

_AT_LEAST_ZERO = ("lr", "eps", "weight_decay", "lr_decay", "initial_accumulator_value", "momentum", "min_coeff")


class FusedOptimizer(Optimizer):
    """An ordinary torch optimizer that can also tell a sharded engine how to run it on flat buffers.

    A 16-bit parameter gets float32 state and a float32 `master` beside it, so that small updates add up.
    The parameter stays the truth: where it is edited in place, the next step starts from the edit.
    """

    set_grad_none = True

    def row(self, group: Mapping[str, Any]) -> Row:
        """The kernel's row for a param group, with an empty range and step 1."""
        raise NotImplementedError

    def initial_state(self, group: Mapping[str, Any]) -> dict[str, float]:
        """The names of a group's state tensors, in the kernel's order, and the values that they start from."""
        raise NotImplementedError

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        group = {**self.defaults, **param_group}
        self.row(group)
        for name in _AT_LEAST_ZERO:
            if not group.get(name, 0.0) >= 0.0:
                raise ValueError(f"{name} must be at least 0, not {group[name]}")
        if not all(0.0 <= beta < 1.0 for beta in group.get("betas", ())):
            raise ValueError(f"betas must be in [0, 1), not {tuple(group['betas'])}")
        super().add_param_group(param_group)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Drop or zero the gradients; by default as `set_grad_none` says."""
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            for group in self.param_groups:
                # Read once per group: a learning rate held on a GPU costs a synchronisation.
                settings, initial = self.row(group), self.initial_state(group)
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._update(parameter, self._dense(parameter.grad, settings), settings, initial)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of this class or of its twin in torch, keeping 16-bit parameters' state in float32."""
        # The base class rounds state to each parameter's dtype. These hooks sit inside the user's own, and put back
        # the precise values of whatever was really loaded.
        loaded: dict[str, Any] = {}
        with (
            self.register_load_state_dict_pre_hook(lambda _, final: loaded.update(final)),
            self.register_load_state_dict_post_hook(lambda _: self._restore_precision(loaded), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _restore_precision(self, loaded: Mapping[str, Any]) -> None:
        for group, saved_group in zip(self.param_groups, loaded["param_groups"], strict=True):
            self._complete(group)
            for parameter, key in zip(group["params"], saved_group["params"], strict=True):
                for name, value in loaded["state"].get(key, {}).items():
                    if value is not None and name in (*self.initial_state(group), "master"):
                        self.state[parameter][name] = value.to(parameter.device, _precise(parameter), copy=True)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "set_grad_none": self.set_grad_none}

    def _complete(self, group: dict[str, Any]) -> None:
        """Give a loaded group the settings that torch's optimizer does not save."""
        for name, value in self.defaults.items():
            group.setdefault(name, value)

    def _dense(self, grad: Tensor, settings: Row) -> Tensor:
        if grad.layout is not torch.strided or grad.is_complex():
            cure = "torch.optim.AdamW" if grad.is_complex() else "torch.optim.SparseAdam, or sparse=False"
            raise TypeError(
                f"{type(self).__name__} needs dense, real gradients, not {grad.layout} {grad.dtype}; use {cure}."
            )
        return grad

    def _update(self, parameter: Tensor, grad: Tensor, settings: Row, initial: Mapping[str, float]) -> None:
        state, precise = self.state[parameter], _precise(parameter)
        step = steps_taken(state) + 1
        for name, value in initial.items():
            if state.get(name) is None:
                state[name] = torch.full_like(parameter, value, dtype=precise)
        if parameter.dtype is precise:
            state.pop("master", None)
        elif "master" not in state:
            state["master"] = parameter.to(precise)

        # The kernel pairs elements by position in memory, so all tensors are seen in the order of the parameter's.
        dims = range(parameter.dim())
        order = None if parameter.is_contiguous() else sorted(dims, key=parameter.stride, reverse=True)
        buffers = [_state_in_order(state, name, order, precise) for name in initial]
        master = _state_in_order(state, "master", order, precise) if "master" in state else None
        weights = _in_order(parameter, order)
        dense = weights.contiguous()
        row = settings._replace(stop=parameter.numel(), step=step)
        self._run(parameter, dense, _in_order(grad, order).contiguous(), buffers, row, master)
        state["step"] = step
        if dense is not weights:
            weights.copy_(dense)
        # Kernels write behind autograd's back. A backward pass through the old weights must fail, as with torch's.
        torch.autograd.graph.increment_version(parameter)

    def _run(
        self, parameter: Tensor, weights: Tensor, grad: Tensor, state: Sequence[Tensor], row: Row, master: Tensor | None
    ) -> None:
        update(weights, grad, state, [row], master=master)


def steps_taken(state: Mapping[str, Any]) -> int:
    """torch's SGD keeps no count, and its momentum buffer is the sign that it has started."""
    return int(state.get("step", state.get("momentum_buffer") is not None))


def refuse_variants(group: Mapping[str, Any], name: str, twin: str | None = None) -> None:
    for variant in ("amsgrad", "maximize"):
        if group.get(variant):
            cure = f"use torch.optim.{twin}(..., {variant}=True) instead" if twin else "leave it out"
            raise ValueError(f"The fused {name} has no {variant}; {cure}.")


def _precise(parameter: Tensor) -> torch.dtype:
    return torch.float64 if parameter.dtype is torch.float64 else torch.float32


def _in_order(tensor: Tensor, order: list[int] | None) -> Tensor:
    return tensor if order is None else tensor.permute(order)


def _state_in_order(state: dict[str, Any], name: str, order: list[int] | None, dtype: torch.dtype) -> Tensor:
    """A contiguous view of a state tensor. One that was loaded, or predates a change of format, is laid out anew."""
    view = _in_order(state[name], order)
    if not view.is_contiguous() or view.dtype is not dtype:
        view = view.to(dtype).contiguous()
        state[name] = view if order is None else view.permute([order.index(dim) for dim in range(len(order))])
    return view
