"""Split a model over the axes of a layout, before a trainer shards it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._core.offload.stores import open_stores
from shardwise._core.settings import Offloading, Settings
from shardwise._core.trainer import trained_parameters
from shardwise._core.wording import Wording
from shardwise_comm import Group, Mesh
from shardwise_parallel import Cut, Layout, Split, cuts_of, plan_split
from shardwise_zero_partition import Options, Policy, make_plain, materialize, segment_of, sharding_each, takes_slices
from shardwise_zero_partition.stores import Stores


def split_model(
    model: nn.Module,
    optimizer: Optimizer | None,
    layout: Layout,
    settings: Settings,
    group: Group,
    *,
    fused: bool,
    wording: Wording,
    **plan: Any,
) -> dict[Tensor, Cut]:
    """Split it in place, and give this rank's cuts. Every rank must call it. A plan that is refused changes nothing.

    A model on the meta device first gets its values as an unsplit one does, in shards over all ranks. From there on it
    is like one that was built in shards: one parameter at a time is whole, and at stage 3 its slice is sharded at once.

    Args:
        group: The ranks of `layout.data`.
        plan: The keywords of `plan_split`.
    """
    found = plan_split(model, layout, **plan)
    if optimizer is not None and not found.cuts.keys().isdisjoint(trained_parameters(optimizer)):
        _require_slices_work(optimizer, settings, group, fused, wording)
    shards_parameters = Policy.of_stage(settings.sharding.stage).shards_parameters
    offloading = settings.offload if shards_parameters else Offloading()
    with contextlib.closing(open_stores(offloading, group.everyone, state=False)) as stores:
        if found.takes_values:
            options = settings.sharding if shards_parameters else Options()  # Below stage 3, the cast comes later.
            materialize(model, group.everyone, lambda _: True, options, stores.for_construction())
        if shards_parameters:
            _apply_in_shards(found, model, optimizer, layout, group, stores)
        else:
            found.apply(optimizer, fetch=make_plain)
    mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)
    if mixin is not None and layout.experts.size > 1:
        _generate_in_step(mixin)
    return found.cuts


def meshes_of_experts(cuts: Mapping[Tensor, Cut], layout: Layout, mesh: Mesh) -> dict[Tensor, Mesh]:
    """For each of the experts among the cuts, the ranks that hold the same. Every rank must call it."""
    if layout.experts.size == 1:
        return {}
    (holders,) = mesh.submeshes([layout.expert_data.ranks])
    return {param: holders for param, cut in cuts.items() if cut.is_expert}


def _apply_in_shards(
    found: Split, model: nn.Module, optimizer: Optimizer | None, layout: Layout, group: Group, stores: Stores
) -> None:
    """What was in shards before is so afterwards, among the ranks that now hold it."""
    experts = meshes_of_experts(found.cuts, layout, Mesh.over(group))
    segments = filter(None, map(segment_of, model.parameters()))
    sharded = {segment.param for segment in segments if segment.unit.policy.shards_parameters}
    with sharding_each(group, stores) as shard:

        def keep(name: str, param: Any) -> None:
            if param in sharded:
                shard(name, param, experts.get(param))

        found.apply(optimizer, fetch=make_plain, keep=keep)


def _require_slices_work(optimizer: Optimizer, settings: Settings, group: Group, fused: bool, wording: Wording) -> None:
    if not takes_slices(optimizer, group.device, fused=fused, element_wise=settings.step.element_wise):
        raise ValueError(
            f"{type(optimizer).__name__} is not known to update each element by itself, so it might treat a slice "
            "otherwise than the whole weight. With tensor or expert parallelism use Adam, SGD or their like, or "
            f"Shardwise's own Muon or Lamb. For an element-wise optimizer of your own, {wording.vouch}."
        )


@functools.cache
def _generate_in_step(mixin: Any) -> None:
    """A rank whose texts have ended must go on running its experts for the others."""
    generate = mixin.generate
    signature = inspect.signature(generate)

    @functools.wraps(generate)
    def generate_in_step(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(cut.is_expert for cut in cuts_of(model).values()):
            return generate(model, *args, **kwargs)
        call = signature.bind(model, *args, **kwargs)
        call.arguments["synced_gpus"] = True
        return generate(*call.args, **call.kwargs)

    mixin.generate = generate_in_step
