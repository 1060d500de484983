"""A layout under Megatron's names, and under those of DeepSpeed's registry of process groups."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from shardwise._deepspeed.parallel import sequence_size
from shardwise_parallel import Layout

_published: dict[object, Any] = {}  # The mpus of the open engines, the oldest first.


class LayoutMpu:
    """The engine reads it like any other mpu. It is `engine.mpu`.

    Attributes:
        is_sliced: Whether the script gives each rank of a sequence group only its own tokens.
        splits_in_eval: Whether sequences are split in evaluation mode too.
    """

    def __init__(self, layout: Layout, *, is_sliced: bool = False, splits_in_eval: bool = True) -> None:
        self.layout = layout
        self.is_sliced = is_sliced
        self.splits_in_eval = splits_in_eval

    def get_data_parallel_group(self) -> Any:
        return self.layout.batches.process_group

    def get_data_parallel_rank(self) -> int:
        return self.layout.batches.rank

    def get_data_parallel_world_size(self) -> int:
        return self.layout.batches.size

    def get_tensor_model_parallel_group(self) -> Any:
        return self.layout.tensor.process_group

    def get_tensor_model_parallel_rank(self) -> int:
        return self.layout.tensor.rank

    def get_tensor_model_parallel_world_size(self) -> int:
        return self.layout.tensor.size

    def get_sequence_parallel_group(self) -> Any:
        return self.layout.sequence.process_group

    def get_sequence_parallel_rank(self) -> int:
        return self.layout.sequence.rank

    def get_sequence_parallel_world_size(self) -> int:
        return self.layout.sequence.size

    def get_sequence_data_parallel_group(self) -> Any:
        return self.layout.data.process_group

    def get_sequence_data_parallel_rank(self) -> int:
        return self.layout.data.rank

    def get_sequence_data_parallel_world_size(self) -> int:
        return self.layout.data.size

    def get_expert_data_parallel_group(self) -> Any:
        return self.layout.expert_data.process_group

    def get_pipe_parallel_group(self) -> Any:
        return self.layout.pipeline.process_group

    def get_pipe_parallel_rank(self) -> int:
        return self.layout.pipeline.rank

    def get_pipe_parallel_world_size(self) -> int:
        return self.layout.pipeline.size

    get_pipeline_model_parallel_group = get_pipe_parallel_group
    get_pipeline_model_parallel_rank = get_pipe_parallel_rank
    get_pipeline_model_parallel_world_size = get_pipe_parallel_world_size
    get_model_parallel_group = get_tensor_model_parallel_group
    get_model_parallel_rank = get_tensor_model_parallel_rank
    get_model_parallel_world_size = get_tensor_model_parallel_world_size


def publish(mpu: Any) -> Callable[[], object]:
    """Have the functions below answer from an engine's mpu, until the result is called."""
    key = object()
    _published[key] = mpu
    return functools.partial(_published.pop, key)


def sequence_group() -> Any:
    """The process group of the ranks that share this one's sequences."""
    return _ask("get_sequence_parallel_group")


def sequence_rank() -> int:
    """0 if no model is split."""
    if hasattr(latest(), "get_sequence_parallel_rank"):
        return int(_ask("get_sequence_parallel_rank"))
    return 0 if sequence_world_size() == 1 else dist.get_rank(sequence_group())


def sequence_world_size() -> int:
    """1 if no model is split."""
    return sequence_size(latest())


def tensor_group() -> Any:
    """The process group of the ranks that split the layers."""
    return _ask("get_tensor_model_parallel_group")


def latest() -> Any:
    """The mpu of the newest open engine that has one, or None."""
    return next(reversed(_published.values()), None)


def _ask(name: str) -> Any:
    if (call := getattr(latest(), name, None)) is None:
        raise RuntimeError(f"No engine has an mpu with {name}(), so there is no such group. Ask after initialize.")
    return call()
