"""Scaling on the wire, sparse rows, reducing on request, and autocast."""

import pytest
import torch
from torch import nn

import shardwise_comm
from scenario import WIDTH, Scenario, assert_same_weights, batch, build, rank_and_world, start, train, train_plain
from shardwise import utils
from together import STAGES, Together

ranks = Together()


class Sum(Scenario):
    def forward(self, x):
        return self.layers[0].weight.sum() * x


@ranks.case(stage=STAGES)
def dividing_first_keeps_large_gradients_within_the_wire_type(stage):
    def reduced(**settings):
        engine = start(stage, Sum, communication_data_type="fp16", **settings)
        engine.backward(engine(2.0**16))
        return utils.safe_get_full_grad(engine.layers[0].weight).unique().tolist()

    assert reduced() == [float("inf")]
    assert reduced(gradient_predivide_factor=8) == reduced(prescale_gradients=True) == [2**16]


@ranks.case(stage=STAGES)
def fp32_allreduce_keeps_a_mean_that_bf16_cannot_hold(stage):
    engine = start(stage, Sum, bf16={"enabled": True}, fp32_allreduce=True, data_types={"grad_accum_dtype": "fp32"})
    engine.backward(engine(2.0 ** (-10 * rank_and_world()[0])))
    assert utils.safe_get_full_grad(engine.layers[0].weight).unique().tolist() == [0.5 + 2**-11]


class Lookup(Scenario):
    accumulate, clip = 2, 0.1

    def __init__(self, sparse=False, rows=4000):
        super().__init__()
        self.table = nn.Embedding(rows, WIDTH, sparse=sparse)

    def forward(self, x, rank, step):
        ids = torch.tensor([0, 1 + rank, 3 + step, 3 + step]) % self.table.num_embeddings
        return super().forward(x + self.table(ids) if (rank, step) != (1, 1) else x)


@ranks.case(stage=STAGES, sparse=(False, True), rows=(5, 4000))
def sparse_gradients_give_the_dense_result(stage, sparse, rows):
    engine = train(start(stage, lambda: Lookup(sparse, rows), sparse_gradients=True))
    assert_same_weights(engine, train_plain(build(lambda: Lookup(False, rows))))


@ranks.case(stage=(0, 2))
def sparse_gradients_send_only_touched_rows(stage):
    def sent(enabled):
        engine, traffic = (
            start(stage, lambda: Lookup(True), sparse_gradients=enabled),
            shardwise_comm.connect().transport.traffic,
        )
        traffic.clear()
        engine.backward(engine(batch(0, 0), 0, 0).sum())
        engine.allreduce_gradients()
        return sum(count for kind, count in traffic.items() if "bytes" in kind)

    assert sent(True) < 4000 < 4000 * WIDTH * 4 < sent(False)


@ranks.case(stage=(0, 2))
def sparse_rows_are_predivided_and_summed_in_fp32(stage):
    def mean(factors, **settings):
        engine = start(stage, Lookup, sparse_gradients=True, **settings)
        engine.backward(engine.table(torch.tensor([3000])).sum() * factors[rank_and_world()[0]], scale_wrt_gas=False)
        return utils.safe_get_full_grad(engine.table.weight).unique().tolist()

    assert mean([2.0**16] * 2, communication_data_type="fp16", gradient_predivide_factor=8) == [0, 2**16]
    assert mean([1, 2**-10], bf16={"enabled": True}, data_types={"grad_accum_dtype": "fp32"}) == [0, 0.5 + 2**-11]


@ranks.case()
def allreduce_gradients_averages_before_the_boundary():
    engine = start(0, Sum, gradient_accumulation_steps=2)
    engine.backward(engine(4.0 * rank_and_world()[0]))
    assert engine.layers[0].weight.grad.unique().item() == 2 * rank_and_world()[0]
    engine.allreduce_gradients()
    assert engine.layers[0].weight.grad.unique().item() == 1


class Autocast(Scenario):
    dtype = torch.bfloat16

    def loss(self, call, x, rank, step):
        with torch.autocast("cpu", self.dtype, enabled=call is self):
            y = call(x)
        assert y.dtype == self.dtype
        return (y - x).square().mean()


@ranks.case(stage=STAGES, dtype=("bfloat16", "float16"))
def torch_autocast_computes_low_and_keeps_fp32_weights(stage, dtype):
    kind = type("Kind", (Autocast,), {"dtype": getattr(torch, dtype)})
    engine = train(
        start(stage, kind, torch_autocast={"enabled": True, "dtype": dtype}, fp16={"initial_scale_power": 8})
    )
    assert_same_weights(engine, train_plain(build(kind)), 1e-4)
    assert engine.optimizer.loss_scale == pytest.approx(256 if dtype == "float16" else 1)


test_reduction_options = ranks.test()
