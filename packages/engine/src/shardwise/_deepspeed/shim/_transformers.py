"""Let Transformers load a stage 3 model in few votes, also one that is yet to be split, and save on one rank."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from shardwise_zero_partition import gathering_in_batches

_LOAD = "_load_state_dict_into_zero3_model"
_INITIALISE = "initialize_weights_zero3"


def adapt() -> None:
    if trainer_class := getattr(sys.modules.get("transformers.trainer"), "Trainer", None):
        _serve_while_saving(trainer_class)


def adapt_loading() -> None:
    """Call this when a model is built in shards."""
    if hasattr(modeling := sys.modules.get("transformers.modeling_utils"), _LOAD):
        _load_whole_shapes(modeling)
        _walk_in_batches(modeling, _LOAD)
    if hasattr(integration := sys.modules.get("transformers.integrations.deepspeed"), _INITIALISE):
        _walk_in_batches(integration, _INITIALISE)


@functools.cache
def adapt_resuming(kind: type, skipping: Callable[[Any, int], Any]) -> None:
    """A Trainer can resume within an epoch only from torch's loaders. Have it call `skipping` for this kind."""
    trainer_class: Any = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    if (original := getattr(trainer_class, "get_resumed_dataloader", None)) is None:
        return

    @functools.wraps(original)
    def get_resumed_dataloader(trainer: Any, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, kind):
            return skipping(dataloader, num_batches)
        return original(trainer, dataloader, num_batches)

    trainer_class.get_resumed_dataloader = get_resumed_dataloader


@functools.cache
def _load_whole_shapes(modeling: Any) -> None:
    """It refuses a config with tensor parallelism, for fear of slices. Here they come later, in `initialize`."""
    load = getattr(modeling, _LOAD)

    @functools.wraps(load)
    def load_before_splitting(*args: Any, **kwargs: Any) -> Any:
        config = sys.modules["transformers.integrations.deepspeed"].deepspeed_config() or {}
        hidden = {key: config.pop(key) for key in ("tensor_parallel",) if key in config}
        try:
            return load(*args, **kwargs)
        finally:
            config.update(hidden)

    setattr(modeling, _LOAD, load_before_splitting)


@functools.cache
def _walk_in_batches(module: Any, name: str) -> None:
    """That function takes a model, and has rank 0 fill each of its modules in a `GatheredParameters` block."""
    walk = getattr(module, name)

    @functools.wraps(walk)
    def walk_in_batches(*args: Any, **kwargs: Any) -> Any:
        with gathering_in_batches(args[0].parameters() if args else (), source=0):
            return walk(*args, **kwargs)

    setattr(module, name, walk_in_batches)


@functools.cache
def _serve_while_saving(trainer_class: Any) -> None:
    """sentence-transformers ignores the gathered state dict, and reads the model when other ranks may have exited."""
    save = trainer_class.save_model

    @functools.wraps(save)
    def save_and_join(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        result = save(trainer, *args, **kwargs)
        engine: Any = getattr(trainer, "deepspeed", None)
        # At stage 3 every rank must make this call anyway.
        if hasattr(engine, "join") and engine.zero_optimization_stage() == 3:
            engine.join()
        return result

    trainer_class.save_model = save_and_join
