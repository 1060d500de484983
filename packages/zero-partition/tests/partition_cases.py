"""Tests on real ranks without the engine, and a small model to compare with plain PyTorch."""

import contextlib
import copy
import importlib
import itertools
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch import nn

import simulated_cuda
from multirank import RankError, run_ranks
from shardwise_comm import connect
from shardwise_zero_partition import Options, ShardedModule, gathered

STAGES = (0, 1, 2, 3)
SHARED = ("shared", 2)
DEFERRED = ("deferred", 2)  # gloo, with NaN in every buffer until its transfer is waited on.
CUDA = ("cuda", 2)
WIDTH = 7


class Case(NamedTuple):
    layout: tuple[str, int]
    module: str
    name: str
    arguments: tuple[tuple[str, object], ...]

    def label(self):
        values = [f"{key}={getattr(value, '__name__', value)}" for key, value in self.arguments]
        return "-".join([*map(str, self.layout), *values])


_failures = {}  # By case: None if it passed.


def on_ranks(*layouts, **grid):
    """Run the test on every rank, for each (mode, world) and each combination. Stack it to add other grids.

    The tests of a file share their ranks.
    """

    def decorate(function):
        body = getattr(function, "body", function)
        combinations = [tuple(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
        cases = [Case(layout, body.__module__, body.__name__, each) for layout in layouts for each in combinations]
        cases += getattr(function, "cases", [])

        @pytest.mark.parametrize("case", cases, ids=Case.label)
        def test(request, case):
            if case not in _failures:
                siblings = [item for item in request.session.items if item.path == request.path]
                others = [item.callspec.params["case"] for item in siblings if hasattr(item.function, "body")]
                left = [other for other in others if other.layout == case.layout and other not in _failures]
                _run_until_one_fails(list(dict.fromkeys([case, *left])))
            if _failures[case] is not None:
                pytest.fail(_failures[case], pytrace=False)

        test.body = body
        test.cases = cases
        return test

    return decorate


def _run_until_one_fails(cases):
    mode, world = cases[0].layout
    with tempfile.TemporaryDirectory() as folder:
        try:
            run_ranks(_run_on_rank, cases, Path(folder), mode=mode, world=world, seconds=120)
        except RankError as error:
            # A barrier ends each case, so only the latest that any rank began can be unfinished.
            last = max((int(file.name) for file in Path(folder).iterdir()), default=0)
            _failures.update(dict.fromkeys(cases[:last]) | {cases[last]: str(error)})
        else:
            _failures.update(dict.fromkeys(cases))


def _run_on_rank(cases, folder):
    connect()
    for index, case in enumerate(cases):
        (folder / str(index)).touch()
        torch.manual_seed(0)
        getattr(importlib.import_module(case.module), case.name).body(**dict(case.arguments))
        if simulated_cuda.is_active():
            simulated_cuda.check()
        torch.distributed.barrier(connect().host_group)


class Net(nn.Module):
    """No size is a multiple of the alignment, so parameters straddle ranks and have padding between them."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, route=(0, 1, 2)):
        for index in route:
            x = self.layers[index](x).tanh()
        return (x - 1).square().mean()


class Pair:
    """A sharded model, and a plain copy on the CPU that sees every rank's data."""

    def __init__(self, stage, model=None, *, kind=ShardedModule, **options):
        self.model = model or Net()
        self.plain = copy.deepcopy(self.model)
        self.sharded = kind(self.model, Options(**{"stage": stage, "resident_size": 0, **options}))
        self.group = self.sharded.group

    def backward(self, routes=None):
        """`routes` has, for each rank, the layers that its batch goes through."""
        world = self.group.world_size
        routes = routes or [(0, 1, 2)] * world
        batches = torch.randn(world, 4, WIDTH)
        self.model(batches[self.group.rank].to(self.group.device), routes[self.group.rank]).backward()
        (sum(map(self.plain, batches, routes)) / world).backward()

    def assert_same_gradients(self):
        actual = {name: whole(p.grad) for name, p in self.model.named_parameters()}
        torch.testing.assert_close(actual, {name: p.grad for name, p in self.plain.named_parameters()})

    def assert_same_weights(self):
        torch.testing.assert_close(weights_of(self.model), weights_of(self.plain))


def whole(tensor):
    """An ordinary tensor on the CPU, from one that may be sharded or None."""
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    return None if tensor is None else tensor.detach().to("cpu", copy=True)


def weights_of(model):
    with gathered(model.parameters()):
        return {name: whole(p) for name, p in model.named_parameters()}


@contextlib.contextmanager
def events(*kinds):
    """A list of this rank's events of these kinds within the block."""
    seen = []
    unsubscribe = connect().events.subscribe(seen.append, kinds, timed=False)
    try:
        yield seen
    finally:
        unsubscribe()
