"""csrc/build.py, run as a user runs it."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import shardwise_kernels as kernels
from shardwise_kernels import _library

CSRC = Path(__file__).resolve().parents[3] / "csrc"

pytestmark = pytest.mark.skipif(not CSRC.is_dir(), reason="needs the repository's csrc/")


def build(output, *flags, csrc=CSRC, **environment):
    command = [sys.executable, csrc / "build.py", "--output", output, *flags]
    environment = os.environ | {"SHARDWISE_BUILD_CUDA": ""} | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def missing(output):
    return json.loads((output / "missing.json").read_text())


@pytest.mark.parametrize("environment", [{"CXX": "no-such-compiler"}, {"CXX": "false"}, {"CXX": "", "PATH": ""}])
def test_with_no_compiler_the_build_succeeds_and_says_so(tmp_path, environment):
    (tmp_path / "libshardwise_cpu.so").write_text("left by an earlier build")
    result = build(tmp_path, **environment)
    assert result.returncode == 0
    assert "no C++ compiler" in result.stderr and "reinstall" in result.stderr
    assert "no C++ compiler" in missing(tmp_path)["cpu"]
    assert not list(tmp_path.glob("*.so"))


def test_a_misspelt_cuda_choice_is_refused(tmp_path):
    result = build(tmp_path, SHARDWISE_BUILD_CUDA="yes")
    assert result.returncode == 1 and "0 or 1" in result.stderr


@pytest.mark.skipif(not kernels.status().cpu_native, reason="needs a compiler")
def test_a_failing_nvcc_costs_only_the_cuda_library_unless_it_is_required(tmp_path):
    root = tmp_path / "a folder: with $igns"
    csrc, output = shutil.copytree(CSRC, root / "csrc"), root / "out put"
    nvcc = root / "nvcc"
    nvcc.write_text("#!/bin/sh\necho unsupported host compiler; exit 1\n")
    nvcc.chmod(0o755)

    def run(*flags, **environment):
        return build(output, "--build-dir", root / "objects", *flags, csrc=csrc, NVCC=str(nvcc), **environment)

    optional = run()
    assert optional.returncode == 0 and "unsupported host compiler" in optional.stderr
    assert [path.name for path in output.glob("*.so")] == ["libshardwise_cpu.so"]
    assert ctypes.CDLL(str(output / "libshardwise_cpu.so")).sw_abi() == _library.ABI
    assert "nvcc failed" in missing(output)["cuda"]

    for required in (run("--cuda"), run(SHARDWISE_BUILD_CUDA="1")):
        assert required.returncode == 1 and "required" in required.stderr
    for unwanted in (run("--no-cuda"), run(SHARDWISE_BUILD_CUDA="0")):
        assert unwanted.returncode == 0 and "switched off" in unwanted.stderr
