"""The choice of an interface, and the limit of open files."""

import os
import resource

import psutil
import pytest

from multirank import run_ranks
from shardwise_comm import connect
from shardwise_comm._mesh import network

HOST = {"lo": ["127.0.0.1"], "docker0": ["172.17.0.1"], "eth0": ["192.0.2.1"], "ib0": ["198.51.100.1"]}


@pytest.fixture
def host(monkeypatch):
    """A host whose own name means loopback. `test_two_hosts.py` has real routes."""
    routes = {"far": "eth0", "fast": "ib0", "bridged": "docker0"}
    up = psutil.net_if_stats().popitem()[1]._replace(isup=True)
    monkeypatch.setattr(os, "environ", {"LOCAL_WORLD_SIZE": "2"})
    monkeypatch.setattr(psutil, "net_if_stats", lambda: dict.fromkeys(HOST, up))
    monkeypatch.setattr(network, "_interfaces", lambda: HOST)
    monkeypatch.setattr(network, "_default_route", lambda: None)
    monkeypatch.setattr(network, "_interface_towards", lambda name, _: name and routes.get(name, "lo"))


@pytest.mark.usefixtures("host")
@pytest.mark.parametrize(
    ("master", "world", "variables", "expected"),
    [
        ("far", 4, {}, "eth0"),
        ("fast", 4, {}, "ib0"),
        ("bridged", 4, {}, "docker0"),
        ("me", 2, {"NCCL_SOCKET_IFNAME": "^lo"}, "lo"),
        ("me", 4, {}, "eth0"),
        (None, 4, {}, "eth0"),
        ("far", 4, {"GLOO_SOCKET_IFNAME": "ib0", "NCCL_SOCKET_IFNAME": "eth"}, "ib0"),
        ("far", 4, {"NCCL_SOCKET_IFNAME": "ib"}, "ib0"),
        ("far", 4, {"NCCL_SOCKET_IFNAME": "=ib"}, "eth0"),
        ("far", 4, {"NCCL_SOCKET_IFNAME": "^=eth0,lo"}, "ib0"),
        ("fast", 4, {"NCCL_SOCKET_IFNAME": "^lo,docker"}, "ib0"),
    ],
)
def test_the_interface(master, world, variables, expected):
    os.environ.update(variables)
    assert network.choose_interface(master, world) == HOST[expected][0]
    assert os.environ["GLOO_SOCKET_IFNAME"] == expected


@pytest.mark.usefixtures("host")
@pytest.mark.parametrize("value", ["^lo", "=eth0", "eth", "eth0,ib1"])
def test_nccls_syntax_is_refused_with_the_names_that_would_do(value):
    os.environ["GLOO_SOCKET_IFNAME"] = value
    with pytest.raises(ValueError, match=r"only whole names.* This host has lo, docker0, eth0, ib0\. Name one"):
        network.choose_interface("far", 4)


def with_few_files():
    def leave_room(soft, hard):
        opened = psutil.Process().num_fds()
        resource.setrlimit(resource.RLIMIT_NOFILE, (opened + soft, opened + hard))

    leave_room(4, 500)
    assert connect().transport.vote([connect().rank]) == [2]
    leave_room(10, 10)
    with pytest.raises(RuntimeError, match=r"needs \d+ open files .* `ulimit -Hn`"):
        connect().parts([[0, 1], [0, 2]] if connect().rank == 0 else [[0, connect().rank]])


def test_the_soft_limit_of_open_files_is_raised_and_the_hard_one_named():
    run_ranks(with_few_files, world=3, mode="torch", seconds=60)
