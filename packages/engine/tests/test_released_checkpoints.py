"""Every release must open the checkpoints in `released/`, whole. Never rewrite one; a new format version adds a folder.

To add one, call `run_ranks(write, folder)`.
"""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import shardwise
from multirank import run_ranks
from shardwise.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

RELEASED = Path(__file__).with_name("released")
CLIENT_STATE = {"epoch": 3, "best": (0.5, "é"), "seen": {1: [float("inf")]}}


def begin(stage):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "fp16": {"enabled": True, "initial_scale_power": 3, "loss_scale_window": 1},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 9}},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
    }
    return shardwise.initialize(model=model, training_data=torch.arange(80.0).view(20, 4).sin(), config=config)[0]


def observe(engine):
    found = {name: value.clone() for name, value in engine.module.state_dict().items()}
    for name, param in engine.module.named_parameters():
        if param.requires_grad:
            found[f"master {name}"] = safe_get_full_fp32_param(param)
            found |= {f"{key} {name}": safe_get_full_optimizer_state(param, key) for key in ("exp_avg", "exp_avg_sq")}
    step = safe_get_full_optimizer_state(engine.module[0].weight, "step")
    numbers = [engine.global_steps, engine.global_samples, step.item(), engine.optimizer.loss_scale, *engine.get_lr()]
    batch = next(engine.training_dataloader)
    return found | {"numbers": torch.tensor(numbers), "batch": batch, "random": torch.rand(2)}


def write(folder):
    torch.manual_seed(int(os.environ["RANK"]))
    engine = begin(3)
    for _ in range(3):
        engine.backward(engine(next(engine.training_dataloader).half()).float().square().mean())
        engine.step()
    engine.save_checkpoint(folder, client_state=CLIENT_STATE)
    save_file(observe(engine), Path(folder, f"expected-{engine.global_rank}.safetensors"))


def read(folder):
    engine = begin(1)
    assert engine.load_checkpoint(folder)[1] == CLIENT_STATE
    expected = load_file(folder / f"expected-{engine.global_rank}.safetensors")
    torch.testing.assert_close(observe(engine), expected, rtol=0, atol=0)


@pytest.mark.parametrize("version", [1])
def test_a_released_checkpoint_opens_whole(version):
    run_ranks(read, RELEASED / f"format-{version}")
