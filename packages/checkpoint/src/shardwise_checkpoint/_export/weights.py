"""A model's weights, read from a checkpoint when they are wanted."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise_checkpoint._types import Checkpoint, CheckpointError, Spec

_WINDOW = 2**21


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A tensor that is still on disk. `contiguous()` reads it."""

    _checkpoint: Checkpoint
    _name: str
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._checkpoint.tensors[self._name].shape)

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def contiguous(self) -> Tensor:
        spec = Spec(tuple(self.shape), self.dtype)
        flat = self._read(0, spec.length)
        return (torch.view_as_complex(flat.view(-1, 2)) if self.dtype.is_complex else flat).view(spec.shape)

    def _read(self, start: int, count: int) -> Tensor:
        out = torch.empty(count, dtype=Spec((), self.dtype).flat_dtype, device="cpu")
        self._checkpoint.read_into(out, self._name, start)
        if self.dtype == torch.float16 and out.isinf().any():
            warnings.warn(f"{self._name} is infinite in float16. Choose bfloat16 or float32.", stacklevel=2)
        return out


class Weight(LazyTensor):
    """A `LazyTensor` with what the exports need of it."""

    def in_saved_dtype(self) -> LazyTensor:
        return LazyTensor(self._checkpoint, self._name, self._checkpoint.tensors[self._name].dtype)

    def windows(self) -> Iterator[Tensor]:
        """The row-major flat form, a part at a time."""
        spec = self._checkpoint.tensors[self._name]
        # Any window of a tensor that is stored in another order touches all of it.
        size = _WINDOW if list(spec.order) == sorted(spec.order) else max(spec.length, 1)
        for start in range(0, spec.length, size):
            yield self._read(start, min(size, spec.length - start))


def model_weights(
    checkpoint: Checkpoint, dtype: torch.dtype | None = None, *, exclude_frozen: bool = False
) -> dict[str, LazyTensor]:
    """The model's state dict, from the masters where there are any.

    Args:
        checkpoint: A training checkpoint, which must stay open while the tensors are read.
        dtype: For floating-point tensors. By default they keep the model's.
        exclude_frozen: Leave out the weights that were not trained.

    Returns:
        Tensors that are still on disk. The names of a tied weight share one object.

    Raises:
        ValueError: `dtype` is not a floating-point type.
        CheckpointError: The checkpoint holds no model.
    """
    return dict(find_weights(checkpoint, dtype, exclude_frozen))


def find_weights(checkpoint: Checkpoint, dtype: torch.dtype | None, exclude_frozen: bool) -> dict[str, Weight]:
    """Its warnings point at the caller of its caller."""
    if dtype is not None and not dtype.is_floating_point:
        raise ValueError(f"dtype must be a floating-point type, not {dtype}.")
    frozen = _frozen(checkpoint) if exclude_frozen else set()
    quantised = {key for keys in every(checkpoint, "quantised") for key in keys}  # They mean nothing in another dtype.
    found = {}
    for name, spec in checkpoint.tensors.items():
        if name.startswith("model/") and (key := name.removeprefix("model/")) not in frozen:
            source = f"master/{key}" if f"master/{key}" in checkpoint.tensors else name
            is_cast = spec.dtype.is_floating_point and key not in quantised
            found[key] = Weight(checkpoint, source, dtype if dtype and is_cast else spec.dtype)
    for alias, name in checkpoint.aliases.items():
        if alias.startswith("model/") and (key := name.removeprefix("model/")) in found:
            found[alias.removeprefix("model/")] = found[key]
    if not found:
        raise CheckpointError(f"{checkpoint.path} holds no weights of a model. Give a training checkpoint.")
    if split := [key for key in found if "@" in key]:
        warnings.warn(
            f"{len(split)} tensors are model-parallel or expert shards and keep names such as {split[0]}. "
            "Only the model's own code knows how to join them.",
            stacklevel=3,
        )
    if left_out := [key for keys in every(checkpoint, "frozen_left_out") for key in keys if not exclude_frozen]:
        warnings.warn(f"{checkpoint.path} was saved without frozen weights, such as {left_out[0]}.", stacklevel=3)
    return found


def every(checkpoint: Checkpoint, name: str) -> list[Any]:
    """Each distinct value of an object."""
    return [checkpoint.object(name, ranks[0]) for ranks in checkpoint.objects.get(name, ())]


def _frozen(checkpoint: Checkpoint) -> set[str]:
    if not checkpoint.objects.keys() & {"frozen", "frozen_left_out"}:
        warnings.warn(f"{checkpoint.path} names no frozen weights, so none is left out.", stacklevel=4)
    return {key for keys in every(checkpoint, "frozen") for key in keys}
