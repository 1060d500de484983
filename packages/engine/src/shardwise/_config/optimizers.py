"""Resolves the `optimizer` section to a name and keyword arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from shardwise._config.findings import Findings, nearest, show
from shardwise._config.models import Choice
from shardwise._config.params import arguments_of, checked, kind_of
from shardwise._config.values import Amount, Betas

_PARAMS = "optimizer.params"
_CURE = "build the optimizer yourself and pass it as initialize(optimizer=...)"

_ADAMS = ("Adam", "AdamW", "FusedAdam", "CPUAdam", "DeepSpeedCPUAdam")
_COMPRESSED_ADAMS = ("OneBitAdam", "ZeroOneAdam")
# torch has a Muon too, but DeepSpeed's pairs it with Adam and takes other parameters.
_UNSUPPORTED = ("Lamb", "FusedLamb", "OneBitLamb", "Lion", "FusedLion", "Muon", "MuAdam", "MuAdamW", "MuSGD")

_TORCH_ONLY = ("amsgrad", "maximize", "capturable", "differentiable")
_MODE_KEYS = ("adam_w_mode", "adamw_mode", "decoupled_weight_decay")
_ADAM_KINDS: Mapping[str, Any] = {
    "lr": Amount,
    "betas": Betas,
    "eps": Amount,
    "weight_decay": Amount,
    **dict.fromkeys(("bias_correction", "torch_adam", *_MODE_KEYS, *_TORCH_ONLY), bool),
}
_IMPLEMENTATION_HINTS = ("foreach", "fused", "set_grad_none", "fp32_optimizer_states")
_COMPRESSION_PARAMS = (
    "freeze_step",
    "cuda_aware",
    "comm_backend_name",
    "eps_inside_sqrt",
    "var_freeze_step",
    "var_update_scaler",
    "local_step_scaler",
    "local_step_clipper",
)


def resolve_optimizer(name: str, params: dict[str, Any], findings: Findings) -> Choice | None:
    from_torch = {
        candidate: value
        for candidate, value in vars(torch.optim).items()
        if isinstance(value, type) and issubclass(value, torch.optim.Optimizer) and value is not torch.optim.Optimizer
    }
    names = {known.lower(): known for known in (*from_torch, *_ADAMS, *_COMPRESSED_ADAMS, *_UNSUPPORTED)}
    exact = names.get(name.strip().lower())
    if exact is None:
        guess = nearest(name, names.values())
        advice = f"did you mean {guess!r}? Otherwise" if guess else "name one from torch.optim, or"
        findings.error("optimizer.type", f"unknown optimizer {show(name)}; {advice} {_CURE}")
    elif exact in _UNSUPPORTED:
        findings.error("optimizer.type", f"{name} is not supported by name; {_CURE}")
    elif exact in _ADAMS or exact in _COMPRESSED_ADAMS:
        return _adam(exact, params, findings)
    else:
        return _from_torch(exact, from_torch[exact], params, findings)
    return None


def _adam(name: str, params: dict[str, Any], findings: Findings) -> Choice:
    spare: tuple[str, ...] = _IMPLEMENTATION_HINTS
    if name in _COMPRESSED_ADAMS:
        findings.note("optimizer.type", f"{name} runs as Adam: gradients are sent uncompressed")
        spare += _COMPRESSION_PARAMS
    elif name.endswith("CPUAdam"):
        findings.note("optimizer.type", f"{name} runs as Adam, and its state stays on the device")
    given = checked(_PARAMS, params, _ADAM_KINDS, findings, spare)

    # DeepSpeed's "Adam" decouples weight decay unless told not to, and its "AdamW" does whatever it is told.
    modes = {key: given[key] for key in _MODE_KEYS if key in given}
    if len(set(modes.values())) > 1:
        findings.error(_PARAMS, f"{' and '.join(modes)} are the same setting and disagree; keep adam_w_mode")
    decoupled = name == "AdamW" or all(modes.values())
    if decoupled and not all(modes.values()):
        findings.note(f"{_PARAMS}.{next(iter(modes))}", 'has no effect on AdamW; use the type "Adam" for L2 decay')

    common = {
        "lr": given.get("lr", 1e-3),
        "betas": given.get("betas", (0.9, 0.999)),
        "eps": given.get("eps", 1e-8),
        "weight_decay": given.get("weight_decay", 0.01 if decoupled and given.get("torch_adam") else 0.0),
    }
    bias_correction = given.get("bias_correction", True)
    torch_only = {key: True for key in _TORCH_ONLY if given.get(key)}
    if not torch_only:
        fused = {**common, "bias_correction": bias_correction, "adam_w_mode": decoupled}
        return Choice("AdamW" if name == "AdamW" else "Adam", fused)
    if not bias_correction:
        findings.error(
            f"{_PARAMS}.bias_correction",
            f"cannot be false with {', '.join(torch_only)}, which needs torch's Adam; remove one of them",
        )
    return Choice("torch.AdamW" if decoupled else "torch.Adam", {**common, **torch_only})


def _from_torch(name: str, constructor: Any, params: dict[str, Any], findings: Findings) -> Choice:
    kinds = {key: kind_of(argument, params.get(key)) for key, argument in arguments_of(constructor).items()}
    given = checked(_PARAMS, params, kinds, findings)
    try:
        # Only the class knows its limits, and finding out now puts them in the same report as everything else.
        constructor([torch.zeros(1, device="cpu")], **given)
    except (TypeError, ValueError, RuntimeError, LookupError) as error:
        findings.error(_PARAMS, f"torch.optim.{name} does not accept {show(given)}: {error}")
    return Choice(name, given)
