"""Where a model can save activations, and how far it does."""

from __future__ import annotations

from typing import NamedTuple

ALL = 1 << 30


class Sites(NamedTuple):
    """The names of modules."""

    layers: tuple[str, ...] = ()  # Each can be recomputed.
    mlps: tuple[str, ...] = ()  # Each lies in one of the layers, and treats every token by itself.
    heads: tuple[str, ...] = ()  # The linear layers whose sum is the logits.


class Savings(NamedTuple):
    """Each count is of the first so many layers, whose activations live longest."""

    tiled_loss: bool = False
    tiled_mlps: int = 0
    recomputed: int = 0
    on_host: int = 0  # Recomputed layers whose input waits in host memory.

    def in_words(self, layers: int) -> str:
        """For counts that are at most that of the `layers`."""
        parts = {
            "a tiled loss": self.tiled_loss,
            f"tiled MLPs in {self.tiled_mlps} of {layers} layers": self.tiled_mlps,
            f"recomputation of {self.recomputed} of {layers} layers": self.recomputed,
            f"the inputs of {self.on_host} of them on the host": self.on_host,
        }
        return ", ".join(part for part, is_on in parts.items() if is_on) or "no tiles and no recomputation"


NOTHING = Savings()
EVERYTHING = Savings(True, ALL, ALL, ALL)
