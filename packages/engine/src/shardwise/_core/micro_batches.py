"""What both faces do with the micro-batches that they send through the stages of a pipeline."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise._core._torch_private import map_tensors
from shardwise._core.trainer import Trainer
from shardwise_parallel import PlannedStage

LossFunction = Callable[[Any, Any], Any]


def on_device(value: Any, device: torch.device, *, copy: bool = False) -> Any:
    """With `copy`, a layer that edits its input leaves the dataset alone."""
    value = tuple(value) if isinstance(value, list) else dict(value) if isinstance(value, Mapping) else value
    return map_tensors(lambda tensor: tensor.to(device, copy=copy), value)


def call_with(call: Callable[..., Any], inputs: Any, trainer: Trainer, received: Any) -> Any:
    """`inputs` are keywords, a tuple or one argument. A stage goes on from what it has `received`."""
    inputs = on_device(inputs, trainer.mesh.device)
    stage = trainer.model.stage
    with stage.receiving(received) if isinstance(stage, PlannedStage) else contextlib.nullcontext():
        if isinstance(inputs, Mapping):
            return call(**inputs)
        return call(*inputs if isinstance(inputs, tuple) else [inputs])


def loss_in(output: Any) -> Tensor | None:
    """The loss that a model has given, if it has."""
    output = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    output = output[0] if isinstance(output, tuple) else output
    return output if isinstance(output, Tensor) and output.shape.numel() == 1 else None


def go_backward(trainer: Trainer, loss: Tensor, *, divisor: int, is_last: bool) -> None:
    """Later stages reduce after the batch, so that the earlier ones need not wait for that."""
    stage = trainer.model.stage
    trainer.model.defer_reduction(not (is_last and (stage is None or stage.is_first)))
    trainer.backward(loss, divisor=divisor)


@contextlib.contextmanager
def own_generators(trainer: Trainer, seed: int, number: int) -> Iterator[None]:
    """The stages draw in turn from one stream for each micro-batch. The script's generators stay as they are."""
    if not isinstance(trainer.model.stage, PlannedStage):
        yield
        return
    place = f"{seed} {trainer.mesh.data.rank} {number}"
    devices = [trainer.mesh.device] if trainer.mesh.device.type == "cuda" else []
    with torch.random.fork_rng(devices):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[d.index] for d in devices)):
            generator.manual_seed(zlib.crc32(place.encode()))
        yield
