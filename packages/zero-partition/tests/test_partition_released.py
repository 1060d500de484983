"""What earlier versions exported goes on behaving as it did."""

import pickle

import torch
from partition_cases import SHARED, STAGES, WIDTH, Net, Pair, on_ranks
from torch import nn

from shardwise_zero_partition import Options, Sharding, TorchUpdate, gathered, segment_of, sharded_construction


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(3, 5)

    def forward(self):
        return self.inner.weight.numel()


@on_ranks(SHARED, stage=STAGES)
def test_grad_is_hidden_from_stage_1_on_and_a_step_clears_it(stage):
    pair = Pair(stage, kind=Sharding)
    update = TorchUpdate(pair.sharded, torch.optim.SGD(pair.model.parameters(), 0.1, 0.9))
    plain = torch.optim.SGD(pair.plain.parameters(), 0.1, 0.9)
    for _ in range(3):
        pair.backward()
        if stage == 0:
            pair.assert_same_gradients()
        else:
            assert all(p.grad is None for p in pair.model.parameters())
        update.step(), plain.step(), plain.zero_grad()
    pair.assert_same_weights()


@on_ranks(SHARED)
def test_numel_is_0_only_for_code_that_inspects():
    Sharding(model := Counter(), Options(resident_size=0))
    weight = model.inner.weight
    assert (weight.numel(), weight.shape, model()) == (0, (5, 3), 15)
    segment = segment_of(weight)
    assert segment.is_released and len(weight.ds_tensor) == segment.stop - segment.start
    with gathered([weight]):
        assert weight.numel() == 15 and not segment.is_released


@on_ranks(SHARED, stage=(1, 3))
def test_settle_brings_edits_into_the_unit(stage):
    pair = Pair(stage, kind=Sharding)
    weight = pair.model.layers[0].weight
    weight.data = values = torch.randn(WIDTH, WIDTH)
    pair.group.sequencer.meet("a test")
    pair.sharded.settle()
    segment = segment_of(weight)
    assert torch.equal(segment.unit.weights[segment.start : segment.stop], segment.part_of(values))


@on_ranks(SHARED)
def test_a_model_that_is_built_sharded_trains_as_a_sharded_module():
    with sharded_construction():
        model = Net()
    assert [p.numel() for p in model.parameters()] == [0] * 6
    pair = Pair(3, model)
    torch.manual_seed(0)
    pair.plain = Net()
    assert model.layers[0].weight.numel() == WIDTH * WIDTH
    pair.backward()
    pair.assert_same_gradients()


def test_a_pickled_model_finds_its_hooks_under_their_released_names():
    """A model that version 0.1.2 sharded has these two in its pickle."""
    hook = pickle.loads(b"cshardwise_zero_partition._module_hooks\n_Hook\n)R.")
    zero_grad = pickle.loads(b"cshardwise_zero_partition._sharding\n_zero_grad\n.")
    model = nn.Linear(2, 1)
    model.register_forward_pre_hook(hook), model.register_forward_hook(hook)
    model(torch.ones(2)).backward()
    assert torch.equal(model.weight.grad, torch.ones(1, 2))
    zero_grad(model)
    assert model.weight.grad is None
