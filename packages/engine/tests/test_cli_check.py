"""`shardwise check`."""

import json
import sys

import pytest

from shardwise._cli import main

MICRO = "train_micro_batch_size_per_gpu"


@pytest.fixture
def check(tmp_path, capsys):
    def run(content, *flags):
        path = tmp_path / "ds_config.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        code = main(["check", str(path), *flags])
        return code, "".join(capsys.readouterr())

    return run


def test_every_fate_is_reported_at_once(check):
    code, output = check(
        {
            MICRO: 2,
            "gradient_cliping": 1,
            "amp": {"enabled": True},
            "fp16": {"loss_scale": -1},
            "zero_optimization": {"stage": 3, "reduce_scatter": True, "enable_sanity_checks": True},
            "comet": {"api_key": "secret"},
        }
    )
    sections = {block.partition("\n")[0]: block for block in output.split("\n\n")}
    assert code == 1
    assert sections["Honoured"].split("\n  ")[1:] == [f"{MICRO} = 2", "zero_optimization.stage = 3"]
    assert "reduce_scatter" in sections["Not needed, so without effect"]
    assert "enable_sanity_checks has no effect" in sections["Warnings"]
    assert "did you mean 'gradient_clipping'" in sections["Warnings"]
    assert "amp: Apex" in sections["Errors"]
    assert "fp16.loss_scale: should be" in sections["Errors"]
    assert output.endswith("2 errors, 2 warnings\n")
    assert "secret" not in output


def test_an_unknown_key_fails_only_when_strict(check):
    config = {MICRO: 2, "stage": 3}
    assert check(config)[0] == 0
    assert check(config, "--strict")[0] == check({**config, "shardwise": {"strict": True}})[0] == 1


@pytest.mark.parametrize(
    ("config", "flags", "code", "text"),
    [
        ({"train_batch_size": 24, MICRO: 2}, ["--ranks", "4"], 0, "gradient_accumulation_steps = 3"),
        ({"train_batch_size": 24, MICRO: 2}, ["--ranks", "5"], 1, "multiple of 10"),
        ({"train_batch_size": 24, MICRO: 2, "gradient_accumulation_steps": 3}, [], 0, "0 errors"),
        ({"train_batch_size": 24, MICRO: 5}, [], 1, "on any number of ranks"),
        ({}, [], 1, "train_batch_size: is missing"),
        ({MICRO: 1, "scheduler": {"type": "WarmupCosineLR"}}, [], 1, "total_num_steps: is missing"),
        ({MICRO: "auto"}, [], 0, f"to fill in\n  {MICRO}\n"),
        ({MICRO: "auto"}, ["--ranks", "2"], 1, "nothing has filled it"),
        ({MICRO: 1, "scheduler": {"type": "StepLR", "params": {"step_size": 2}}}, [], 0, "StepLR(step_size=2)"),
        ('{\n"a": 1,\n"b": [}', [], 2, "line 3"),
        ({MICRO: 1}, ["--ranks", "0"], 2, "at least 1"),
        (r'{"\u001b\ud800": 1, "\u001b\ud800": 2}', [], 1, r"\x1b\ud800: duplicate key"),
    ],
)
def test_exit_code_and_cause(check, config, flags, code, text):
    got, output = check(config, *flags)
    assert got == code
    assert text in output


def test_no_default_is_shown_for_a_value_that_is_still_to_come(check):
    _, output = check({"optimizer": {"type": "AdamW", "params": {"lr": "auto", "eps": 0.5}}})
    assert "eps=0.5" in output
    assert "lr=" not in output


def test_a_monitor_that_is_not_installed(check, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    code, output = check({MICRO: 1, "wandb": {"enabled": True}})
    assert code == 0
    assert 'pip install ".[wandb]"' in output
