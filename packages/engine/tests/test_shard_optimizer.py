"""After `shard`, the optimizer is the same object, and all that PyTorch users do with one still works."""

import contextlib
import copy
import functools
import gc
import io
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import shardwise
from scenario import (
    ADAM,
    Scenario,
    assert_same_weights,
    batch,
    build,
    common_folder,
    logged,
    shard,
    train_native,
    train_plain,
)
from shardwise_comm import RankError, connect
from shardwise_zero_partition import FusedUpdate
from together import STAGES, Together

ranks = Together((("shared", 2), ("torch", 2), ("deferred", 3), ("shared", 1), ("cuda", 2)))


class Counting(optim.AdamW):
    """A subclass with a step of its own, which keeps a count on itself."""

    count = 0

    def step(self, closure=None):
        self.count += 1
        return super().step(closure)


OPTIMIZERS = {
    "AdamW": functools.partial(optim.AdamW, **ADAM),
    "Adam": functools.partial(optim.Adam, **ADAM),
    "decoupled": functools.partial(optim.Adam, **ADAM, decoupled_weight_decay=True),
    "tensor_lr": lambda params: optim.AdamW(params, **ADAM | {"lr": torch.tensor(0.02)}),
    "amsgrad": functools.partial(optim.AdamW, **ADAM, amsgrad=True),
    "maximize": functools.partial(optim.Adam, **ADAM, maximize=True),
    "subclass": functools.partial(Counting, **ADAM),
    "SGD": functools.partial(optim.SGD, lr=0.1, momentum=0.9),
    "Adagrad": functools.partial(optim.Adagrad, lr=0.05, eps=0.05),
    "Adafactor": functools.partial(optim.Adafactor, lr=0.05),
}


def pair(stage, name="AdamW", **keywords):
    """A plain model and its optimizer, and a sharded model and its optimizer."""
    plain, model = build(), build()
    make = OPTIMIZERS[name]
    return plain, make(plain.parameters()), *shard(model, make(model.parameters()), stage=stage, **keywords)


def on_host(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, map_location="cpu")


@ranks.case(name=OPTIMIZERS, stage=(0, 1, 3))
def it_steps_as_in_pytorch(name, stage):
    plain, reference, model, optimizer = pair(stage, name)
    assert_same_weights(train_native(model, optimizer), train_plain(plain, reference))
    assert type(optimizer) is type(reference)
    assert getattr(optimizer, "count", None) == getattr(reference, "count", None)
    assert [id(p) for p in optimizer.param_groups[0]["params"]] == [id(p) for p in model.parameters()]


@ranks.case(name=("Adam", "AdamW", "amsgrad", "subclass"), fused=(True, False))
def torchs_adam_takes_the_fused_path(name, fused):
    model = pair(2, name, fused=fused)[2]
    update = model._shardwise_binding.trainer.updater.update
    assert isinstance(update, FusedUpdate) == (fused and name in ("Adam", "AdamW"))


SCHEDULERS = {
    "lambda": lambda optimizer: optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "one_cycle": lambda optimizer: optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=6),  # It sets betas too.
}


@ranks.case(kind=SCHEDULERS, name=("AdamW", "SGD"), built=("before", "after"))
def schedulers(kind, name, built):
    plain, model = build(), build()
    reference, optimizer = OPTIMIZERS[name](plain.parameters()), OPTIMIZERS[name](model.parameters())
    scheduler = SCHEDULERS[kind](optimizer) if built == "before" else None
    shard(model, optimizer)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="torch.optim.lr_scheduler")
        train_native(model, optimizer, scheduler=scheduler or SCHEDULERS[kind](optimizer))
    assert_same_weights(model, train_plain(plain, reference, scheduler=SCHEDULERS[kind](reference)))


@ranks.case(name=("AdamW", "SGD"), stage=STAGES)
def state_from_before_the_call_is_kept(name, stage):
    plain, model = build(), build()
    reference, optimizer = OPTIMIZERS[name](plain.parameters()), OPTIMIZERS[name](model.parameters())
    train_plain(model, optimizer, range(2))
    train_native(*shard(model, optimizer, stage=stage), range(2, 4))
    assert_same_weights(model, train_plain(plain, reference))


@ranks.case(name=("AdamW", "amsgrad", "SGD"), stage=STAGES)
def state_can_be_read_and_edited(name, stage):
    plain, reference, model, optimizer = pair(stage, name)
    assert not optimizer.state
    train_plain(plain, reference, range(2))
    train_native(model, optimizer, range(2))
    moment = "momentum_buffer" if name == "SGD" else "exp_avg"
    read = []
    for each, stepper in ((plain, reference), (model, optimizer)):
        first, second, third = (layer.weight for layer in each.layers)
        read.append((len(stepper.state), stepper.state[first][moment].clone(), stepper.state[third][moment].norm()))
        stepper.state[first][moment].mul_(0.5)
        stepper.state[second][moment] = torch.full_like(second, 0.01)
        del stepper.state[third]
    torch.testing.assert_close(*read, check_device=False)
    assert_same_weights(train_native(model, optimizer, range(2, 4)), train_plain(plain, reference, range(2, 4)))


@ranks.case(name=("AdamW", "SGD", "Adafactor"), stage=STAGES)
def state_dicts_go_to_and_from_plain_pytorch(name, stage):
    plain, reference, model, optimizer = pair(stage, name)
    train_native(model, optimizer, range(1))
    plain.load_state_dict(on_host(model.state_dict()))
    reference.load_state_dict(on_host(optimizer.state_dict()))
    train_plain(plain, reference, range(1, 3))
    model.load_state_dict(plain.state_dict())
    optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
    optimizer.load_state_dict(optimizer.state_dict())
    train_native(model, optimizer, range(3, 4))
    whole = build()
    assert_same_weights(model, train_plain(whole, OPTIMIZERS[name](whole.parameters())))


@ranks.case(name=("AdamW", "SGD"), stage=STAGES)
def groups_can_be_added_and_changed(name, stage):
    def run(model, prepare, train):
        model.layers[0].requires_grad_(False)
        optimizer = prepare(model, OPTIMIZERS[name](model.layers[1:].parameters()))
        train(model, optimizer, range(2))
        model.layers[0].requires_grad_(True)
        optimizer.add_param_group({"params": model.layers[0].parameters(), "lr": 0.03})
        optimizer.param_groups[0]["lr"] = 0.005
        return train(model, optimizer, range(2, 4))

    sharded = run(build(), lambda model, optimizer: shard(model, optimizer, stage=stage)[1], train_native)
    assert_same_weights(sharded, run(build(), lambda model, optimizer: optimizer, train_plain))


@ranks.case(name=("AdamW", "SGD", "subclass"))
def hooks_run_once_and_a_closure_is_called(name):
    model, calls = build(), []
    optimizer = OPTIMIZERS[name](model.parameters())
    optimizer.register_step_pre_hook(lambda stepper, *_: calls.append(("before", stepper)))
    shard(model, optimizer)
    optimizer.register_step_post_hook(lambda stepper, *_: calls.append(("after", stepper)))

    def closure():
        loss = model(torch.ones(8, device=model.layers[0].bias.device)).sum()
        loss.backward()
        return loss

    before = model.layers[0].bias.clone()
    assert optimizer.step(closure).requires_grad
    assert calls == [("before", optimizer), ("after", optimizer)]
    assert not torch.equal(before, model.layers[0].bias)


@ranks.case(stage=(1, 3))
def sharding_again_takes_the_model_over(stage):
    plain, reference, model, old = pair(stage)
    train_plain(train_plain(plain, reference, range(2)), steps=range(2, 4))
    train_native(model, old, range(2))
    assert_same_weights(train_native(*shard(model, stage=4 - stage), range(2, 4)), plain)
    with pytest.raises(RuntimeError, match=r"no longer trained here.*two optimizers"):
        old.step()
    with pytest.raises(TypeError, match="through shard"):
        shard(model, old)


@ranks.case(stage=STAGES)
def an_optimizer_that_is_built_afterwards_is_right_and_named(stage):
    model, nothing = shardwise.shard(build(), stage=stage, min_shard_size=0)
    with logged() as lines:
        train_native(model, optim.AdamW(model.parameters(), **ADAM))
    assert nothing is None
    assert any("not passed to shard" in line for line in lines) == (dist.get_rank() == 0)
    assert_same_weights(model, train_plain(build()))


@ranks.case()
def a_foreign_parameter_is_refused():
    optimizer = pair(3)[3]
    with pytest.raises(ValueError, match="did not have this parameter"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))]})
    assert len(optimizer.param_groups) == 1


class Scaled(Scenario):
    """With a trained tensor that is not the model's."""

    def __init__(self):
        super().__init__()
        self.outside = [torch.tensor(2.0, requires_grad=True)]

    def groups(self):
        return [*self.parameters(), *self.outside]

    def forward(self, x, rank, step):
        return super().forward(x) * self.outside[0]


@ranks.case(stage=STAGES)
def a_tensor_outside_the_model_is_trained_too(stage):
    plain, model = train_plain(build(Scaled)), train_native(*shard(build(Scaled), stage=stage))
    torch.testing.assert_close(model.outside[0].item(), plain.outside[0].item(), atol=2e-5, rtol=0)
    assert_same_weights(model, plain)


def backward(model, *, is_sharded=True):
    """Of this rank's batch, or of all ranks' for a plain model."""
    some = [dist.get_rank()] if is_sharded else range(dist.get_world_size())
    device = model.layers[0].bias.device
    loss = sum(model.loss(model, batch(rank, 0).to(device), 0, 0) for rank in some) / len(some)
    loss.backward()
    return loss


def refused_with_peers(message):
    return pytest.raises(RuntimeError, match=message) if dist.get_world_size() > 1 else contextlib.nullcontext()


@ranks.case(stage=(0, 3))
def a_parameter_that_came_later_is_not_stepped(stage):
    model, _ = shard(build(), stage=stage)
    head = model.layers[2] = nn.Linear(8, 8, device=connect().device)
    second = optim.SGD(head.parameters())
    backward(model)
    with refused_with_peers("layers.2.weight, which joined the model after.*shard it again"):
        second.step()
    model, optimizer = shard(model, stage=stage)
    optimizer.step()


@ranks.case(own=(True, False))
def no_step_runs_inside_backward(own):
    model, optimizer = shard(build(), stage=2)
    stepper = optimizer if own else optim.SGD(model.parameters())
    x = torch.ones(8, device=connect().device, requires_grad=True)
    x.register_hook(lambda _: stepper.step())
    expected = pytest.raises(RuntimeError, match="inside backward") if own else refused_with_peers("inside backward")
    with expected:
        x.sum().backward()


class Wrapper(optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner = inner

    def step(self):
        self.inner.step()


@ranks.case()
def a_second_optimizer_is_named_and_refused_under_a_loss_scale():
    model = build()
    first, second = optim.SGD(model.layers[0].parameters()), optim.SGD(model.layers[1:].parameters())
    shard(model, first)
    with logged() as lines:
        train_native(model, second, range(2))
    assert sum("not passed to shard" in line for line in lines) == (dist.get_rank() == 0)
    _, first = shard(model, optim.SGD(model.layers[0].parameters()), loss_scale=8)
    with logged() as lines:
        train_native(model, Wrapper(first), range(1))
        optim.SGD(build().parameters()).step()
    assert not lines
    with pytest.raises(RuntimeError, match=r"layers\.1\.weight.*overflows"):
        second.step()
    reference = weakref.ref(model)
    del model, first, second, _
    gc.collect()
    assert reference() is None


class ByLoss(optim.SGD):
    """It uses the loss and an argument, and may call its closure out of turn."""

    def step(self, closure=None, factor=1.0, habit=None):
        if habit == "perturbs":
            self.param_groups[0]["params"][0].data.add_(1)
        losses = [closure() for _ in range(1 + (habit == "repeats"))]
        self.param_groups[0]["lr"] = factor * losses[0].item()
        super().step()
        return losses[0]


@ranks.case(stage=(0, 3))
def a_step_of_the_users_gets_its_arguments(stage):
    plain, model = build(), build()
    reference, optimizer = ByLoss(plain.parameters()), shard(model, ByLoss(model.parameters()), stage=stage)[1]
    reference.step(lambda: backward(plain, is_sharded=False), 0.5)
    assert optimizer.step(lambda: backward(model), factor=0.5).requires_grad
    assert_same_weights(model, plain)
    for habit, message in (("perturbs", "before it calls its closure"), ("repeats", "more than once")):
        with pytest.raises(RuntimeError, match=message):
            optimizer.step(lambda: backward(model), habit=habit)
    with pytest.raises(TypeError, match=r"factor of ByLoss\.step is a list"):
        optimizer.step(factor=[torch.ones(2)])
    if dist.get_world_size() > 1:
        with pytest.raises(RankError, match="factor=1"):
            optimizer.step(factor=dist.get_rank())


class Keeping(optim.AdamW):
    cleared = 0

    def zero_grad(self, set_to_none=True):
        self.cleared += 1
        super().zero_grad(set_to_none)

    def state_dict(self):
        return super().state_dict() | {"cleared": self.cleared}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.cleared = state_dict["cleared"]


@ranks.case(stage=(0, 3))
def a_subclass_keeps_its_methods(stage):
    first, second = build(), build()
    _, optimizer = shard(first, Keeping(first.parameters(), **ADAM), stage=stage, element_wise=True)
    second.load_state_dict(on_host(train_native(first, optimizer, range(2)).state_dict()))
    _, resumed = shard(second, Keeping(second.parameters()), stage=stage, element_wise=True)
    resumed.load_state_dict(on_host(optimizer.state_dict()))
    assert_same_weights(train_native(second, resumed, range(2, 4)), train_plain(build()))
    assert resumed.cleared == 4
    with common_folder() as folder, logged() as lines:
        shardwise.save(second, folder)
    assert any("its own state_dict" in line for line in lines) == (dist.get_rank() == 0)
    patched = optim.SGD(first.parameters())
    patched.step = print
    with pytest.raises(TypeError, match="Assign it after"):
        shard(first, patched)


@ranks.case(stage=(0, 3), again=(False, True))
def gradients_from_before_the_call_are_kept(stage, again):
    plain, model = build(), build()
    backward(plain, is_sharded=False)
    backward(shard(model, stage=3 - stage)[0] if again else model)
    assert_same_weights(train_native(*shard(model, stage=stage), range(1)), train_plain(plain, steps=range(1)))


@ranks.case(name=("AdamW", "amsgrad"), stage=(0, 3))
def the_step_count_is_a_live_tensor(name, stage):
    plain, reference, model, optimizer = pair(stage, name)
    seen = []
    for each, stepper, train in ((plain, reference, train_plain), (model, optimizer, train_native)):
        train(each, stepper, range(1))
        first, second, third = (stepper.state[layer.weight] for layer in each.layers)
        held = first["step"]
        train(each, stepper, range(1, 2))
        seen.append([held.clone(), on_host(stepper.state_dict())["state"][0]["step"], f"{held:.0f} {held!r}"])
        first["step"].zero_()
        first["exp_avg"].zero_()
        second["step"] += 5
        third["step"] = torch.tensor(0.0)
        train(each, stepper, range(2, 4))
        seen[-1].append([entries["step"].item() for entries in stepper.state_dict()["state"].values()])
    assert seen[0] == seen[1]
    assert type(seen[1][1]) is torch.Tensor
    assert_same_weights(model, plain)


@ranks.case(name=("AdamW", "amsgrad"), stage=(0, 3))
def a_state_dict_that_is_held_outlasts_a_load(name, stage):
    plain, reference, model, optimizer = pair(stage, name)
    early = on_host(optimizer.state_dict())
    train_native(model, optimizer, range(2))
    held = optimizer.state_dict()
    optimizer.load_state_dict(early)
    optimizer.load_state_dict(held)
    assert_same_weights(train_native(model, optimizer, range(2, 4)), train_plain(plain, reference))


@ranks.case()
def a_fused_optimizer_refuses_other_keys_and_stays_as_it_was():
    _, _, model, optimizer = pair(3)
    with pytest.raises(KeyError, match="fused=False"):
        optimizer.state[model.layers[0].bias]["old"] = torch.ones(8)
    assert not optimizer.state


@ranks.case(stage=(0, 3))
def adagrad_on_a_meta_model(stage):
    make = functools.partial(optim.Adagrad, lr=0.05, initial_accumulator_value=0.1)
    with torch.device("meta"):
        model = Scenario()
    other = optim.SGD(model.parameters())
    other.state[model.layers[0].bias]["mine"] = torch.zeros_like(model.layers[0].bias)
    with pytest.raises(ValueError, match=r"\['mine'\] on the meta device"):
        shard(model, other)
    model, optimizer = shard(model, make(model.parameters()), stage=stage)
    plain = build()
    model.load_state_dict(plain.state_dict())
    assert_same_weights(train_native(model, optimizer), train_plain(plain, make(plain.parameters())))


test_optimizer = ranks.test()
