"""GatheredParameters, the safe getters and setters, and what a released parameter does."""

import copy
import io

import pytest
import torch
from torch import nn

import shardwise
from scenario import (
    ADAM,
    WIDTH,
    Scenario,
    assert_same_weights,
    batch,
    build,
    config,
    logged,
    rank_and_world,
    start,
    train,
    train_plain,
    weights,
)
from shardwise import utils
from shardwise.runtime.zero.partition_parameters import ZeroParamStatus
from shardwise.zero import GatheredParameters
from together import STAGES, Together

ranks = Together((("shared", 2), ("torch", 2), ("deferred", 3)))
RAMP = torch.arange(WIDTH * WIDTH).view(WIDTH, WIDTH) / 997


def backward(engine, index=0):
    engine.backward(engine.loss(engine, batch(rank_and_world()[0], index), 0, 0))


def joined(part, stage):
    """The local parts of all ranks, in order."""
    parts = [None] * rank_and_world()[1]
    torch.distributed.all_gather_object(parts, part)
    return torch.cat(parts if stage else parts[:1]).view(WIDTH, WIDTH)


@ranks.case(stage=STAGES, editor=(0, 1, None), bf16=(False, True))
def an_edit_reaches_shards_and_masters(stage, editor, bf16):
    dtype = torch.bfloat16 if bf16 else torch.float32
    engine = train(start(stage, bf16={"enabled": bf16}), [0], dtype)
    weight = engine.layers[1].weight
    with GatheredParameters(weight, modifier_rank=editor), torch.no_grad():
        if editor in (None, rank_and_world()[0]):
            weight.copy_(RAMP)
    engine.optimizer.param_groups[0]["lr"] = 0
    assert torch.equal(utils.safe_get_full_fp32_param(weight), RAMP.to(dtype).float())
    assert torch.equal(weights(train(engine, [1], dtype))["layers.1.weight"], RAMP.to(dtype))


@ranks.case()
def parameters_are_whole_only_inside():
    engine = start(3)
    weight, plain = engine.layers[0].weight, build()
    assert (weight.numel(), weight.ds_numel, weight.ds_shape, weight.shape) == (0, 64, (8, 8), (8, 8))
    assert isinstance(weight, nn.Parameter)
    assert weight.ds_tensor.numel() == weight.partition_numel()
    assert (weight.ds_status, len({p.ds_id for p in engine.parameters()})) == (ZeroParamStatus.NOT_AVAILABLE, 6)
    assert "layers.0.weight" in repr(weight)
    with GatheredParameters([weight, torch.ones(1), None]), GatheredParameters(engine.parameters()):
        assert (weight.numel(), weight.ds_status) == (64, ZeroParamStatus.AVAILABLE)
        if rank_and_world()[0] == 0:  # With everything whole, one rank may run the model alone.
            torch.testing.assert_close(engine(batch(0, 0)), plain(batch(0, 0)))
        torch.distributed.barrier()
    assert weight.numel() == 0
    with GatheredParameters(weight, enabled=False):
        assert weight.numel() == 0


@ranks.case()
def an_edit_through_an_old_view_is_reported():
    engine = start(3)
    view = engine.layers[1].weight.data
    train(engine, [0])
    view.zero_()
    with logged() as lines:
        train(engine, [1])
    assert ["model.layers.1 was edited after" in line for line in lines] == [True]


@ranks.case()
def training_inside_keeps_the_whole_copy_current():
    engine = start(3)
    with GatheredParameters(engine.layers[0].parameters()):
        train(engine, range(2))
    assert_same_weights(train(engine, range(2, 4)), train_plain(build()))


@ranks.case()
def one_rank_may_keep_the_state_dict():
    engine = start(3)
    for step in range(2):
        for _ in range(2):
            with GatheredParameters(engine.parameters()):
                kept = engine.module.state_dict() if rank_and_world()[0] == 0 else None
                torch.distributed.barrier()
        train(engine, [step])
    if kept:  # It follows the training, as a plain model's does.
        torch.testing.assert_close(kept, train_plain(build(), steps=range(2)).state_dict())


@ranks.case()
def a_state_dict_costs_nothing_until_it_is_read():
    engine = train(start(3))
    if rank_and_world()[0] == 0:
        assert [tuple(entry.shape) for entry in engine.state_dict().values()] == [(8, 8), (8,)] * 3
    torch.distributed.barrier()
    torch.save(engine.module.state_dict(), file := io.BytesIO())
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), train_plain(build()).state_dict())


@ranks.case(stage=(2, 3))
def a_copy_of_the_model_is_an_ordinary_model(stage):
    engine = start(stage)
    torch.save(engine.module, file := io.BytesIO())
    for twin in (copy.deepcopy(engine.module), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert {type(p) for p in twin.parameters()} == {nn.Parameter}
        assert_same_weights(train_plain(twin), train_plain(build()), 0)
    assert_same_weights(engine, build(), 0)


@ranks.case(stage=STAGES, client=(False, True))
def getters_agree_with_plain_pytorch(stage, client):
    model, plain = build(), build()
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM) if client else None
    engine = train(shardwise.initialize(model=model, optimizer=optimizer, config=config(stage))[0])
    train_plain(plain, plain_optimizer := torch.optim.AdamW(plain.parameters(), **ADAM))
    weight, expected, world = model.layers[1].weight, plain.layers[1].weight, rank_and_world()[1]
    assert utils.safe_get_full_grad(weight) is None
    backward(engine)
    for rank in range(world):
        (plain.loss(plain, batch(rank, 0), 0, 0) / world).backward()
    for name, arguments, value in [
        ("fp32_param", (), expected.detach()),
        ("grad", (), expected.grad),
        ("optimizer_state", ("exp_avg",), plain_optimizer.state[expected]["exp_avg"]),
    ]:
        torch.testing.assert_close(getattr(utils, f"safe_get_full_{name}")(weight, *arguments), value)
        torch.testing.assert_close(joined(getattr(utils, f"safe_get_local_{name}")(weight, *arguments), stage), value)
    with pytest.raises(ValueError, match="exp_avg_sq"):
        utils.safe_get_full_optimizer_state(weight, "momentum")


@ranks.case(stage=STAGES, client=(False, True), scope=("full", "local"))
def setters_reach_the_next_step(stage, client, scope):
    model, plain = build(), build()
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM) if client else None
    settings = config(stage, gradient_clipping=0.5)
    engine = train(shardwise.initialize(model=model, optimizer=optimizer, config=settings)[0], [0])
    plain.clip, world = 0.5, rank_and_world()[1]
    train_plain(plain, plain_optimizer := torch.optim.AdamW(plain.parameters(), **ADAM), [0])
    weight, expected = model.layers[1].weight, plain.layers[1].weight

    def triple(name, *arguments):
        value = getattr(utils, f"safe_get_{scope}_{name}")(weight, *arguments)
        getattr(utils, f"safe_set_{scope}_{name}")(weight, value * 3, *arguments)

    triple("fp32_param"), expected.data.mul_(3)
    triple("optimizer_state", "exp_avg"), plain_optimizer.state[expected]["exp_avg"].mul_(3)
    backward(engine)
    for rank in range(world):
        (plain.loss(plain, batch(rank, 0), 0, 0) / world).backward()
    triple("grad"), expected.grad.mul_(3)
    engine.step()
    nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
    plain_optimizer.step()
    assert_same_weights(engine, plain)


@ranks.case(stage=STAGES)
def a_master_keeps_the_precision_that_was_set(stage):
    engine = start(stage, bf16={"enabled": True})
    utils.safe_set_full_fp32_param(weight := engine.layers[0].weight, RAMP)
    assert torch.equal(utils.safe_get_full_fp32_param(weight), RAMP)
    assert torch.equal(weights(engine)["layers.0.weight"], RAMP.bfloat16())
    with pytest.raises(ValueError, match="has shape"):
        utils.safe_set_full_fp32_param(weight, RAMP[0])


@ranks.case(early=(False, True))
def an_external_parameter_is_whole_during_the_other_forward(early):
    model, seen = build(), []
    reader, weight = model.layers[2], model.layers[0].weight
    if early:
        shardwise.zero.register_external_parameter(reader, weight)
    engine = shardwise.initialize(model=model, config=config(3))[0]
    if not early:
        shardwise.zero.register_external_parameter(reader, weight)
    reader.register_forward_pre_hook(lambda *_: seen.extend(layer.weight.ds_status.name for layer in model.layers))
    engine(batch(0, 0))
    assert seen == ["AVAILABLE", "NOT_AVAILABLE", "AVAILABLE"]


@ranks.case(name=(Scenario, "Scenario"))
def a_leaf_module_is_gathered_at_once(name):
    model, seen = build(), []
    assert utils.set_z3_leaf_modules(model, [name]) == [model]
    with pytest.raises(ValueError, match="no module of the classes"):
        utils.set_z3_leaf_modules(model, [nn.Conv1d])
    engine = shardwise.initialize(model=model, config=config(3))[0]
    model.layers[0].register_forward_pre_hook(lambda *_: seen.append(sum(p.numel() for p in model.parameters())))
    assert_same_weights(train(engine), train_plain(build()))
    assert set(seen) == {216}


test_engine_reaching_in = ranks.test()
