"""Runs the CUDA cases of the kernels' and the optimizers' own tests, which need a GPU, on the simulated one."""

import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import simulated_cuda

ROOT = Path(__file__).resolve().parents[1]
KERNELS = [f"packages/kernels/tests/test_kernels_{name}.py" for name in ("ops", "update", "forms", "quantised")]
OPTIMIZERS = ["packages/precision/tests"]
# The oracle's own cases would only repeat their run on the CPU.
CASES = "([cuda or current_stream) and not reference"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernels", "paths"), [("native", KERNELS + OPTIMIZERS), ("torch", OPTIMIZERS)], ids=["native", "fallback"]
)
def test_the_cuda_cases_pass_and_none_is_skipped(tmp_path, kernels, paths):
    report = tmp_path / "report.xml"
    command = [sys.executable, "-m", "pytest", *paths, "-k", CASES, "-q", "--tb=short"]
    command += ["--override-ini=addopts=", "-p", "no:cacheprovider", f"--junitxml={report}"]
    variables = {"SHARDWISE_KERNELS": kernels, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"}
    result = simulated_cuda.watch(command, variables, cwd=ROOT, capture_output=True, timeout=900)
    assert result.process.returncode == 0, result.process.stdout + result.process.stderr
    assert result.faults == []
    assert ElementTree.parse(report).find("testsuite").get("skipped") == "0", result.process.stdout
    assert any(counts["kernels"] for counts in result.counts) == (kernels == "native")
