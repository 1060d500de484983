"""DeepSpeed's form of an embedding's sparse gradient."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor


class SparseTensor:
    """Some rows of a tensor, as `indices` and `values`. A row that occurs twice counts as the sum.

    Args:
        dense_tensor: A tensor that is sparse in its first dimension, or a dense one, whose rows of zeros are left out.

    Raises:
        ValueError: It is sparse in more dimensions.
    """

    is_sparse = True

    def __init__(self, dense_tensor: Tensor | None = None) -> None:
        self.orig_dense_tensor = dense_tensor
        self.indices: Any = None
        self.values: Any = None
        self.dense_size: Any = None
        if dense_tensor is None:
            return
        rows = dense_tensor.coalesce() if dense_tensor.is_sparse else dense_tensor.to_sparse(1)
        if rows.sparse_dim() != 1:
            raise ValueError(
                f"A SparseTensor holds whole rows, but this tensor has {rows.sparse_dim()} sparse dimensions. "
                "Pass tensor.to_dense().to_sparse(1)."
            )
        self.dtype = rows.dtype
        self.indices = rows.indices()[0]
        self.values = rows.values()
        self.dense_size = list(rows.shape)

    def __repr__(self) -> str:
        if self.values is None:
            return "SparseTensor()"
        return f"SparseTensor(rows={len(self.indices)}, dense_size={self.dense_size}, device={self.values.device})"

    @staticmethod
    def type() -> str:
        return "deepspeed.SparseTensor"

    def to_coo_tensor(self) -> Tensor:
        return torch.sparse_coo_tensor(self.indices[None], self.values, self.dense_size, check_invariants=False)

    def to_dense(self) -> Tensor:
        return self.to_coo_tensor().to_dense()

    def sparse_size(self) -> tuple[int, int]:
        """The number of elements in this form, indices included, and that in the dense form."""
        return self.indices.numel() + self.values.numel(), math.prod(self.dense_size)

    def add(self, b: SparseTensor) -> None:
        """Add another of the same size, in place."""
        if b.dense_size != self.dense_size:
            raise ValueError(f"Cannot add a SparseTensor of size {b.dense_size} to one of size {self.dense_size}.")
        self.indices = torch.cat([self.indices, b.indices])
        self.values = torch.cat([self.values, b.values])
