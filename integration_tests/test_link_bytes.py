"""What crosses the link between two hosts of two ranks. The hosts are namespaces. This file is also the script."""

import contextlib
import multiprocessing
import os
import subprocess
import sys

import psutil
import pytest
import torch
from test_two_hosts import ADDRESSES, started, two_hosts

import shardwise
from shardwise.settings import Quantise
from shardwise_comm import connect

STEPS = 3
# Each host has processes of its own, with the same numbers as the other's, and the same name.
OWN_PROCESSES = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]


def new_model():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Tanh(), torch.nn.Linear(512, 512))
    return model, torch.optim.SGD(model.parameters(), lr=0.5)


def take_step(model, optimizer, step, rows):
    batch = torch.randn(4, 2, 512, generator=torch.Generator().manual_seed(step))[rows]
    (model(batch) - batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def sent_during(action):
    """By this host, as the kernel counts it."""
    transport = connect().transport
    before = psutil.net_io_counters(pernic=True)["wire"].bytes_sent
    transport.vote([0])
    action()
    transport.vote([0])
    return psutil.net_io_counters(pernic=True)["wire"].bytes_sent - before


def rank_main(variables):
    os.environ.update(variables)
    model, optimizer = shardwise.shard(*new_model(), stage=3)
    transport = connect().transport
    for step in range(STEPS):
        sent = {"step": sent_during(lambda step=step: take_step(model, optimizer, step, transport.rank))}
    whole, shard, sumsq = torch.ones(1 << 20), torch.ones(1 << 18), torch.zeros(1, dtype=torch.float64)
    for name, action in {
        "all_gather": lambda: transport.all_gather(whole, shard).wait(),
        "reduce_scatter": lambda: transport.reduce_scatter(shard, whole, accumulate=False, sumsq=sumsq).wait(),
        "bfloat16": lambda: transport.reduce_scatter(shard, whole.bfloat16(), accumulate=False, sumsq=sumsq).wait(),
        "all_reduce_mean": lambda: transport.all_reduce_mean(whole).wait(),
        "broadcast": lambda: transport.broadcast(whole, 1),
    }.items():
        sent[name] = sent_during(action) / whole.nbytes
    with shardwise.zero.GatheredParameters(list(model.parameters())):
        weights = [weight.detach().clone() for weight in model.parameters()]
    model, optimizer = shardwise.shard(*new_model(), stage=3, quantise=Quantise(gradients=True), min_shard_size=0)
    for _ in range(2):  # Backward keeps forward's weights, and so sends only gradients.
        loss = model(torch.ones(512)).sum()
        sent["quantised"] = sent_during(loss.backward) / sum(param.numel() * 4 for param in model.parameters())
    torch.save((transport.name, sent, weights), f"{variables['SHARDWISE_TRANSPORT']}{transport.rank}.pt")


def host_main(host):
    new_model()  # The first optimizer imports much, and the ranks need not each do that.
    for port, transport in enumerate(("auto", "torch"), 29500):
        job = {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": port, "WORLD_SIZE": 4, "SHARDWISE_TRANSPORT": transport}
        ranks = []
        for place in range(2):
            variables = job | {"RANK": 2 * host + place, "LOCAL_RANK": place, "LOCAL_WORLD_SIZE": 2}
            texts = {name: str(value) for name, value in variables.items()}
            ranks.append(multiprocessing.get_context("fork").Process(target=rank_main, args=(texts,)))
            ranks[-1].start()
        for rank in ranks:
            rank.join()
            assert rank.exitcode == 0


@pytest.mark.slow
def test_each_range_crosses_the_link_once(tmp_path):
    with two_hosts() as hosts, contextlib.ExitStack() as stack:
        if (probe := subprocess.run([*hosts[0], *OWN_PROCESSES, "true"], capture_output=True, check=False)).returncode:
            pytest.skip(f"cannot make a process namespace: {probe.stderr.decode().strip()}")
        commands = [[*host, *OWN_PROCESSES, sys.executable, __file__, str(index)] for index, host in enumerate(hosts)]
        nodes = [stack.enter_context(started(command, cwd=tmp_path)) for command in commands]
        assert [node.wait(120) for node in nodes] == [0, 0]
    model, optimizer = new_model()
    for step in range(STEPS):
        take_step(model, optimizer, step, slice(None))
    for rank in range(4):
        torch.testing.assert_close(torch.load(tmp_path / f"auto{rank}.pt")[2], list(model.parameters()))
    name, sent, _ = torch.load(tmp_path / "auto0.pt")
    plain_name, plain, _ = torch.load(tmp_path / "torch0.pt")
    print(f"{name}: {sent}\n{plain_name}: {plain}")
    assert name.startswith("shared memory within 2 hosts")
    assert plain_name == "gloo"
    assert sent.pop("step") < 0.55 * plain["step"]
    assert plain["quantised"] == pytest.approx(sent["quantised"], rel=0.05)
    assert sent.pop("quantised") == pytest.approx(0.5 * 4.5 / 32, rel=0.1)
    least = {"all_gather": 0.5, "reduce_scatter": 0.5, "bfloat16": 0.25, "all_reduce_mean": 1, "broadcast": 1}
    assert sent == pytest.approx(least, rel=0.05)


if __name__ == "__main__":
    host_main(int(sys.argv[1]))
