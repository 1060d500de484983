"""The optimizer's state at stage 0. DeepSpeed saves it by position, so the parameters' names must be worked out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from shardwise_checkpoint._deepspeed.archive import Stored
from shardwise_checkpoint._deepspeed.pieces import Optimizer, Trained, end_to_end, entire
from shardwise_checkpoint._deepspeed.sharded import per_element

Names = Sequence[Sequence[str]]  # The parameters of each group.


def read_unsharded(wrapper: dict[str, Any], weights: Mapping[str, Stored], hint: Names | None) -> Optimizer:
    """`weights` are the model's parameters, frozen ones too, in the model's order."""
    if "fp32_groups_flat" in wrapper:
        return _read_flat(wrapper, weights)
    inner = wrapper.get("optimizer_state_dict", wrapper)
    groups = inner["param_groups"]
    masters = wrapper.get("fp32_groups")
    states = [[inner["state"].get(slot, {}) for slot in group["params"]] for group in groups]

    def fits(group: int, position: int, key: str) -> bool:
        if masters:
            return entire(weights[key]).same_as(entire(masters[group][position]))
        shapes = [value.shape for name, value in states[group][position].items() if per_element(name, value)]
        return not shapes or weights[key].shape in shapes

    sizes = [len(group) for group in states]
    offers = [hint or [], [group.get("param_names", []) for group in groups]]
    names = next((offer for offer in offers if _agree(offer, sizes, weights, fits)), None)
    names = names or _deduce(sizes, list(weights), fits)
    if names is None:
        return Optimizer(groups, {}, wrapper, unnamed=bool(masters or inner["state"]))
    params = {}
    for group, keys in enumerate(names):
        for position, key in enumerate(keys):
            params[key] = trained = Trained(group, entire(masters[group][position]) if masters else None)
            for name, value in states[group][position].items():
                if name != "step" and isinstance(value, Stored) and value.shape == weights[key].shape:
                    trained.tensors[name] = entire(value)
                else:
                    trained.scalars[name] = value
    return Optimizer(groups, params, wrapper)


def _agree(names: Names, sizes: list[int], known: Mapping[str, Stored], fits: Callable[[int, int, str], bool]) -> bool:
    return [len(keys) for keys in names] == sizes and all(
        key in known and fits(group, position, key)
        for group, keys in enumerate(names)
        for position, key in enumerate(keys)
    )


def _deduce(sizes: list[int], free: list[str], fits: Callable[[int, int, str], bool]) -> Names | None:
    """The names, if only one choice keeps each group in the model's order.

    A group has one choice if taking the first that fits from the front gives the same as from the back.
    """

    def greedy(group: int, positions: Iterable[int], keys: Iterable[str]) -> list[str]:
        rest = iter(keys)
        return [next((key for key in rest if fits(group, position, key)), "") for position in positions]

    found: dict[int, list[str]] = {}
    for _ in sizes:  # Each group that is found leaves the others fewer choices.
        for group, size in enumerate(sizes):
            if group in found:
                continue
            keys = greedy(group, range(size), free)
            if all(keys) and keys == greedy(group, reversed(range(size)), reversed(free))[::-1]:
                found[group] = keys
                taken = set(keys)
                free = [key for key in free if key not in taken]
    return [found[group] for group in range(len(sizes))] if len(found) == len(sizes) else None


def _read_flat(wrapper: dict[str, Any], weights: Mapping[str, Stored]) -> Optimizer:
    """Each group is one flat master, and its 16-bit weights are views of one storage with the same layout."""
    inner = wrapper["optimizer_state_dict"]
    groups = inner["param_groups"]
    storages: dict[str, dict[str, Stored]] = defaultdict(dict)
    for key, weight in weights.items():
        storages[weight.record][key] = weight
    params = {}
    for group, flat in enumerate(wrapper["fp32_groups_flat"]):
        record = next((record for record, views in storages.items() if _rounded_from(views.values(), flat)), None)
        if record is None:
            return Optimizer(groups, {}, wrapper, unnamed=True)
        state = inner["state"].get(groups[group]["params"][0], {})
        scalars = {name: value for name, value in state.items() if not per_element(name, value)}
        for key, view in storages.pop(record).items():
            tensors = {name: end_to_end([state[name]], view.offset, view.shape) for name in state.keys() - scalars}
            params[key] = Trained(group, end_to_end([flat], view.offset, view.shape), tensors, scalars)
    return Optimizer(groups, params, wrapper)


def _rounded_from(views: Iterable[Stored], flat: Stored) -> bool:
    views = list(views)
    return max(view.offset + view.size for view in views) == flat.size and all(
        entire(view).same_as(end_to_end([flat], view.offset, view.shape)) for view in views
    )
