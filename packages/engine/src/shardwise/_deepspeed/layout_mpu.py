"""A layout under Megatron's names, and under those of DeepSpeed's registry of process groups."""

from __future__ import annotations

from typing import Any, ClassVar

from shardwise_parallel import Layout


class LayoutMpu:
    """The engine reads it like any other mpu. It is `engine.mpu`.

    Attributes:
        is_sliced: Whether the script gives each rank of a sequence group only its own tokens.
        splits_in_eval: Whether sequences are split in evaluation mode too.
    """

    latest: ClassVar[LayoutMpu | None] = None

    def __init__(self, layout: Layout, *, is_sliced: bool = False, splits_in_eval: bool = True) -> None:
        self.layout = layout
        self.is_sliced = is_sliced
        self.splits_in_eval = splits_in_eval
        LayoutMpu.latest = self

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

    get_model_parallel_group = get_tensor_model_parallel_group
    get_model_parallel_rank = get_tensor_model_parallel_rank
    get_model_parallel_world_size = get_tensor_model_parallel_world_size


def sequence_group() -> Any:
    """The process group of the ranks that share this one's sequences."""
    return _latest().sequence.process_group


def sequence_rank() -> int:
    """0 if no model is split."""
    return 0 if LayoutMpu.latest is None else _latest().sequence.rank


def sequence_world_size() -> int:
    """1 if no model is split."""
    return 1 if LayoutMpu.latest is None else _latest().sequence.size


def expert_group(group_name: str) -> Any:
    """The process group of the ranks that share out the experts. Its name is "ep_size_N"."""
    axis = _latest().experts
    if group_name != f"ep_size_{axis.size}":
        raise ValueError(f'There is no expert group {group_name!r}. The model has "ep_size_{axis.size}".')
    return axis.process_group


def tensor_group() -> Any:
    """The process group of the ranks that split the layers."""
    return _latest().tensor.process_group


def _latest() -> Layout:
    if LayoutMpu.latest is None:
        raise RuntimeError("No model has been split, so there is no such group. Ask after initialize, or ask your mpu.")
    return LayoutMpu.latest.layout
