"""The stream of a model's whole weights."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence

import torch
from torch import nn

from shardwise._core.export.sources import Named, Source, sources_of, untied_by_merging
from shardwise._core.logging import logger
from shardwise._core.model import ShardedModel
from shardwise._core.offload.tensors import StateKind
from shardwise_comm import RankError
from shardwise_zero_partition import segment_of, whole_copies

_CALL = "stream_weights()"


class WeightStream(Iterator[Named]):
    """Pairs of a name and a tensor. Leaving it as a context manager serves the ranks that are still reading."""

    def __init__(self, module: nn.Module, *, merge_lora: bool) -> None:
        sources = sources_of(module, merge=merge_lora)
        self._models = _models_of(module)
        for model in self._models:
            if StateKind.WEIGHTS in model.offloaded.kinds:
                model.require_loaded(_CALL)
        self._notes = list(_notes(sources, self._models))
        self._weights = _weights(sources)
        self._is_closed = False

    def __next__(self) -> Named:
        if self._is_closed:
            raise RuntimeError(f"The `with` block of {_CALL} has ended. Read the weights inside it.")
        while self._notes:
            logger.warning(self._notes.pop())
        return next(self._weights)

    def __enter__(self) -> WeightStream:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._is_closed = True
        self._weights.close()
        # The caller may catch the consumer's error and train on, so the ranks meet then too.
        if error is None or (isinstance(error, Exception) and not isinstance(error, RankError)):
            for model in self._models:
                if model.policy.shards_parameters:
                    model.join(f"the end of {_CALL}")


def _weights(sources: Sequence[Source]) -> Generator[Named]:
    copies = whole_copies([tensor for source in sources for tensor in source.inputs()])
    for source in sources:
        yield from _made(source, copies)


def _made(source: Source, copies: Iterator[torch.Tensor]) -> Iterator[Named]:
    """It keeps no weight that it has given out."""
    with torch.no_grad():
        made = source.make(copies)
    while made:
        yield made.pop(0)


def _models_of(module: nn.Module) -> list[ShardedModel]:
    owners = (segment.unit.owner for segment in map(segment_of, module.parameters()) if segment is not None)
    return [owner for owner in dict.fromkeys(owners) if isinstance(owner, ShardedModel)]


def _notes(sources: Sequence[Source], models: Sequence[ShardedModel]) -> Iterator[str]:
    if untied := untied_by_merging(sources):
        yield (
            f"{' and '.join(untied)} share a weight, and {_CALL} gives each with its own adapters merged. "
            "A server that ties them would keep only one, so start it with tie_word_embeddings=False."
        )
    if any(model.experts or model.mesh.everyone.world_size > model.group.world_size for model in models):
        yield (
            f"{_CALL} gives this rank's part of the model: its own experts, and its own model-parallel slices and "
            "stages. Read it on one rank of each part."
        )
