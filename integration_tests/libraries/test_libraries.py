"""Transformers, PEFT, TRL, Accelerate and Lightning under `shardwise run`, against one plain process."""

import library_runs
import pytest

import simulated_cuda

# Each library at stage 3. check_libraries.py has the other stages and options.
CASES = ["train-3", "new_head-3", "lora-3", "sft-3", "loop-3", "fit-3"]
ON_SIMULATED_GPUS = ["train-1", "train-3", "train-3-offload", "lora-3"]
if simulated_cuda.is_replaced():  # A real GPU has time for more.
    ON_SIMULATED_GPUS += ["recompute-3", "generate-3", "sft-3", "dpo-3", "loop-3"]


@pytest.fixture(scope="module")
def launches(request, tmp_path_factory):
    return library_runs.prepare(request, tmp_path_factory.mktemp("libraries"))


@pytest.mark.parametrize(
    ("launch", "case"), [("run", case) for case in CASES] + [("gpus", case) for case in ON_SIMULATED_GPUS]
)
def test_like_one_plain_process(launches, launch, case):
    library_runs.compare(launches, launch, case)
