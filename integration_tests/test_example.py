"""The fine-tuning example, through the launcher, against plain PyTorch in one process."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

EXAMPLES = Path(__file__).resolve().parents[1] / "docs" / "examples"
MODEL, RANKS, STEPS, TOKENS = "distilbert/distilgpt2", 2, 4, 32


@pytest.fixture
def pretrained():
    try:
        return AutoModelForCausalLM.from_pretrained(MODEL).eval(), AutoTokenizer.from_pretrained(MODEL)
    except OSError as error:
        if os.environ.get("CI", "").lower() == "true":
            raise
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")


def train_plain(model, sequences, config):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **config["optimizer"]["params"])
    size = RANKS * config["train_micro_batch_size_per_gpu"] * config["gradient_accumulation_steps"]
    draws, losses = torch.Generator().manual_seed(0), []
    for _ in range(STEPS):
        batch = sequences[torch.randint(len(sequences), (size,), generator=draws)]
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config["gradient_clipping"])
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def test_the_example_learns_follows_plain_pytorch_and_saves_a_loadable_model(pretrained, tmp_path):
    model, tokenizer = pretrained
    # So short that batches overlap: the fall in a few steps then outweighs the differences between batches.
    text = topics["truth"][:300]
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    config = json.loads((EXAMPLES / "ds_config.json").read_text(encoding="utf-8"))
    assert config["zero_optimization"]["stage"] == 3
    command = [sys.executable, "-m", "shardwise", "run", "--num_gpus", RANKS, EXAMPLES / "finetune_gpt2.py"]
    command += ["--deepspeed_config", EXAMPLES / "ds_config.json", "--text", tmp_path / "text.txt", "--no-dropout"]
    command += ["--steps", STEPS, "--tokens", TOKENS, "--save", tmp_path / "saved"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}  # The fixture has fetched it.
    run = subprocess.run(
        list(map(str, command)), env=environment, capture_output=True, text=True, timeout=600, check=False
    )
    assert run.returncode == 0, run.stderr
    losses = [float(loss) for loss in re.findall(r"^step \d+ loss (\S+)$", run.stdout, re.MULTILINE)]

    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    expected = train_plain(model, torch.tensor(tokenizer(text).input_ids).unfold(0, TOKENS, 1), config)
    assert losses == pytest.approx(expected, abs=1e-3)
    assert losses[-1] < 0.8 * losses[0]

    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved")(text).input_ids == tokenizer(text).input_ids
    assert saved.lm_head.weight is saved.transformer.wte.weight
    for name, plain in model.named_parameters():
        assert (saved.get_parameter(name) - plain).norm() < 0.05 * (plain - before[name]).norm(), name
