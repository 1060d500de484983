"""16-bit training, accumulation types, loss scaling and skipped steps."""

import math

import pytest
import torch
from torch import nn

import shardwise
from scenario import ADAM, WIDTH, Scenario, batch, build, config, logged, rank_and_world, start, train, weights
from shardwise import utils
from together import STAGES, Together

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
ranks = Together()


def enabled(precision, **settings):
    return {} if precision == "fp32" else {precision: {"enabled": True, **settings}}


def masters(engine):
    return [utils.safe_get_full_fp32_param(p) for p in engine.parameters()]


class Accumulating(Scenario):
    accumulate, clip = 2, 0.3


def plain_with_masters(dtype, scale):
    model = build(Accumulating).to(dtype)
    precise = [p.detach().float().clone().requires_grad_() for p in model.parameters()]
    optimizer = torch.optim.AdamW(precise, **ADAM)
    for step in range(model.steps):
        for index, rank in ((2 * step + turn, rank) for turn in range(2) for rank in range(2)):
            loss = model.loss(model, batch(rank, index).to(dtype), rank, step).float() * (scale / 2)
            for master, gradient in zip(precise, torch.autograd.grad(loss, model.parameters()), strict=True):
                master.grad = (0 if master.grad is None else master.grad) + gradient.float() / (2 * scale)
        nn.utils.clip_grad_norm_(precise, model.clip)
        optimizer.step()
        optimizer.zero_grad()
        for param, master in zip(model.parameters(), precise, strict=True):
            param.data.copy_(master)
    return [master.detach() for master in precise]


@ranks.case(stage=STAGES, precision=TYPES, sums=TYPES, client=(False, True))
def follows_plain_pytorch_with_masters(stage, precision, sums, client):
    settings = enabled(precision, **({"loss_scale": 128} if precision == "fp16" else {}))
    settings |= {"data_types": {"grad_accum_dtype": sums}, "gradient_accumulation_steps": 2, "gradient_clipping": 0.3}
    model = build(Accumulating)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM) if client else None
    engine = shardwise.initialize(model=model, optimizer=optimizer, config=config(stage, **settings))[0]
    train(engine, dtype=TYPES[precision])
    expected = plain_with_masters(TYPES[precision], 128 if precision == "fp16" else 1)
    torch.testing.assert_close(masters(engine), expected, rtol=0, atol=2e-5 if sums == "fp32" else 1e-3)
    for master, weight in zip(masters(engine), weights(engine).values(), strict=True):
        assert torch.equal(master.to(TYPES[precision]), weight)


class Sum(Scenario):
    def forward(self, x):
        return self.layers[0].weight.sum() * x


@ranks.case(stage=STAGES, immediate=(False, True))
def fp32_sums_keep_what_bf16_sums_lose(stage, immediate):
    def total(sums):
        settings = {"data_types": {"grad_accum_dtype": sums}, "gradient_accumulation_steps": 64}
        engine = start(stage, Sum, **enabled("bf16", immediate_grad_update=immediate), **settings)
        for index in range(64):
            engine.backward(engine(1.0 if index == 0 else 2**-9), scale_wrt_gas=False)
            if index < 63:
                engine.step()
        return utils.safe_get_full_grad(engine.layers[0].weight).unique().tolist()

    assert total("fp32") == [1 + 63 / 512]
    assert total("bf16") == [1.0]


@ranks.case(stage=STAGES)
def the_wire_type_rounds_gradients(stage):
    engine = start(stage, Sum, communication_data_type="bf16")
    engine.backward(engine(1 + 2**-12))
    assert utils.safe_get_full_grad(engine.layers[0].weight).unique().tolist() == [1.0]


def spoilt_step(engine, value, dtype):
    """One element of one rank's gradient is not finite."""
    spoil = torch.zeros(WIDTH, dtype=dtype).index_fill(0, torch.tensor(3), value if rank_and_world()[0] == 1 else 0)
    with engine.layers[1].bias.register_hook(lambda gradient: gradient + spoil):
        train(engine, [9], dtype)


@ranks.case(stage=STAGES, precision=TYPES, value=(math.inf, math.nan))
def a_bad_gradient_on_one_rank_skips_the_step_on_all(stage, precision, value):
    dtype, settings = TYPES[precision], enabled(precision, **({"loss_scale": 8} if precision == "fp16" else {}))
    settings["scheduler"] = {"type": "WarmupLR", "params": {"warmup_num_steps": 8}}
    engine = train(start(stage, **settings), [0, 1], dtype)
    with logged() as lines:
        spoilt_step(engine, value, dtype)
    assert (engine.skipped_steps, engine.was_step_applied(), engine.optimizer.overflow) == (1, False, True)
    if rank_and_world()[0] == 0:
        (line,) = lines
        assert ("NaN" if math.isnan(value) else "inf") in line
        assert precision == "fp16" or "scale" not in line
    clean = train(start(stage, **settings), range(4), dtype)
    torch.testing.assert_close(masters(train(engine, [2, 3], dtype)), masters(clean), rtol=0, atol=0)
    assert (engine.get_lr(), engine.was_step_applied()) == (clean.get_lr(), True)


@ranks.case()
def a_long_run_of_skips_is_an_error():
    engine = start(2, **enabled("bf16"))
    with logged(), pytest.raises(RuntimeError, match="in a row"):
        for _ in range(100):
            spoilt_step(engine, math.inf, torch.bfloat16)


@ranks.case(stage=(1, 3))
def the_dynamic_scale_falls_rises_and_ends_at_its_floor(stage):
    engine = start(stage, **enabled("fp16", initial_scale_power=3, hysteresis=2, loss_scale_window=2, min_loss_scale=2))
    scales = []
    with logged():
        for bad in (1, 1, 0, 0, 0, 1, 1, 1):
            spoilt_step(engine, math.inf if bad else 0, torch.float16)
            scales.append(engine.optimizer.loss_scale)
        assert (scales, engine.skipped_steps) == ([8, 4, 4, 4, 8, 8, 4, 2], 5)
        with pytest.raises(RuntimeError, match="scale"):
            spoilt_step(engine, math.inf, torch.float16)


@ranks.case()
def auto_cast_casts_inputs():
    assert start(3, **enabled("fp16", auto_cast=True))(batch(0, 0)).dtype == torch.float16


@ranks.case(stage=STAGES)
def edits_in_place_reach_the_masters(stage):
    engine = train(start(stage, **enabled("bf16")), [0], torch.bfloat16)
    engine.optimizer.param_groups[0]["lr"] = 0
    before = masters(engine)
    engine.layers[0].weight.data.fill_(0.25)
    after = masters(train(engine, [1], torch.bfloat16))
    assert after[0].unique().tolist() == [0.25]
    torch.testing.assert_close(after[1:], before[1:], rtol=0, atol=0)


class WithBuffers(Scenario):
    def __init__(self):
        super().__init__()
        self.layers.insert(1, nn.BatchNorm1d(WIDTH))
        self.register_buffer("frequencies", torch.rand(4))


@ranks.case(stage=(0, 3), precision=("bf16", "fp16"))
def buffers_stay_in_fp32(stage, precision):
    engine = start(stage, WithBuffers, **enabled(precision, **({"loss_scale": 8} if precision == "fp16" else {})))
    train(engine, dtype=TYPES[precision])
    assert torch.equal(engine.frequencies, build(WithBuffers).frequencies)
    assert engine.layers[1].running_mean.dtype == torch.float32
    assert weights(engine)["layers.1.weight"].ne(1).all()


@ranks.case()
def buffers_are_cast_on_request():
    engine = start(3, WithBuffers, **enabled("bf16"), data_types={"buffer_dtype": "bf16"})
    assert train(engine, dtype=torch.bfloat16).frequencies.dtype == torch.bfloat16


test_mixed_precision = ranks.test()
