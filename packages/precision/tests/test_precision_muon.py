"""Which parameters Muon takes, and its direction. zero-partition's tests step it."""

import pytest
import torch
from torch import nn

from shardwise_precision import Muon


@pytest.fixture
def model():
    return nn.ModuleDict({"embed": nn.Embedding(5, 4), "hidden": nn.Linear(4, 4), "lm_head": nn.Linear(4, 5, False)})


def taken(muon, model):
    ours = {id(p) for group in muon.param_groups if group["use_muon"] for p in group["params"]}
    return [name for name, p in model.named_parameters() if id(p) in ours]


def test_hidden_matrices_go_to_muon_and_the_rest_to_adam(model):
    muon = Muon(list(model.parameters()), model, lr=0.5, adam_lr=0.25)
    assert taken(muon, model) == ["hidden.weight"]
    assert [(group["lr"], len(group["params"]), *muon.initial_state(group)) for group in muon.param_groups] == [
        (0.5, 1, "momentum_buffer"),
        (0.25, 3, "exp_avg", "exp_avg_sq"),
    ]


def test_a_mark_overrules_the_choice_but_only_for_a_matrix(model):
    model.embed.weight.use_muon, model.hidden.weight.use_muon = True, False
    assert taken(Muon(list(model.parameters()), model), model) == ["embed.weight"]
    with pytest.raises(ValueError, match=r"hidden\.bias has use_muon set"):
        Muon([{"params": [model.hidden.bias], "use_muon": True}], model)


@pytest.mark.parametrize("method", ["gram", "standard"])
@pytest.mark.parametrize("shape", [(6, 6), (4, 16), (16, 4), (2, 4, 9)])
def test_the_direction_applies_the_quintic_to_the_singular_values(model, method, shape):
    matrix = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    u, s, vh = torch.linalg.svd(matrix, full_matrices=False)
    s = s / s.norm(dim=-1, keepdim=True)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    expected = u @ s.diag_embed() @ vh * max(1, shape[-2] / shape[-1]) ** 0.5
    muon = Muon(list(model.parameters()), model, ns_method=method)
    torch.testing.assert_close(muon.direction(matrix, muon.param_groups[0]), expected, rtol=0, atol=1e-5)


def test_advance_gives_nesterovs_momentum(model):
    momentum, gradient = torch.tensor([4.0]), torch.tensor([8.0])
    Muon(list(model.parameters()), model).advance(momentum, gradient, {"momentum": 0.75})
    assert (momentum.item(), gradient.item()) == (0.75 * 4 + 0.25 * 8, 0.75 * 5 + 0.25 * 8)


def test_its_own_step_says_what_to_call(model):
    with pytest.raises(RuntimeError, match=r"shardwise\.shard.*FusedUpdate"):
        Muon(list(model.parameters()), model).step()
