"""Find out whether an optimizer can step the pieces of a tensor apart, by trying copies of it."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn, optim

from shardwise_zero_partition._optim import third_party
from shardwise_zero_partition._optim.blockwise import Blocks, alignment_of, first_step, twin_for
from shardwise_zero_partition._optim.leaves import to_leaves

_RATE = 0.01
_VERDICTS: weakref.WeakKeyDictionary[optim.Optimizer, Blocks | None] = weakref.WeakKeyDictionary()


def find_blocks(optimizer: optim.Optimizer, device: torch.device) -> Blocks | None:
    """Empty if it updates each element by itself, and None if it needs whole tensors. It is tried only once."""
    if optimizer not in _VERDICTS:
        _VERDICTS[optimizer] = _find_blocks(optimizer, device)
    return _VERDICTS[optimizer]


def _find_blocks(optimizer: optim.Optimizer, device: torch.device) -> Blocks | None:
    if any(isinstance(value, optim.Optimizer) for value in vars(optimizer).values()):
        return None  # A copy would step the optimizer that it wraps.
    values = torch.randn(9, 128, 192, generator=torch.Generator().manual_seed(0), device="cpu").to(device)
    values[:, :2] *= 5  # So that the pieces' norms differ.
    values[:, :32] *= 5
    blocks: dict[str, int] = {}
    try:
        if third_party.may_clip_by_norm(optimizer):
            return None
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.compiler.set_stance("force_eager"):
            for group in optimizer.param_groups:
                if (found := _Trial(optimizer, group).run(values)) is None:
                    return None
                blocks |= found
    except Exception:  # Whatever it needs of a tensor, it gets from the real one.
        return None
    return blocks


class _Trial:
    """Of one group. `values` are a parameter, followed by its gradients."""

    def __init__(self, optimizer: optim.Optimizer, group: Mapping[str, Any]) -> None:
        self._optimizer = optimizer
        self._group = dict(group)
        if (rate := group.get("lr")) is not None:  # A schedule may begin at 0.
            self._group["lr"] = torch.full_like(rate, _RATE) if isinstance(rate, Tensor) else _RATE

    def run(self, values: Tensor) -> Blocks | None:
        flat = values.flatten(1)
        whole, state = self._train(values)
        filters, _ = self._train(values.view(len(values), 32, 48, 4, 4))
        blocks = self._blocks(flat, state)
        size = alignment_of(blocks)
        if size == 1:
            pieces = torch.cat([self._train(piece)[0] for piece in flat.split(9000, dim=1)])
            return {} if _agree(whole, pieces) and _agree(filters, pieces) else None
        pieces = self._train_in_pieces(flat, blocks, size * max(9000 // size, 1))
        small = flat[:, : 3 * size - 1]  # It may get state of another form.
        small_agrees = _agree(self._train(small)[0], self._train_in_pieces(small, blocks, size))
        return blocks if small_agrees and _agree(whole, pieces) and _agree(filters, pieces) else None

    def _blocks(self, flat: Tensor, state: Mapping[str, Any]) -> Blocks:
        """Guess them from how the state grows with the parameter. Empty if it does not grow by blocks."""
        numel = flat.shape[1]
        _, of_half = self._train(flat[:2, : numel // 2])
        blocks = {}
        for name, value in state.items():
            if not isinstance(value, Tensor) or name not in of_half:
                continue
            if value.numel() == of_half[name].numel():
                blocks[name] = 0
            elif value.numel() == 2 * of_half[name].numel() and not numel % value.numel():
                blocks[name] = numel // value.numel()
            else:
                return {}
        return blocks

    def _train(self, values: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """How far the parameter moves, and its state."""
        param, twin = self._start(values[0])
        for gradient in values[1:]:
            param.grad = gradient.clone()
            twin.step()
        return (param.detach() - values[0]).flatten(), to_leaves(twin.state[param])

    def _train_in_pieces(self, flat: Tensor, blocks: Blocks, length: int) -> Tensor:
        """Each piece has an optimizer to itself, as each rank will."""
        moves = []
        for index, values in enumerate(flat.split(length, dim=1)):
            param, twin = self._start(values[0])
            param.grad = values[1].clone()
            first_step(twin, twin.param_groups[0], param, blocks, flat.shape[1], index * length)
            twin.step()
            for gradient in values[2:]:
                param.grad = gradient.clone()
                twin.step()
            moves.append(param.detach() - values[0])
        return torch.cat(moves)

    def _start(self, value: Tensor) -> tuple[Tensor, optim.Optimizer]:
        param = nn.Parameter(value.clone())
        twin = twin_for(param, self._optimizer, self._group)
        if callable(train := getattr(twin, "train", None)):  # A schedule-free optimizer steps only in that mode.
            train()
        return param, twin


def _agree(whole: Tensor, pieces: Tensor) -> bool:
    margin = 1e-3 * whole.abs().mean().item()
    return margin > 0 and torch.allclose(whole, pieces, rtol=1e-3, atol=margin)
