"""Find out what will fit before the run, as `shardwise plan` does."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from shardwise._deepspeed.config import Config, load_config
from shardwise._deepspeed.config.loading import Source, examine
from shardwise._planner.errors import PlanError
from shardwise._planner.planner import Hardware, Planner
from shardwise._planner.results import Plan, Row
from shardwise._planner.sizes import parse_size
from shardwise._planner.sources import ModelSource, find_subject

__all__ = ["Plan", "PlanError", "Row", "plan"]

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

    `model` is a module, which is left as it is, a function that builds one, "module:function", or a Hugging Face
    model's name or folder. It is run on `batch` sequences of `tokens`, or on `inputs`: a tensor, a tuple or a dict.
    `config` gives everything but the stage, and defaults to bf16 with AdamW. Sizes are for one rank.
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
