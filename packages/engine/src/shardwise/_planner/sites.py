"""Find where a model can save activations: its layers, the MLPs in them, and its head."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shardwise._core.savings.choice import Sites
from shardwise._planner.token_wise import is_token_wise

STACKS = (nn.ModuleList, nn.Sequential)


def find_sites(model: nn.Module) -> Sites:
    """`model` has no values. Parts of it are run."""
    names = {module: name for name, module in model.named_modules()}
    heads = _heads(model)
    layers = [layer for layer in _all_layers(model) if not any(head in layer.modules() for head in heads)]
    verdicts: dict[object, bool] = {}
    mlps = [mlp for layer in layers for child in layer.children() for mlp in _mlps(child, verdicts)]
    return Sites(*(tuple(names[module] for module in dict.fromkeys(found)) for found in (layers, mlps, heads)))


def stacks(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The outermost lists of layers."""
    if isinstance(module, STACKS) and any(list(layer.children()) for layer in module.children()):
        yield name, module
    else:
        for key, child in module.named_children():
            yield from stacks(f"{name}.{key}".lstrip("."), child)


def _all_layers(model: nn.Module) -> list[nn.Module]:
    is_stack = hasattr(model, "forward_funcs")  # A `PipelineModule` has its layers as children.
    found = [model] if is_stack else [stack for _, stack in stacks("", model)]
    return list(dict.fromkeys(layer for stack in found for layer in _layers(stack)))


def _layers(stack: nn.Module) -> Iterator[nn.Module]:
    """A module without children saves little but its input, which recomputation keeps too."""
    for child in stack.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _layers(child)
        elif (
            _has_any(child.children())
            and _has_any(child.parameters())
            and not isinstance(child, torch.jit.ScriptModule)
        ):
            yield child


def _has_any(items: Iterator[object]) -> bool:
    return next(items, None) is not None


def _mlps(module: nn.Module, verdicts: dict[object, bool]) -> Iterator[nn.Module]:
    """The outermost modules that have several matrices, and treat each token by itself."""
    matrices = [param for param in module.parameters() if param.ndim == 2]
    is_one_layer = hasattr(module, "in_features") or hasattr(module, "base_layer")  # As LoRA has it.
    if len(matrices) < 2 or is_one_layer or isinstance(module, torch.jit.ScriptModule):
        return
    kind = tuple((type(each), *_plain_attributes(each)) for each in module.modules())
    kind += tuple(param.shape for param in module.parameters())
    if kind not in verdicts:
        verdicts[kind] = is_token_wise(module)
    if verdicts[kind]:
        yield module
    elif not (isinstance(module, nn.ModuleList) and len({type(child) for child in module.children()}) == 1):
        for child in module.children():  # But not into a list of experts, each of which gets few tokens.
            yield from _mlps(child, verdicts)


def _plain_attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, value in vars(module).items():
        if isinstance(value, int | float | str) and name != "layer_idx":
            yield name, value


def _heads(model: nn.Module) -> list[nn.Module]:
    """What the model calls its output embeddings, or else its last linear layer if that widens."""
    named: Any = next(filter(None, map(_output_embeddings, model.modules())), None)
    if named is None:
        in_lists = {each for layer in _all_layers(model) for each in layer.modules()}
        outside = [each for each in model.modules() if isinstance(each, nn.Linear) and each not in in_lists]
        named = max(reversed(outside), key=lambda each: each.out_features, default=None)
        if named is None or named.out_features <= named.in_features:
            return []
    linear = [each for each in named.modules() if isinstance(each, nn.Linear)]
    vocabulary = max((each.out_features for each in linear), default=0)
    return [each for each in linear if each.out_features == vocabulary]


def _output_embeddings(module: Any) -> nn.Module | None:
    try:
        found = module.get_output_embeddings() if hasattr(type(module), "get_output_embeddings") else None
    except (AttributeError, NotImplementedError):
        return None
    return found if isinstance(found, nn.Module) and found in module.modules() else None
