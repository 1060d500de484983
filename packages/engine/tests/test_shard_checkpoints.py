"""`save` and `load` resume a plain loop exactly, on the same checkpoints as the engine's."""

import pytest
import torch
from torch import optim

import shardwise
from scenario import (
    ADAM,
    Scenario,
    assert_same_weights,
    batch,
    build,
    common_folder,
    rank_and_world,
    shard,
    start,
    train,
    train_native,
    train_plain,
)
from shardwise.settings import Checkpoints
from shardwise_checkpoint import CheckpointError
from together import STAGES, Together

ranks = Together((("shared", 2), ("torch", 2), ("deferred", 3), ("cuda", 2)))


class Noisy(Scenario):
    def forward(self, x, rank=0, step=0):
        return super().forward(x + torch.rand_like(x))


def prepare(seed, stage, kind=Scenario, make=optim.AdamW, **keywords):
    model = build(kind, seed)
    optimizer = make(model.parameters(), **ADAM)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    return *shard(model, optimizer, stage=stage, **keywords), scheduler


@ranks.case(stage=STAGES, make=(optim.AdamW, optim.RMSprop), dtype=(None, torch.float16))
def resuming_is_exact(stage, make, dtype):
    with common_folder() as folder:
        model, optimizer, scheduler = prepare(0, stage, Noisy, make, dtype=dtype)
        assert shardwise.load(model, folder) is None
        train_native(model, optimizer, range(2), scheduler)
        shardwise.save(model, folder, scheduler=scheduler, extra={"epoch": 3})
        train_native(model, optimizer, range(2, 4), scheduler)

        resumed, optimizer, scheduler = prepare(1, stage, Noisy, make, dtype=dtype)
        assert shardwise.load(resumed, folder, scheduler=scheduler) == {"epoch": 3}
        assert_same_weights(train_native(resumed, optimizer, range(2, 4), scheduler), model, 0)


@ranks.case(stage=STAGES, loss_scale=(None, 64))
def gradients_are_saved_until_a_step_has_used_them(stage, loss_scale):
    def backward(model, index):
        x = batch(rank_and_world()[0], index).to(model.layers[0].bias.device)
        shardwise.scale_loss(model, model.loss(model, x, 0, 0)).backward()

    with common_folder() as folder:
        model, optimizer, _ = prepare(0, stage, loss_scale=loss_scale)
        backward(model, 0)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        shardwise.save(model, folder)
        resumed, other, _ = prepare(1, 3 - stage, loss_scale=loss_scale)
        backward(resumed, 5)
        shardwise.load(resumed, folder)
        for each, stepper in ((model, optimizer), (resumed, other)):
            backward(each, 1)
            stepper.step()
        assert_same_weights(resumed, model, 1e-6)

        shardwise.save(model, folder)
        shardwise.load(resumed, folder)
        assert all(p.grad is None for p in resumed.parameters())


@ranks.case(stage=STAGES)
def both_faces_have_the_same_checkpoints(stage):
    with common_folder() as folder:
        train(start(stage), range(1)).save_checkpoint(folder, client_state={"epoch": 1})
        model, optimizer = shard(build(seed=1), stage=3 - stage)
        assert shardwise.load(model, folder)["epoch"] == 1
        shardwise.save(train_native(model, optimizer, range(1, 3)), folder)
        engine = start(stage)
        assert engine.load_checkpoint(folder)[0].endswith("global_step3")
        assert engine.global_steps == 3
        assert_same_weights(train(engine, range(3, 4)), train_plain(build()))


@ranks.case()
def weights_alone_in_the_background_and_by_tag():
    with common_folder() as folder:
        model, optimizer = shard(build(), checkpoints=Checkpoints(background=True))
        shardwise.save(train_native(model, optimizer, range(2)), folder, tag="best", latest=False)
        train_native(model, optimizer, range(2, 3))
        shardwise.wait_for_save(model)
        fresh, optimizer = shard(build(seed=1))
        with pytest.raises(CheckpointError, match="worst"):
            shardwise.load(fresh, folder, tag="worst")
        shardwise.load(fresh, folder, tag="best", optimizer=False)
        assert not optimizer.state
        assert_same_weights(fresh, train_plain(build(), steps=range(2)))


@ranks.case(stage=(1, 3))
def sharded_values_in_extra_are_stored_as_plain_ones(stage):
    def extra(model, optimizer):
        weight = model.layers[0].weight
        return {"model": model.state_dict(), "more": [weight, optimizer.state[weight], optimizer.state_dict()["state"]]}

    plain = build()
    reference = optim.AdamW(plain.parameters(), **ADAM)
    model, optimizer = shard(build(), stage=stage)
    with common_folder() as folder:
        shardwise.save(train_native(model, optimizer), folder, extra=extra(model, optimizer))
        loaded = shardwise.load(model, folder)
    torch.testing.assert_close(loaded, extra(train_plain(plain, reference), reference))


@ranks.case(stage=(1, 3))
def a_model_that_was_compiled_first_saves_plain_names(stage):
    torch.compiler.reset()
    compiled = torch.compile(build(), backend="eager")
    with pytest.raises(ValueError, match="leave out compile"):
        shard(compiled, compile=True)
    model, optimizer = shard(compiled, stage=stage)
    assert model is compiled
    for each in (plain := build(), model):
        stepper = optimizer if each is model else optim.AdamW(plain.parameters(), **ADAM)
        each(batch(0, 0).to(each.layers[0].bias.device)).sum().backward()
        stepper.step()
    with common_folder() as folder:
        shardwise.save(model, folder)
        fresh, _ = shard(build(seed=1))
        shardwise.load(fresh, folder)
    assert_same_weights(fresh, plain)


test_checkpoints = ranks.test()
