"""The call that streams weights, which is the same for both faces."""

from __future__ import annotations

from torch import nn

from shardwise._core.export.stream import WeightStream
from shardwise._deepspeed.engine import DeepSpeedEngine


def stream_weights(model: nn.Module, *, merge_lora: bool = False) -> WeightStream:
    """Give a model's whole weights by name, one at a time, in the extra memory of about two blocks.

    Every rank enters it in a `with` statement. Inside, each may read all of the weights, some or none. It can also be
    iterated directly, and is then served like any other read of a stage 3 weight. The model does not change.

    Args:
        model: An engine, what `shard` returned, or a module inside either.
        merge_lora: Merge PEFT's active adapters into the weights, and use the names of the base model.

    Returns:
        An iterator of `(name, tensor)` over the parameters and persistent buffers. A tied weight comes once, and a
        quantised one is dequantised. Each tensor is a copy on the model's device, which the caller may keep.

    Raises:
        TypeError: `model` is no module.
        ValueError: An adapter cannot be merged.
        RuntimeError: The weights are offloaded until `reload_states`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"stream_weights takes a model or an engine, and got a {type(model).__name__}.")
    module = model.module if isinstance(model, DeepSpeedEngine) else model
    return WeightStream(module, merge_lora=merge_lora)
