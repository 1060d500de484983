"""What a released parameter holds: one NaN in its shape, under a dispatch key that leads back to the parameter."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._storage.unit import Segment

_segments: weakref.WeakValueDictionary[int | None, Segment] = weakref.WeakValueDictionary()  # By storage.


def mark_placeholder(placeholder: Tensor, segment: Segment) -> Tensor:
    """From now on, an operator that is given its memory is given the segment's values instead (`dispatch.py`)."""
    if type(placeholder) is Tensor and placeholder.device != torch.device("meta"):
        _torch_private.add_placeholder_key(placeholder)
        _segments[_torch_private.storage_id(placeholder)] = segment
    return placeholder


def segment_behind(tensor: Tensor) -> Segment | None:
    """Of a tensor with the placeholders' key. None if it is not all of a placeholder whose model is still sharded."""
    segment = _segments.get(_torch_private.storage_id(tensor))
    return segment if segment is not None and tensor.shape == segment.slot.codec.shape else None
