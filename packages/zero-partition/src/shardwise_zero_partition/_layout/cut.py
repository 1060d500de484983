"""A parameter may be one slice of a tensor that several ranks share out. This is all that a step needs to know."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Protocol

from torch import Tensor


class Cut(Protocol):
    """The ranks of `axis` have the slices, along `dim`, of a tensor of this whole `shape`."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dim(self) -> int: ...

    @property
    def axis(self) -> Hashable: ...

    def slice_of(self, whole: Tensor) -> Tensor:
        """This rank's slice."""

    def join(self, own: Tensor) -> Tensor:
        """The whole tensor, from each rank's slice. Every rank of `axis` must call it."""

    def sum(self, values: Tensor) -> Tensor:
        """The sum of the ranks' values. Every rank of `axis` must call it."""
