"""Transformers, PEFT, TRL, Accelerate and Lightning under `shardwise run`, against one plain process."""

import library_runs
import pytest

CASES = [
    *("train-0", "train-1", "train-2", "train-3", "train-2-offload", "train-3-offload", "configured-3", "bf16-3"),
    *("recompute-3", "resize-3", "best-3", "generate-3", "real-3"),
    *("lora-3", "frozen-3", "real_lora-3"),
    *("sft-3", "dpo-3", "grpo-3"),
    *("loop-1", "loop-3", "several-3"),
    *("fit-1", "fit-3", "manual-2", "mixed-3", "refit-3-file"),
]


@pytest.fixture(scope="module")
def launches(request, tmp_path_factory):
    return library_runs.prepare(request, tmp_path_factory.mktemp("libraries"))


@pytest.mark.parametrize(("launch", "case"), [("run", case) for case in CASES])
def test_like_one_plain_process(launches, launch, case):
    library_runs.compare(launches, launch, case)
