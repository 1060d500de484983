"""The scripts in scripts/ give the same results under real DeepSpeed and under Shardwise. It needs a package index.

A script imports `deepspeed`, and each of its `case_*` functions returns tensors and plain data. Tensors and floats
agree within torch's tolerance for their dtype (fp32's for floats), or within the script's `TOLERANCE[function]`.
"""

from __future__ import annotations

import ast
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import pytest
import torch
from real_deepspeed import LAUNCH, run_with_deepspeed
from run_scripts import SCRIPTS

RUNNER = Path(__file__).with_name("run_scripts.py")


def read_cases() -> dict[str, float | None]:
    """Each with its tolerance. The scripts are read, since only a rank can import them."""
    cases = {}
    for script in sorted(SCRIPTS.glob("*_names.py")):
        body = ast.parse(script.read_text()).body
        assigned = {ast.unparse(node.targets[0]): node.value for node in body if isinstance(node, ast.Assign)}
        tolerances = ast.literal_eval(assigned["TOLERANCE"]) if "TOLERANCE" in assigned else {}
        names = [node.name for node in body if isinstance(node, ast.FunctionDef) and node.name.startswith("case_")]
        cases |= {f"{script.stem}.{name}": tolerances.get(name) for name in names}
    return cases


CASES = read_cases()


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    """It holds the results of the cases that were selected."""
    cases = [item.callspec.params["case"] for item in request.session.items if item.module is request.module]
    folder = tmp_path_factory.mktemp("names")
    subprocess.run([sys.executable, *LAUNCH, RUNNER, "shardwise", folder, *cases], check=True, timeout=900)
    run_with_deepspeed(tmp_path_factory, RUNNER, "deepspeed", folder, *cases)
    return folder


def assert_agree(ours, theirs, tolerance, where):
    if isinstance(theirs, Mapping):
        assert ours.keys() == theirs.keys(), where
        for key in theirs:
            assert_agree(ours[key], theirs[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(theirs, list | tuple):
        assert (type(ours), len(ours)) == (type(theirs), len(theirs)), where
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_agree(*pair, tolerance, f"{where}[{index}]")
    elif isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, msg=lambda text: f"{where}: {text}")
    elif isinstance(theirs, float):
        assert ours == pytest.approx(theirs, rel=tolerance or 1e-5, abs=tolerance or 1e-6), where
    else:
        assert ours == theirs, where


@pytest.mark.parametrize("case", CASES)
def test_both_libraries_agree(folder, case):
    for rank in range(2):
        ours, theirs = (torch.load(folder / f"{name}{rank}.pt")[case] for name in ("shardwise", "deepspeed"))
        assert "error" not in ours, ours["error"]
        assert "error" not in theirs, f"Under DeepSpeed: {theirs['error']}"
        assert theirs["result"] is not None, "The case returns nothing to compare."
        assert_agree(ours["result"], theirs["result"], CASES[case], f"On rank {rank}, result")
