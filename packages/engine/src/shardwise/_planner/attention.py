"""Transformers' kernels that cannot run without a GPU. Attention counts as one that keeps no scores and no mask."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

_SETTING = "_attn_implementation_internal"
_WITH_PARTS = "_attn_implementation"  # It also sets that of the config's parts.
_FLASH = "shardwise_planned_flash"  # Models look for "flash" in the name.
_FLEX = "shardwise_planned_kernel"


def stand_in_for_kernels(model: nn.Module) -> None:
    """In a copy that has configs of its own. Layers with a kernel from the hub go back to their own code."""
    for module in model.modules():
        if vars(module).get("_use_kernels"):  # `train` would look for kernels for the meta device.
            vars(module)["_use_kernels"] = False
        if hasattr(type(module), "kernel_layer_name"):
            vars(module).pop("forward", None)
        config = vars(module).get("config")
        name = getattr(config, _SETTING, None)
        if _is_kernel(name):
            _register()
            setattr(config, _SETTING, _FLASH if "flash" in str(name) else _FLEX)


@contextlib.contextmanager
def kernel_set_aside(config: Any) -> Iterator[None]:
    """While a model is built from this config, so that its kernel need not be installed."""
    name = getattr(config, _WITH_PARTS, None)
    if _is_kernel(name):
        setattr(config, _WITH_PARTS, None)
    yield
    if _is_kernel(name):
        setattr(config, _WITH_PARTS, name)


def _is_kernel(name: object) -> bool:
    """One from the hub is named as its repository is."""
    return isinstance(name, str) and any(part in name for part in ("flash_attention", "flex_attention", "/"))


def _register() -> None:
    transformers = importlib.import_module("transformers")
    for name, mask in ((_FLASH, _padding), (_FLEX, _no_mask)):
        transformers.AttentionInterface.register(name, _attend)
        transformers.AttentionMaskInterface.register(name, mask)


def _padding(*, attention_mask: Tensor | None = None, **_: Any) -> Tensor | None:
    return None if attention_mask is None or attention_mask.all() else attention_mask


def _no_mask(**_: Any) -> None:
    return None


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    """With padding, the kernel works on copies that have none. They are counted at full length."""
    is_padded = attention_mask is not None
    if is_padded:
        query, key, value = query.clone(), key.clone(), value.clone()
    is_causal = options.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # Without `enable_gqa`, whose limits are those of torch's own kernels.
    result = functional.scaled_dot_product_attention(query, key, value, is_causal=bool(is_causal)).transpose(1, 2)
    return result.clone() if is_padded else result, None
