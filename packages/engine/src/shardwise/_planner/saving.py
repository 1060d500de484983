"""The real savings on a simulated model, and what each layer keeps under them."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwise._core._torch_private import in_backward, tensors_in
from shardwise._core.savings.choice import Savings, Sites
from shardwise._core.savings.formula import Watcher
from shardwise._core.savings.saver import Saver
from shardwise._core.savings.tiles import MOST_MLP_TILES
from shardwise._planner import _torch_private
from shardwise._planner.ladder import Footprint
from shardwise._planner.ledger import DEVICE, Ledger

ACTIVATIONS = "activations"  # The ledger's place for those on the host.


class Saving(NamedTuple):
    sites: Sites
    savings: Savings


class SimulatedSaver:
    """A budget is a promise, so the script is taken to hold each output until the next one replaces it."""

    def __init__(self, model: nn.Module, saving: Saving, ledger: Ledger, *, on_host: bool) -> None:
        self._ledger = ledger
        to_host = None if on_host else torch.autograd.graph.saved_tensors_hooks(self._send, self._fetch)
        self._saver = Saver(model, saving.sites, to_host, Watcher(), lambda text: None)
        self._saver.apply(saving.savings)
        heads = [each for name, each in model.named_modules() if name in saving.sites.heads]
        self._vocabulary = max((getattr(head, "out_features", 0) for head in heads), default=0)
        self.copied = 0  # Bytes that have gone to the host, or come back.
        self._output: Any = None
        self._by_layer = [0] * len(self._saver.layers)
        self._running: tuple[int, int] | None = None  # The latest layer, and the live bytes when it began.
        self._most_kept = 0
        mlps = len(saving.sites.mlps) if saving.savings.tiled_mlps else 0
        self._random_states = on_host * (MOST_MLP_TILES * mlps + len(self._by_layer)) * torch.get_rng_state().nbytes
        model.register_forward_pre_hook(self._begin)
        for index, layer in enumerate(self._saver.layers):
            layer.register_forward_pre_hook(functools.partial(self._mark, index), prepend=True)
            layer.register_forward_hook(self._leave)

    def with_loss(self, output: Any) -> Any:
        """A script that gets only logits is taken to compute their cross entropy."""
        self._output = output
        tensors = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        if tensors and tensors[0].ndim > 1 and tensors[0].shape[-1] == self._vocabulary:
            logits = tensors[0].float().flatten(0, -2)
            output = F.cross_entropy(logits, torch.empty(len(logits), dtype=torch.int64, device=logits.device))
        self._most_kept = max(self._most_kept, self._ledger.live[DEVICE])
        return output

    def footprint(self) -> Footprint:
        """Between two steps."""
        self._output = None
        resting = self._ledger.live[DEVICE]
        peak = self._ledger.peak[DEVICE] + self._random_states  # Each tile and layer keeps one, on the host.
        return Footprint(peak, resting, max(self._most_kept - resting, 0), self._by_layer)

    def _begin(self, *_: object) -> None:
        self._by_layer = [0] * len(self._by_layer)
        self._running = None

    def _mark(self, index: int, *_: object) -> None:
        """Up to the next layer's start, since only then has the caller dropped this one's input."""
        if not in_backward():
            self._leave()
            self._running = index, self._ledger.live[DEVICE]

    def _leave(self, *_: object) -> None:
        if self._running is not None and not in_backward():
            index, before = self._running
            live = self._ledger.live[DEVICE]
            self._by_layer[index] += live - before
            self._running = index, live
            self._most_kept = max(self._most_kept, live)

    def _send(self, tensor: Tensor) -> Tensor:
        self.copied += 2 * tensor.nbytes
        with _torch_private.without_modes():
            return self._ledger.track(torch.empty_like(tensor), ACTIVATIONS)

    def _fetch(self, tensor: Tensor) -> Tensor:
        """With room for the next one, which is on its way."""
        return self._ledger.track(tensor.new_empty(2, *tensor.shape))[0]
