"""Every way of installing, each into a new environment outside the checkout. It needs a package index."""

from __future__ import annotations

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

CHECKOUT = Path(__file__).resolve().parent.parent
SIBLINGS = ("checkpoint", "comm", "compile-passes", "kernels", "offload", "parallel", "precision", "zero-partition")
EVERYTHING = {"shardwise", *(f"shardwise-{name}" for name in SIBLINGS)}
CXX = os.environ.get("CXX", "")
NATIVE = "import shardwise_kernels as k; assert k.status().cpu_native, k.status().cpu"
# The test session compiles the CUDA; doing so for every install would take most of the time here.
VARIABLES = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"SHARDWISE_BUILD_CUDA": "0"}


def run(*command: object, cwd: Path, **variables: str) -> str:
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=VARIABLES | variables, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, f"{command} failed:\n{result.stdout}\n{result.stderr}"
    return result.stdout


class Environment:
    """A virtual environment that starts with this process's torch and nothing else."""

    def __init__(self, folder: Path, wheelhouse: Path, torch: Path) -> None:
        self.folder, self.bin = folder, folder / "bin"
        venv.create(folder, symlinks=True)
        # Optimising is most of a build's time, and one test of it is enough.
        compiler = folder / "unoptimised-c++"
        compiler.write_text(f'#!/bin/sh\nexec {CXX or "c++"} "$@" -O0\n')
        compiler.chmod(0o755)
        self.variables = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": wheelhouse.as_uri(), "CXX": str(compiler)}
        self.site_packages = next(folder.glob("lib/*/site-packages"))
        (self.site_packages / "torch.pth").write_text(f"{torch}\n")

    def pip(self, *arguments: object, **variables: str) -> str:
        pip = (sys.executable, "-m", "pip", "--python", self.bin / "python")
        return run(*pip, *arguments, cwd=self.folder, **self.variables | variables)

    def install(self, *arguments: object, **variables: str) -> str:
        """Install, check that pip searched for no package of ours, and return its log."""
        log = self.folder / "pip.log"
        self.pip("install", "--no-compile", "--log", log, *arguments, **variables)
        assert not re.findall(r"to search for versions of shardwise.*", log.read_text())
        return log.read_text()

    def installed(self) -> set[str]:
        listed = json.loads(self.pip("list", "--format=json", "--path", self.site_packages))
        return {package["name"].replace("_", "-") for package in listed}

    def run(self, program: str, *arguments: object) -> str:
        # With nothing but the environment on PATH, whatever tried to compile at run time would find no compiler.
        return run(self.bin / program, *arguments, cwd=self.folder, PATH=str(self.bin))

    def run_readme_example(self, package: str) -> None:
        readme = (CHECKOUT / "packages" / package / "README.md").read_text(encoding="utf-8")
        example = self.folder / "example.py"
        example.write_text(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], encoding="utf-8")
        self.run("python", example)


@pytest.fixture(scope="module")
def wheelhouse(tmp_path_factory) -> Path:
    """What the builds and the engine need from other projects. No install here can reach anything else."""
    folder = tmp_path_factory.mktemp("wheelhouse")
    others = ("hatchling", "editables", "ninja", "hjson", "numpy", "psutil", "pydantic", "tqdm", "xxhash")
    run(sys.executable, "-m", "pip", "download", *others, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def torch(tmp_path_factory) -> Path:
    """Links to torch and what it requires, without whatever else is installed beside them."""
    folder, needs = tmp_path_factory.mktemp("torch"), [Requirement("torch")]
    for need in needs:
        distribution = importlib.metadata.distribution(need.name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (folder / top).is_symlink():
                (folder / top).symlink_to(distribution.locate_file(top))
        for other in map(Requirement, distribution.requires or ()):
            applies = not other.marker or any(other.marker.evaluate({"extra": extra}) for extra in ("", *need.extras))
            if applies and other not in needs:
                needs.append(other)
    return folder


@pytest.fixture
def environment(tmp_path, wheelhouse, torch) -> Environment:
    return Environment(tmp_path / "environment", wheelhouse, torch)


@pytest.fixture
def clone(tmp_path) -> Path:
    """The working tree without what git ignores, at a path with a space in it."""
    folder = tmp_path / "a clone"
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).split("\0")
    for name in names:
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    return folder


def test_the_root_gives_everything(environment, clone):
    log = environment.install(clone, CXX=CXX)
    assert "to search for versions of pydantic" in log, "pip words its log differently, so searches would go unseen"
    shutil.rmtree(clone)
    assert environment.installed() >= EVERYTHING
    environment.pip("check")
    environment.run("python", "-c", NATIVE)
    environment.run_readme_example("engine")
    assert re.search(r"kernels +CPU: native", environment.run("shardwise", "demo", "--steps", "3"))


@pytest.mark.parametrize(
    ("package", "needs"),
    [
        ("kernels", []),
        ("comm", ["kernels"]),
        ("precision", ["kernels"]),
        ("zero-partition", ["comm", "kernels", "precision"]),
    ],
)
def test_one_package_brings_only_what_it_needs(environment, clone, package, needs):
    environment.install(clone / "packages" / package)
    shutil.rmtree(clone)
    others = {"psutil"} if "comm" in (package, *needs) else set()
    assert environment.installed() == {f"shardwise-{name}" for name in (package, *needs)} | others
    environment.run("python", "-c", NATIVE)
    environment.run_readme_example(package)


@pytest.mark.parametrize(("package", "needs"), [("checkpoint", []), ("offload", []), ("compile-passes", ["offload"])])
def test_a_package_without_native_code(environment, clone, package, needs):
    environment.install(clone / "packages" / package)
    shutil.rmtree(clone)
    assert environment.installed() - {"numpy", "xxhash"} == {f"shardwise-{name}" for name in (package, *needs)}
    environment.run_readme_example(package)


def test_a_git_url(environment, clone, tmp_path, wheelhouse, torch):
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    repository = clone.rename(tmp_path / "repository")  # pip cannot read a git URL with a space.
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Everything"]):
        run(*git, *command, cwd=repository)
    commit = run("git", "rev-parse", "HEAD", cwd=repository).strip()
    cache = ("--cache-dir", tmp_path / "cache")
    environment.install(*cache, f"git+{repository.as_uri()}")
    assert environment.installed() >= EVERYTHING
    environment.run("python", "-c", f"import shardwise; {NATIVE}")

    # This time pip finds wheels in its cache and never asks the build backend where the siblings are.
    second = Environment(tmp_path / "second", wheelhouse, torch)
    log = second.install(
        *cache, f"shardwise-comm @ git+file://localhost{repository}@{commit}#subdirectory=packages/comm"
    )
    assert "Using cached shardwise_comm" in log
    assert second.installed() == {"shardwise-comm", "shardwise-kernels", "psutil"}


def test_wheels_built_from_sdists(environment, clone, tmp_path):
    dist = tmp_path / "dist"
    for package in (clone / "packages").iterdir():
        run(sys.executable, "-m", "build", "--outdir", dist, package, cwd=tmp_path, **environment.variables)
    shutil.rmtree(clone)
    with tarfile.open(next(dist.glob("shardwise_kernels-*.tar.gz"))) as sdist:
        assert any(name.endswith("/csrc/cuda/kernels.cu") for name in sdist.getnames())
    for wheel in dist.glob("*.whl"):
        assert "-py3-none-" in wheel.name
        assert wheel.name.endswith("-any.whl") != wheel.name.startswith("shardwise_kernels")
        with zipfile.ZipFile(wheel) as archive:
            assert any(name.endswith("/py.typed") for name in archive.namelist())
            metadata = next(name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
            assert not re.findall(r"^Requires-Dist: .*@.*", archive.read(metadata).decode(), re.MULTILINE)
    environment.install(*dist.glob("*.whl"), CXX=str(tmp_path / "no-compiler"))
    assert environment.installed() >= EVERYTHING
    environment.run("python", "-c", f"import shardwise; {NATIVE}")
    shim = "import deepspeed, importlib.metadata as m; assert m.version('deepspeed') == deepspeed.__version__"
    environment.run("shardwise", "exec", "--", "python", "-c", shim)
    assert "shardwise run" in environment.run("shardwise", "exec", "--", "deepspeed", "--help")


def test_no_compiler(environment, clone, tmp_path):
    (tmp_path / "empty").mkdir()
    log = environment.install(clone, PATH=str(tmp_path / "empty"), CXX="")
    assert "no C++ compiler" in log
    assert "no C++ compiler" in environment.run("shardwise", "report")
    assert "no C++ compiler" in environment.run("shardwise", "demo", "--steps", "3")


def test_an_editable_install_follows_its_siblings_too(environment, clone):
    environment.install("--editable", clone / "packages" / "zero-partition")
    environment.pip("check")
    with (clone / "packages" / "comm" / "src" / "shardwise_comm" / "__init__.py").open("a") as file:
        file.write("EDITED = True\n")
    environment.run("python", "-c", f"import shardwise_zero_partition; from shardwise_comm import EDITED; {NATIVE}")
