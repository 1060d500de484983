"""`shardwise plan` with parallel sizes, given or searched. Accuracy is tested on real ranks elsewhere."""

import json
from collections import Counter

import pytest
import torch
from torch import nn

from shardwise._cli import main
from shardwise._planner.sizes import parse_bandwidth
from shardwise._planner.timing import Network, StepWork, Work, time_of
from shardwise.moe.layer import MoE
from shardwise.planning import PlanError, plan
from shardwise_comm.simulation import Route

WIDTH, TOKENS = 2048, 64
ACTIVATION = 2 * WIDTH * TOKENS
NO_OFFLOAD = {"offload_optimizer": {"device": "none"}, "offload_param": {"device": "none"}}
CONFIG = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": NO_OFFLOAD}
TWO_NODES = {"ranks": 4, "ranks_per_node": 2, "intra_node_bandwidth": "300GB/s", "inter_node_bandwidth": "10Gbit/s"}


class Blocks(nn.Module):
    pp_plan = ("layers",)

    def __init__(self, layers=2):
        super().__init__()
        self.tp_plan = {"layers.*.0": "colwise", "layers.*.1": "rowwise"}
        pairs = [[nn.Linear(WIDTH, WIDTH, bias=False, device="meta") for _ in range(2)] for _ in range(layers)]
        self.layers = nn.ModuleList(nn.Sequential(*pair) for pair in pairs)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def plan_blocks(config, layers=2, **options):
    options = {"memory": "80GB", "inputs": torch.empty(TOKENS, WIDTH, device="meta"), **options}
    return plan(Blocks(layers), config=CONFIG | config, **options)


def hugging_face(folder, **config):
    pytest.importorskip("transformers")
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 2, "num_attention_heads": 2}
    (folder / "config.json").write_text(json.dumps({**sizes, "num_key_value_heads": 2, "vocab_size": 256, **config}))
    return folder


def test_given_sizes_are_kept_and_each_axis_has_its_traffic():
    config = {"tensor_parallel": {"autotp_size": 2}, "pipeline": {"stages": 2}, "gradient_accumulation_steps": 3}
    config["optimizer"] = {"type": "Lamb"}  # It sums norms over the slices.
    result = plan_blocks(config | {"zero_optimization": {"stage": "auto", **NO_OFFLOAD}}, ranks=8)
    row = result.rows[1]
    assert (row.stage, row.recompute, row.layout.sizes) == (1, False, (2, 1, 1, 2))
    sent = {"data": 2 * WIDTH * WIDTH, "tensor": 3 * 2 * ACTIVATION, "pipeline": 3 * ACTIVATION}
    assert row.layout.sent_bytes == pytest.approx({"sequence": 0, "experts": 0, **sent}, abs=64)
    assert result.config == CONFIG | config | {"zero_optimization": {"stage": result.choice.stage, **NO_OFFLOAD}}
    assert json.loads(json.dumps(result.to_dict()))["choice"]["layout"]["pipeline"] == 2


def test_a_slow_link_between_nodes_gets_the_pipeline_and_tensors_stay_inside():
    result = plan_blocks({"train_batch_size": 16}, **TWO_NODES)
    assert [row.layout.sizes for row in result.rows[:2]] == [(1, 1, 1, 2), (2, 1, 1, 2)]
    assert [row.seconds for row in result.rows] == sorted(row.seconds for row in result.rows)
    assert {row.layout.micro_batches / row.layout.sizes.ranks_per_batch for row in result.rows} == {4}
    written = {"pipeline": {"stages": 2}, "gradient_accumulation_steps": 8, "train_batch_size": 16}
    assert result.config.items() >= written.items()
    assert "Left out (pipeline 4): layers cannot be split into stages: it has 2 layer(s)." in result.notes
    assert "which send 300.0 GB/s each within it. A node sends 1.2 GB/s to the others." in str(result)
    assert "(experts 2, and 1 more alike): Blocks has no ep_plan" in str(result)


def test_a_batch_that_trainer_fills_in_rules_out_the_pipeline():
    result = plan_blocks({"gradient_accumulation_steps": "auto"}, **TWO_NODES)
    assert {row.layout.pipeline for row in result.rows} == {1}
    assert result.config["gradient_accumulation_steps"] == "auto"
    assert "Trainer, which cannot drive a pipeline" in str(result)


def test_a_search_for_a_mixture_on_a_slow_link_shares_out_the_experts(tmp_path, capsys):
    folder = hugging_face(
        tmp_path, model_type="mixtral", num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1
    )
    arguments = ["--ranks=2", "--memory=80GB", "--tokens=64", "--ranks-per-node=1", "--inter-node-bandwidth=1gbit"]
    assert main(["plan", str(folder), *arguments, "--tflops=100", f"--output={tmp_path / 'plan.json'}"]) == 0
    assert json.loads((tmp_path / "plan.json").read_text())["expert_parallel"] == {"enabled": True, "autoep_size": 2}
    assert "not been compared with a GPU cluster" in capsys.readouterr().out


def test_a_search_for_a_long_context_splits_the_sequence_and_saves_activations(tmp_path):
    options = {"ranks": 2, "tokens": 1 << 16, "ranks_per_node": 2, "intra_node_bandwidth": 3e11, "config": CONFIG}
    result = plan(hugging_face(tmp_path, model_type="llama"), memory="4.1GB", **options)
    assert result.choice.layout.sizes == (1, 2, 1, 1)
    assert result.choice.savings.tiled_mlps
    assert result.config["shardwise"] == {"memory_budget": "4100MB"}
    assert result.config["sequence_parallel_size"] == 2


def test_if_no_layout_fits_the_plan_says_what_would():
    result = plan_blocks({}, memory="1MB", **TWO_NODES)
    assert (result.choice, result.config) == (None, None)
    assert "on each device, this would: " in str(result)


def test_the_plan_says_that_it_does_not_share_out_the_experts_of_an_moe_layer():
    layer = MoE(8, nn.Linear(8, 8), num_experts=2, ep_size=2)
    assert "ep_size times the planned memory" in str(plan(layer, ranks=2, memory="1GB", config=CONFIG))
    with pytest.raises(PlanError, match="Plan with ep_size=1"):
        plan(layer, inputs=torch.ones(4, 8), ranks=2, memory="1GB")


def test_arithmetic_is_never_free_behind_a_slow_link():
    """Recomputation would otherwise be chosen for nothing."""

    def seconds(flops):
        work = Work(flops, Counter({Route("data", 2, 1): 100}))
        return sum(time_of(StepWork(work, work, Work(0, Counter())), 1, 1, 1, Network(2, 1, 1, 1)))

    assert [seconds(flops) for flops in (10, 20, 200)] == pytest.approx([102, 104, 220])


def test_a_route_is_as_slow_as_the_link_that_it_crosses():
    network = Network(nodes=4, ranks_per_node=8, inside=1000, between=10)
    assert network.seconds(Route("tensor", 8, 1), 1000) == 1
    assert network.seconds(Route("data", 32, 1), 1000) == 100  # One hop in eight leaves the node.
    assert network.seconds(Route("data", 4, 8), 1000) == 800  # Eight rings share the node's link.
    assert network.seconds(Route("experts", 16, 1, is_ring=False), 1500) == 640
    rates = {"50GB/s": 5e10, "400Gbit/s": 5e10, "400 Gbps": 5e10, "400Gb/s": 5e10, "1gbit": 1.25e8, 2e9: 2e9}
    rates |= {"50GBps": 5e10, "400 Gbits/s": 5e10, "50GB/S": 5e10}
    assert {text: parse_bandwidth(text) for text in rates} == rates


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({}, {"ranks": 4, "inter_node_bandwidth": "1GB"}, "without the ranks per node"),
        ({}, TWO_NODES | {"inter_node_bandwidth": None}, "needs the inter-node bandwidth"),
        ({}, TWO_NODES | {"intra_node_bandwidth": "fast"}, "such as 300GB/s"),
        ({}, TWO_NODES | {"inter_node_bandwidth": "400G"}, "bytes or bits. Write 400GB/s or 400Gbit/s"),
        ({}, TWO_NODES | {"ranks_per_node": 3}, "do not fill nodes"),
        ({}, TWO_NODES | {"tflops": 0}, "above 0"),
        ({}, TWO_NODES | {"inputs": None}, "Give tokens"),
        ({"pipeline": {"stages": 3}}, {"ranks": 4}, "does not divide 4"),
        ({"pipeline": {"stages": 4}}, {"ranks": 4}, r"it has 2 layer\(s\). Choose at most"),
        ({"sequence_parallel_size": 2}, TWO_NODES, "No parallel sizes.*no decoder-only model"),
        ({"tensor_parallel": {"autotp_size": 2}, "optimizer": {"type": "Adafactor"}}, {"ranks": 2}, "a slice"),
    ],
)
def test_bad_input_is_named(config, options, message):
    with pytest.raises(PlanError, match=message):
        plan_blocks(config, **options)
