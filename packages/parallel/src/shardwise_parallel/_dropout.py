"""Dropout on what only this rank has. All other dropout agrees within a tensor group, through `SameBatch`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shardwise_parallel._layout import Axis

OWN_HEADS = "_shardwise_own_heads"  # The axis, on an attention module whose heads are shared out.


@contextlib.contextmanager
def own_random_numbers(axis: Axis, device: torch.device) -> Iterator[None]:
    """Within it, the ranks draw different numbers on the device. Afterwards their generators are alike again.

    The seed comes from the host's generator. So whatever restores torch's states, as recomputation and checkpoints do,
    repeats these numbers too.
    """
    seed = int(torch.randint(1 << 62, (), device="cpu")) + axis.rank
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    shared = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(shared)


@dataclass(eq=False)
class OwnDropout:
    """The forward of a dropout layer that sees only this rank's features."""

    layer: nn.Dropout
    axis: Axis

    def __call__(self, input: Tensor) -> Tensor:
        drops = self.layer.training and self.layer.p
        with own_random_numbers(self.axis, input.device) if drops else contextlib.nullcontext():
            return type(self.layer).forward(self.layer, input)
