"""Turn an engine into ranges and objects."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

import shardwise_kernels as kernels
from shardwise._core.checkpoint import optimizer_state, random_state
from shardwise._core.checkpoint.inventory import Inventory, flat, part, weight_name, whole
from shardwise._deepspeed.data import DistributedLoader
from shardwise_checkpoint import Range, Ranks
from shardwise_offload import evict, place_of
from shardwise_zero_partition import Unit
from shardwise_zero_partition.stores import Job

if TYPE_CHECKING:
    from shardwise._deepspeed.engine import DeepSpeedEngine

COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")


class Contents:
    """The ranges are views of the live state. All ranks must have met."""

    def __init__(self, engine: DeepSpeedEngine, ranks: Ranks, exclude_frozen: bool) -> None:
        self.ranges: list[Range] = []
        self.aliases: dict[str, str] = {}
        self.objects: dict[str, Any] = {"counters": {name: getattr(engine, name) for name in COUNTERS}}
        self._engine, self._inventory = engine, Inventory(engine.module, engine._model, ranks)
        self._add_gradients(ranks)
        self._add_buffers(ranks)
        with ranks.together():
            self._add_weights(exclude_frozen)
            self._add_optimizer()
            self._add_the_rest()
        windows = _Windows()
        self.is_on_disk = any(map(_is_on_disk, self.ranges))
        self.ranges = [windows.over(item) if _is_on_disk(item) else item for item in self.ranges]

    def _add_weights(self, exclude_frozen: bool) -> None:
        left_out: list[str] = []
        for segment, keys in self._inventory.keys.items():
            if exclude_frozen and not segment.param.requires_grad:
                left_out += keys
                continue
            name = weight_name(keys[0])
            self.ranges.append(part(name, segment, segment.unit.weights[segment.start : segment.stop]))
            self.aliases |= {weight_name(key): name for key in keys[1:]}
        self.objects["frozen"] = [keys[0] for s, keys in self._inventory.keys.items() if not s.param.requires_grad]
        if left_out:
            self.objects["frozen_left_out"] = left_out

    def _add_optimizer(self) -> None:
        if (optimizer := self._engine.optimizer) is None:
            return
        keys = {segment: some[0] for segment, some in self._inventory.keys.items()}
        saved = {item.name for item in self.ranges}
        self.objects["optimizer"], tensors = optimizer_state.describe(optimizer, keys)
        self.objects["loss_scale"] = optimizer._guard.state_dict()
        for segment, state, value, is_part in tensors:
            name = f"optimizer/{state}/{keys[segment]}"
            self.ranges.append(part(name, segment, value) if is_part else whole(name, value))
        refined = [s for s in optimizer_state.refined(optimizer) if s in keys and weight_name(keys[s]) in saved]
        stores, units = self._engine._model.stores, dict.fromkeys(segment.unit for segment in refined)
        for on_host in (True, False):
            some = [unit for unit in units if stores.is_away(unit.master(refresh=False)) == on_host]
            stores.walk((job for unit in some for job in _refreshes(unit, stores.window)), on_host)
        for segment in refined:
            master = segment.unit.master(refresh=False)[segment.start : segment.stop]
            self.ranges.append(part(f"master/{keys[segment]}", segment, master))

    def _add_gradients(self, ranks: Ranks) -> None:
        """In the middle of accumulation."""
        engine, model = self._engine, self._engine._model
        self.objects["counters"]["accumulation_steps"] = engine.gradient_accumulation_steps()
        if engine.optimizer is None or not any(ranks.exchange(model.has_gradients)):
            return
        model.finish_gradients("save_checkpoint", step_follows=False)
        self.objects["counters"]["gradient_scale"] = engine.optimizer.loss_scale
        for unit in model.units:
            for segment in unit.with_gradient():
                if segment in self._inventory.keys and (gradient := unit.gradient) is not None:
                    name = f"gradient/{self._inventory.keys[segment][0]}"
                    self.ranges.append(part(name, segment, gradient[segment.start : segment.stop]))

    def _add_buffers(self, ranks: Ranks) -> None:
        """The model's buffers are its first rank's. A rank whose own have drifted, as BatchNorm's do, adds them."""
        others = self._inventory.others
        digests: dict[int, Any] = {}
        for other in others.values():
            digest = digests.setdefault(other.holders[0], hashlib.sha256())
            digest.update(f"{other.name} {other.value.shape}".encode())
            digest.update(flat(other.value).cpu().view(torch.uint8).numpy())
        mine = {str(first): digest.hexdigest() for first, digest in digests.items()}
        everyone, own = ranks.exchange(mine), {}
        for key, other in others.items():
            first = other.holders[0]
            if everyone[first].get(str(first)) == mine[str(first)]:
                self.ranges.append(whole(weight_name(key), other.value))
            else:
                own[key] = other.value.detach()
        if own:
            self.objects["buffers"] = own

    def _add_the_rest(self) -> None:
        engine = self._engine
        self.objects["shard"] = self._inventory.shard
        self.objects["counters"]["dp_world_size"] = engine.dp_world_size
        self.objects["random"] = random_state.capture(engine.device)
        if self._inventory.extra_state:
            self.objects["extra_state"] = self._inventory.extra_state
        if hasattr(engine.lr_scheduler, "state_dict"):
            self.objects["scheduler"] = engine.lr_scheduler.state_dict()
            self.objects["scheduler_kind"] = type(engine.lr_scheduler).__name__
        if isinstance(engine.training_dataloader, DistributedLoader):
            self.objects["loader"] = engine.training_dataloader._position(engine.dp_world_size)
        if files := _model_files(engine.module):
            self.objects["model_files"] = files


class _Windows:
    """What lies on disk passes through memory a window at a time."""

    def __init__(self) -> None:
        self._last = torch.empty(0, device="cpu")

    def over(self, item: Range) -> Range:
        def window(start: int, stop: int) -> Tensor:
            assert isinstance(item.data, Tensor)
            evict(self._last)
            self._last = item.data[start - item.start : stop - item.start]
            return self._last

        return dataclasses.replace(item, data=window)


def _is_on_disk(item: Range) -> bool:
    return isinstance(item.data, Tensor) and place_of(item.data) == "nvme"


def _refreshes(unit: Unit, size: int) -> Iterator[Job]:
    """Weights that were edited since the last step have not reached their masters yet."""

    def job(master: Tensor, weights: Tensor) -> Job:
        return Job([weights], [master], lambda staged: kernels.refresh_master(staged(master), staged(weights)))

    return map(job, unit.master(refresh=False).split(size), unit.weights.split(size))


def _model_files(module: nn.Module) -> dict[str, str]:
    """What `from_pretrained` needs beside the weights of a Transformers model."""
    files = {}
    for name in ("config", "generation_config"):
        if to_json := getattr(getattr(module, name, None), "to_json_string", None):
            files[f"{name}.json"] = to_json()
    if "config.json" in files and not (config := json.loads(files["config.json"])).get("architectures"):
        files["config.json"] = json.dumps(config | {"architectures": [type(module).__name__]}, indent=2)
    return files
