"""Adam and AdamW as an ordinary torch optimizer on the fused kernel."""

from collections.abc import Callable, Mapping
from typing import Any, overload

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from shardwise_kernels import AdamRow, adam

_BUFFERS = ("exp_avg", "exp_avg_sq", "master")


def adam_row(group: Mapping[str, Any], start: int, stop: int, step: int) -> AdamRow:
    """The kernel's row for elements [start, stop), from a param group of FusedAdam or of torch's Adam or AdamW."""
    _refuse_variants(group)
    beta1, beta2 = group["betas"]
    return AdamRow(
        start,
        stop,
        step,
        float(group["lr"]),
        float(beta1),
        float(beta2),
        float(group["eps"]),
        float(group["weight_decay"]),
        bool(group.get("adam_w_mode", group.get("decoupled_weight_decay", True))),
        bool(group.get("bias_correction", True)),
    )


class FusedAdam(Optimizer):
    """AdamW, or Adam if `adam_w_mode` is False, in one pass over memory. Takes DeepSpeed's FusedAdam arguments.

    A 16-bit parameter gets float32 moments and a float32 `master` in its state, so that small updates add up.
    The parameter stays the truth: where it is edited in place, the next step starts from the edit.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        _refuse_variants({"amsgrad": amsgrad})
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "adam_w_mode": adam_w_mode,
            "weight_decay": weight_decay,
        }
        super().__init__(params, defaults)
        self.set_grad_none = set_grad_none

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        row = adam_row({**self.defaults, **param_group}, 0, 0, 1)
        for name, value in (("lr", row.lr), ("eps", row.eps), ("weight_decay", row.weight_decay)):
            if not value >= 0.0:
                raise ValueError(f"{name} must be at least 0, not {value}")
        if not (0.0 <= row.beta1 < 1.0 and 0.0 <= row.beta2 < 1.0):
            raise ValueError(f"betas must be in [0, 1), not ({row.beta1}, {row.beta2})")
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
                settings = adam_row(group, 0, 0, 1)
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        _update(parameter, parameter.grad, self.state[parameter], settings)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of this class or of torch's Adam or AdamW, keeping 16-bit parameters' state in float32."""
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
            group.setdefault("adam_w_mode", group.get("decoupled_weight_decay", self.defaults["adam_w_mode"]))
            group.setdefault("bias_correction", True)
            for parameter, key in zip(group["params"], saved_group["params"], strict=True):
                for name, value in loaded["state"].get(key, {}).items():
                    if name in _BUFFERS:
                        self.state[parameter][name] = value.to(parameter.device, _precise(parameter), copy=True)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "set_grad_none": self.set_grad_none}


def _refuse_variants(group: Mapping[str, Any]) -> None:
    for variant in ("amsgrad", "maximize"):
        if group.get(variant):
            raise ValueError(f"The fused Adam has no {variant}; use torch.optim.AdamW(..., {variant}=True) instead.")


def _precise(parameter: Tensor) -> torch.dtype:
    return torch.float64 if parameter.dtype is torch.float64 else torch.float32


def _update(parameter: Tensor, grad: Tensor, state: dict[str, Any], settings: AdamRow) -> None:
    if grad.layout is not torch.strided or parameter.is_complex():
        cure = "torch.optim.AdamW" if parameter.is_complex() else "torch.optim.SparseAdam, or sparse=False"
        raise TypeError(f"FusedAdam needs dense, real gradients, not {grad.layout} {grad.dtype}; use {cure}.")
    precise = _precise(parameter)
    if "exp_avg" not in state:
        state["step"] = 0
        state["exp_avg"] = torch.zeros_like(parameter, dtype=precise)
        state["exp_avg_sq"] = torch.zeros_like(parameter, dtype=precise)
    if parameter.dtype is precise:
        state.pop("master", None)
    elif "master" not in state:
        state["master"] = parameter.to(precise)

    # The kernel pairs elements by position in memory, so all tensors are seen in the order of the parameter's.
    order = None if parameter.is_contiguous() else sorted(range(parameter.dim()), key=parameter.stride, reverse=True)
    buffers = {name: _state_in_order(state, name, order, precise) for name in _BUFFERS if name in state}
    weights = _in_order(parameter, order)
    dense = weights.contiguous()
    step = int(state["step"]) + 1
    row = AdamRow(0, parameter.numel(), step, *settings[3:])
    grad = _in_order(grad, order).contiguous()
    adam(dense, grad, buffers["exp_avg"], buffers["exp_avg_sq"], [row], master=buffers.get("master"))
    state["step"] = step
    if dense is not weights:
        weights.copy_(dense)
    # Kernels write behind autograd's back; a backward pass through the old weights must fail, as it does with torch's.
    torch.autograd.graph.increment_version(parameter)


def _in_order(tensor: Tensor, order: list[int] | None) -> Tensor:
    return tensor if order is None else tensor.permute(order)


def _state_in_order(state: dict[str, Any], name: str, order: list[int] | None, dtype: torch.dtype) -> Tensor:
    """A contiguous view of a state tensor. One that was loaded, or predates a change of format, is laid out anew."""
    view = _in_order(state[name], order)
    if not view.is_contiguous() or view.dtype is not dtype:
        view = view.to(dtype).contiguous()
        state[name] = view if order is None else view.permute([order.index(dim) for dim in range(len(order))])
    return view
