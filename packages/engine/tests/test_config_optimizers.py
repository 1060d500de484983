"""The optimizer and scheduler sections."""

import re

import pytest

from shardwise._deepspeed.config import ConfigError, load_config

TORCH = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
FUSED = {**TORCH, "bias_correction": True, "adam_w_mode": True}


def load(section, name, params):
    return load_config({"train_batch_size": 1, section: {"type": name, "params": params}}, world_size=1)


@pytest.mark.parametrize(
    ("name", "params", "expected", "notes"),
    [
        ("adam", {}, ("Adam", FUSED), 0),
        ("ADAMW", {"lr": "1e-4", "betas": [0, 0.5]}, ("AdamW", {**FUSED, "lr": 1e-4, "betas": (0, 0.5)}), 0),
        ("Adam", {"adam_w_mode": False}, ("Adam", {**FUSED, "adam_w_mode": False}), 0),
        ("AdamW", {"adam_w_mode": False}, ("AdamW", FUSED), 1),
        ("Adam", {"torch_adam": True}, ("Adam", {**FUSED, "weight_decay": 0.01}), 0),
        ("Adam", {"torch_adam": True, "adam_w_mode": False}, ("Adam", {**FUSED, "adam_w_mode": False}), 0),
        ("FusedAdam", {"amsgrad": False}, ("Adam", FUSED), 0),
        ("AdamW", {"fused": True}, ("AdamW", FUSED), 1),
        ("CPUAdam", {"adamw_mode": False}, ("Adam", {**FUSED, "adam_w_mode": False}), 1),
        ("OnebitAdam", {"freeze_step": 4}, ("Adam", FUSED), 2),
        ("Adam", {"amsgrad": True}, ("torch.AdamW", {**TORCH, "amsgrad": True}), 0),
        ("Adam", {"maximize": True, "adam_w_mode": False}, ("torch.Adam", {**TORCH, "maximize": True}), 0),
        ("LAMB", {"max_coeff": "0.3"}, ("Lamb", {"max_coeff": 0.3}), 0),
        ("OneBitLamb", {"coeff_beta": 0.9, "eps_inside_sqrt": True}, ("Lamb", {"eps_inside_sqrt": True}), 2),
        ("lion", {"betas": [0.9, 0.99]}, ("Lion", {"betas": (0.9, 0.99)}), 0),
        ("DeepSpeedCPUAdagrad", {"lr": 1}, ("Adagrad", {"lr": 1}), 1),
        ("sgd", {"momentum": 0.9, "maximize": False, "foreach": True}, ("SGD", {"momentum": 0.9}), 1),
        ("SGD", {"maximize": True}, ("torch.SGD", {"maximize": True}), 0),
        ("muon", {"muon_lr": 1, "ns_method": "Gram"}, ("Muon", {"muon_lr": 1, "ns_method": "gram"}), 0),
        ("rmsprop", {"lr": "1e-2", "centered": "false"}, ("RMSprop", {"lr": 0.01, "centered": False}), 0),
    ],
)
def test_an_optimizer_is_resolved(name, params, expected, notes):
    config = load("optimizer", name, params)
    assert config.optimizer == expected
    assert len(config.notes) == notes


@pytest.mark.parametrize(
    ("name", "params", "expected"),
    [
        ("warmuplr", {"warmup_max_lr": [1, 2], "warmup_min_lr": None}, ("WarmupLR", {"warmup_max_lr": [1, 2]})),
        ("WarmupLR", {"warmup_type": "Linear"}, ("WarmupLR", {"warmup_type": "linear"})),
        ("steplr", {"step_size": 3}, ("StepLR", {"step_size": 3})),
        ("LambdaLR", {"lr_lambda": abs}, ("LambdaLR", {"lr_lambda": abs})),
    ],
)
def test_a_scheduler_is_resolved(name, params, expected):
    assert load("scheduler", name, params).scheduler == expected


@pytest.mark.parametrize(
    ("section", "name", "params", "message"),
    [
        ("optimizer", "MuAdam", {}, "MuAdam is not supported by name; build the optimizer yourself"),
        ("optimizer", "Lamb", {"amsgrad": True}, "amsgrad: LAMB has no such variant"),
        ("optimizer", "Lamb", {"min_coeff": 11}, "min_coeff must not exceed max_coeff"),
        ("optimizer", "muon", {"per_head_muon": True}, "per_head_muon: is not supported"),
        ("optimizer", "muon", {"ns_method": "svd"}, "should be 'gram' or 'standard'"),
        ("optimizer", "AdamWW", {}, "did you mean 'AdamW'"),
        ("optimizer", None, {"lr": 1}, "optimizer.type: is missing"),
        ("optimizer", "Adam", [1], "optimizer.params: should be a section"),
        ("optimizer", "Adam", {"betas": [0.9]}, "betas: should be a list of two numbers"),
        ("optimizer", "Adam", {"betas": [0.9, 1]}, "betas[1]: should be less than 1"),
        ("optimizer", "Adam", {"amsgrad": True, "bias_correction": False}, "cannot be false with amsgrad"),
        ("optimizer", "SGD", {"nesterov": True}, "torch.optim.SGD does not accept"),
        ("scheduler", "WarmUp", {}, "did you mean 'WarmupLR'"),
        ("scheduler", "WarmupCosineLR", {}, "total_num_steps: is missing"),
        ("scheduler", "WarmupLR", {"warmup_type": "cubic"}, "should be 'log' or 'linear'"),
        ("scheduler", "OneCycle", {"cycle_min_lr": -1, "cycle_max_lr": 1}, "cycle_min_lr: should be greater"),
        ("scheduler", "LRRangeTest", {"lr_range_test_step_size": 0}, "lr_range_test_step_size: should be greater"),
    ],
)
def test_a_bad_section_names_the_cause(section, name, params, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(section, name, params)
