"""The planner against real ranks: its predictions, and `"stage": "auto"`."""

import copy
import os
import random
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import shardwise
import shardwise_comm
import simulated_cuda
from scenario import logged
from shardwise.planning import plan
from together import Together

sys.path.insert(0, str(Path(__file__).parent / "benchmarks"))

import plan_cases

ranks = Together((("torch", 2),))
device = Together((("cuda", 2),))
NO_OFFLOAD = {"offload_optimizer": {"device": "none"}, "offload_param": {"device": "none"}}
CASES = {
    "llama": ((96, 3, 128), {}, True),
    "encoder": ((128, 2, 128), {}),
    "convolutions": ((96, 10, 64), {"gradient_accumulation_steps": 2}),
}


@ranks.case(name=tuple(CASES))
def predictions_are_within_a_tenth_of_the_measured_peak(name):
    results = plan_cases.compare(name, *CASES[name])
    assert len(results) == 4
    for (predicted, peak), (to_send, sent) in results:
        assert peak <= predicted <= 1.1 * peak
        assert to_send == sent


AXES = {
    "tensor": ("llama", (96, 2, 128), plan_cases.TENSOR, False, [1]),
    "sequence": ("llama", (96, 2, 128), plan_cases.SEQUENCE, True, [3]),
    "experts": ("mixtral", (96, 2, 128), plan_cases.EXPERTS, False, [0]),
    "pipeline": ("qwen3", (96, 2, 128), plan_cases.PIPELINE, False, [1]),
}


@ranks.case(axis=tuple(AXES))
def a_split_models_prediction_is_near_its_worst_rank(axis):
    (((predicted, peak), (to_send, sent)),) = plan_cases.compare(*AXES[axis])
    most_memory, most_sent = shardwise_comm.connect().transport.vote([peak, sent])
    assert predicted == pytest.approx(most_memory, rel=0.1)
    assert to_send == most_sent


@ranks.case()
def a_split_models_written_config_trains_on_the_same_batch():
    torch.manual_seed(0)
    model, inputs = plan_cases.build("llama", 64, 2, 16)
    config = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "optimizer": {"type": "AdamW", "params": {}}}
    network = {"ranks_per_node": 1, "inter_node_bandwidth": "1Mbit", "device": "cpu"}
    written = plan(model, inputs=inputs, ranks=2, memory="1GB", config=config, **network).config
    engine = shardwise.initialize(model=model, config=written)[0]
    assert (engine.num_stages, engine.gradient_accumulation_steps(), engine.train_batch_size()) == (2, 4, 8)
    assert plan_cases.step(engine, inputs) > plan_cases.step(engine, inputs)


def start(model, **own):
    config = {"train_micro_batch_size_per_gpu": 2, "optimizer": {"type": "AdamW", "params": {}}}
    config |= {"zero_optimization": {"stage": "auto", **NO_OFFLOAD}, "shardwise": own}
    return shardwise.initialize(model=model, config=config)[0]


@ranks.case()
def auto_fits_the_rank_with_least_memory_and_trains_as_that_stage_does():
    model = nn.Sequential(nn.Embedding(16, 512), *(nn.Linear(512, 512) for _ in range(20)), nn.Dropout())
    twin, calls = copy.deepcopy(model.eval()), []
    model.register_forward_hook(lambda *_: calls.append(1))
    config = {"train_micro_batch_size_per_gpu": 2, "optimizer": {"type": "AdamW", "params": {}}}
    before = torch.get_rng_state(), random.getstate()

    engine = start(model, tokens=8, device_memory="1GB" if shardwise_comm.connect().rank else "85MB")
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (random.getstate(), calls) == (before[1], [])
    stage = engine.zero_optimization_stage()
    assert stage > 0  # Stage 0 needs 16 bytes for each of 5.3 million parameters.
    other = shardwise.initialize(model=twin, config={**config, "zero_optimization": {"stage": stage}})[0]
    for _ in range(2):
        losses = [one(torch.arange(8)).sum() for one in (engine, other)]
        assert torch.equal(*losses)
        for one, loss in zip((engine, other), losses, strict=True):
            one.backward(loss)
            one.step()


@ranks.case()
def auto_without_tokens_plans_the_state_of_a_sharded_model_and_says_so():
    with shardwise.zero.Init(config_dict_or_path={"zero_optimization": {"stage": "auto"}}):
        model = plan_cases.Encoder(64, 2)
    with pytest.raises(shardwise.ConfigError, match=r"Nothing fits in 50% of 100.0 KB. With \d"):
        start(model, device_memory="100KB")
    with logged() as lines:
        engine = start(model)
    assert shardwise_comm.connect().rank or any("shardwise.tokens is not set" in line for line in lines)
    engine.backward(engine(torch.ones(2, 4, dtype=torch.int64)))
    engine.step()


@ranks.case()
def auto_shares_the_hosts_memory_between_ranks_that_no_launcher_started():
    free = mock.patch("shardwise._planner.choice.host_memory", return_value=mock.Mock(available=20_000))
    with free, mock.patch.dict(os.environ), pytest.raises(shardwise.ConfigError, match=r"50% of 10.0 KB"):
        os.environ.pop("LOCAL_WORLD_SIZE", None)
        start(nn.Linear(64, 64))


@ranks.case()
def auto_turns_on_the_models_own_recomputation():
    model, _ = plan_cases.build("llama", 32, 3, 16)
    model.resize_token_embeddings(32)  # So that the layers' activations outweigh the logits.
    with logged() as lines:
        engine = start(model.eval(), tokens=512, device_memory="9MB").train()
    assert shardwise_comm.connect().rank or any("Call engine.train()" in line for line in lines)
    ids = torch.ones(2, 8, dtype=torch.int64)
    assert model.model.gradient_checkpointing
    engine.backward(engine(ids, labels=ids).loss)
    engine.step()


@ranks.case()
def a_written_budget_chooses_what_the_plan_did():
    ((predicted, measured, planned, chosen),) = plan_cases.compare_budgets("encoder", (64, 3, 512), {}, 3, [0.2])
    assert predicted == pytest.approx(measured, rel=0.1)
    assert "recomputation of 2 of 3" in planned
    assert shardwise_comm.connect().rank or chosen == planned


@ranks.case(face=("initialize", "shard"))
def auto_keeps_a_budget_if_nothing_else_fits(face):
    model, inputs = plan_cases.build("encoder", 16, 1, 1024)
    with logged() as lines:
        if face == "shard":
            optimizer = torch.optim.AdamW(model.parameters())
            model, _ = shardwise.shard(model, optimizer, stage="auto", batch_size=2, tokens=512, device_memory="6MB")
        else:
            model = start(model, tokens=512, device_memory="6MB")
        model(**inputs)
    assert shardwise_comm.connect().rank or any("memory_budget chose a tiled loss" in line for line in lines)


ON_THE_DEVICE = {
    "long": ("llama, many words, tied", (64, 2, 512), plan_cases.BF16, True, [3]),
    "autocast": ("llama, padded", (64, 2, 512), plan_cases.AUTOCAST, False, [1, 3]),
}


@device.case(name=tuple(ON_THE_DEVICE))
def predictions_for_a_device_are_a_little_too_high(name):
    results = plan_cases.compare(*ON_THE_DEVICE[name])
    least = 0.98 if simulated_cuda.is_replaced() else 1  # A plan leaves out the workspaces of a GPU's libraries.
    assert results and all(least <= predicted / measured <= 1.05 for (predicted, measured), _ in results), results


test_plan_on_real_ranks = ranks.test()
test_plan_on_the_simulated_device = device.test()
