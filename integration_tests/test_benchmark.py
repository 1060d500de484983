"""The benchmark runs, and draws the right conclusions from its figures."""

import importlib
import math
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

FOLDER = Path(__file__).with_name("benchmarks")

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")


@pytest.fixture
def step(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    return importlib.import_module("step")


@pytest.mark.slow
def test_every_system_trains_to_the_same_loss_at_a_tiny_size(tmp_path):
    sizes = ["--layers=2", "--hidden=64", "--tokens=16", "--accumulation=2", "--rounds=1", "--warmup=1", "--steps=4"]
    sizes += ["--native", f"--chart={tmp_path / 'chart.svg'}"]
    command, environment = [sys.executable, FOLDER / "step.py", *sizes], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    rows = [line.strip("| ").split(" | ") for line in run.stdout.splitlines() if line.startswith("| ")][1:]
    assert [row[0].split()[0] for row in rows] == [*["Shardwise,"] * 4, "FSDP2", "Forward"]
    assert "gloo" in rows[1][0]
    drawn = [text.text for text in ElementTree.parse(tmp_path / "chart.svg").iterfind("{*}text")]
    assert "FSDP2" in drawn and all(row[5] in drawn for row in rows)
    *trained, untrained = (float(row[-1]) for row in rows)
    assert max(trained) < untrained - 0.01  # Or a system that never updated would pass as agreeing.


@pytest.mark.parametrize(
    ("seconds", "peak", "loss", "flags", "code", "says"),
    [
        (1.0, 50, 5.0, ["--check"], 0, "met: Shardwise, default transport: 3.00x the speed"),
        (1.1, 50, 5.0, [], 0, "MISSED: Shardwise, default transport: 2.73x the speed"),
        (1.1, 50, 5.0, ["--check"], 1, "met: Shardwise, torch transport: 2.73x the speed"),
        (1.0, 70, 5.0, ["--check"], 1, "MISSED: Shardwise, torch transport: 0.70x the memory"),
        (1.0, 70, 5.0, ["--check", "--tokens=512"], 1, "MISSED: Shardwise, default transport: 1.25x the floor's time"),
        (1.0, 70, 5.0, ["--check", "--stage=2"], 0, "met: Shardwise, default transport: 1.05x DDP's speed"),
        (1.1, 70, 5.0, ["--check", "--stage=1"], 1, "met: Shardwise, default transport: 0.70x DeepSpeed's memory"),
        (1.0, 50, 5.0, ["--check", "--native"], 1, "MISSED: Shardwise, torch transport, plain loop: 1.10x the engine"),
        (1.05, 50, 5.0, ["--native"], 0, "met: Shardwise, default transport, plain loop: 1.05x the engine"),
        (1.7, 50, 5.0, [], 0, "MISSED: Shardwise, torch transport: 2.12x the floor's time"),
        (3.3, 50, 5.0, ["--check", "--hidden=32"], 1, "MISSED: Shardwise, default transport: 1.10x FSDP2's time"),
        (1.0, 90, 5.0, ["--check", "--link=1gbit", "--budget=4GB"], 0, "met: Shardwise, torch transport: 3.00x the"),
        (0.8, 70, 5.01, ["--check", "--link=1gbit", "--quantised"], 1, "0.70x the memory (at most 0.65x)"),
        (1.0, 60, 5.01, [], 1, "DISAGREE"),
        (1.0, 60, 5.01, ["--bf16"], 0, "Losses agree"),
        (1.0, 60, math.nan, [], 1, "DISAGREE"),
    ],
)
def test_verdicts_are_against_the_best_peer_in_each_column(step, capsys, seconds, peak, loss, flags, code, says):
    options = step.parse(flags)
    options.peers = True
    figures = {"shardwise": (seconds, peak, loss), "deepspeed": (4, 100, 5), "fsdp2": (3, 200, 5), "bare": (0.8, 9, 9)}
    figures |= {"ddp": (1.05, 300, 5), "shard": (1.1, 50, 5)}
    results = []
    for system in step.choose_systems(options):
        its_seconds, its_peak, its_loss = figures[system.library]
        results.append(step.Result(system, "", its_seconds, [its_seconds], its_peak, [its_loss]))
    assert step.conclude(results, options) == code
    assert says in capsys.readouterr().out


@pytest.mark.parametrize("flags", [["--steps=0"], ["--hidden=20"], ["--check", "--stage=0"]])
def test_bad_options_are_refused(step, flags):
    with pytest.raises(SystemExit, match="2"):
        step.parse(flags)
