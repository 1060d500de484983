"""The model in a checkpoint: its weights and their masters, its buffers, and its extra state."""

from __future__ import annotations

import copy
import functools
import hashlib
import json
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._core.checkpoint.contents import Contents
from shardwise._core.checkpoint.inventory import flat, part, place_in_whole, weight_name, whole
from shardwise._core.checkpoint.optimizer_state import with_masters
from shardwise._core.checkpoint.plan import LoadPlan
from shardwise._core.model import ShardedModel
from shardwise._core.updater import Updater
from shardwise_zero_partition import Segment


class WeightsPart:
    def __init__(self, module: nn.Module, model: ShardedModel, updater: Updater | None) -> None:
        self._module = module
        self._model = model
        self._with_masters = [] if updater is None else with_masters(updater)

    def save(self, contents: Contents) -> None:
        inventory = contents.inventory
        left_out: list[str] = []
        saved: dict[Segment, str] = {}
        weights: dict[Segment, Tensor] = {}
        for segment, keys in inventory.keys.items():
            if contents.exclude_frozen and not segment.param.requires_grad:
                left_out += keys
                continue
            saved[segment] = keys[0]
            weights[segment] = segment.current_part()
            name = weight_name(keys[0])
            contents.ranges.append(part(name, segment, weights[segment]))
            contents.aliases |= {weight_name(key): name for key in keys[1:]}
        contents.objects["frozen"] = [keys[0] for s, keys in inventory.keys.items() if not s.param.requires_grad]
        stored = [*saved.values(), *inventory.buffers] if inventory.quantised else []
        if quantised := list(filter(inventory.quantised_weight, stored)):
            contents.objects["quantised"] = quantised
        if left_out:
            contents.objects["frozen_left_out"] = left_out
        contents.objects["shard"] = inventory.shard
        if files := _model_files(self._module):
            contents.objects["model_files"] = files

        with_masters = [segment for segment in self._with_masters if segment in saved]
        for segment in with_masters:
            contents.add_masters(f"master/{saved[segment]}", segment, weights[segment])
        if edited := [saved[segment] for segment in with_masters if segment.unit.masters.await_edits]:
            contents.objects["edited"] = edited

    def plan_load(self, plan: LoadPlan) -> None:
        tensors = plan.checkpoint.tensors
        is_custom = plan.options.load_weights is not None
        load_masters = self._model.settings.checkpoints.load_masters
        has_master = set(self._with_masters)
        edited = {key for keys in plan.source.every("edited") for key in keys}
        for segment, keys in plan.inventory.keys.items():
            if (key := plan.stored_keys.get(segment)) is None:
                plan.missing += [key for key in keys if key not in plan.left_out and not key.startswith("extra/")]
                continue
            name = weight_name(key)
            if is_custom and tensors[name].shape != place_in_whole(segment).shape:
                continue
            precise = f"master/{key}" if load_masters and f"master/{key}" in tensors else name
            if not is_custom:
                origin = name if tensors[name].flat_dtype == segment.unit.dtype else precise
                plan.copy(segment, origin, functools.partial(_weights_of, segment))
            if segment in has_master:
                plan.expect(segment, precise)
                plan.writes.append(functools.partial(self._read_masters, plan, segment, precise, key in edited))

    def _read_masters(self, plan: LoadPlan, segment: Segment, name: str, was_edited: bool) -> None:
        """A loop that edited the weights in each step goes on with whole masters, as it had them."""
        unit = segment.unit
        length = segment.stop - segment.start
        for start in range(0, length, unit.stores.window):
            values = torch.empty(min(unit.stores.window, length - start), dtype=torch.float32, device="cpu")
            plan.read_part(values, name, segment, segment.span[0] + start)
            unit.masters.write(segment.start + start, values, exact=False)
        if was_edited:
            unit.masters.expect_edit()


class BuffersPart:
    """All of the state dict that is not sharded. It goes through the module's own `load_state_dict`."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def save(self, contents: Contents) -> None:
        """The model's buffers are its first rank's. A rank whose own have drifted, as BatchNorm's do, adds them."""
        buffers = contents.inventory.buffers
        digests: dict[int, Any] = {}
        for buffer in buffers.values():
            digest = digests.setdefault(buffer.holders[0], hashlib.sha256())
            digest.update(f"{buffer.name} {buffer.value.shape}".encode())
            digest.update(flat(buffer.value).cpu().view(torch.uint8).numpy())
        mine = {str(first): digest.hexdigest() for first, digest in digests.items()}
        everyone = contents.ranks.exchange(mine)
        drifted = {}
        for key, buffer in buffers.items():
            first = buffer.holders[0]
            if everyone[first].get(str(first)) == mine[str(first)]:
                contents.ranges.append(whole(weight_name(key), buffer.value))
            else:
                drifted[key] = buffer.value.detach()
        if drifted:
            contents.objects["buffers"] = drifted
        if extra := contents.inventory.extra_state:
            contents.objects["extra_state"] = {contents.inventory.expert_names.whole(n): extra[n] for n in extra}

    def plan_load(self, plan: LoadPlan) -> None:
        if plan.options.load_weights is not None or not (values := _read_buffers(plan)):
            return
        inventory = plan.inventory
        live = inventory.state | {buffer.name: buffer.value for buffer in inventory.buffers.values()}
        before = {name: copy.deepcopy(live[name]) for name in values if name in live}

        def load(state: dict[str, Any]) -> None:
            result = self._module.load_state_dict(inventory.partial_state(state), strict=False)
            # An overridden `state_dict` may give names that `load_state_dict` does not know.
            for name in getattr(result, "unexpected_keys", ()):
                if isinstance(target := live.get(name), Tensor) and name in state:
                    target.detach().copy_(state[name])

        plan.attempt(functools.partial(load, values), undo=functools.partial(load, before))


def read_state_dict(plan: LoadPlan) -> dict[str, Any]:
    """All that the checkpoint has of this rank's part of the model, whole and under the module's own names."""
    checkpoint = plan.checkpoint
    local_names = plan.inventory.local_names
    keys = [n.removeprefix("model/") for n in (*checkpoint.tensors, *checkpoint.aliases) if n.startswith("model/")]
    mine = [key for key in keys if not plan.inventory.is_of_other_ranks(key)]
    state = {local_names.get(key, key): checkpoint.tensor(weight_name(key)) for key in mine}
    return plan.inventory.partial_state(state | _read_extra_state(plan))


def _read_extra_state(plan: LoadPlan) -> dict[str, Any]:
    """Under the module's own names. That of this rank's experts may have been saved by other ranks."""
    names = plan.inventory.expert_names
    local_names = {names.whole(name): name for name in plan.inventory.extra_state}
    saved = plan.source.get("extra_state", {})
    if lacking := local_names.keys() - saved.keys():
        saved = saved | {key: each[key] for each in plan.source.every("extra_state") for key in lacking & each.keys()}
    return {local_names.get(key, key): saved[key] for key in saved if key in local_names or names.axis(key) is None}


def _read_buffers(plan: LoadPlan) -> dict[str, Any]:
    source = plan.source
    inventory = plan.inventory
    # The ranks of a tensor group need equal buffers, which they had only if they were one then.
    same_groups = inventory.tensor_size in (None, len(plan.checkpoint.objects.get("shard", ())))
    drifted = (source.own("buffers") if source.same_world and same_groups else None) or {}
    extra = _read_extra_state(plan) if inventory.extra_state else {}
    values = {name: extra[name] for name in inventory.extra_state if name in extra}
    plan.missing += [name for name in inventory.extra_state if name not in extra]
    for key, buffer in inventory.buffers.items():
        if (stored := source.stored([key])) is None:
            plan.missing.append(key)
            continue
        if inventory.quantised_weight(key):  # Made for the state dict, from the quantiser's settings and the parts.
            continue
        value = drifted[key] if key in drifted else plan.checkpoint.tensor(weight_name(stored))
        values[buffer.name] = value.to_sparse(layout=buffer.value.layout) if buffer.value.is_sparse else value
    return values


def _weights_of(segment: Segment) -> Tensor:
    return segment.unit.weights[segment.start : segment.stop]


def _model_files(module: nn.Module) -> dict[str, str]:
    """What `from_pretrained` needs beside the weights of a Transformers model."""
    files = {}
    for name in ("config", "generation_config"):
        if to_json := getattr(getattr(module, name, None), "to_json_string", None):
            files[f"{name}.json"] = to_json()
    if "config.json" in files and not (config := json.loads(files["config.json"])).get("architectures"):
        files["config.json"] = json.dumps(config | {"architectures": [type(module).__name__]}, indent=2)
    return files
