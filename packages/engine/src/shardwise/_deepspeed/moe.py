"""Tells the parameters of experts from those that all ranks share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from torch import Tensor

P = TypeVar("P", bound=Tensor)


def is_moe_param(param: Tensor) -> bool:
    """Whether the parameter is marked as an expert's, with `allreduce = False`."""
    return not getattr(param, "allreduce", True)


def split_params_into_shared_and_expert_params(params: Iterable[P]) -> tuple[list[P], list[P]]:
    """The parameters that are not marked as an expert's, and those that are."""
    listed = list(params)
    return [p for p in listed if not is_moe_param(p)], [p for p in listed if is_moe_param(p)]


def split_params_into_different_moe_groups_for_optimizer(
    param_groups: Mapping[str, Any] | Iterable[Mapping[str, Any]], max_group_size: float | None = 178_956_971
) -> list[dict[str, Any]]:
    """Give experts parameter groups of their own.

    Args:
        param_groups: One group or several. They are left as they are.
        max_group_size: The most elements in a group of experts, unless one parameter is larger. None means no limit.

    Returns:
        The given groups without their experts, followed by groups of experts that inherit their settings. Those have
        `moe: True`, and their parameters' `group_name` as their `name`.

    Raises:
        TypeError: A group is no dict.
        ValueError: An expert's parameter has no `group_name`.
    """
    if isinstance(param_groups, Mapping):
        param_groups = [param_groups]
    shared_groups = []
    expert_groups = []
    for group in param_groups:
        if not isinstance(group, Mapping):
            raise TypeError(f"Expected groups such as {{'params': model.parameters()}}, not a {type(group).__name__}.")
        params = group["params"]
        shared, experts = split_params_into_shared_and_expert_params([params] if isinstance(params, Tensor) else params)
        shared_groups.append({**group, "params": shared})
        by_name: dict[str, list[Tensor]] = {}
        for param in experts:
            name = getattr(param, "group_name", None)
            if name is None:
                raise ValueError("A parameter has allreduce = False but no group_name. Set it, such as 'ep_size_2'.")
            by_name.setdefault(name, []).append(param)
        for name, members in by_name.items():
            expert_groups += [
                {**group, "name": name, "moe": True, "params": run} for run in _runs(members, max_group_size)
            ]
    return shared_groups + expert_groups


def is_moe_param_group(param_group: Mapping[str, Any]) -> bool:
    """Whether an optimizer's group is marked as one of experts."""
    return bool(param_group.get("moe"))


def configure_moe_param_groups(model_parameters: list[Any]) -> list[Any]:
    """Groups in which the experts are apart, from a list of parameters or of groups. Marked groups stay as they are."""
    if all(isinstance(item, Tensor) for item in model_parameters):
        model_parameters = [{"params": model_parameters, "name": "dense-params"}]
    if any(isinstance(group, Mapping) and "moe" in group for group in model_parameters):
        return model_parameters
    return split_params_into_different_moe_groups_for_optimizer(model_parameters)


def _runs(params: list[Tensor], limit: float | None) -> Iterator[list[Tensor]]:
    run: list[Tensor] = []
    size = 0
    for param in params:
        elements = getattr(param, "ds_numel", param.numel())  # A sharded parameter reports no elements.
        if run and limit is not None and size + elements > limit:
            yield run
            run = []
            size = 0
        run.append(param)
        size += elements
    yield run
