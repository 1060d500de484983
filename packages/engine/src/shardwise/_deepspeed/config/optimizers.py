"""Resolves the `optimizer` section to a name and keyword arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import torch

from shardwise._deepspeed.config.findings import Findings, nearest, show
from shardwise._deepspeed.config.models import Choice
from shardwise._deepspeed.config.params import arguments_of, checked, kind_of
from shardwise._deepspeed.config.values import Amount, AnyCase, Beta, Betas

_PARAMS = "optimizer.params"
_CURE = "build the optimizer yourself and pass it as initialize(optimizer=...)"

_ADAMS = ("Adam", "AdamW", "FusedAdam", "CPUAdam", "DeepSpeedCPUAdam")
_COMPRESSED_ADAMS = ("OneBitAdam", "ZeroOneAdam")
_LAMBS = ("Lamb", "FusedLamb", "OneBitLamb")
_LIONS = ("Lion", "FusedLion", "CPULion", "DeepSpeedCPULion")
_ADAGRADS = ("Adagrad", "CPUAdagrad", "DeepSpeedCPUAdagrad")
_UNSUPPORTED = ("MuAdam", "MuAdamW", "MuSGD")
# torch has a Muon too, but the name means DeepSpeed's, which pairs it with Adam and takes other parameters.
_OURS = (*_ADAMS, *_COMPRESSED_ADAMS, *_LAMBS, *_LIONS, *_ADAGRADS, "Muon", *_UNSUPPORTED)

_TORCH_ONLY = ("amsgrad", "maximize", "capturable", "differentiable")
_MODE_KEYS = ("adam_w_mode", "adamw_mode", "decoupled_weight_decay")
_LION_KINDS: Mapping[str, Any] = {"lr": Amount, "betas": Betas, "weight_decay": Amount}
_ADAM_KINDS: Mapping[str, Any] = {
    **_LION_KINDS,
    "eps": Amount,
    **dict.fromkeys(("bias_correction", "torch_adam", *_MODE_KEYS, *_TORCH_ONLY), bool),
}
_LAMB_KINDS: Mapping[str, Any] = {
    **_LION_KINDS,
    **dict.fromkeys(("eps", "max_coeff", "min_coeff"), Amount),
    **dict.fromkeys(("bias_correction", "eps_inside_sqrt", "amsgrad"), bool),
}
_MUON_KINDS: Mapping[str, Any] = {
    **_LION_KINDS,
    **dict.fromkeys(("eps", "muon_lr", "adam_lr"), Amount),
    **dict.fromkeys(("adam_w_mode", "per_head_muon"), bool),
    "momentum": Beta,
    "ns_method": Annotated[Literal["gram", "standard"], AnyCase],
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
    "coeff_beta",
    "factor_max",
    "factor_min",
    "factor_threshold",
)


def resolve_optimizer(name: str, params: dict[str, Any], findings: Findings) -> Choice | None:
    from_torch = {
        candidate: value
        for candidate, value in vars(torch.optim).items()
        if isinstance(value, type) and issubclass(value, torch.optim.Optimizer) and value is not torch.optim.Optimizer
    }
    names = {known.lower(): known for known in (*from_torch, *_OURS)}
    exact = names.get(name.strip().lower())
    if exact is None:
        guess = nearest(name, names.values())
        advice = f"did you mean {guess!r}? Otherwise" if guess else "name one from torch.optim, or"
        findings.error("optimizer.type", f"unknown optimizer {show(name)}; {advice} {_CURE}")
    elif exact in _UNSUPPORTED:
        findings.error("optimizer.type", f"{name} is not supported by name; {_CURE}")
    elif exact in ("LBFGS", "SparseAdam"):
        findings.error("optimizer.type", f"{exact} cannot train a sharded model; choose another, such as Adam")
    elif exact in _ADAMS or exact in _COMPRESSED_ADAMS:
        return _adam(exact, params, findings)
    elif exact in _LAMBS:
        return _lamb(exact, params, findings)
    elif exact in _LIONS:
        _note_device(exact, "Lion", findings)
        return Choice("Lion", checked(_PARAMS, params, _LION_KINDS, findings, _IMPLEMENTATION_HINTS))
    elif exact in _ADAGRADS:
        _note_device(exact, "Adagrad", findings)
        return _fused_twin("Adagrad", params, findings)
    elif exact == "SGD":
        return _fused_twin(exact, params, findings)
    elif exact == "Muon":
        return _muon(params, findings)
    else:
        return _from_torch(exact, from_torch[exact], params, findings)
    return None


def _adam(name: str, params: dict[str, Any], findings: Findings) -> Choice:
    spare: tuple[str, ...] = _IMPLEMENTATION_HINTS
    if name in _COMPRESSED_ADAMS:
        findings.note("optimizer.type", f"{name} runs as Adam: gradients are sent uncompressed")
        spare += _COMPRESSION_PARAMS
    _note_device(name, "Adam", findings)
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


def _lamb(name: str, params: dict[str, Any], findings: Findings) -> Choice:
    spare: tuple[str, ...] = _IMPLEMENTATION_HINTS
    if name == "OneBitLamb":
        findings.note("optimizer.type", f"{name} runs as LAMB: gradients are sent uncompressed")
        spare += tuple(key for key in _COMPRESSION_PARAMS if key not in _LAMB_KINDS)
    given = checked(_PARAMS, params, _LAMB_KINDS, findings, spare)
    if given.pop("amsgrad", False):
        findings.error(f"{_PARAMS}.amsgrad", "LAMB has no such variant; remove it")
    if (low := given.get("min_coeff", 0.01)) > (high := given.get("max_coeff", 10.0)):
        findings.error(_PARAMS, f"min_coeff must not exceed max_coeff, but they are {low} and {high}")
    return Choice("Lamb", given)


def _muon(params: dict[str, Any], findings: Findings) -> Choice:
    given = checked(_PARAMS, params, _MUON_KINDS, findings, ("torch_adam", *_IMPLEMENTATION_HINTS))
    if given.pop("per_head_muon", False):
        findings.error(f"{_PARAMS}.per_head_muon", "is not supported; remove it to orthogonalise whole matrices")
    return Choice("Muon", given)


def _fused_twin(name: str, params: dict[str, Any], findings: Findings) -> Choice:
    """A fused optimizer with the arguments of torch's, or torch's own if they ask for more than it has."""
    findings.tuning += [f"{_PARAMS}.{key}" for key in params if key in _IMPLEMENTATION_HINTS]
    params = {key: value for key, value in params.items() if key not in _IMPLEMENTATION_HINTS}
    given = _from_torch(name, getattr(torch.optim, name), params, findings).params
    if any(given.get(key) for key in _TORCH_ONLY):
        return Choice(f"torch.{name}", given)
    return Choice(name, {key: value for key, value in given.items() if key not in _TORCH_ONLY})


def _note_device(name: str, runs_as: str, findings: Findings) -> None:
    if "CPU" in name:
        findings.note("optimizer.type", f"{name} runs as {runs_as}, and its state stays on the device")


def _from_torch(name: str, constructor: Any, params: dict[str, Any], findings: Findings) -> Choice:
    kinds = {key: kind_of(argument, params.get(key)) for key, argument in arguments_of(constructor).items()}
    given = checked(_PARAMS, params, kinds, findings)
    try:
        # Only the class knows its limits, and finding out now puts them in the same report as everything else.
        constructor([torch.zeros(1, device="cpu")], **given)
    except (TypeError, ValueError, RuntimeError, LookupError) as error:
        findings.error(_PARAMS, f"torch.optim.{name} does not accept {show(given)}: {error}")
    return Choice(name, given)
