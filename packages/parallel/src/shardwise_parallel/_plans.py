"""Read a model's `tp_plan` and `ep_plan`: patterns of names, each with a style, as Transformers writes them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

from torch import Tensor, nn

from shardwise_parallel._cuts import Cut
from shardwise_parallel._layout import Axis


class Rule(NamedTuple):
    """What a plan says of one module."""

    name: str  # In the model that is being split.
    module: nn.Module
    style: str
    parent: nn.Module
    owner: nn.Module  # The module that has the plan.

    def refuse(self, problem: str, cure: str) -> NoReturn:
        raise ValueError(f"{self.name} cannot be split: {problem}. {cure}")


@dataclass
class Changes:
    """All that a split is going to do. They are gathered first, so that a refused model stays as it was."""

    cuts: dict[Tensor, Cut] = field(default_factory=dict)
    cut_by: set[tuple[nn.Module, str]] = field(default_factory=set)
    patches: list[Callable[[], object]] = field(default_factory=list)
    split_names: list[str] = field(default_factory=list)  # Of the modules that get slices or patches.

    def cut(self, rule: Rule, name: str, dim: int, axis: Axis, *, is_expert: bool = False) -> None:
        param = getattr(rule.module, name)
        if param is None:
            return
        if not isinstance(param, nn.Parameter) or not param.is_floating_point() or hasattr(param, "__tensor_flatten__"):
            rule.refuse(f"its {name} is no plain floating-point parameter", "Train a quantised model with stage 3.")
        if param.shape[dim] < axis.size:
            rule.refuse(f"its {name} has the shape {tuple(param.shape)}", "Choose a smaller parallel size.")
        cut = Cut(tuple(param.shape), dim, axis, is_expert)
        if self.cuts.setdefault(param, cut) != cut:
            rule.refuse(f"its {name} is tied to one that the plan cuts another way", "Untie it, or change the plan.")
        self.cut_by.add((rule.module, name))


def owners_of(model: nn.Module, attribute: str, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that have such a plan. A wrapper that only lends its model's attributes has none."""
    if inspect.getattr_static(model, attribute, None) is not None and getattr(model, attribute):
        yield name, model
        return
    for key, child in model.named_children():
        yield from owners_of(child, attribute, joined(name, key))


def rules_of(model: nn.Module, attribute: str) -> Iterator[Rule]:
    """A rule for a parameter comes with the module that has it, and under the parameter's name."""
    for prefix, owner in owners_of(model, attribute):
        plan = getattr(owner, attribute)
        if not isinstance(plan, Mapping) or not all(isinstance(each, str) for item in plan.items() for each in item):
            raise TypeError(f'{attribute} must be a dict such as {{"layers.*.up": "colwise"}}, and is {plan!r}.')
        patterns = [(pattern.split("."), style) for pattern, style in plan.items()]
        for path, parent in owner.named_modules():
            members = {
                **dict(parent.named_children()),
                **{n: parent for n, _ in parent.named_parameters(recurse=False)},
            }
            for key, module in members.items():
                name = joined(path, key)
                if style := next((style for parts, style in patterns if _matches(parts, name.split("."))), None):
                    yield Rule(joined(prefix, name), module, style, parent, owner)


def down_to(model: nn.Module, name: str) -> list[nn.Module]:
    """The model, and each module on the way to the one of this name, which is the last."""
    modules = [model]
    for part in filter(None, name.split(".")):
        modules.append(modules[-1].get_submodule(part))
    return modules


def has_forward(module: nn.Module) -> bool:
    """A mere container has none."""
    return type(module).forward is not nn.Module.forward


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def _matches(pattern: list[str], parts: list[str]) -> bool:
    return len(pattern) == len(parts) and all(want in ("*", got) for want, got in zip(pattern, parts, strict=True))
