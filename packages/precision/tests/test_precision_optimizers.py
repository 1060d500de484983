"""The fused SGD and Adagrad against torch's, and what every fused optimizer does with 16-bit parameters."""

import copy

import pytest
import torch

from shardwise_precision import FusedAdagrad, FusedLamb, FusedLion, FusedSGD


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    torch.manual_seed(0)
    return request.param


def weight(optimizer):
    return optimizer.param_groups[0]["params"][0]


def step_together(*optimizers):
    grad = torch.randn_like(weight(optimizers[0])).bfloat16()
    for optimizer in optimizers:
        weight(optimizer).grad = grad.to(weight(optimizer).dtype)
        optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("ours", "theirs", "settings"),
    [
        (FusedSGD, torch.optim.SGD, {}),
        (FusedSGD, torch.optim.SGD, {"momentum": 0.8, "dampening": 0.3}),
        (FusedSGD, torch.optim.SGD, {"momentum": 0.8, "nesterov": True}),
        (FusedAdagrad, torch.optim.Adagrad, {"lr_decay": 0.2, "initial_accumulator_value": 0.5}),
    ],
)
def test_follows_torch_from_the_start_and_from_its_state(device, dtype, ours, theirs, settings):
    start = torch.randn(5, 7, dtype=dtype, device=device)
    fused, plain = (kind([start.clone()], lr=0.1, weight_decay=0.2, **settings) for kind in (ours, theirs))
    step_together(fused, plain)
    resumed = ours([weight(plain).clone()])
    resumed.load_state_dict(copy.deepcopy(plain.state_dict()))
    for _ in range(3):
        step_together(fused, plain, resumed)
    torch.testing.assert_close([weight(fused), weight(resumed)], [weight(plain)] * 2)


@pytest.mark.parametrize("kind", [FusedLamb, FusedLion, FusedAdagrad, FusedSGD])
def test_a_master_follows_float32_through_a_reload(device, kind):
    start = torch.randn(5, 7, device=device).bfloat16()
    narrow, wide = kind([start.clone()]), kind([start.float()])
    step_together(narrow, wide)
    resumed = kind([weight(narrow).clone()])
    resumed.load_state_dict(narrow.state_dict())
    step_together(resumed, wide)
    assert torch.equal(resumed.state[weight(resumed)]["master"], weight(wide))
    assert not torch.equal(weight(wide), start.float())
