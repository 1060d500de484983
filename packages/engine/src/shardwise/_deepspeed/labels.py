"""DeepSpeed's attributes on the parameters of a stage 3 model. Scripts read them; Shardwise does not."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from shardwise_zero_partition import Segment, segment_of

_NAMES = ("ds_id", "ds_shape", "ds_numel", "ds_status", "partition_numel", "ds_active_sub_modules")


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


class _Status:
    """Equals whichever status the parameter has at the moment."""

    def __init__(self, segment: Segment) -> None:
        self._segment = segment

    def _current(self) -> ZeroParamStatus:
        return ZeroParamStatus.NOT_AVAILABLE if self._segment.is_sharded else ZeroParamStatus.AVAILABLE

    @property
    def name(self) -> str:
        return self._current().name

    @property
    def value(self) -> int:
        return self._current().value

    def __eq__(self, other: object) -> bool:
        return other == self._current()

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return repr(self._current())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def label(params: Iterable[Tensor]) -> None:
    for param in params:
        if (segment := segment_of(param)) is not None:
            part = functools.partial(int, segment.stop - segment.start)  # Lightning's model summary calls it.
            values = (id(param), param.shape, param.shape.numel(), _Status(segment), part, set[int]())
            param.__dict__.update(zip(_NAMES, values, strict=True))


def unlabel(params: Iterable[Tensor]) -> None:
    for param in params:
        for name in _NAMES:
            param.__dict__.pop(name, None)
