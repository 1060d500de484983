"""DeepSpeed's calls for sequence parallelism in which the script, or Accelerate, cuts each batch by tokens."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from shardwise._core.logging import logger
from shardwise._deepspeed.layout_mpu import LayoutMpu
from shardwise._deepspeed.shim import _transformers
from shardwise._deepspeed.start import init_distributed
from shardwise_parallel import Layout, note_part

_IGNORED = -100


class UlyssesSPAttentionHF:
    """Only its class method is of use: the engine splits the model."""

    def __new__(cls, *args: object, **kwargs: object) -> UlyssesSPAttentionHF:
        raise TypeError("Shardwise has no such layer. Call UlyssesSPAttentionHF.register_with_transformers instead.")

    @classmethod
    def register_with_transformers(
        cls,
        model_name_or_path: Any,
        core_attn_implementation: str,
        sequence_parallel_size: int,
        micro_batch_size: int,
        seq_length: int | None = None,
        seq_length_is_variable: bool = True,
        disable_in_eval: bool = False,
        max_length: int | None = None,
    ) -> Any:
        """Make the groups of ranks that share a sequence. Every rank must call it.

        Args:
            model_name_or_path: The model, or its name. The one that `initialize` gets with the result is split.
            core_attn_implementation: The model's own is used. A warning says if a given model has another.
            sequence_parallel_size: How many consecutive ranks share a sequence.
            micro_batch_size: Like the lengths, it may change from batch to batch, and need not be known here.
            disable_in_eval: Whether each rank runs its own, whole batches while the model is in evaluation mode.

        Returns:
            The `mpu` for `initialize`, or None for a size of 1.

        Raises:
            ValueError: The size does not divide the number of ranks.
        """
        if sequence_parallel_size == 1:
            return None
        init_distributed()
        own = vars(getattr(model_name_or_path, "config", cls)).get("_attn_implementation_internal")
        if own not in (None, core_attn_implementation) and dist.get_rank() == 0:
            logger.warning("core_attn_implementation has no effect: the model keeps its own, %s.", own)
        return LayoutMpu(Layout(sequence=sequence_parallel_size), is_sliced=True, splits_in_eval=not disable_in_eval)


class UlyssesSPDataLoaderAdapter:
    """Each rank of a group loads a batch, and the group then works through them in turn, each rank on its own tokens.

    `labels` become `shift_labels`, and `position_ids` are added if there are none. Every rank must iterate.

    Args:
        dl: It gives dicts with `input_ids` and `labels`. Tensors with as many columns are cut, and the rest is not.
        sp_rank: This rank's place in the group.
        sp_group: The process group.
        sp_world_size: Its size.
        device: It is not needed: batches travel and stay on the host.
    """

    def __init__(
        self, dl: Iterable[Mapping[str, Any]], sp_rank: int, sp_group: Any, sp_world_size: int, device: Any
    ) -> None:
        self.dl = dl
        self.sp_rank = sp_rank
        self.sp_group = sp_group
        self.sp_world_size = sp_world_size
        self.device = device
        self._batches: Iterator[dict[str, Any]] | None = None
        self._skipped = 0
        _transformers.adapt_resuming(UlyssesSPDataLoaderAdapter, UlyssesSPDataLoaderAdapter._skipping)

    def __len__(self) -> int:
        return len(self.dl) * self.sp_world_size  # type: ignore[arg-type]

    def __iter__(self) -> UlyssesSPDataLoaderAdapter:
        """As in DeepSpeed, it goes on where it was, and starts again after its end."""
        return self

    def __next__(self) -> dict[str, Any]:
        if self._batches is None:
            self._batches = itertools.islice(self._one_epoch(), self._skipped, None)
            self._skipped = 0
        try:
            return next(self._batches)
        except BaseException:
            self._batches = None
            raise

    def set_epoch(self, epoch: int) -> None:
        """Tell the loader, which then starts again."""
        self._batches = None
        if hasattr(self.dl, "set_epoch"):
            self.dl.set_epoch(epoch)

    def _skipping(self, count: int) -> UlyssesSPDataLoaderAdapter:
        """Its next epoch begins after so many batches."""
        self._skipped = count
        return self

    def _one_epoch(self) -> Iterator[dict[str, Any]]:
        loaded = iter(self.dl)
        while True:
            mine = next(loaded, None)
            if mine is not None:
                mine = {
                    key: value.to("cpu", copy=True) if isinstance(value, Tensor) else value
                    for key, value in mine.items()
                }
            batches: list[Any] = [None] * self.sp_world_size
            dist.all_gather_object(batches, mine, group=self.sp_group)
            if all(batch is None for batch in batches):
                return
            yield from (self._own_tokens(batch) for batch in batches if batch is not None)

    def _own_tokens(self, batch: dict[str, Any]) -> dict[str, Any]:
        rows, length = batch["input_ids"].shape
        if length < self.sp_world_size:
            raise ValueError(f"A batch of {length} token(s) cannot be cut for {self.sp_world_size} ranks. Pad it.")
        batch.setdefault("position_ids", torch.arange(length, device="cpu").repeat(rows, 1))
        if getattr(batch.get("shift_labels", batch.get("labels")), "shape", None) != (rows, length):
            raise ValueError(  # A loss that makes its own labels, as DPO's does, would see only this rank's tokens.
                "UlyssesSPDataLoaderAdapter needs labels, one for each token. For another kind of loss, use a loop "
                "of your own with whole batches, and sequence_parallel_size in the config."
            )
        if "labels" in batch:
            batch.setdefault("shift_labels", F.pad(batch.pop("labels")[:, 1:], (0, 1), value=_IGNORED))
        start, stop = (length * rank // self.sp_world_size for rank in (self.sp_rank, self.sp_rank + 1))

        def own(key: str, value: Any) -> Any:
            if not isinstance(value, Tensor) or value.ndim < 2:
                return value
            dim = value.ndim - 1 if key == "position_ids" else 1
            return value.narrow(dim, start, stop - start).contiguous() if value.shape[dim] == length else value

        part = {key: own(key, value) for key, value in batch.items()}
        note_part(part["input_ids"])
        return part
