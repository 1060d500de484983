"""Plan from a config, and write the choice back into one."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from shardwise._deepspeed.config import Config, load_config
from shardwise._deepspeed.config.loading import Source, examine
from shardwise._planner.errors import PlanError
from shardwise._planner.planner import Hardware, Planner
from shardwise._planner.results import Plan
from shardwise._planner.sizes import parse_size
from shardwise._planner.sources import ModelSource, find_subject

# What stands in for each key that Trainer has yet to fill in, of those that change the memory much.
_TAKEN = {
    "bf16.enabled": "false",
    "fp16.enabled": "false",
    "train_micro_batch_size_per_gpu": "{batch}",
    "gradient_accumulation_steps": "1",
}


def plan(
    model: ModelSource,
    *,
    ranks: int,
    memory: int | str,
    tokens: int | None = None,
    batch: int | None = None,
    inputs: Any = None,
    config: Source | None = None,
    host_memory: int | str | None = None,
    nvme_path: str | os.PathLike[str] | None = None,
    device: str = "cuda",
) -> Plan:
    """Predict each rank's memory and traffic for every way to train, and choose the fastest that fits.

    Args:
        model: A module, which is left as it is, a function that builds one, "module:function", or a Hugging Face
            model's name or folder.
        ranks: The number of data-parallel ranks.
        memory: Of one device: bytes, or text such as "80GB".
        tokens: The model is run on `batch` sequences of this length.
        batch: The sequences in one rank's micro-batch. By default the config's, or 1.
        inputs: In place of `tokens`, one micro-batch: a tensor, a tuple or a dict. With neither, no activations count.
        config: It gives everything but the stage and the offloads that it leaves open. By default bf16 with AdamW.
        host_memory: What one rank may offload to the host. By default there is no limit.
        nvme_path: A folder that allows offload to disk.
        device: "cuda" or "cpu", on which the ranks will compute.

    Returns:
        The plan. If nothing fits, its `choice` is None and its notes say what would.

    Raises:
        PlanError: An argument is wrong, or the model cannot run on tensors without values.
        ConfigError: The config is not valid.
    """
    for name, number in {"ranks": ranks, "tokens": tokens, "batch": batch}.items():
        if (number is not None or name == "ranks") and (type(number) is not int or number < 1):
            raise PlanError(f"{name} is {number!r}, but must be a whole number of at least 1.")
    if device not in ("cuda", "cpu"):
        raise PlanError(f"device is {device!r}, but must be 'cuda' or 'cpu'.")
    if tokens is not None and inputs is not None:
        raise PlanError("Both tokens and inputs were given. Give one of them.")
    host = None if host_memory is None else _size("host_memory", host_memory)
    folder = None if nvme_path is None else os.fspath(nvme_path)
    hardware = Hardware(ranks, _size("memory", memory), host, folder, on_host=device == "cpu")
    checked, unfilled = _config(config, batch, ranks)
    batch = batch or checked.train_micro_batch_size_per_gpu
    tokens = tokens or (checked.shardwise.tokens if inputs is None else None)
    subject = find_subject(model, inputs, batch, tokens)
    if taken := [f"{key} as {value.format(batch=batch)}" for key, value in _TAKEN.items() if key in unfilled]:
        caveat = f'Where the config says "auto", the plan takes {", ".join(taken)}. Set any that will differ.'
        subject = dataclasses.replace(subject, caveats=(*subject.caveats, caveat))
    return Planner(subject, checked, hardware).plan()


def _size(name: str, value: int | str) -> int:
    try:
        return parse_size(value)
    except ValueError as error:
        raise PlanError(f"{name} is {value!r}, but {error}.") from None


def _config(source: Source | None, batch: int | None, ranks: int) -> tuple[Config, list[str]]:
    """The config, and its keys that are still "auto"."""
    if source is None:
        source = {"train_micro_batch_size_per_gpu": batch or 1, "bf16": {"enabled": True}}
        source = {**source, "optimizer": {"type": "AdamW", "params": {}}}
    # One that Trainer is going to complete keeps its "auto" values.
    unfilled = examine(source, world_size=None, early=True)[1].unfilled
    config = load_config(source, world_size=None if unfilled else ranks)
    micro = config.train_micro_batch_size_per_gpu
    if batch not in (None, micro) and "train_micro_batch_size_per_gpu" in config.model_fields_set:
        raise PlanError(f"batch is {batch}, but the config's micro-batch is {micro}. Leave batch out.")
    return config, unfilled
