"""The ranks of a tensor group must compute the same thing around their slices. This sees to it, and checks it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from shardwise_comm import RankError, connect
from shardwise_parallel._blanks import Blank
from shardwise_parallel._caches import CACHES
from shardwise_parallel._collectives import all_reduce
from shardwise_parallel._layout import Axis, group_of, link

Inputs = list[tuple[str, tuple[int, ...], list[float]]]  # The name, shape and checksums of each tensor.

# Of a norm. GPU kernels that add in no fixed order differ by far less, and a partial sum by far more.
_TOLERANCE = 1e-2
_MOST_TRIES = 16  # Gradients that say nothing, because they are zero or have overflowed.

_comparisons: WeakIdKeyDictionary = WeakIdKeyDictionary()  # The handle of each parameter's `SameGradient`.


class SameBatch:
    """A pre-hook that gives all ranks the first one's random state, and makes sure that they have the same inputs.

    Dropout then drops the same elements on all of them, and `generate` draws the same tokens. Ranks that split a
    sequence have other elements, and keep their own state. Every process of the job must make one.
    """

    def __init__(self, axis: Axis, kind: Literal["tensor", "sequence"] = "tensor") -> None:
        self._axis = axis
        self._kind = kind
        link(axis)
        self._agree([])

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._agree(describe_inputs(args, kwargs))

    def _agree(self, inputs: Inputs) -> None:
        group = group_of(self._axis)
        group.sequencer.meet(f"the forward pass of a {self._kind}-parallel model")
        everyone = group.all_gather_object((inputs, random_state()))
        first_inputs, first_states = everyone[0]
        for rank, (theirs, _) in zip(group.ranks, everyone, strict=True):
            require_same_inputs(self._kind, (group.ranks[0], rank), first_inputs, theirs)
        if self._kind == "tensor":
            set_random_state(first_states)


def describe_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
    return [(name, tuple(x.shape), _checksums(x)) for name, x in _tensors({**dict(enumerate(args)), **kwargs})]


def require_same_inputs(kind: str, ranks: tuple[int, int], first: Inputs, other: Inputs) -> None:
    if (name := _difference(first, other)) is not None:
        raise RankError(
            f"Ranks {ranks[0]} and {ranks[1]} split one model, but differ in {name}. Give the ranks of a "
            f"{kind} group the same batches: share out the data by engine.mpu.get_data_parallel_rank(), or "
            "by shardwise.data_share(model) after shard."
        )


def random_state() -> list[Any]:
    """Of torch's generators, in a form that pickles quickly."""
    device = connect().device
    on_device = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [state.numpy() for state in (torch.get_rng_state(), *on_device)]


def set_random_state(states: list[Any]) -> None:
    torch.set_rng_state(torch.from_numpy(states[0]))
    for state in states[1:]:
        torch.cuda.set_rng_state(torch.from_numpy(state), connect().device)


class SameGradient:
    """Compares the ranks' first gradient of a parameter that all hold whole. They differ if the plan is incomplete."""

    def __init__(self, name: str, param: Tensor, axis: Axis) -> None:
        self._name = name
        self._axis = axis
        self._tries = 0
        if (earlier := _comparisons.get(param)) is not None:
            earlier.remove()
        self._handle = param.register_hook(unserializable_hook(lambda g: self._compare(g)))  # noqa: PLW0108
        _comparisons[param] = self._handle

    @torch.no_grad()
    def _compare(self, gradient: Tensor) -> None:
        own = gradient.to_dense()
        own = own.to(torch.promote_types(own.dtype, torch.float32))
        mean = all_reduce(own, self._axis).div_(self._axis.size)
        norms = all_reduce(torch.stack([torch.dist(own, mean), own.norm()]), self._axis)
        apart, size = (0.0, 1.0) if self._axis.is_simulated else norms.tolist()
        self._tries += 1
        if 0 < size < math.inf or self._tries == _MOST_TRIES:
            self._handle.remove()
        if apart > _TOLERANCE * size:
            raise RankError(
                f"The ranks of a tensor group have different gradients for {self._name}, which all of them hold whole. "
                "Give them the same labels and the same loss. If they have those, some code reads a split weight "
                "directly, or the model's tp_plan lacks a rule: a module that sees only one rank's heads needs "
                '"replicated_with_grad_allreduce".'
            )


def _tensors(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield f"the input {name}", value
    elif isinstance(value, Mapping | list | tuple):
        # A cache has each rank's own heads.
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            if key not in CACHES:
                yield from _tensors(each, f"{name}.{key}".lstrip("."))


@torch.no_grad()
def _checksums(x: Tensor) -> list[float]:
    """Whole numbers must be equal, and others close. So for those, the second value is the tolerance."""
    if isinstance(x, Blank) or x.is_meta or x.layout != torch.strided or x.is_nested or x.is_complex():
        return [0, 0]
    if not x.is_floating_point():
        flat = x.flatten().long()
        return [(flat * (torch.arange(len(flat), device=x.device) % 8191 + 1)).sum().item(), 0]
    flat = x.flatten().float().nan_to_num(0, 0, 0).clamp(-1e4, 1e4)  # A mask may hold the least number that there is.
    probe = torch.arange(len(flat), device=x.device, dtype=torch.float32).sin_()
    return torch.stack([(flat * probe).sum(), _TOLERANCE * flat.norm()]).tolist()


def _difference(first: list[Any], other: list[Any]) -> str | None:
    if [name for name, *_ in first] != [name for name, *_ in other]:
        return "which inputs they give"
    for (name, shape, (value, tolerance)), (_, their_shape, (theirs, _)) in zip(first, other, strict=True):
        if shape != their_shape or abs(value - theirs) > tolerance:
            return str(name)
    return None
