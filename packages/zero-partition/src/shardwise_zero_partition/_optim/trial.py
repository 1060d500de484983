"""Find out whether an optimizer updates each element by itself."""

from __future__ import annotations

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn, optim


def passes_trial(optimizer: optim.Optimizer, device: torch.device) -> bool:
    """Try a copy of the optimizer: does it treat a matrix as it treats the pieces of one?"""
    values = torch.randn(9, 160, 160, generator=torch.Generator().manual_seed(0), device="cpu").to(device)
    values[:, :40] *= 5  # So that the pieces' norms differ.

    def trial(group: dict[str, Any], start: Tensor, *gradients: Tensor) -> Tensor:
        twin = object.__new__(type(optimizer))
        settings = {key: value for key, value in vars(optimizer).items() if not callable(value)}
        twin.__dict__.update({key: copy.copy(value) for key, value in settings.items() if "hooks" not in key})
        twin.__dict__.update({key: {} for key in settings if "hooks" in key})
        param = nn.Parameter(start.clone())
        twin.param_groups = [{**group, "params": [param], "lr": 0.01}]
        twin.state = defaultdict(dict)
        for gradient in gradients:
            param.grad = gradient.clone()
            twin.step()
        return (param.detach() - start).flatten()

    if any(isinstance(value, optim.Optimizer) for value in vars(optimizer).values()):
        return False  # A copy would step the optimizer that it wraps.
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            for group in optimizer.param_groups:
                # Each piece has an optimizer to itself, as each rank will.
                pieces = torch.cat([trial(group, *piece) for piece in values.flatten(1).split(9000, dim=1)])
                whole = trial(group, *values)
                filters = trial(group, *values.view(9, 40, 40, 4, 4))
                margin = 1e-3 * whole.abs().mean().item()
                if not margin or not all(torch.allclose(t, pieces, rtol=1e-3, atol=margin) for t in (whole, filters)):
                    return False
    except Exception:  # Whatever it needs of a tensor, it gets from the real one.
        return False
    return True
