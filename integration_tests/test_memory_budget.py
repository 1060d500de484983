"""A budget in bytes: the measured peak stays under it, with no more savings than that takes."""

import contextlib
import gc
import logging
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import shardwise
from language_models import causal_model, own_loss, text, train_alone, train_engine
from scenario import assert_same_weights, config, logged, rank_and_world, shard
from shardwise._deepspeed.config import load_config
from shardwise._planner.simulation import Simulator
from shardwise._planner.sizes import parse_size
from shardwise.planning import PlanError
from together import Together

sys.path.insert(0, str(Path(__file__).parent / "gpu"))

import gpu_savings

ranks = Together((("shared", 2),))
on_device = Together((("cuda", 2),))
SIZES = {"num_hidden_layers": 6, "hidden_size": 32, "intermediate_size": 128, "head_dim": 16, "vocab_size": 1024}


def build():
    return causal_model(**SIZES, use_cache=False)


def start(budget, **settings):
    zero = {"reduce_bucket_size": 10_000, "stage3_prefetch_bucket_size": 10_000}
    own = {} if budget is None else {"memory_budget": budget}
    return shardwise.initialize(model=build(), config=config(3, zero, shardwise=own, **settings))[0]


def of_length(tokens):
    return lambda rank, step: text(rank, step, tokens)


@contextlib.contextmanager
def choices():
    found = []
    with logged(logging.INFO) as lines:
        yield found
    found += [match[1] for line in lines if (match := re.search(r"memory_budget chose (.*?)( for inputs|\.$)", line))]


def least_budget(tokens):
    with pytest.raises(PlanError, match=r"Nothing fits in shardwise.memory_budget: inputs of shape \(2, ") as caught:
        train_engine(start("10KB"), batches=of_length(tokens))
    return parse_size(re.search(r"need (.*?) with every saving", str(caught.value))[1])


@ranks.case()
def it_says_what_would_fit_and_that_does():
    engine = train_engine(start(least_budget(200)), batches=of_length(200))
    assert_same_weights(engine, train_alone(build(), batches=of_length(200)))
    with pytest.raises(PlanError, match="Nothing fits"):
        train_engine(engine, batches=of_length(400))
    train_engine(engine, batches=of_length(200))


@ranks.case()
def the_choice_follows_the_length_and_few_lengths_are_simulated():
    lengths = [300, 20, *range(40, 300, 37)]

    def batches(rank, step):
        return text(rank, step, lengths[step] - 9 * rank)

    engine = start(int(1.2 * least_budget(300)))
    with choices() as chosen, mock.patch.object(Simulator, "run", autospec=True, side_effect=Simulator.run) as run:
        train_engine(engine, steps=len(lengths), batches=batches)
    assert run.call_count <= 8  # Four anchors for each of the first two lengths.
    if engine.global_rank == 0:
        assert "recomputation" in chosen[0] and chosen[1] == "no tiles and no recomputation" and len(chosen) > 3
    assert_same_weights(engine, train_alone(build(), steps=len(lengths), batches=batches))


@ranks.case()
def a_call_keeps_its_savings_while_others_come_and_go():
    def gradients(model):
        first = model(**text(0, 0, 200)).loss
        model(**text(0, 1, 8)).loss.backward()
        (first + model(**text(0, 2, 8)).loss).backward()
        return model.model.embed_tokens.weight.grad.sum()

    model, _ = shard(
        model := build(), torch.optim.AdamW(model.parameters()), memory_budget=int(1.2 * least_budget(200))
    )
    torch.testing.assert_close(gradients(model), gradients(build()))


@ranks.case(budget=("auto", "1GB"))
def with_room_to_spare_nothing_changes(budget):
    model, _ = shard(model := build(), torch.optim.AdamW(model.parameters()), memory_budget=budget)
    with choices() as chosen:
        assert type(model(**text(0, 0)).logits) is torch.Tensor
    assert chosen == ["no tiles and no recomputation"] * (rank_and_world()[0] == 0)


@ranks.case()
def a_call_that_cannot_be_planned_gets_every_saving():
    def loss_of(call, batch):
        return call(**batch, note=object()).loss

    with logged() as lines:
        engine = train_engine(start("1GB"), loss_of)
    assert engine.global_rank or any("whether that is enough is not known" in line for line in lines)
    assert_same_weights(engine, train_alone(build()))


@ranks.case()
def a_variable_that_the_simulation_changes_is_named():
    calls = []

    class Counting(torch.nn.Linear):
        def forward(self, x):
            calls.append(1)
            return super().forward(x)

    model, _ = shard(model := Counting(2, 2), torch.optim.AdamW(model.parameters()), memory_budget="1GB")
    with logged() as lines:
        model(torch.ones(2))
    assert rank_and_world()[0] or any("the model changes calls" in line for line in lines)


def peak_of(budget, loss_of=own_loss, tokens=256, measured_from=0, **settings):
    """With what was chosen last."""
    while gc.collect():
        pass
    engine = start(budget, **settings)
    if "compile" in settings:
        engine.compile(backend="aot_eager")
    with choices() as chosen:
        train_engine(engine, loss_of, steps=measured_from, batches=of_length(tokens))
        torch.cuda.reset_peak_memory_stats()
        train_engine(engine, loss_of, steps=6 if "compile" in settings else 2, batches=of_length(tokens))
    peak = torch.cuda.max_memory_allocated()
    engine.destroy()
    return peak, "".join(chosen[-1:])


@on_device.case()
def the_peak_stays_under_the_budget_and_near_it():
    most, _ = peak_of(None)
    least, everything = peak_of("min")
    assert least < 0.3 * most
    peaks, chosen = [], set()
    for share in (0.1, 0.25, 0.5):
        budget = int(least / 0.8 + share * (most - least))
        peak, choice = peak_of(budget)
        assert 0.7 * budget < peak <= 0.9 * budget
        peaks.append(peak)
        chosen.add(choice)
    assert peaks == sorted(peaks)
    assert rank_and_world()[0] or (len(chosen) == 3 and "the inputs of 6 of them on the host" in everything)


@on_device.case()
def the_part_of_the_gpu_check_passes():
    rows = gpu_savings.sweep(gpu_savings.Job(gpu_savings.Size(1024, 16, 4, 2, 384)))
    assert all(passed for _, passed, _ in rows), rows


@on_device.case()
def two_calls_before_one_backward_pass_share_the_budget():
    def twice(call, batch):
        return own_loss(call, batch) - own_loss(call, batch) / 2

    budget = int(0.8 * peak_of(None)[0])
    assert peak_of(budget, twice, measured_from=1)[0] <= budget


@on_device.case()
def compiled_passes_keep_the_budget():
    budget = int(0.5 * peak_of(None)[0])
    assert peak_of(budget, compile={"deepcompile": True})[0] <= budget


@pytest.mark.parametrize("value", ["60", 60, "lots", True, 0.5])
def test_a_budget_that_is_no_size_is_refused(value):
    with pytest.raises(ValueError, match=r'memory_budget.*"min" or "auto"'):
        shardwise.shard(torch.nn.Linear(2, 2), memory_budget=value)
    with pytest.raises(ValueError, match=r'shardwise\.memory_budget.*"min" or "auto"'):
        load_config(config(0, shardwise={"memory_budget": value}), world_size=1)


test_on_ranks = ranks.test()
test_on_the_device = on_device.test()
