"""Each rule of structure fails on a violation, planted in a project of empty modules that has this one's settings."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from importlinter.api import read_configuration

ROOT = Path(__file__).resolve().parent.parent
TYPING_ONLY = "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    "
# For each contract, the files that break it and no other.
VIOLATIONS = {
    "Packages import downwards only": [{"shardwise_kernels/a.py": "import shardwise_comm"}],
    "checkpoint imports no sibling": [{"shardwise_checkpoint/a.py": "import shardwise_comm"}],
    "compile-passes and offload need no native code": [{"shardwise_compile_passes/a.py": "import shardwise_comm"}],
    "zero-partition does not import offload": [{"shardwise_zero_partition/__init__.py": "import shardwise_offload"}],
    "The engine's layers": [
        {"shardwise/_core/a.py": "import shardwise._planner"},
        {"shardwise/_native/__init__.py": "import shardwise._deepspeed"},
        {"shardwise/in_no_layer.py": ""},
    ],
    "zero-partition's layers": [
        {"shardwise_zero_partition/_torch_private/a.py": "import shardwise_zero_partition._layout"},
    ],
    "No cycle between modules or subpackages": [
        {
            "shardwise/_core/offload/__init__.py": "",
            "shardwise/_core/offload/a.py": "from . import b",
            "shardwise/_core/offload/b.py": TYPING_ONLY + "from . import a",
        },
    ],
    "No cycle through an __init__": [
        {"shardwise_comm/__init__.py": "from .a import A", "shardwise_comm/a.py": "import shardwise_comm"},
    ],
    "No private name of another package": [
        {"shardwise/_core/a.py": "from shardwise_comm._module import Name"},
        {"shardwise/_core/a.py": TYPING_ONLY + "from shardwise_comm import _Name"},
        {"shardwise/_core/_torch_private.py": "import shardwise_comm as comm\ncomm.Group._name"},
    ],
    "No private name of torch outside a _torch_private.py": [
        {"shardwise_comm/a.py": "import torch._dynamo"},
        {"shardwise/_core/a.py": "from torch.utils._pytree import tree_map"},
        {"shardwise_offload/a.py": TYPING_ONLY + "from torch.utils import _pytree"},
    ],
    "Only the adapter has DeepSpeed's parameter behaviour": [
        {"shardwise/_core/a.py": "from shardwise_zero_partition import Sharding"},
        {"shardwise/_native/a.py": "from shardwise_zero_partition import Sharding as Other"},
        {"shardwise/_planner/a.py": "import shardwise_zero_partition as zero\nzero.Sharding.parameter_classes"},
    ],
}


@pytest.fixture
def project(tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "testing").mkdir()
    shutil.copy(ROOT / "testing" / "import_contracts.py", tmp_path / "testing")
    return tmp_path


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")


def contracts(project, files):
    """Whether each contract is KEPT or BROKEN, when `files` are added to empty packages and layers."""
    settings = read_configuration(str(ROOT / "pyproject.toml"))
    packages = list(settings["session_options"]["root_packages"])
    for contract in settings["contracts_options"]:
        for container in contract.get("containers", ()):
            packages += [f"{container}/{layer}" for layer in re.findall(r"\w+", " ".join(contract["layers"]))]
    write(project / "src", {f"{package}/__init__.py": "" for package in packages})
    write(project / "src", files)
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    environment = os.environ | {"PYTHONPATH": str(project / "src"), "COLUMNS": "200"}
    run = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True, check=False)
    return dict(re.findall(r"^(.+) (KEPT|BROKEN)$", run.stdout, re.MULTILINE))


def test_every_contract_is_kept_without_a_violation(project):
    allowed = {
        "shardwise/_core/_torch_private.py": "import torch._dynamo",
        "shardwise/_deepspeed/a.py": "from shardwise_zero_partition import Sharding",
    }
    assert contracts(project, allowed) == dict.fromkeys(VIOLATIONS, "KEPT")


@pytest.mark.parametrize(("name", "files"), [(name, files) for name, cases in VIOLATIONS.items() for files in cases])
def test_a_violation_breaks_its_contract(project, name, files):
    assert contracts(project, files) == dict.fromkeys(VIOLATIONS, "KEPT") | {name: "BROKEN"}


def test_private_members_are_for_tests_and_torch_private(project):
    names = ("src/shardwise_offload/_a.py", "src/shardwise_offload/_torch_private.py", "tests/test_a.py")
    write(project / "packages" / "offload", dict.fromkeys(names, "def f(other):\n    return other._name"))
    command = [sys.executable, "-m", "ruff", "check", "--no-cache", "--output-format=json", "packages"]
    run = subprocess.run(command, cwd=project, capture_output=True, text=True, check=False)
    assert [(Path(found["filename"]).name, found["code"]) for found in json.loads(run.stdout)] == [("_a.py", "SLF001")]
