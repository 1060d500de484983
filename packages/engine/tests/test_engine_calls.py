"""The engine's calls, as a script written for DeepSpeed makes them."""

import argparse
import json
import logging
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise
from scenario import (
    ADAM,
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
)
from together import STAGES, Together

ranks = Together()


class Accumulating(Scenario):
    accumulate = 3


def loss_at(engine, index):
    return engine.loss(engine, batch(rank_and_world()[0], index), 0, 0)


@ranks.case(stage=STAGES)
def rank_0_gives_the_weights_and_buffers(stage):
    def make(seed):
        model = build(seed=seed)
        model.register_buffer("noise", torch.rand(3, 2).t())
        model.register_buffer("flag", torch.tensor(seed == 0))
        return model

    engine = shardwise.initialize(model=make(rank_and_world()[0]), config=config(stage))[0]
    assert_same_weights(engine, make(0), 0)
    torch.testing.assert_close(dict(engine.module.named_buffers()), dict(make(0).named_buffers()), rtol=0, atol=0)


@ranks.case(stage=STAGES)
def the_caller_marks_boundaries_and_steps_only_there(stage):
    engine = start(stage, gradient_accumulation_steps=5)
    for index in range(12):
        engine.set_gradient_accumulation_boundary(index % 3 == 2)
        engine.backward(loss_at(engine, index) / 3, scale_wrt_gas=False)
        if engine.is_gradient_accumulation_boundary():
            engine.step()
    assert_same_weights(engine, train_plain(build(Accumulating)))


@ranks.case(stage=STAGES)
def no_sync_gives_the_same_weights(stage):
    engine = start(stage)
    for step in range(4):
        with logged(), engine.no_sync():
            for index in (3 * step, 3 * step + 1):
                engine.backward(loss_at(engine, index) / 3)
            with pytest.raises(RuntimeError, match="no_sync"):
                engine.step()
        engine.backward(loss_at(engine, 3 * step + 2) / 3)
        engine.step()
    assert_same_weights(engine, train_plain(build(Accumulating)))


@ranks.case(stage=STAGES)
def the_script_may_call_backward_itself(stage):
    engine = start(stage, Accumulating)
    for index in range(12):
        loss_at(engine, index).backward()
        engine.step()
    assert_same_weights(engine, train_plain(build(Accumulating)))
    assert (engine.global_steps, engine.micro_steps, engine.global_samples) == (4, 12, 96)


class Recomputed(Scenario):
    def forward(self, x, rank, step):
        return checkpoint(self.layers[1], self.layers[0](x), use_reentrant=True)


@ranks.case(stage=STAGES)
def scale_serves_a_direct_backward_in_fp16(stage):
    engine, reference = (start(stage, Recomputed, fp16={"enabled": True, "loss_scale": 64}) for _ in range(2))

    def losses(model):
        return [model.loss(model, batch(rank_and_world()[0], index).half(), 0, 0) for index in range(2)]

    for scaled in [engine.scale(loss) for loss in losses(engine)]:
        scaled.backward()
    for loss in losses(reference):
        reference.backward(loss)
    engine.step(), reference.step()
    assert engine.get_global_grad_norm().item() == pytest.approx(reference.get_global_grad_norm(), rel=1e-3)
    with pytest.raises(RuntimeError, match="needs a scaled loss"):
        losses(engine)[0].backward()


@ranks.case(stage=STAGES, owner=("", "module", "optimizer", "basic_optimizer"), accumulate=(1, 2))
def zero_grad_discards(stage, owner, accumulate):
    kind = type("Kind", (Scenario,), {"accumulate": accumulate})
    engine = start(stage, kind)
    for step in range(4):
        engine.backward(loss_at(engine, 50))
        (getattr(engine, owner) if owner else engine).zero_grad()
        train(engine, [step])
    assert_same_weights(engine, train_plain(build(kind)))


class DropsOneLayersGradient(Scenario):
    def learn(self, call, backward, x, rank, step):
        backward(self.loss(call, x, rank, step))
        self.layers[1].zero_grad()


@ranks.case(stage=STAGES)
def zero_grad_of_one_layer_discards_only_its_own(stage):
    engine = train(start(stage, DropsOneLayersGradient, {"reduce_bucket_size": 1e9}, gradient_clipping=0.1))
    plain = build(DropsOneLayersGradient)
    plain.clip = 0.1
    assert_same_weights(engine, train_plain(plain))


@ranks.case(stage=STAGES)
def zero_grad_for_every_micro_batch_does_as_in_deepspeed_and_warns(stage):
    engine, reference = start(stage, Accumulating), start(stage, Accumulating)
    with logged() as lines:
        for index in range(6):
            engine.zero_grad()
            engine.backward(loss_at(engine, index))
            engine.step()
            reference.backward(loss_at(reference, index) * (stage >= 2 or index % 3 == 2))
            reference.step()
    assert_same_weights(engine, reference, 0)
    assert ["middle of accumulation" in line for line in lines] == [True]


class ClearsByHand(Scenario):
    def learn(self, call, backward, x, rank, step):
        backward(self.loss(call, -x, rank, step))
        for param in self.parameters():
            param.grad = None
        backward(self.loss(call, x, rank, step))


@ranks.case(stage=STAGES)
def setting_grad_to_none_discards(stage):
    assert_same_weights(train(start(stage, ClearsByHand)), train_plain(build()))


@ranks.case(stage=(1, 3))
def clipping_by_hand_is_not_ignored_in_silence(stage):
    engine = start(stage)
    engine.backward(loss_at(engine, 0))
    with logged() as lines:
        nn.utils.clip_grad_norm_(engine.parameters(), 0.05)
    assert ["gradient_clipping" in line for line in lines] == [True]


@ranks.case(stage=STAGES)
def the_norm_is_global_and_clipping_defaults_to_1(stage):
    settings, plain = config(stage), build()
    del settings["gradient_clipping"]
    engine = shardwise.initialize(model=build(), config=settings)[0]
    assert engine.get_global_grad_norm() is None
    engine.backward(loss_at(engine, 0) * 100)
    engine.step()
    for rank in range(2):
        (plain.loss(plain, batch(rank, 0), 0, 0) * 50).backward()
    norm = nn.utils.clip_grad_norm_(plain.parameters(), 1.0).item()
    torch.optim.AdamW(plain.parameters(), **ADAM).step()
    assert norm > 2
    assert engine.get_global_grad_norm() == pytest.approx(norm)
    assert_same_weights(engine, plain)


@ranks.case()
def stage_0_shows_averaged_gradients_that_the_script_may_clip():
    engine, plain = start(0), build()
    for step in range(4):
        engine.backward(loss_at(engine, step))
        nn.utils.clip_grad_norm_(engine.parameters(), 0.05)
        engine.step()
    plain.clip = 0.05
    assert_same_weights(engine, train_plain(plain))


@ranks.case(stage=STAGES)
def gradients_may_be_assigned(stage):
    engine = start(stage)
    for step in range(4):
        params = list(engine.parameters())
        for param, gradient in zip(params, torch.autograd.grad(loss_at(engine, step), params), strict=True):
            param.grad = gradient
        engine.step()
    assert_same_weights(engine, train_plain(build()))


@ranks.case(stage=STAGES)
def a_graph_from_before_the_step_is_refused(stage):
    engine = start(stage)
    stale = loss_at(engine, 0)
    train(engine, [0])
    with pytest.raises(RuntimeError, match="inplace operation"):
        engine.backward(stale)


@ranks.case()
def an_edited_activation_is_still_refused_at_stage_3():
    engine = start(3)
    with pytest.raises(RuntimeError, match="inplace operation"):
        engine.backward(engine(batch(0, 0)).add_(1).sum())


@ranks.case()
def training_goes_on_after_an_interrupt():
    engine = start(3)

    def interrupt(*_):
        raise KeyboardInterrupt

    with engine.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        loss_at(engine, 0)
    assert [p.numel() for p in engine.parameters()] == [0] * 6
    assert_same_weights(train(engine), train_plain(build()))


@ranks.case()
def a_file_named_on_the_command_line_gives_all_four_results():
    settings = config(2, train_batch_size=16, scheduler={"type": "WarmupLR", "params": {"warmup_num_steps": 9}})
    with tempfile.TemporaryDirectory() as folder, logged(logging.INFO) as lines:
        Path(folder, "c.json").write_text(json.dumps(settings))
        args = shardwise.add_config_arguments(argparse.ArgumentParser()).parse_args(
            ["--deepspeed", "--deepspeed_config", f"{folder}/c.json"]
        )
        engine, optimizer, loader, scheduler = shardwise.initialize(args, build(), training_data=torch.rand(24, 8))
    assert len(lines) == (rank_and_world()[0] == 0)
    assert all("stage 2" in line and "216 parameters" in line for line in lines)
    assert (engine.get_batch_info(), engine.zero_optimization_stage(), engine.world_size) == ((16, 4, 2), 2, 2)
    assert [tuple(x.shape) for x in loader] == [(4, 8)] * 3
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train(engine)
    assert engine.get_lr() == scheduler.get_last_lr() == [optimizer.param_groups[0]["lr"]]
    assert not engine.eval().module.training
    assert engine.train().module.training
    engine.set_train_batch_size(40)
    assert engine.gradient_accumulation_steps() == 5


@ranks.case()
def mistakes_are_named():
    def initialize(**arguments):
        return shardwise.initialize(**{"model": build(), "config": config(3), **arguments})[0]

    aliased, viewed = build(), build()
    viewed.flipped = viewed.layers[0].weight.t()
    aliased.layers[1].weight = nn.Parameter(aliased.layers[0].weight.data.t())
    for arguments, message in [
        ({"config": None}, "No config"),
        ({"config_params": config(1)}, "Different configs"),
        ({"config": config(3, train_batch_size=9)}, "train_batch_size"),
        ({"model": None}, "model="),
        ({"mpu": object()}, "mpu"),
        ({"mesh_param": (1, 2)}, "mesh_param"),
        ({"model": nn.LazyLinear(3)}, "weight belongs to a lazy module"),
        ({"model": viewed}, "flipped is a view of layers.0.weight"),
        ({"model": nn.Sequential(nn.Embedding(3, 3, max_norm=1))}, "0 has max_norm"),
        ({"model": aliased}, "layers.0.weight and layers.1.weight"),
    ]:
        with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
            initialize(**arguments)
    with pytest.raises(ValueError, match="one element"):
        (engine := initialize()).backward(engine(batch(0, 0)))
    with pytest.raises(RuntimeError, match=r"layers\.0\.weight was sharded as"):
        engine.half()
    with pytest.raises(RuntimeError, match="needs an optimizer"):
        initialize(config={"train_batch_size": 2}).step()


test_engine_calls = ranks.test()

SCRIPT = """
import threading, torch, shardwise as deepspeed
assert threading.active_count() == 1 and not torch.cuda.is_initialized()
config = {"train_batch_size": 4, "optimizer": {"type": "Adam", "params": {"lr": 0.1}}}
config["zero_optimization"] = {"stage": 3}
engine = deepspeed.initialize(model=torch.nn.Linear(400, 400), config=config)[0]
losses = []
for _ in range(30):
    losses.append(engine(torch.eye(400, device=engine.device)).sub(1).square().mean())
    engine.backward(losses[-1])
    engine.step()
assert losses[-1] < losses[0] / 10 and torch.distributed.get_world_size() == 1
"""


def test_plain_python_is_one_rank():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "ZeRO stage 3" in done.stderr
