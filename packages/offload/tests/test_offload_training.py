"""Offloaded optimizer state and activations give plain PyTorch's results."""

import copy
import functools
import io
import itertools
import weakref

import pytest
import torch
from torch import nn

from shardwise_offload import FileStore, HostStore, Mover, OffloadActivations, OffloadedOptimizer, place_of


class CountingInTheGroup(torch.optim.Optimizer):
    """Also replaces its state instead of editing it."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for param in (p for p in group["params"] if p.grad is not None):
                self.state[param]["sum"] = self.state[param].get("sum", 0) + param.grad
                param -= group["lr"] * self.state[param]["sum"] / group["count"]


OPTIMIZERS = {
    "adamw": functools.partial(torch.optim.AdamW, amsgrad=True),
    "fused": functools.partial(torch.optim.AdamW, fused=True),
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9, foreach=True),
    "adagrad": torch.optim.Adagrad,
    "adafactor": torch.optim.Adafactor,
    "counting": CountingInTheGroup,
}


def build(name, wrap=lambda optimizer: optimizer):
    torch.manual_seed(0)
    tensors = [torch.randn(1100, 3), torch.randn(8, 8, 5, 5).to(memory_format=torch.channels_last), torch.randn(7)]
    params = [nn.Parameter(tensor) for tensor in (*tensors, torch.randn(2000), torch.randn(3000))]
    return params, wrap(OPTIMIZERS[name]([{"params": params[:4]}, {"params": params[4:], "lr": 0.03}]))


def train(params, optimizer):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for step in range(3):
        optimizer.zero_grad()
        sum(param.sin().sum() for index, param in enumerate(params) if index != step).backward()
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("place", ["cpu", "nvme"])
def test_an_offloaded_optimizer_trains_saves_and_loads_like_a_plain_one(tmp_path, name, place):
    store = HostStore() if place == "cpu" else FileStore(tmp_path)
    mover = Mover("cpu", deferred=place == "cpu")
    wrap = functools.partial(OffloadedOptimizer, store=store, window_bytes=20_000, mover=mover)
    (expected, plain), (params, optimizer) = build(name), build(name, wrap)
    train(expected, plain)
    train(params, optimizer)
    saved = io.BytesIO()
    torch.save(optimizer.state_dict(), saved)
    resumed_params, resumed = build(name, wrap)
    for target, source in zip(resumed_params, params, strict=True):
        target.data.copy_(source)
    resumed.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    train(expected, plain)
    train(resumed_params, resumed)
    torch.testing.assert_close(resumed_params, expected, rtol=0, atol=0)
    torch.testing.assert_close(resumed.state_dict()["state"], plain.state_dict()["state"], rtol=0, atol=0)
    assert resumed.state_dict()["param_groups"] == plain.state_dict()["param_groups"]
    assert {place_of(t) for state in resumed.state.values() for t in state.values() if t.numel() > 1024} == {place}


def test_only_one_windows_state_is_out_of_the_store(tmp_path):
    params, outside, steps = [nn.Parameter(torch.ones(2048)) for _ in range(6)], [], []
    inner = torch.optim.Adam(params[:5])
    inner.register_step_post_hook(
        lambda *_: outside.append(sum(not place_of(s["exp_avg"]) for s in inner.state.values()))
    )
    optimizer = OffloadedOptimizer(inner, FileStore(tmp_path), window_bytes=4 * params[0].nbytes)
    optimizer.add_param_group({"params": params[5:]})
    optimizer.register_step_post_hook(lambda *_: steps.append(1))

    def closure():
        sum(params).sum().backward()
        return 5

    assert [optimizer.step(closure) for _ in range(2)] == [5, 5]
    assert (outside, len(steps)) == ([2] * 6, 2)


def test_what_cannot_be_offloaded_is_refused():
    params, optimizer = build("sgd")
    with pytest.raises(TypeError, match="LBFGS"):
        OffloadedOptimizer(torch.optim.LBFGS(params), HostStore())
    with pytest.raises(TypeError, match="FileStore"):
        OffloadedOptimizer(optimizer, "cpu")
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(OffloadedOptimizer(optimizer, HostStore()))


class Recording(Mover):
    def __init__(self):
        super().__init__("cpu", deferred=True)
        self.sent, self.fetched = [], []

    def copy(self, target, source):
        (self.sent if place_of(target) else self.fetched).append(len(source))
        return super().copy(target, source)


@pytest.mark.parametrize("place", ["cpu", "nvme"])
def test_gradients_are_the_same_with_activations_offloaded(tmp_path, place):
    torch.manual_seed(0)
    model, inputs = nn.TransformerEncoderLayer(16, 2, 32, dropout=0), torch.randn(50, 3, 16)[7:12]
    expected = torch.autograd.grad(model(inputs).sin().sum(), model.parameters())
    store, mover = (None, Recording()) if place == "cpu" else (FileStore(tmp_path), None)
    with OffloadActivations(store, mover=mover, min_bytes=0):
        loss = model(inputs).sin().sum()
    for _ in range(2):
        torch.testing.assert_close(
            torch.autograd.grad(loss, model.parameters(), retain_graph=True), expected, rtol=0, atol=0
        )


def test_activations_leave_once_and_return_ahead_in_reverse_order():
    mover, widths = Recording(), [1, 2, 3, 4, 5, 6]
    offload, hidden, storages, seen = OffloadActivations(mover=mover, min_bytes=0), torch.ones(1, 1), [], []
    for width, following in itertools.pairwise(widths):
        with offload:
            hidden = nn.Linear(width, following)(hidden).tanh()
        storages.append(weakref.ref(hidden.untyped_storage()))
        hidden.register_hook(lambda _: seen.append(len(mover.fetched)))
    loss = hidden.sum()
    del hidden
    assert [storage() for storage in storages] == [None] * 5
    assert mover.sent == [4, 8, 8, 12, 12, 16, 16, 20, 20, 24]  # No weights.
    loss.backward()
    assert mover.fetched == mover.sent[::-1]
    assert seen == [0, 4, 6, 8, 10]


def test_views_share_a_copy_and_weights_go_to_the_hooks_beneath():
    mover, weight, beneath = Recording(), nn.Parameter(torch.ones(4, 12)), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: beneath.append(t.shape) or t.detach(), lambda t: t)
    with hooks, OffloadActivations(mover=mover, min_bytes=64):
        q, k, v = (weight * 2).chunk(3, dim=1)
        loss = (q * k).sum() + (v @ weight[:, :5]).sum() + weight.sum().exp().log()
    assert (mover.sent, sorted(beneath)) == ([weight.nbytes], [(), (), (4, 5)])
    loss.backward()
    assert weight.grad[0].tolist() == pytest.approx([13] * 5 + [5] * 3 + [11] * 4)


@pytest.mark.parametrize("min_bytes", [0, 1000])
def test_an_edit_in_place_is_an_error_only_if_backward_needs_the_tensor(min_bytes):
    leaf = torch.ones(4, requires_grad=True)
    with OffloadActivations(mover=Recording(), min_bytes=min_bytes):
        hidden = leaf * 1
        stale = hidden.sin().sum()
        fresh = hidden.mul_(3).square().sum()
    fresh.backward(retain_graph=True)
    assert leaf.grad.tolist() == [18] * 4
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
