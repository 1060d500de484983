"""What the graphs call. Whoever holds the weights supplies it."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple, Protocol

from torch import Tensor

from ._plan import Plan


class Weight(NamedTuple):
    """A parameter that the runtime manages."""

    name: str
    block: str | None  # What it is gathered with.
    unit: str | None  # What its gradient is reduced with.
    stride: tuple[int, ...] | None  # Of the values that `read` gives. None if the tensor itself holds them.


class Runtime(Protocol):
    """A call may be skipped or repeated when a model takes another path than planned, and must then do no harm."""

    def describe(self, tensor: Tensor) -> Weight | None:
        """None for a graph input that is not a managed parameter."""

    def facts(self) -> Plan:
        """A plan without ops: the sizes of weights, gradients and optimizer states, and the thresholds."""

    def version(self) -> int:
        """A number that changes when the weights do."""

    def held_bytes(self) -> int:
        """What is gathered or kept now, less what is offloaded. The profiler takes it out of its measurements."""

    def keep(self, weights: Collection[str], gradients: Collection[str]) -> None:
        """Add to what stays unsharded until the optimizer step."""

    def gather(self, blocks: tuple[str, ...]) -> None:
        """Start to all-gather these blocks, in one collective if that is possible."""

    def fetch(self, blocks: tuple[str, ...]) -> None:
        """Start to copy this rank's shards of these blocks to the device. Only called if `facts` has shards."""

    def read(self, param: Tensor) -> Tensor:
        """Wait for the parameter's gather, or make one, and give its values."""

    def release(self, blocks: tuple[str, ...]) -> None:
        """Let the unsharded weights of these blocks go, unless they are kept."""

    def reduce(self, param: Tensor, gradient: Tensor) -> Tensor | None:
        """Take the gradient, or return it for autograd to pass on."""

    def offload(self, name: str, activation: Tensor) -> Tensor:
        """What to save in the activation's place."""

    def restore(self, saved: Tensor) -> Tensor:
        """The activation, from what `offload` returned."""

    def offload_state(self, names: tuple[str, ...]) -> None:
        """Start to copy these optimizer states to the host."""

    def settle(self, names: tuple[str, ...]) -> None:
        """Wait for the copies of these states or activations to the host, which frees their memory."""

    def reload(self, names: tuple[str, ...]) -> None:
        """Start to copy these states or activations back."""
