"""What PEFT's modules stand for, and their merging into copies of the base's weights. PEFT is never imported here."""

from __future__ import annotations

import copy
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from shardwise._core.export.dense import is_quantised

_LINEAR_LAYERS = ("Linear", "Linear4bit", "Linear8bitLt", "TorchaoLoraLinear")


class LowRank(NamedTuple):
    """Adds `scale * up @ down` to a weight, or its transpose."""

    down: Tensor
    up: Tensor
    scale: float
    is_transposed: bool

    def add_to(self, weight: Tensor, down: Tensor, up: Tensor) -> None:
        """In place, from whole copies of the factors. The product is never in memory."""
        left, right = (down.T, up.T) if self.is_transposed else (up, down)
        weight.addmm_(left.to(weight.dtype), right.to(weight.dtype), alpha=self.scale)


def is_adapted_layer(module: nn.Module) -> bool:
    return _is(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def inner_module(path: str, module: Any) -> nn.Module | None:
    """If it is a wrapper of PEFT's that has nothing to merge: the module that does its work."""
    inner: nn.Module | None = None
    if _is(module, "peft", "PeftModel") or _is(module, "peft", "PeftMixedModel"):
        inner = module.base_model
        if not _is(inner, "peft.tuners.tuners_utils", "BaseTuner"):
            raise ValueError("This PEFT model learns prompts, which no weight can take in. Leave merge_lora off.")
    elif _is(module, "peft.tuners.tuners_utils", "BaseTuner"):
        inner = module.model
    elif _is(module, "peft.utils.other", "ModulesToSaveWrapper"):
        active = [] if module.disable_adapters else module.active_adapters
        trained = (module.modules_to_save[name] for name in active if name in module.modules_to_save)
        inner = next(trained, module.original_module)
    elif _is(module, "peft.utils.other", "TrainableTokensWrapper"):
        inner = module.token_adapter
    elif is_adapted_layer(module) and (module.merged or module.disable_adapters):
        if module.merged and module.disable_adapters:
            raise ValueError(f"The adapters of {path} are both merged and disabled. Call unmerge_adapter() first.")
        inner = module.base_layer
    return inner


def low_ranks(layer: Any) -> list[LowRank] | None:
    """The active adapters, if the layer is linear and they are all plain LoRA."""
    kind = type(layer)
    if not kind.__module__.startswith("peft.tuners.lora.") or kind.__name__ not in _LINEAR_LAYERS:
        return None
    found = []
    for name in filter(layer.lora_A.__contains__, layer.active_adapters):
        down = layer.lora_A[name]
        up = layer.lora_B[name]
        is_variant = name in getattr(layer, "lora_variant", ()) or layer.use_dora.get(name)
        if is_variant or up.bias is not None:
            return None
        found.append(LowRank(down.weight, up.weight, layer.scaling[name], layer.fan_in_fan_out))
    return found


def check_mergeable(path: str, layer: Any) -> None:
    """For `merged_copy`. PEFT would round the sum to the base's codes, which loses most of an adapter."""
    weights = list(layer.get_base_layer().parameters())
    if not weights or any(is_quantised(weight) or not weight.is_floating_point() for weight in weights):
        raise ValueError(
            f"{path} has a quantised base, into which only plain LoRA on bitsandbytes or torchao can be merged. "
            "Leave merge_lora off, and give the adapters to the server."
        )


@torch.no_grad()
def merged_copy(layer: Any, copies: Sequence[Tensor]) -> nn.Module:
    """A copy of the base layer, into which PEFT itself has merged. `copies` are those of `layer.parameters()`."""
    pairs = zip(layer.parameters(), copies, strict=True)
    twin = copy.deepcopy(layer, {id(param): nn.Parameter(values, requires_grad=False) for param, values in pairs})
    twin.eval()
    if hasattr(twin, "unload_and_optionally_merge_module"):
        base = twin.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    else:
        twin.merge()
        base = twin.get_base_layer()
    return cast(nn.Module, base)


def _is(module: object, package: str, name: str) -> bool:
    return isinstance(module, getattr(sys.modules.get(package), name, ()))
