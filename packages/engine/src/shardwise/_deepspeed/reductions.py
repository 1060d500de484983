"""The engine's calls that say when gradients are reduced, and those that average a script's own tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._core.trainer import Trainer
from shardwise._deepspeed.accessors import Accessors
from shardwise._deepspeed.accumulation import Accumulation
from shardwise._deepspeed.sparse_tensor import SparseTensor

_BUCKET_NUMEL = 500_000_000


class NoSyncError(RuntimeError, AssertionError):
    """A call cannot be made while gradients are kept local. Scripts expect DeepSpeed's AssertionError."""


class ReductionCalls(Accessors):
    _trainer: Trainer
    _accumulation: Accumulation
    dp_world_size: int
    seq_data_parallel_group: Any
    _in_no_sync = False
    _is_coalescing = False
    _reduces_in_backward = True
    _taken_when_reduced = 0  # The model's `gradients_taken` at the last `allreduce_gradients`.

    @property
    def gradient_average(self) -> bool:
        """Gradients are always averaged over the ranks, and never summed."""
        return True

    @gradient_average.setter
    def gradient_average(self, value: bool) -> None:
        if not value:
            raise ValueError("gradient_average cannot be turned off. For a sum, multiply the loss by dp_world_size.")

    @property
    def enable_backward_allreduce(self) -> bool:
        """Set it to False to keep gradients local, as in `no_sync`, until `allreduce_gradients` or the update."""
        return self._reduces_in_backward

    @enable_backward_allreduce.setter
    def enable_backward_allreduce(self, value: bool) -> None:
        if not value:
            self._warn_if_reduced_anyway("enable_backward_allreduce = False")
        self._reduces_in_backward = bool(value)
        self._plan_reduction()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Keep gradients local inside. At stages 2 and 3 they are still reduced, with the same result."""
        if self._is_coalescing:
            raise NoSyncError("no_sync() cannot be nested in coalesce_grad_reduction(), which does its job. Remove it.")
        self._warn_if_reduced_anyway("no_sync()")
        before = self._in_no_sync
        self._in_no_sync = True
        self._plan_reduction()
        try:
            yield
        finally:
            self._in_no_sync = before

    @contextlib.contextmanager
    def coalesce_grad_reduction(self) -> Iterator[None]:
        """Sum the backward passes inside on each rank, at any stage, and reduce once at the end.

        A rank holds whole gradients meanwhile. Every rank must enter it, and `step` comes after it.

        Raises:
            RuntimeError: It is inside itself or `no_sync`.
        """
        if self._in_no_sync or self._is_coalescing:
            raise NoSyncError("coalesce_grad_reduction() cannot be nested in itself or in no_sync(). Remove one.")
        model = self._trainer.model
        with model.coalescing_reductions("coalesce_grad_reduction()"):
            self._is_coalescing = True
            self._plan_reduction()
            try:
                yield
            finally:
                self._is_coalescing = False
                self._plan_reduction()
        self._taken_when_reduced = model.gradients_taken

    def allreduce_gradients(self, bucket_size: int | None = None) -> None:
        """Reduce now whatever gradients are still local. `step` does so anyway. Every rank must call it.

        Args:
            bucket_size: It has no effect.
        """
        if bucket_size is not None:
            self._trainer.warn("allreduce_gradients: bucket_size has no effect; reduce_bucket_size in the config does.")
        model = self._trainer.model
        model.finish_gradients("allreduce_gradients", step_follows=False)
        self._taken_when_reduced = model.gradients_taken

    @torch.no_grad()
    def allreduce_bucket(self, bucket: Sequence[Tensor], dp_group: Any, dp_world_size: float | None = None) -> Tensor:
        """Average tensors over a group with one collective, in `communication_data_type`.

        Args:
            bucket: Dense tensors. If there is only one, and it is contiguous, it is averaged in place.
            dp_group: A process group, or None for all ranks.
            dp_world_size: What the sum is divided by. By default, the size of the group.

        Returns:
            The means, end to end in one flat tensor.

        Raises:
            ValueError: The bucket is empty, or holds something else.
        """
        if not len(bucket) or not all(isinstance(each, Tensor) and not each.is_sparse for each in bucket):
            raise ValueError(
                "A bucket is a list of one or more dense tensors. From stage 1 on p.grad is None, and "
                "allreduce_gradients() averages the engine's gradients."
            )
        flat = bucket[0].contiguous().view(-1) if len(bucket) == 1 else torch.cat([t.reshape(-1) for t in bucket])
        divisor = dp_world_size or dist.get_world_size(dp_group)
        before = self.gradient_predivide_factor() if self.postscale_gradients() else divisor
        wire = flat.to(self.communication_data_type)
        if before != 1:
            wire.div_(before)
        dist.all_reduce(wire, group=dp_group)
        if before != divisor:
            wire.mul_(before / divisor)
        return flat.copy_(wire)

    @torch.no_grad()
    def allreduce_and_copy(
        self, small_bucket: Sequence[Tensor], dp_group: Any, dp_world_size: float | None = None
    ) -> None:
        """As `allreduce_bucket`, but each tensor is overwritten with its mean."""
        flat = self.allreduce_bucket(small_bucket, dp_group, dp_world_size)
        for tensor, mean in zip(small_bucket, flat.split([each.numel() for each in small_bucket]), strict=True):
            tensor.copy_(mean.view(tensor.shape))

    def allreduce_no_retain(
        self,
        bucket: Iterable[Tensor],
        dp_group: Any,
        numel_per_bucket: int = _BUCKET_NUMEL,
        dp_world_size: float | None = None,
    ) -> None:
        """As `allreduce_and_copy`, with a collective each time that more than `numel_per_bucket` elements wait."""
        waiting: list[Tensor] = []
        room = numel_per_bucket
        for tensor in bucket:
            waiting.append(tensor)
            room -= tensor.numel() if isinstance(tensor, Tensor) else 0
            if room < 0:
                self.allreduce_and_copy(waiting, dp_group, dp_world_size)
                waiting = []
                room = numel_per_bucket
        if waiting:
            self.allreduce_and_copy(waiting, dp_group, dp_world_size)

    def buffered_allreduce_fallback(
        self, grads: Iterable[Tensor | SparseTensor] | None = None, elements_per_buffer: int = _BUCKET_NUMEL
    ) -> None:
        """Average gradients in place, over the data-parallel ranks. Every rank must call it.

        Args:
            grads: Tensors of any dtypes, dense or sparse. By default, the engine's own gradients.
            elements_per_buffer: `allreduce_no_retain`'s limit, for `grads`.
        """
        if grads is None:
            self.allreduce_gradients(None if elements_per_buffer == _BUCKET_NUMEL else elements_per_buffer)
            return
        self._trainer.model.join("buffered_allreduce_fallback()")
        by_dtype: dict[object, list[Any]] = {}
        for gradient in grads:
            if getattr(gradient, "is_sparse", False):
                self._average_sparse(gradient)
            else:
                by_dtype.setdefault(getattr(gradient, "dtype", None), []).append(gradient)
        for bucket in by_dtype.values():
            self.allreduce_no_retain(bucket, self.seq_data_parallel_group, elements_per_buffer, self.dp_world_size)

    def all_gather_scalar(self, value: Tensor, dp_group: Any) -> list[Tensor]:
        """Each rank's `value`, in the order of the group."""
        values = [value.new_empty(value.shape) for _ in range(dist.get_world_size(dp_group))]
        dist.all_gather(values, value.contiguous(), group=dp_group)
        return values

    @torch.no_grad()
    def _average_sparse(self, gradient: Tensor | SparseTensor) -> None:
        """It travels dense. The engine's own sparse gradients travel as rows."""
        dense = gradient.to_dense()
        self.allreduce_and_copy([dense], self.seq_data_parallel_group, self.dp_world_size)
        if isinstance(gradient, Tensor):
            gradient.copy_(dense.to_sparse(gradient.sparse_dim()))
            return
        mean = SparseTensor(dense)
        gradient.indices = mean.indices
        gradient.values = mean.values
        if (source := gradient.orig_dense_tensor) is not None:
            source.copy_(mean.to_coo_tensor() if source.is_sparse else dense)

    def _plan_reduction(self) -> None:
        is_local = self._in_no_sync or self._is_coalescing or not self._reduces_in_backward
        self._trainer.model.defer_reduction(is_local or not self._accumulation.is_boundary)

    def _check_may_step(self) -> None:
        if self._in_no_sync or self._is_coalescing:
            raise NoSyncError("step() was called inside no_sync() or coalesce_grad_reduction(). Leave the block first.")
        if self._reduces_in_backward or not self._accumulation.is_boundary or self.dp_world_size == 1:
            return
        model = self._trainer.model
        if model.gradients_taken != self._taken_when_reduced and not model.policy.shards_gradients:
            self._trainer.warn(
                "enable_backward_allreduce is False, but step() still averages the gradients, since all ranks hold the "
                "same weights. That changes nothing if your code has made them equal. Local updates are not supported."
            )

    def _warn_if_reduced_anyway(self, what: str) -> None:
        if self.zero_optimization_partition_gradients():
            self._trainer.warn(
                f"{what} saves no communication at stages 2 and 3, where no rank keeps whole gradients. "
                "coalesce_grad_reduction() does."
            )
