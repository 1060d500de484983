"""Every test is in exactly one of CI's two runs, and none is forgotten."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import conftest
import pytest

ROOT = Path(__file__).resolve().parent.parent
TESTS = "import pytest\ndef test_plain(): pass\n@pytest.mark.slow\ndef test_marked(): pass\n"


@pytest.fixture
def project(tmp_path):
    """This project's settings, around tests of its own."""
    for name in ("conftest.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "integration_tests").mkdir()
    return tmp_path


def collect(project, *flags):
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *flags]
    return subprocess.run(command, cwd=project, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], {"test_new.py::test_plain", "test_tiers.py::test_plain"}),
        (["-m", "quick"], {"test_tiers.py::test_plain"}),
        (
            ["-m", "slow"],
            {
                "check_new.py::test_plain",
                *(f"{name}.py::test_marked" for name in ("check_new", "test_new", "test_tiers")),
            },
        ),
    ],
    ids=["default", "quick", "slow"],
)
def test_new_files_find_their_tiers(project, flags, expected):
    for name in ("check_new", "test_new", "test_tiers"):
        (project / "integration_tests" / f"{name}.py").write_text(TESTS)
    assert set(re.findall(r"\w+\.py::\w+", collect(project, *flags).stdout)) == expected


def test_a_check_that_pytest_would_not_run_is_an_error(project):
    (project / "integration_tests" / "check_script.py").write_text("def main(): pass\n")
    run = collect(project)
    assert run.returncode == pytest.ExitCode.INTERRUPTED and "check_script.py has no tests" in run.stdout


@pytest.fixture(scope="module")
def files():
    listing = subprocess.run(["git", "ls-files"], cwd=ROOT, capture_output=True, text=True, check=False)
    if listing.returncode:
        pytest.skip(f"needs a git checkout: {listing.stderr}")
    return [Path(name) for name in listing.stdout.splitlines() if re.search(r"(^|/)(test|check)_\w+\.py$", name)]


def test_pytest_searches_the_folder_of_every_test_file(files, pytestconfig):
    assert [file for file in files if file.parts[0] not in pytestconfig.getini("testpaths")] == []


def test_the_tiers_name_only_files_that_exist(files):
    lines = (*conftest.SLOW, *conftest.COVERED, *conftest.QUICK, *conftest.LONGEST)
    named = {name for line in lines for name in re.findall(r"\w+\.py", line)}
    assert named - {file.name for file in files} == set()
