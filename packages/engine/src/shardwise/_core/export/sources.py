"""Walk a model, and say what each of its named weights is made from. The walk communicates nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from shardwise._core import _torch_private
from shardwise._core.export import adapters
from shardwise._core.export.dense import dequantised, is_quantised

Named = tuple[str, Tensor]


@dataclass
class Weight:
    """A parameter or a buffer, and the plain LoRA adapters to add to it."""

    name: str
    module: nn.Module
    tensor: Tensor
    low_ranks: Sequence[adapters.LowRank] = ()

    def inputs(self) -> list[Tensor]:
        """The tensors of which `make` takes a copy, in that order."""
        factors = [factor for each in self.low_ranks for factor in (each.down, each.up)]
        return factors if is_quantised(self.tensor) else [self.tensor, *factors]

    def make(self, copies: Iterator[Tensor]) -> list[Named]:
        is_dense = not is_quantised(self.tensor)
        values = next(copies) if is_dense else dequantised(self.name, self.module, self.tensor)
        for each in self.low_ranks:
            each.add_to(values, next(copies), next(copies))
        return [(self.name, values)]


@dataclass
class AdaptedLayer:
    """Any other layer of PEFT's, such as DoRA or an adapted embedding."""

    name: str
    module: nn.Module

    def inputs(self) -> list[Tensor]:
        return list(self.module.parameters())

    def make(self, copies: Iterator[Tensor]) -> list[Named]:
        base = adapters.merged_copy(self.module, [next(copies) for _ in self.inputs()])
        return [(_joined(self.name, name), values) for name, values in base.state_dict().items()]


Source = Weight | AdaptedLayer


def sources_of(model: nn.Module, *, merge: bool) -> list[Source]:
    """A tied weight comes once, under its first name, and again wherever an adapter makes it differ."""
    found: dict[int, Source] = {}
    for source in _walk("", model, merge):
        if isinstance(source, Weight) and not source.low_ranks:
            found.setdefault(id(source.tensor), source)
        else:
            found[id(source)] = source
    return list(found.values())


def untied_by_merging(sources: Sequence[Source]) -> list[str]:
    """The names of some sources that are one weight in the model, or none."""
    names: dict[int, list[str]] = {}
    for source in sources:
        weight = source.tensor if isinstance(source, Weight) else getattr(source.module, "weight", None)
        if isinstance(weight, nn.Parameter):
            names.setdefault(id(weight), []).append(source.name)
    return next((tied for tied in names.values() if len(tied) > 1), [])


def _walk(path: str, module: nn.Module, merge: bool) -> Iterator[Source]:
    module = _torch_private.unwrapped(module)
    if merge and (inner := adapters.inner_module(path, module)) is not None:
        yield from _walk(path, inner, merge)
    elif merge and adapters.is_adapted_layer(module):
        yield from _merging(path, module)
    else:
        for name, tensor in _torch_private.own_state(module).items():
            yield Weight(_joined(path, name), module, tensor)
        for name, child in module.named_children():
            yield from _walk(_joined(path, name), child, merge)


def _merging(path: str, layer: nn.Module) -> Iterator[Source]:
    low_ranks = adapters.low_ranks(layer)
    base = layer.get_submodule("base_layer")
    if low_ranks is None or "weight" not in _torch_private.own_state(base):
        adapters.check_mergeable(path, layer)
        yield AdaptedLayer(path, layer)
        return
    for name, tensor in _torch_private.own_state(base).items():
        yield Weight(_joined(path, name), base, tensor, low_ranks if name == "weight" else ())


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
