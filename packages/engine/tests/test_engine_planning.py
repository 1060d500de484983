"""`shardwise plan`, its Python call, and DeepSpeed's estimates. Accuracy is tested on real ranks elsewhere."""

import json
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn

from shardwise._cli import main
from shardwise._core.settings import Offload, Offloading, Settings, Step
from shardwise._deepspeed.config import load_config
from shardwise._deepspeed.planning import planner_for, to_planned_optimizer, to_search_space
from shardwise._planner.candidates import Candidate, SearchSpace
from shardwise._planner.choice import choose
from shardwise._planner.errors import NothingFits
from shardwise._planner.hardware import Hardware
from shardwise._planner.optimizers import PlannedOptimizer
from shardwise._planner.simulation import Simulator
from shardwise._planner.sizes import parse_size
from shardwise._planner.sources import find_workload
from shardwise.planning import PlanError, RowSavings, plan
from shardwise.runtime.zero import stage3, stage_1_and_2
from shardwise_comm import Mesh
from shardwise_comm.simulation import SimulatedGroup
from shardwise_zero_partition import Options, Sharding, TorchUpdate

SIDE, LAYERS = 8192, 6
TOTAL = SIDE * SIDE * LAYERS
BF16 = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
ELEMENT_WISE = ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
NO_OFFLOAD = {"offload_optimizer": {"device": "none"}, "offload_param": {"device": "none"}}
SOURCE = f"""
import torch
from torch import nn

def make(tokens=8):
    print("building")
    return nn.Sequential(*(nn.Linear({SIDE}, {SIDE}, bias=False) for _ in range({LAYERS}))), torch.ones(tokens, {SIDE})
"""


def stack():
    return nn.Sequential(*(nn.Linear(SIDE, SIDE, bias=False) for _ in range(LAYERS))), torch.ones(8, SIDE)


def one_row(source, candidate, *, ranks=8, tokens=None, inputs=None, config=BF16):
    workload = find_workload(source, inputs, 1, tokens)
    return planner_for(workload, load_config(config, world_size=ranks), Hardware(ranks, 1 << 40)).row(candidate)


def hugging_face(folder, **config):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    (folder / "config.json").write_text(json.dumps({**sizes, "num_key_value_heads": 2, "vocab_size": 256, **config}))
    return folder


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "planned_stack.py").write_text(SOURCE)

    def run(*arguments, model="planned_stack:make"):
        code = main(["plan", model, "--ranks", "8", *arguments])
        return code, *capsys.readouterr()

    return run


def test_rows_hold_and_send_what_zero_says():
    rows = {(r.stage, r.offload_optimizer, r.offload_param): r for r in plan(stack, ranks=8, memory="1TB").rows}
    layer = 2 * SIDE * SIDE
    for stage, state, copies in ((0, 14, 2), (1, 2 + 12 / 8, 2), (2, 2 + 12 / 8, 2), (3, 14 / 8, 3)):
        row = rows[stage, "none", "none"]
        assert state * TOTAL <= row.device_bytes <= state * TOTAL + 6 * layer
        assert (copies * 2 * TOTAL - 2 * layer) * 7 / 8 <= row.sent_bytes <= copies * 2 * TOTAL * 7 / 8
        assert row.host_bytes == row.disk_bytes == 0
    assert rows[2, "nvme", "none"].disk_bytes == 12 * TOTAL // 8
    assert rows[3, "nvme", "nvme"].disk_bytes == 14 * TOTAL // 8
    assert rows[3, "cpu", "cpu"].host_bytes == 14 * TOTAL // 8
    assert rows[3, "cpu", "cpu"].device_bytes < 7 * layer
    assert not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1


def test_accumulation_keeps_gradients_at_stage_1_and_sends_them_each_time_at_stage_2():
    first, second = (one_row(stack, Candidate(s), config={**BF16, "gradient_accumulation_steps": 4}) for s in (1, 2))
    assert first.device_bytes > second.device_bytes
    assert (first.sent_bytes, second.sent_bytes) == (2 * 2 * TOTAL * 7 // 8, 5 * 2 * TOTAL * 7 // 8)


def test_quantised_rows_send_fewer_bytes_and_hold_their_error_feedback():
    both = {"zero_quantized_weights": True, "zero_quantized_gradients": True}
    zeros = ({}, both, {**both, "zeropp_loco_param": {}})
    exact, plain, fed_back = (one_row(stack, Candidate(3), config={**BF16, "zero_optimization": z}) for z in zeros)
    reduced = 2 * TOTAL * 7 // 8
    assert plain.sent_bytes == (exact.sent_bytes - reduced) * 68 // 128 + reduced * 36 // 128
    assert fed_back.device_bytes - plain.device_bytes == pytest.approx(TOTAL * 7 / 8 * 68 / 64, rel=0.02)


def test_quantised_gradients_leave_a_host_once():
    zero = {"zero_quantized_gradients": True, "zeropp_loco_param": {}}
    config = load_config({**BF16, "zero_optimization": zero}, world_size=32)
    settings = to_search_space(config, 32, torch.device("cuda")).settings(Candidate(3))
    (usage,) = Simulator(find_workload(stack, None, 1, None), 32, False, ranks_per_host=8).run(settings, False)
    assert {route[1:3]: sent for route, sent in usage.sent.items() if not route.is_ring} == {
        (8, 1): 2 * TOTAL * 7 // 8,
        (4, 8): TOTAL // 8 * 3 // 4 * 36 // 64,
    }


def test_hybrid_sharding_holds_a_copy_in_each_group():
    hybrid = {**BF16, "zero_optimization": {"mics_shard_size": 8}}
    small, large = (one_row(stack, Candidate(3), ranks=ranks, config=hybrid) for ranks in (8, 64))
    assert large.device_bytes == pytest.approx(small.device_bytes, rel=0.01)
    assert large.sent_bytes > small.sent_bytes


def test_a_secondary_copy_costs_its_share_of_the_weights_and_keeps_later_gathers_in_the_group():
    config = {**BF16, "gradient_accumulation_steps": 2}
    secondary = {**config, "zero_optimization": {"zero_hpz_partition_size": 8}}
    plain, row = (one_row(stack, Candidate(3), ranks=32, config=each) for each in (config, secondary))
    assert row.device_bytes - plain.device_bytes == pytest.approx(2 * TOTAL / 8, rel=0.02)
    later_gathers = plain.sent_bytes / (31 / 32) - 3 * 2 * TOTAL  # All but one gather and two reductions.
    assert plain.sent_bytes - row.sent_bytes == pytest.approx(later_gathers * (31 / 32 - 7 / 8))


@pytest.mark.parametrize("candidate", [Candidate(0), Candidate(1, "cpu"), Candidate(2, recompute=True)])
def test_a_replay_predicts_what_running_the_model_does(candidate):
    def encoder():
        return nn.Sequential(*(nn.TransformerEncoderLayer(512, 4) for _ in range(2))), torch.ones(256, 2, 512)

    workload = find_workload(encoder, None, 1, None)
    config = load_config({**BF16, "gradient_accumulation_steps": 2}, world_size=4)
    workload = planner_for(workload, config, Hardware(4, 0)).workload
    settings = to_search_space(config, 4, torch.device("cuda")).settings(candidate)
    (replayed,), (run,) = (
        Simulator(workload, 4, False, replays).run(settings, candidate.recompute) for replays in (True, False)
    )
    assert replayed.peak["device"] == pytest.approx(run.peak["device"], rel=0.005)
    assert (replayed.sent, replayed.flops) == (run.sent, run.flops)


def test_attention_keeps_no_scores_and_recomputation_saves_memory(tmp_path):
    pytest.importorskip("transformers")
    folder = hugging_face(tmp_path, model_type="llama")
    short, long = (one_row(folder, Candidate(2), tokens=tokens) for tokens in (4096, 8192))
    assert 1.8 < long.device_bytes / short.device_bytes <= 2
    recomputed = one_row(folder, Candidate(2, recompute=True), tokens=4096)
    assert recomputed.device_bytes < short.device_bytes
    assert recomputed.seconds > short.seconds


FAMILIES = {
    "t5": ({"architectures": ["T5WithLMHeadModel"], "num_layers": 1}, "input_ids decoder_input_ids labels"),
    "whisper": ({"encoder_layers": 1, "decoder_layers": 1}, "input_features decoder_input_ids labels"),
    "clip": (
        {part: {"num_hidden_layers": 1} for part in ("text_config", "vision_config")},
        "pixel_values input_ids return_loss",
    ),
    "vit": ({"architectures": ["ViTForImageClassification"], "num_hidden_layers": 1}, "pixel_values"),
    "bert": ({"architectures": ["BertForMaskedLM"], "num_hidden_layers": 1}, "input_ids labels"),
    "llama": ({"num_hidden_layers": 1, "attn_implementation": "flash_attention_2"}, "input_ids labels"),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_make_a_batch_of_any_size_for_each_kind_of_model(family, tmp_path):
    pytest.importorskip("transformers")
    config, names = FAMILIES[family]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, **config}))
    workload = find_workload(tmp_path, None, 1 << 28, 512)  # The token ids alone would take a terabyte.
    assert list(workload.inputs) == names.split()
    planner = planner_for(workload, load_config(BF16, world_size=8), Hardware(8, 1 << 40))
    assert planner.row(Candidate(3, recompute=True)).device_bytes > 1 << 40


def test_a_model_may_name_an_expert_by_a_tensor(tmp_path):
    pytest.importorskip("transformers")
    layers = dict.fromkeys(("num_layers", "num_decoder_layers"), 2)
    layers |= dict.fromkeys(("num_sparse_encoder_layers", "num_sparse_decoder_layers"), 1)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "switch_transformers", "num_experts": 2, **layers}))
    short, long = (one_row(tmp_path, Candidate(3, recompute=True), tokens=n) for n in (16, 2048))
    assert short.device_bytes < long.device_bytes


@pytest.mark.parametrize("given", ["attention_mask", "position_ids"])
def test_padding_and_packing_cost_a_square_mask_unless_a_kernel_needs_none(given, tmp_path):
    pytest.importorskip("transformers")
    tokens = 1 << 18
    model = find_workload(hugging_face(tmp_path, model_type="llama"), None, 1, None).model
    vars(model)["_use_kernels"] = True  # As from_pretrained may leave it.
    irregular = {"attention_mask": (torch.arange(tokens) > 5).float(), "position_ids": torch.arange(tokens) % 1000}
    inputs = {"input_ids": torch.ones(1, tokens, dtype=torch.int64), given: irregular[given][None]}
    for kernel in ("sdpa", "flash_attention_2", "flex_attention"):
        model.config._attn_implementation = kernel
        peak = one_row(model, Candidate(2, recompute=True), inputs=inputs).device_bytes
        assert (peak > tokens**2) == (kernel == "sdpa")
        assert model.config._attn_implementation == kernel


def test_a_router_is_taken_to_spread_its_tokens_evenly():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.experts = nn.Linear(8, 4), nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

        def forward(self, x):
            chosen = self.gate(x).topk(2, dim=-1).indices
            parts = [x[(chosen == number).any(-1)] for number in chosen.unique().tolist()]
            assert [len(part) for part in parts] == [8] * 4
            return torch.cat([expert(part) for expert, part in zip(self.experts, parts, strict=True)])

    assert one_row(Experts(), Candidate(3), inputs=torch.randn(16, 8)).device_bytes


@pytest.mark.parametrize("stage", [2, 3])
def test_a_model_may_branch_on_python_lists_that_became_tensors(stage):
    class Padded(nn.Embedding):
        def forward(self, ids):
            assert 0 not in ids[:, [-1, 0]]  # As GPT-2 looks for padding.
            assert torch.tensor([2, 3], device=ids.device).sum() == 5
            return super().forward(ids)

    assert one_row(Padded(4, 4), Candidate(stage), tokens=8).device_bytes


def test_a_branch_on_the_weights_is_an_error_that_leaves_torch_as_it_was():
    class Branch(nn.Linear):
        def forward(self, x):
            return x if super().forward(x).sum() > 0 else -x

    with pytest.raises(PlanError, match=r"depend on its weights.*costliest branch"):
        plan(Branch(4, 4), inputs=torch.ones(4), ranks=2, memory="1GB")
    x = torch.ones(1, 1, 4, 8, device="meta", requires_grad=True)
    assert "Fused" not in type(nn.functional.scaled_dot_product_attention(x, x, x).grad_fn).__name__


def test_the_command_writes_the_fastest_config_that_fits(command, tmp_path):
    code, out, _ = command("--memory", "1.8GB", "--tokens", "16", "--host-memory", "1M")
    chosen = re.search(r"^ +(\d) +(\S+).*<- fastest that fits", out, re.MULTILINE)
    path = tmp_path / "shardwise_plan.json"
    written = json.loads(path.read_text())
    assert (code, chosen[1], chosen[2], written["zero_optimization"]["stage"]) == (0, "3", "-", 3)

    code, out, _ = command("--memory", "1.8GB", "--tokens", "16", "--host-memory", "1M", "--json")
    assert (
        json.loads(out) == plan("planned_stack.py:make", ranks=8, memory="1.8GB", tokens=16, host_memory="1M").to_dict()
    )
    assert json.loads(out)["config"] == written

    code, _, err = command("--memory", "80GB")
    assert (code, json.loads(path.read_text())) == (2, written)
    assert "--force" in err
    assert command("--memory", "1GB", "--host-memory", "512M", "--nvme-path", "a b", "--force")[0] == 0
    assert json.loads(path.read_text())["zero_optimization"]["offload_optimizer"]["nvme_path"] == "a b"
    assert main(["check", str(path), "--ranks", "8", "--strict"]) == 0


def test_if_nothing_fits_the_command_says_what_would(command, tmp_path):
    code, out, _ = command("--memory", "100MB")
    assert code == 1
    assert not (tmp_path / "shardwise_plan.json").exists()
    assert plan(stack, ranks=8, memory=re.search(r"With (\S+ \S+) on each device", out)[1]).choice


def worded():
    """It has no switch for recomputation."""
    mlps = [nn.Sequential(nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))) for _ in range(2)]
    return nn.Sequential(nn.Embedding(16, 64), *mlps, nn.Linear(64, 1024))


def plan_worded(memory, tokens=1 << 16, **own):
    config = {**BF16, "zero_optimization": NO_OFFLOAD, "shardwise": own}
    return plan(worded, ranks=8, memory=memory, tokens=tokens, config=config)


def test_a_budget_is_written_where_only_its_savings_fit():
    result = plan_worded("80MB")
    assert result.config["shardwise"] == {"memory_budget": "80MB"}
    assert result.to_dict()["choice"]["savings"]["tiled_loss"]
    assert "memory_budget chooses a tiled loss, tiled MLPs in" in str(result)
    assert not any(row.savings for row in plan_worded("80GB").rows)


def test_a_given_budget_holds_in_every_row():
    least, sized, roomy = (plan_worded("80GB", memory_budget=budget) for budget in ("min", "80MB", "auto"))
    assert {row.savings for row in least.rows} == {RowSavings(True, 2, 2, 2, layers=2)}
    assert {row.savings for row in roomy.rows} == {RowSavings(False, 0, 0, 0, layers=2)}
    assert least.choice.pinned_bytes == least.choice.host_bytes >= 2 * 2 * 64 << 16
    assert least.choice.seconds > sized.choice.seconds > roomy.choice.seconds
    assert least.choice.device_bytes < sized.choice.device_bytes <= 72e6
    assert least.config["shardwise"] == {"memory_budget": "min"}


def test_if_nothing_fits_the_notes_give_a_length_that_does():
    most = int(re.search(r"About (\S+) tokens would fit", str(plan_worded("20MB")))[1].replace(",", ""))
    assert plan_worded("20MB", most).choice
    assert not plan_worded("20MB", int(1.2 * most)).choice


def test_rows_follow_a_smaller_state_which_the_plan_only_suggests():
    def resting(**changes):
        row = one_row(stack, Candidate(1, "cpu"), ranks=1, config={**BF16, **changes})
        return round(row.host_bytes / TOTAL)

    assert resting(shardwise={"optimizer_state": "8bit"}) == resting() - 6
    assert resting(bf16={"enabled": True, "bf16_optimizer_states": True}) == resting() - 4
    assert resting(bf16={"enabled": True, "bf16_master_weights_and_grads": True}) == resting() - 2
    result = plan(stack, ranks=1, memory=12 * TOTAL, config={**BF16, "zero_optimization": NO_OFFLOAD})
    assert result.choice is None
    assert 'optimizer_state of "8bit"' in str(result)


def test_a_given_config_keeps_its_settings():
    given = {"train_batch_size": "auto", "gradient_clipping": 3, "zero_optimization": {"stage": 0, **NO_OFFLOAD}}
    result = plan(stack, ranks=8, memory="80GB", config=given)
    assert [row.stage for row in result.rows] == [0, 1, 2, 3]
    assert result.config == {**given, "zero_optimization": {"stage": 1, **NO_OFFLOAD}}


def test_what_the_plan_had_to_assume_is_in_its_notes():
    given = {"train_micro_batch_size_per_gpu": "auto", "bf16": {"enabled": "auto"}, "zero_optimization": NO_OFFLOAD}
    result = plan(stack, ranks=8, memory="80GB", batch=4, config={**given, "shardwise": {"device_memory": "1GB"}})
    assert "bf16.enabled as false, train_micro_batch_size_per_gpu as 4" in str(result)
    assert "stack takes no `batch`" in str(result)
    assert result.config["shardwise"] == {}


def test_autocast_keeps_a_cast_of_each_weight():
    with torch.device("meta"):
        deep = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(32)))
    plain = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage3_prefetch_bucket_size": 0}}
    plain["zero_optimization"]["reduce_bucket_size"] = 1 << 20
    without, with_it = (
        one_row(deep, Candidate(3), ranks=64, inputs=torch.ones(8, 1024), config=config).device_bytes
        for config in (plain, {**plain, "torch_autocast": {"enabled": True}})
    )
    assert without < 2 * 32 * 1024**2 < with_it


def test_a_model_may_turn_autocast_off_for_the_device_of_its_input():
    dtypes = set()

    class Precise(nn.Linear):
        def forward(self, x):
            outside = super().forward(x)
            with torch.autocast(x.device.type, enabled=False):
                inside = super().forward(x)
            dtypes.add((outside.dtype, inside.dtype))
            return outside + inside

    config = {"train_micro_batch_size_per_gpu": 1, "torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
    one_row(Precise(8, 8), Candidate(3), inputs=torch.ones(2, 8), config=config)
    assert dtypes == {(torch.bfloat16, torch.float32)}


def test_gradients_that_stay_in_grad_are_noted():
    config = {**BF16, "data_types": {"grad_accum_dtype": "fp32"}, "zero_optimization": NO_OFFLOAD}
    config["bf16"] = {"enabled": True, "immediate_grad_update": False}
    assert "2 more bytes" in str(plan(stack, ranks=8, memory="80GB", config=config))


def test_what_a_hugging_face_config_rules_out_is_noted(tmp_path):
    pytest.importorskip("transformers")
    quantized = {"quantization_config": {"quant_method": "gptq", "bits": 4}}
    folder = hugging_face(tmp_path, model_type="llama", max_position_embeddings=16, **quantized)
    too_long, weights = find_workload(folder, None, 1, 17).caveats
    assert "16 positions" in too_long
    assert "quantization_config" in weights
    assert find_workload(folder, None, 1, 16).caveats == (weights,)


def test_a_language_model_gets_labels_through_a_wrapper_that_lends_its_attributes():
    class TinyForCausalLM(nn.Embedding):
        main_input_name = "input_ids"

    wrapper = nn.Sequential(TinyForCausalLM(4, 4))
    wrapper.main_input_name = "input_ids"
    assert "labels" in find_workload(wrapper, None, 1, 8).inputs


def test_an_optimizer_that_needs_whole_tensors_is_not_counted_as_sharded():
    config = {**BF16, "optimizer": {"type": "Adafactor", "params": {}}}
    assert one_row(stack, Candidate(3), ranks=64, config=config).device_bytes > 8 * TOTAL
    vouched = {**config, "zero_allow_untested_optimizer": True}
    assert one_row(stack, Candidate(3), ranks=64, config=vouched).device_bytes < 4 * TOTAL
    for name in (*ELEMENT_WISE, "Adafactor"):
        model = nn.Linear(2, 2, device="meta")
        own = getattr(torch.optim, name)(model.parameters())
        update = TorchUpdate(Sharding(model, group=SimulatedGroup(2, lambda _: None)), own)
        assert to_planned_optimizer(load_config(BF16, world_size=2), own).shards_state == update.has_flat_state


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        ("planned_stack:make", ["--memory", "80"], "such as 80GB"),
        ("planned_stack:make", ["--memory", "80GB", "--tokens", "0"], "at least 1"),
        ("planned_stack:make", ["--memory", "80GB", "--output", "no/such.json"], "folder that exists"),
        ("planned_stack:make", ["--memory", "80GB", "--config", "none.json"], "none.json"),
        ("planned_stack:other", ["--memory", "80GB"], "has no function other"),
        ("no_such_module:make", ["--memory", "80GB"], "Cannot import no_such_module"),
        ("os:getcwd", ["--memory", "80GB"], "returned a str"),
        (".", ["--memory", "80GB"], "module:function"),
    ],
)
def test_bad_input_is_a_usage_error(command, model, arguments, message):
    code, out, err = command(*arguments, model=model)
    assert (code, out) == (2, "")
    assert message in err


def test_sharding_a_sharded_model_takes_as_many_calls_on_any_number_of_ranks():
    def calls(ranks):
        with torch.device("meta"):
            model, _ = stack()
        seen = []
        group = SimulatedGroup(ranks, seen.append)
        for _ in range(2):  # As zero.Init and then initialize do.
            Sharding(model, group=group)
        return len(seen)

    assert calls(8) == calls(1024)


def choose_for_stack(settings, memory, shard_size=0):
    with torch.device("meta"):
        model, _ = stack()
    optimizer = PlannedOptimizer.like(torch.optim.AdamW(model.parameters()), fused=True, element_wise=False)
    mesh = Mesh.over(SimulatedGroup(8, lambda _: None), shard_size)
    with mock.patch("shardwise._planner.choice.host_memory", return_value=mock.Mock(available=1 << 50)):
        return choose(model, optimizer, SearchSpace.around(settings), mesh, device_memory=memory)


def test_a_choice_needs_no_config_and_changes_only_what_was_open():
    settings = Settings(sharding=Options(dtype=torch.bfloat16), step=Step(max_norm=2.0))
    roomy = choose_for_stack(settings, 80 * 10**9)
    assert roomy.settings == replace(settings, sharding=Options(stage=1, dtype=torch.bfloat16))
    assert roomy.notes == [
        "The plan counts no activations, and 50% of the memory is left free, since tokens is not set."
    ]

    tight = choose_for_stack(settings, 2 * 10**9).settings
    assert (tight.sharding.stage, tight.offload.optimizer) == (3, Offload(device="cpu", pin_memory=True))

    on_disk = replace(settings, offload=Offloading(optimizer=Offload(device="nvme", path="disk")))
    assert choose_for_stack(on_disk, 80 * 10**9).settings.offload == on_disk.offload

    with pytest.raises(NothingFits, match=r"With \d.* on each device.* set device_memory\.$"):
        choose_for_stack(settings, 10**6)


def test_a_choice_counts_the_copies_of_the_mesh():
    settings = Settings(sharding=Options(dtype=torch.bfloat16))
    one, four = (choose_for_stack(settings, 80 * 10**9, shard_size).row for shard_size in (0, 2))
    assert one.device_bytes < 8 * TOTAL < four.device_bytes


def test_sizes():
    sizes = {"80GB": 80 * 10**9, "80GiB": 80 << 30, "512M": 512 * 10**6, " 1.5 tb": 15 * 10**11, 4096: 4096}
    assert {text: parse_size(text) for text in sizes} == sizes
    for bad in ("", "GB", "-1GB", "80XB", "80iB", "1e9", 80, True, float("nan"), None):
        with pytest.raises(ValueError, match="such as"):
            parse_size(bad)


def test_deepspeeds_estimates(capsys):
    with torch.device("meta"):
        model, _ = stack()
    stage_1_and_2.estimate_zero2_model_states_mem_needs_all_live(model, num_gpus_per_node=8)
    lines = capsys.readouterr().out.splitlines()
    assert lines[1:3] == ["HW: Setup with 1 node, 8 GPUs per node.", "SW: Model with 402M total params."]
    assert re.fullmatch(r"   18\.00GB \|   \d\.\d\dGB \| offload_optimizer=cpu ", lines[4])

    stage3.estimate_zero3_model_states_mem_needs_all_live(model, 4, 2)
    live = capsys.readouterr().out
    stage3.estimate_zero3_model_states_mem_needs_all_cold(TOTAL, SIDE * SIDE, 4, 2)
    assert capsys.readouterr().out == live
    assert live.splitlines()[-1].endswith("| offload_param=none, offload_optimizer=none, zero_init=0")
    host, gpu, layer = stage3.estimate_zero3_model_states_mem_needs(
        TOTAL, SIDE * SIDE, 4, 2, additional_buffer_factor=1
    )
    assert (host, layer) == (14 * TOTAL // 2, 4 * SIDE * SIDE)
    assert layer <= gpu < 4 * layer
    with pytest.raises(ValueError, match="largest_layer_params"):
        stage3.estimate_zero3_model_states_mem_needs(10, 20)
