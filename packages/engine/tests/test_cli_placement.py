"""Which ranks a set of launcher flags puts on this node."""

import pytest

from shardwise._cli import _machine, _run
from shardwise._cli._placement import NeedsRemoteLaunch, Placement, place, read_hostfile
from shardwise._cli._usage import Parser, UsageError

FOUR = ["0", "1", "2", "3"]
HOSTS = {"a": 4, "b": 2, "c": 4}


def placed(flags, gpus=(), hosts=None):
    parser = Parser(allow_abbrev=False)
    _run.add_arguments(parser)
    return place(parser.parse([*flags.split(), "train.py"]), hosts, list(gpus))


@pytest.mark.parametrize(
    ("flags", "gpus", "expected"),
    [
        ("", [], Placement(2)),
        ("--num_gpus 3", [], Placement(3)),
        ("--num_gpus -1 --num_nodes 1", [], Placement(2)),
        ("--include localhost:0,1,5", [], Placement(3)),
        ("--exclude localhost:0", [], Placement(1)),
        ("", FOUR, Placement(4, ("0", "1", "2", "3"))),
        ("--num_accelerators=2", FOUR, Placement(2, ("0", "1"))),
        ("--num_gpus 1", ["5", "7"], Placement(1, ("5",))),
        ("-i localhost:3,1,3", FOUR, Placement(2, ("3", "1"))),
        ("-i localhost", ["GPU-ab", "GPU-cd"], Placement(2, ("GPU-ab", "GPU-cd"))),
        ("-i localhost:7", ["5", "7"], Placement(1, ("7",))),
        ("-e localhost:0,2", FOUR, Placement(2, ("1", "3"))),
        ("--no_ssh --num_nodes 3 --node_rank 2 --master_addr a", [], Placement(2, (), 3, 2, "a")),
    ],
)
def test_flags(flags, gpus, expected):
    assert placed(flags, gpus) == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--no_ssh --node_rank 1", Placement(2, ("0", "1"), 3, 1, "a")),
        ("--no_ssh --node_rank 0 --num_nodes 2 --num_gpus 1 --master_addr m", Placement(1, ("0",), 2, 0, "m")),
        ("--no_ssh --node_rank 1 -i c:2,3@b", Placement(2, ("2", "3"), 2, 1, "b")),
        ("--no_ssh --node_rank 1 -e b:0,1@c:0", Placement(3, ("1", "2", "3"), 2, 1, "a")),
        ("-i a:1", Placement(1, ("1",))),
    ],
)
def test_flags_with_a_hostfile(flags, expected):
    assert placed(flags, FOUR, HOSTS) == expected


@pytest.mark.parametrize(
    ("flags", "hosts", "cause"),
    [
        ("--num_gpus 5", None, "can use 4"),
        ("-i localhost:4", None, "no slot 4"),
        ("-e localhost:4", None, "no slot 4"),
        ("-i worker:0", None, "names the host 'worker'"),
        ("-i localhost:0-2", None, "cannot read --include"),
        ("-i localhost:0 -e localhost:1", None, "contradict"),
        ("-i localhost:0 --num_gpus 1", None, "cannot be combined"),
        ("-e localhost", None, "nothing to run on"),
        ("-e localhost:0,1,2,3", None, "nothing to run on"),
        ("--node_rank 1", None, "from 0 to 0"),
        ("--no_ssh --num_nodes 2", None, "its own --node_rank"),
        ("--num_nodes 2 --node_rank 0", None, "--master_addr"),
        ("--num_nodes 4 --node_rank 0", HOSTS, "offers 3 hosts"),
    ],
)
def test_impossible_flags(flags, hosts, cause):
    with pytest.raises(UsageError, match=cause):
        placed(flags, FOUR, hosts)


@pytest.mark.parametrize(("flags", "hosts"), [("", HOSTS), ("--num_nodes 2", None), ("--force_multi", None)])
def test_other_nodes_are_never_dropped_in_silence(flags, hosts):
    with pytest.raises(NeedsRemoteLaunch):
        placed(flags, FOUR, hosts)


def test_hostfile(tmp_path):
    path = tmp_path / "hosts"
    path.write_text("# the cluster\na slots=4\n\nb   slots=2  # older\n")
    assert read_hostfile(path) == {"a": 4, "b": 2}
    for text, cause in [("a slots=1\nb\n", "line 2"), ("a slots=1\na slots=1\n", "line 2"), ("\n", "names no host")]:
        path.write_text(text)
        with pytest.raises(UsageError, match=cause):
            read_hostfile(path)


def test_threads_keep_to_a_containers_quota(tmp_path, monkeypatch):
    monkeypatch.setattr(_machine, "cores", lambda: list(range(100_000, 100_016)))
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert _machine.threads(tmp_path) == 16
    (tmp_path / "cpu.max").write_text("250000 100000\n")
    assert _machine.threads(tmp_path) == 3
