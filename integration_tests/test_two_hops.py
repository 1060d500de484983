"""Quantised gradients of four ranks on two hosts, which are pretended, against the documented rule in plain PyTorch."""

from collections import Counter

import pytest
import torch
from test_wire_formats import FEEDBACK, Uneven, assert_equal, owners, rounded

import simulated_cuda
from multirank import run_ranks
from scenario import build, rank_and_world, shard, start, train, weights
from shardwise.settings import Quantise
from shardwise_comm import connect
from shardwise_zero_partition import segment_of


class Given(Uneven):
    """Its gradients are known to the bit. Rank 1 has none for the last parameter."""

    def forward(self, gradients):
        return sum((param * gradients[name]).sum() for name, param in self.named_parameters() if name in gradients)


def gradients_of(rank, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(rank)
    params = list(build(Given).named_parameters())[: -1 if rank == 1 else None]
    return {name: torch.randn(param.shape, generator=generator).to(device, dtype) for name, param in params}


def mean_over_hosts(model, layout, dtype=torch.float32, round_sum=lambda total: rounded(total, 7)):
    """A host's sum is exact. The owner adds the other host's, rounded, to that of its own."""
    hosts = [[rank for rank, letter in enumerate(layout) if letter == host] for host in "ab"]
    given = [gradients_of(rank, dtype) for rank in range(len(layout))]
    means = {}
    for name, param in model.named_parameters():
        a, b = (sum(given[rank][name].float() for rank in host if name in given[rank]) for host in hosts)
        is_on_a = torch.isin(owners(param), torch.tensor(hosts[0]))
        means[name] = (torch.where(is_on_a, a + round_sum(b), b + round_sum(a)) / len(layout)).to(dtype)
    return means


def units_of(model):
    return {segment_of(param).unit for param in model.parameters()}


def found_gradients(model):
    return {name: param.grad.clone().cpu() for name, param in model.named_parameters()}


def check_bits_and_bytes(layout, dtype):
    (rank, _), group, sent = rank_and_world(), connect(), Counter()
    model, _ = shard(build(Given), quantise=Quantise(gradients=True), dtype=dtype)
    given = gradients_of(rank, dtype, group.device)
    stop = group.events.subscribe(lambda each: sent.update({each.world_size: each.bytes}), ["all_to_all"], timed=False)
    model(given).backward()
    assert_equal(found_gradients(model), mean_over_hosts(model, layout, dtype))
    stop()
    numel = sum(unit.numel for unit in units_of(model))
    assert sent == {2: numel * dtype.itemsize + numel // 2 * 36 // 64}
    return model, given


def check_error_feedback(layout):
    errors = []
    given = gradients_of(rank_and_world()[0], device=connect().device)
    for feedback in (None, 0.5):
        model, _ = shard(build(Given), quantise=Quantise(gradients=True, error_feedback=feedback))
        for _ in range(8):
            (model(given) / 8).backward()
        exact = mean_over_hosts(model, layout, round_sum=lambda total: total)
        errors.append(sum(torch.dist(found, exact[name]) for name, found in found_gradients(model).items()))
    assert errors[1] < errors[0] / 3


def has_errors(engine):
    tensors = [unit.storage.gradient.feedback.tensor for unit in units_of(engine)]
    return any(tensor is not None and tensor.any() for tensor in tensors)


def first_placement(folder):
    check_bits_and_bytes("aabb", torch.float32)
    check_error_feedback("aabb")
    first, resumed = train(start(3, Uneven, FEEDBACK), [0]), start(3, Uneven, FEEDBACK)
    first.save_checkpoint(folder)
    resumed.load_checkpoint(folder)
    assert has_errors(resumed)
    assert_equal(weights(train(resumed, [1])), weights(train(first, [1])))


def other_placement(folder):
    model, given = check_bits_and_bytes("abba", torch.bfloat16)
    with simulated_cuda.counting() as counts:
        model(given).backward()
    assert (counts["host waits"], counts["nccl all_to_all"]) == (0, 2 * len(units_of(model)))
    resumed = start(3, Uneven, FEEDBACK)
    resumed.load_checkpoint(folder)
    assert not has_errors(resumed)
    assert has_errors(train(resumed, [1]))


@pytest.mark.slow
def test_a_host_rounds_one_sum_on_any_transport_and_placement(tmp_path):
    run_ranks(first_placement, tmp_path, world=4, env={"PRETEND_HOSTS": "aabb"})
    run_ranks(other_placement, tmp_path, world=4, mode="cuda", env={"PRETEND_HOSTS": "abba"})
