"""The public API is the recorded one, and planted changes show that the comparison can fail."""

import dataclasses
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import api_snapshot
import pytest
from api_changes import compare
from api_commands import describe_commands
from api_config import describe_config
from api_python import describe_packages

import shardwise
import shardwise_comm
import shardwise_kernels
import shardwise_precision
from shardwise._cli import _demo
from shardwise._deepspeed.config import models
from shardwise._deepspeed.config.keys import RULES
from shardwise._deepspeed.config.rules import Support

needs_lightning = pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs lightning")


def run_tool(folder, *flags, before=""):
    """In a process of its own, since the tool installs the `deepspeed` shim."""
    code = f"{before}\nimport sys, api_snapshot\nsys.exit(api_snapshot.main())"
    return subprocess.run([sys.executable, "-c", code, *flags], cwd=folder, capture_output=True, text=True, check=False)


@needs_lightning
def test_the_public_api_is_the_recorded_one():
    result = run_tool(Path(__file__).parent)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@needs_lightning
def test_the_command_refuses_to_record_a_lost_deepspeed_path(tmp_path):
    folder = shutil.copytree(Path(__file__).parent, tmp_path / "api")
    planted = "import shardwise; shardwise.__all__.remove('get_accelerator'); shardwise.__all__.append('__doc__')"
    result = run_tool(folder, "--record", before=planted)
    assert result.returncode == 1 and "deepspeed.get_accelerator is gone" in result.stderr
    assert (folder / "snapshot.txt").read_text() == api_snapshot.SNAPSHOT.read_text()


def test_the_snapshot_is_sorted_with_one_line_for_a_name(tmp_path):
    api_snapshot.write(tmp_path / "again.txt", api_snapshot.read(api_snapshot.SNAPSHOT))
    assert (tmp_path / "again.txt").read_text() == api_snapshot.SNAPSHOT.read_text()


def describe():
    packages = describe_packages(["shardwise_comm", "shardwise_kernels", "shardwise_precision"])
    return packages | describe_commands() | describe_config()


def export(patch, name, value):
    patch.setattr(shardwise_kernels, name, value, raising=False)
    patch.setattr(shardwise_kernels, "__all__", [*shardwise_kernels.__all__, name])


def change_demo(patch, change):
    add_arguments = _demo.add_arguments
    patch.setattr(_demo, "add_arguments", lambda parser: (add_arguments(parser), change(parser)))


def refuse_key(patch, path):
    patch.setattr("api_config.RULES", {**RULES, path: dataclasses.replace(RULES[path], support=Support.REFUSED)})


def change_default(patch):
    class Config(models.Config):
        gradient_clipping: float = 0.0

    patch.setattr("api_config.Config", Config)


BREAKS = {
    "shardwise_comm.connect is gone": lambda patch: patch.setattr(shardwise_comm, "__all__", ["Group"]),
    "shardwise_precision.FusedAdam.step is gone": lambda patch: [
        patch.delattr(kind, "step")  # Torch gives a class its own once an instance has been made.
        for kind in (shardwise_precision.FusedAdam, shardwise_precision.FusedOptimizer)
        if "step" in vars(kind)
    ],
    "the default of `scale` changed": lambda patch: patch.setitem(shardwise_kernels.reduce.__kwdefaults__, "scale", 2),
    "shardwise_kernels.Status.cpu is gone": lambda patch: export(patch, "Status", shardwise_kernels.AdamRow),
    "shardwise_comm.Phase.FORWARD is gone": lambda patch: patch.setattr(shardwise_comm, "Phase", Support),
    "shardwise_comm.RankError:RuntimeError is gone": lambda patch: patch.setattr(
        shardwise_comm, "RankError", shardwise.ConfigError
    ),
    "$ shardwise demo --stage is gone": lambda patch: patch.setattr(_demo, "add_arguments", lambda parser: None),
    "$ shardwise demo --stage changed": lambda patch: change_demo(patch, lambda parser: parser.set_defaults(stage=1)),
    "$ shardwise demo --key is new and required": lambda patch: change_demo(
        patch, lambda parser: parser.add_argument("--key", required=True)
    ),
    "config dump_state changed": lambda patch: refuse_key(patch, "dump_state"),
    "config gradient_clipping changed": change_default,
    "config bfloat16 is gone": lambda patch: patch.setattr("api_config.RENAMED", {}),
}


@pytest.fixture(scope="module")
def unchanged():
    return describe()


@pytest.fixture
def snapshot(tmp_path, unchanged):
    api_snapshot.write(tmp_path / "snapshot.txt", unchanged)
    return tmp_path / "snapshot.txt"


@pytest.mark.parametrize("words", BREAKS)
def test_a_planted_break_is_named_and_cannot_be_recorded(monkeypatch, snapshot, unchanged, words):
    BREAKS[words](monkeypatch)
    export(monkeypatch, "extra", 1)
    facts = describe()
    for record in (False, True):
        problem = api_snapshot.check(facts, snapshot, record=record)
        assert problem.startswith("These break") and words in problem
    assert api_snapshot.read(snapshot) == unchanged


def test_an_addition_fails_until_it_is_recorded(monkeypatch, snapshot):
    assert api_snapshot.check(describe(), snapshot) is None
    export(monkeypatch, "extra", 1)
    facts = describe()
    assert "shardwise_kernels.extra is new" in api_snapshot.check(facts, snapshot)
    assert api_snapshot.check(facts, snapshot, record=True) is None
    assert api_snapshot.check(facts, snapshot) is None


@pytest.mark.parametrize(
    ("old", "new", "is_break"),
    [
        ("def(a, b=1)", "def(a, b=1, c=2, *, d=3)", False),
        ("def(a, b)", "def(a, b=1)", False),
        ("def(a, *, b=1)", "def(a, b=1)", False),
        ("def(a, /)", "def(b)", False),
        ("def(*args)", "def(*rest, **options)", False),
        ("def(a, b=1)", "def(a)", True),
        ("def(a, b=1)", "def(a, c=1)", True),
        ("def(a, b=1)", "def(a, b=2)", True),
        ("def(a, b=1)", "def(a, b)", True),
        ("def(a, b=1)", "def(a, c=2, b=1)", True),
        ("def(a, b=1)", "def(a, *, b=1)", True),
        ("def(a)", "def(a, /)", True),
        ("def(a)", "def(a, *, b)", True),
        ("def(a, *rest)", "def(a, b=1, *rest)", True),
        ("def(a, **options)", "def(a)", True),
        ("staticmethod(a)", "def(a)", True),
        ("def()", "property", True),
        ("property", "attribute", False),
        ("attribute", "property", True),
        ("member 1", "member 2", True),
        ("refused", "accepted", False),
        ("accepted", "honoured, default 0", False),
        ("honoured, default 0", "accepted", True),
        ("takes a value, required", "takes a value, default 1", False),
        ("takes a value", "takes a value, required", True),
        ("takes a value", "takes a choice", True),
    ],
)
def test_what_counts_as_a_break(old, new, is_break):
    breaks, additions = compare({"name": old}, {"name": new})
    assert (len(breaks), len(additions)) == ((1, 0) if is_break else (0, 1))


@pytest.mark.parametrize(
    ("old", "twin", "is_break"),
    [
        ("def(a)", "def(a)", False),
        ("def(a)", "def(a, b=1)", False),
        ("def(a)", "def(b)", True),
        ("constant 1", "constant 2", True),
        ("def(a)", None, True),
        ("is another", "is another", True),
    ],
)
def test_a_name_that_becomes_a_twin_must_still_mean_the_same(old, twin, is_break):
    new = {"name": "is twin"} | ({"twin": twin} if twin else {})
    assert bool(compare({"name": old}, new).breaks) == is_break
