"""Seeded random models, limits and per-rank control flow, against plain PyTorch."""

import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from scenario import WIDTH, Scenario, check
from together import STAGES, Together


class Gated(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.gate = inner, nn.Parameter(torch.rand(WIDTH))

    def forward(self, x):
        return x + self.inner(x) * self.gate


def random_layer(dice, depth=0):
    kind = dice.randrange(3 if depth == 2 else 5)
    if kind == 0:
        return nn.Linear(WIDTH, WIDTH, bias=dice.random() < 0.5)
    if kind == 1:
        return nn.Sequential(nn.Linear(WIDTH, hidden := dice.randint(1, 30)), nn.Tanh(), nn.Linear(hidden, WIDTH))
    if kind == 2:
        return nn.LayerNorm(WIDTH)
    if kind == 3:
        return Gated(random_layer(dice, depth + 1))
    return nn.Sequential(random_layer(dice, depth + 1), random_layer(dice, depth + 1))


class RandomModel(Scenario):
    steps, tolerance = 5, 1e-4

    def __init__(self, seed):
        super().__init__()
        dice = random.Random(seed)
        self.seed, self.accumulate, self.clip = seed, dice.randint(1, 2), dice.choice([0.0, 0.1])
        self.chaos = dice.choice([0.1, 0.5, 1.0])  # With little of it, tapes are mostly right.
        self.layers = nn.ModuleList(random_layer(dice) for _ in range(dice.randint(2, 6)))
        squares = [m for m in self.modules() if isinstance(m, nn.Linear) and m.weight.shape == (WIDTH, WIDTH)]
        if len(squares) > 1:
            first, second = dice.sample(squares, 2)
            first.weight = second.weight
        for param in list(self.parameters())[1:]:
            param.requires_grad_(dice.random() > 0.2)

    def forward(self, x, dice):
        path = list(self.layers)
        if dice.random() < self.chaos:
            path = dice.choices(path, k=dice.randint(0, 7))
        for layer in path:
            way = dice.randrange(5) if dice.random() < self.chaos else None
            if way in (0, 1):
                x = checkpoint(layer, x, use_reentrant=bool(way))
            elif way == 2:
                x = x + next(layer.parameters()).mean()
            else:
                x = layer(x)
            x = x.tanh()
        return x

    def learn(self, call, backward, x, rank, step):
        dice = random.Random(f"{self.seed} {rank} {step} {x[0, 0].item()}")

        def times():
            return dice.randint(1, 2) if dice.random() < self.chaos else 1

        for _ in range(times() - 1):
            with torch.set_grad_enabled(dice.random() < 0.5):
                call(x.requires_grad_(), dice)
        for _ in range(times()):
            backward(sum((call(x.requires_grad_(), dice) - 0.5).square().mean() for _ in range(times())))


ranks = Together((("shared", 2), ("shared", 3), ("deferred", 2)))
slow_ranks = Together((("torch", 3),))  # Three gloo ranks on two cores take long over each vote.


@ranks.case(seed=range(12))
@slow_ranks.case(seed=range(12, 15))
def matches(seed):
    dice = random.Random(seed)
    for stage in (*STAGES, 3):
        limits = {
            "reduce_bucket_size": dice.choice([1, 150, 1e9]),
            "overlap_comm": dice.random() < 0.8,
            "stage3_param_persistence_threshold": dice.choice([0, WIDTH, 70]),
            "stage3_prefetch_bucket_size": dice.choice([0, 100, 1e9]),
            "stage3_max_live_parameters": dice.choice([0, 600, 1e9]),
            "stage3_max_reuse_distance": dice.choice([0, 300, 1e9]),
        }
        check(lambda: RandomModel(seed), stage, limits)


test_random_models = ranks.test()
test_random_models_on_three_gloo_ranks = pytest.mark.slow(slow_ranks.test())
