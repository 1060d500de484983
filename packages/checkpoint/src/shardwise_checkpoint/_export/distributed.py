"""A checkpoint of torch.distributed.checkpoint, in the layout that `get_state_dict` gives."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from shardwise_checkpoint._export.weights import LazyTensor, every
from shardwise_checkpoint._types import Checkpoint, Progress


def optimizer_state(checkpoint: Checkpoint) -> dict[str, Any] | None:
    if not (saved := every(checkpoint, "optimizer")):
        return None
    state: dict[str, dict[str, Any]] = {}
    groups = [{**group, "params": []} for group in saved[0]["groups"]]
    for one in saved:  # Model-parallel ranks each tell of their own parameters.
        for group, own in zip(groups, one["groups"], strict=False):
            group["params"] = list(dict.fromkeys([*group["params"], *own["params"]]))
        for key, scalars in one["state"].items():
            state[key] = scalars | ({"step": torch.tensor(float(scalars["step"]))} if "step" in scalars else {})
    for name, spec in checkpoint.tensors.items():
        if name.startswith("optimizer/"):
            _, kind, key = name.split("/", 2)
            state.setdefault(key, {})[kind] = LazyTensor(checkpoint, name, spec.dtype)
    return {"state": state, "param_groups": groups}


def lazy_bytes(value: Any) -> int:
    if isinstance(value, Mapping):
        return sum(map(lazy_bytes, value.values()))
    return value.nbytes if isinstance(value, LazyTensor) else 0


def write_distributed(state: dict[str, Any], folder: Path, progress: Progress) -> None:
    # These are slow to import.
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
    from torch.distributed.checkpoint.filesystem import FileSystemWriter
    from torch.distributed.checkpoint.state_dict_saver import save

    waiting: dict[int, LazyTensor] = {}

    def placeholders(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: placeholders(item) for key, item in value.items()}
        if not isinstance(value, LazyTensor):
            return value
        placeholder = torch.empty((), dtype=value.dtype, device="cpu").expand(value.shape)
        waiting[id(placeholder)] = value
        return placeholder

    class Planner(DefaultSavePlanner):
        def transform_object(self, write_item: Any, object: Any) -> Any:
            if (lazy := waiting.get(id(object))) is None:
                return super().transform_object(write_item, object)
            progress(lazy.nbytes)
            return lazy.contiguous()

    # The writer holds on to all the tensors of a file until it closes it, hence a file for each.
    writer = FileSystemWriter(folder, single_file_per_rank=False, sync_files=False, per_thread_copy_ahead=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is ")
        try:
            save(placeholders(state), storage_writer=writer, planner=Planner(), no_dist=True)
        except CheckpointException as error:  # It is no Exception, and it hides the cause.
            raise error.failures[0][0] from None
