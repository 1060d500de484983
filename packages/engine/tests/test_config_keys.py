"""Values, support and messages."""

import math
import re
from pathlib import Path

import pytest
import torch
from pydantic import BaseModel

from shardwise._deepspeed.config import Config, ConfigError, load_config
from shardwise._deepspeed.config.keys import RULES
from shardwise._deepspeed.config.reference import refreshed
from shardwise._deepspeed.config.rules import Support

BATCH = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


def load(**keys):
    return load_config({"train_batch_size": 8, **keys}, world_size=2)


def at(path, value):
    for name in reversed(path.split(".")):
        value = {name: value}
    return value


def batch(triple):
    return load_config({name: size for name, size in zip(BATCH, triple, strict=True) if size}, world_size=2)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ((24, 4, 3), (24, 4, 3)),
        ((24, 4, None), (24, 4, 3)),
        ((24, None, 3), (24, 4, 3)),
        ((None, 4, 3), (24, 4, 3)),
        ((24, None, None), (24, 12, 1)),
        ((None, 4, None), (8, 4, 1)),
    ],
)
def test_the_batch_triple_is_inferred(given, expected):
    assert tuple(getattr(batch(given), name) for name in BATCH) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((48, 4, 3), "is 48, but .* is 24"),
        ((20, 4, None), "multiple of 8"),
        ((2, None, 3), "multiple of 6"),
        ((3, None, None), "multiple of 2"),
        ((None, None, 3), "is missing"),
    ],
)
def test_an_impossible_batch(given, message):
    with pytest.raises(ConfigError, match=message):
        batch(given)


def test_defaults():
    config = load()
    assert (config.gradient_clipping, config.dtype, config.optimizer, config.notes) == (1.0, None, None, [])
    assert (config.zero_optimization.stage, config.zero_optimization.overlap_comm) == (0, True)


def test_precision():
    config = load(bfloat16={"enabled": True}, data_types={"grad_accum_dtype": "FP32", "buffer_dtype": "torch.bfloat16"})
    assert config.dtype == config.data_types.buffer_dtype == torch.bfloat16
    assert config.data_types.grad_accum_dtype == torch.float32
    assert load(fp16={"enabled": True, "loss_scale": 8, "loss_scale_window": 0}).dtype == torch.float16


def test_old_spellings_and_computed_sizes():
    zero = load(zero_optimization=True, allgather_size=7).zero_optimization
    assert (zero.stage, zero.allgather_bucket_size) == (1, 7)
    sizes = {"stage3_prefetch_bucket_size": 15099494.4, "max_live_parameters": "5e8", "reduce_bucket_size": "auto"}
    zero = load(zero_optimization=sizes).zero_optimization
    assert (zero.prefetch_bucket_size, zero.max_live_parameters, zero.reduce_bucket_size) == (15099494, 5e8, 5e8)
    assert load(fp32_allreduce=True).communication_data_type == torch.float32
    assert load(optimizer={"type": "Adam", "params": {"max_grad_norm": 3}}).gradient_clipping == 3
    assert [load(gradient_clipping=given).gradient_clipping for given in (math.inf, False, True)] == [0, 0, 1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (at("zero_optimization.stage", 4), "stage: should be less than or equal to 3, but is 4"),
        (at("zero_optimization.stage", True), "stage: should be a number"),
        (at("zero_optimization.stage3_max_live_parameters", -1), "stage3_max_live_parameters: should be"),
        (at("zero_optimization.offload_param.device", "gpu"), "device: should be 'none', 'cpu' or 'nvme'"),
        (at("bfloat16.enabled", "maybe"), "bfloat16.enabled: should be a valid boolean"),
        ({"bf16": True}, 'bf16: should be a section such as {"enabled"'),
        ({"gradient_accumulation_steps": 1.5}, "gradient_accumulation_steps: should be a valid integer"),
        ({"gradient_clipping": None}, "0 for no clipping"),
        ({"gradient_clipping": math.nan}, "gradient_clipping: should be a finite"),
        ({"communication_data_type": "int8"}, "should be 'fp32', 'fp16' or 'bf16'"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "choose one"),
        ({"fp16": {"enabled": True, "min_loss_scale": 0}}, "min_loss_scale: should be greater than 0"),
        ({"gradient_predivide_factor": 0}, "gradient_predivide_factor: should be greater than 0"),
        (at("torch_autocast.dtype", "int8"), "torch_autocast.dtype: should be 'fp32'"),
        (at("zero_optimization.mics_shard_size", -2), "mics_shard_size: should be greater than or equal to -1"),
        (at("tensorboard.job_name", "a/../../b"), "job_name: should name a folder inside output_path"),
        (at("csv_monitor.job_name", "/b"), "job_name: should name a folder inside output_path"),
        (at("csv_monitor.job_name", "..\\b"), "job_name: should name a folder inside output_path"),
        (at("csv_monitor.output_path", "a\0"), "output_path: should be text"),
        (at("wandb.project", {"a": 1}), "wandb.project: should be a valid string"),
        (at("data_types.param_dtype", "bf16"), "make them agree"),
        ({"zero_optimization": {"max_reuse_distance": 1, "stage3_max_reuse_distance": 2}}, "same setting"),
    ],
)
def test_an_impossible_value_is_named_as_it_was_written(keys, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(**keys)


@pytest.mark.parametrize("name", [2024, "007", "1e5", "auto", "true", "sweep/run..1", "a:b", "试验 1"])
def test_a_job_name_stays_text(name):
    config = load(csv_monitor={"job_name": name}, wandb={"group": name})
    assert config.csv_monitor.job_name == config.wandb.group == str(name)


def test_all_problems_come_at_once():
    with pytest.raises(ConfigError, match="5 problems"):
        load(
            train_batch_size=7,
            amp={"enabled": True},
            fp16={"loss_scale": -1},
            optimizer={"type": "Adam", "params": {"lr": -1}},
            scheduler={"type": "Nothing"},
        )


def test_auto_asks_for_no_smaller_state():
    bf16 = {"enabled": True, "bf16_master_weights_and_grads": "auto", "bf16_optimizer_states": "auto"}
    config = load(bf16=bf16, fp16={"fp16_master_weights_and_grads": "auto"})
    assert not config.bf16.bf16_master_weights_and_grads
    assert not config.bf16.bf16_optimizer_states


@pytest.mark.parametrize("path", [*BATCH, "gradient_clipping", "fp16.enabled", "amp.enabled", "optimizer.params.lr"])
def test_auto_says_who_should_have_filled_it(path):
    keys = at(path, "auto")
    keys.get("optimizer", {}).update(type="Adam")
    with pytest.raises(ConfigError, match=rf"1 problem.*\n  {path}: .*Trainer or Accelerate"):
        load(**keys)


def test_without_a_world_size_auto_is_dropped():
    keys = {
        **dict.fromkeys((*BATCH, "gradient_clipping"), "auto"),
        "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": 3},
        "optimizer": {"type": "AdamW", "params": {"betas": "auto"}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}},
    }
    config = load_config(keys, world_size=None)
    assert (config.zero_optimization.stage, config.dtype, config.notes, config.raw) == (3, None, [], keys)


@pytest.mark.parametrize(
    ("keys", "wrong", "right"),
    [
        ({"gradient_cliping": 2}, "gradient_cliping", "gradient_clipping"),
        (at("zero_optimization.stage3_max_live_params", 1), "stage3_max_live_params", "stage3_max_live_parameters"),
        (at("zero_optimization.offload_param.devise", "cpu"), "devise", "device"),
        (at("zero_optimization.gradient_clipping", 2), "zero_optimization.gradient_clipping", "gradient_clipping"),
        ({"stage": 3}, "stage", "zero_optimization.stage"),
        ({"optimizer": {"type": "Adam", "params": {"weightdecay": 1}}}, "weightdecay", "weight_decay"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_steps": 1}}}, "warmup_steps", "warmup_num_steps"),
    ],
)
def test_an_unknown_key_warns_or_fails_in_strict_mode(keys, wrong, right):
    pattern = rf"{wrong}'.*did you mean '{right}'"
    (note,) = load(**keys).notes
    assert re.search(pattern, note)
    with pytest.raises(ConfigError, match=pattern):
        load(**keys, shardwise={"strict": True})


def test_what_integrations_send_passes_strict_mode():
    config = load(
        _comment="anything",
        shardwise={"strict": True},
        steps_per_print=math.inf,
        zero_optimization={"offload_optimizer": {"device": "none", "nvme_path": None}},
        activation_checkpointing={"partition_activations": False, "cpu_checkpointing": False},
        scheduler={"type": "WarmupDecayLR", "params": {"total_num_steps": 0}},
        **{"zero_optimization.stage3_prefetch_bucket_size": 0.9},
    )
    assert (config.steps_per_print, config.zero_optimization.prefetch_bucket_size) == (None, 50_000_000)
    (note,) = config.notes
    assert "not nested" in note


@pytest.mark.parametrize(
    ("path", "on", "off"),
    [
        ("hybrid_engine", {"enabled": True}, {"enabled": False, "max_out_tokens": 512}),
        ("amp", {"enabled": "true"}, {"enabled": "false", "opt_level": "O1"}),
        ("managed_gradient_accumulation", False, True),
        ("gradient_allreduce_op", "SUM", "mean"),
        ("quantization", at("subchannel.enabled", True), {"subchannel": {"enabled": False, "modules": ["*"]}}),
    ],
)
def test_a_refused_key_is_accepted_only_when_off(path, on, off):
    assert load(**at(path, off)).notes == []
    with pytest.raises(ConfigError, match=f"{path}: "):
        load(**at(path, on))


@pytest.mark.parametrize(
    ("path", "on", "off"),
    [
        ("zero_optimization.offload_param", {"device": "cpu"}, {"device": "none", "pin_memory": True}),
        ("torch_autocast.lower_precision_safe_modules", ["torch.nn.Linear"], []),
        ("comet", {"enabled": True}, {"enabled": False, "project": "a"}),
        ("compile.debug_log", True, False),
        ("aio.use_gds", True, False),
    ],
)
def test_a_missing_feature_gets_one_note_when_asked_for(path, on, off):
    assert load(**at(path, off)).notes == []
    (note,) = load(**at(path, on)).notes
    assert note.startswith(f"{path} has no effect")


def test_tuning_keys_share_one_note():
    (note,) = load(zero_optimization={"contiguous_gradients": True, "reduce_scatter": True}).notes
    assert note.endswith("contiguous_gradients, reduce_scatter")


def test_the_honoured_rows_are_exactly_the_fields_of_the_config():
    def leaves(model, prefix=""):
        for name, value in model:
            yield from leaves(value, f"{prefix}{name}.") if isinstance(value, BaseModel) else [prefix + name]

    fields = set(leaves(Config())) - {"optimizer", "scheduler", "raw", "notes"}
    fields |= {"optimizer.type", "optimizer.params", "scheduler.type", "scheduler.params"}
    assert fields == {path for path, rule in RULES.items() if rule.support is Support.HONOURED}


def test_the_docs_are_current():
    page = (Path(__file__).parents[3] / "docs" / "config.md").read_text(encoding="utf-8")
    assert page == refreshed(page), "run: python -m shardwise._deepspeed.config.reference docs/config.md"


def test_the_section_for_experts_is_off_unless_enabled():
    config = load(expert_parallel={"autoep_size": 3, "unknown": 1}, shardwise={"strict": True})
    assert config.expert_parallel.size == 1 and "has no effect without" in config.notes[0]
    with pytest.raises(ConfigError, match="expert_tensor_parallel_size: "):
        load(expert_parallel={"enabled": True, "expert_tensor_parallel_size": 2})
    with pytest.raises(ConfigError, match="multiple of autotp_size"):
        load(expert_parallel={"enabled": True, "autoep_size": 3}, tensor_parallel={"autotp_size": 2})
