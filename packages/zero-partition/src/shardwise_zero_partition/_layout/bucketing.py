"""Choose the units. It is a pure function of the model's structure, so every rank chooses alike."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from shardwise_zero_partition._layout.mesh_info import MeshInfo
from shardwise_zero_partition._layout.options import Options
from shardwise_zero_partition._layout.policy import Policy
from shardwise_zero_partition._torch_private import own_parameters

_TOGETHER = "_shardwise_keep_together"
_APART = "_shardwise_keep_apart"
_SMALL_BUCKET = 1 << 20  # Below this, latency rules.
_LARGE_BUCKET = 1 << 26  # Above this, nothing more is gained.


class Wire(NamedTuple):
    """The bits to which a sharded parameter is rounded when it travels. With 0 it is not."""

    weights: int = 0
    gradients: int = 0


EXACT = Wire()


@dataclass(frozen=True)
class Member:
    """A parameter that is to go into a unit."""

    name: str
    param: nn.Parameter
    dtype: torch.dtype  # The one that it will have.
    mesh_info: MeshInfo
    sparse: bool = False  # Whether only the touched rows of its gradient travel.
    counts_in_norm: bool = True  # False if another model-parallel rank holds it too, and counts it.
    alignment: int = 1  # Shards may cut it only at multiples of this.
    part_of: nn.Parameter | None = None  # The quantised parameter whose codes or scales it is.
    stays_whole: bool = False
    wire: Wire = EXACT  # It applies only if the parameter goes into a block.

    @property
    def listed(self) -> nn.Parameter:
        """The parameter by which a module knows it."""
        return self.param if self.part_of is None else self.part_of

    @property
    def common_name(self) -> str:
        """The same on every rank, although ranks may number their experts differently."""
        return without_numbers(self.name) if self.mesh_info.is_expert else self.name

    @property
    def numel(self) -> int:
        return self.param.shape.numel()


@dataclass
class BlockPlan:
    """Parameters that are gathered together, and the module whose forward needs all of them."""

    name: str
    module: nn.Module | None
    units: list[list[Member]] = field(default_factory=list)


class _Claim(NamedTuple):
    name: str
    module: nn.Module | None
    params: list[int]  # Their ids.


def keep_together(module: nn.Module, together: bool = True) -> None:
    """Gather all of this module's parameters at once, however many they are. Call it before sharding.

    Args:
        module: A module of the model.
        together: False takes the hint back.
    """
    setattr(module, _TOGETHER, together)


def is_kept_together(module: nn.Module) -> bool:
    """Whether `keep_together` has marked this very module."""
    return bool(vars(module).get(_TOGETHER))


def keep_apart(module: nn.Module) -> None:
    """Gather this module's children one at a time, however small they are. Call it before sharding.

    `keep_together`, on it or on a module around it, overrules this.
    """
    setattr(module, _APART, True)


def without_numbers(name: str) -> str:
    return re.sub(r"\d+", "N", name)


def choose_units(
    model: nn.Module, members: Sequence[Member], options: Options, can_shard: Callable[[nn.Parameter], bool]
) -> tuple[list[list[Member]], list[BlockPlan]]:
    """The buckets of parameters that stay whole, and the blocks of those that do not."""
    policy = Policy.of_stage(options.stage)
    total = sum(member.numel for member in members)
    # TorchScript reads its parameters where no hook can see it.
    scripted = {id(p) for m in model.modules() if isinstance(m, torch.jit.ScriptModule) for p in m.parameters()}
    hooked = {id(p) for p in model.parameters()} - scripted
    whole = []
    whole_numel = 0
    sharded: dict[int, list[Member]] = {}  # By the listed parameter.
    for member in members:
        size = max(member.numel, member.listed.shape.numel())  # Scales go where their codes go.
        is_small = size <= options.resident_size and whole_numel + member.numel <= options.resident_total
        is_shardable = member.numel and id(member.listed) in hooked and can_shard(member.param)
        if policy.shards_parameters and is_shardable and not is_small and not member.stays_whole:
            sharded.setdefault(id(member.listed), []).append(member)
        else:
            whole.append(member)
            whole_numel += member.numel

    # Several buckets even under a huge limit: with one, nothing overlaps and the buffer is as large as the model.
    bucket_limit = min(options.reduce_bucket, max(_SMALL_BUCKET, min(total // 16, _LARGE_BUCKET)))
    if policy.gathers_after_update and options.gather_bucket:
        bucket_limit = min(bucket_limit, options.gather_bucket)
    buckets = [bucket for kind in _by_kind(reversed(whole)) for bucket in _fill(kind, bucket_limit)]

    live_limit = options.max_live // 2 if options.prefetch else options.max_live  # Room to gather the next one.
    # Not the bucket size: Trainer sets that to one matrix's, and a block for each matrix triples the host's work.
    block_limit = min(live_limit, max(_SMALL_BUCKET, total // 4))
    return buckets, _blocks(model, sharded, block_limit)


def _by_kind(members: Iterable[Member]) -> list[list[Member]]:
    """The members that may share a buffer. A sparse table shares with none."""
    kinds: dict[object, list[Member]] = {}
    for member in members:
        kind = (member.dtype, member.param.requires_grad, member.mesh_info, member.sparse and member.name, member.wire)
        kinds.setdefault(kind, []).append(member)
    return list(kinds.values())


def _fill(members: list[Member], limit: int) -> Iterator[list[Member]]:
    bucket: list[Member] = []
    size = 0
    for member in members:
        if bucket and size + member.numel > limit:
            yield bucket
            bucket = []
            size = 0
        bucket.append(member)
        size += member.numel
    yield bucket


def _blocks(model: nn.Module, sharded: dict[int, list[Member]], limit: int) -> list[BlockPlan]:
    claims = list(_claims("model", model, sharded, limit, whole_allowed=False, seen=set()))
    # A weight that two blocks use stands alone, so that neither has to gather the other for it.
    uses = Counter(key for claim in claims for key in claim.params)
    blocks = [BlockPlan(sharded[key][0].name, None, _by_kind(sharded[key])) for key, count in uses.items() if count > 1]
    for claim in claims:
        if members := [member for key in claim.params if uses[key] == 1 for member in sharded[key]]:
            blocks.append(BlockPlan(claim.name, claim.module, _by_kind(members)))
    return blocks


def _claims(
    name: str, module: nn.Module, sharded: dict[int, list[Member]], limit: int, whole_allowed: bool, seen: set[int]
) -> Iterator[_Claim]:
    """Cut the module tree into pieces of at most `limit`: the layers of its stacks, and what lies around them."""
    if id(module) in seen:
        return
    seen.add(id(module))
    inside = [id(p) for p in module.parameters() if id(p) in sharded]
    if not inside:
        return
    has_forward = getattr(module.forward, "__func__", None) is not nn.Module.forward
    fits = sum(member.numel for key in inside for member in sharded[key]) <= limit
    is_layer = whole_allowed and has_forward and fits and not any(_APART in vars(one) for one in module.modules())
    if is_layer or is_kept_together(module):
        yield _Claim(name, module, inside)
        return
    direct = dict.fromkeys(id(p) for p in own_parameters(module) if id(p) in sharded)
    for bucket in _fill([sharded[key][0] for key in direct], limit):
        yield _Claim(name, None, [id(member.listed) for member in bucket])
    for child_name, child in module.named_children():
        may_be_layer = _is_stack(module) or not any(map(_is_stack, child.modules()))
        yield from _claims(f"{name}.{child_name}", child, sharded, limit, may_be_layer, seen)


def _is_stack(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
