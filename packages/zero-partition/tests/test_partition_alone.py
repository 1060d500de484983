"""The package without the engine: choosing units, and training with a torch optimizer."""

import copy

import pytest
import torch
from torch import nn

from multirank import MODES, run_ranks
from shardwise_zero_partition import Options, Sharding, TorchUpdate, gathered
from shardwise_zero_partition._layout.bucketing import choose_units
from shardwise_zero_partition._module.prepare import members_of


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.table, self.head = nn.Embedding(10, width), nn.Linear(width, 10, bias=False)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.Linear(width, width)) for _ in range(4))
        self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.table(ids)
        for layer in self.layers:
            x = layer(x).tanh()
        return self.head(x).square().mean()


def layout(model, **options):
    options = Options(**options)
    return choose_units(model, members_of(model, (), options, lambda _: None), options, lambda _: True)


def test_layers_are_blocks_tied_weights_stand_alone_and_small_ones_are_resident():
    (bucket,), blocks = layout(Model(20), resident_size=20)
    assert [block.name for block in blocks] == ["table.weight", *(f"model.layers.{i}" for i in range(4))]
    assert [member.name for member in blocks[1].units[0]] == ["layers.0.0.weight", "layers.0.1.weight"]
    assert [member.name.rpartition(".")[2] for member in bucket] == ["bias"] * 8


def test_a_small_bucket_size_never_splits_a_layer():
    _, blocks = layout(Model(20), resident_size=0, reduce_bucket=20 * 20)  # Trainer's choice for "auto".
    assert [block.name for block in blocks] == ["table.weight", *(f"model.layers.{i}" for i in range(4))]


def test_a_layer_over_half_of_the_live_limit_is_split():
    _, blocks = layout(Model(20), resident_size=0, max_live=1000)
    assert sorted(sum(member.numel for member in block.units[0]) for block in blocks) == [200] + [420] * 8


def test_frozen_weights_share_a_block_but_not_a_buffer():
    model = Model(20)
    model.layers[0][0].requires_grad_(False)
    assert [len(block.units) for block in layout(model, resident_size=0)[1]] == [1, 2, 1, 1, 1]


def test_a_huge_bucket_limit_does_not_make_one_bucket():
    with torch.device("meta"):
        buckets, blocks = layout(Model(4096), stage=2)
    assert (blocks, max(sum(member.numel for member in bucket) for bucket in buckets)) == ([], 4096 * 4096)


def train_both_ways():
    for stage in range(4):
        torch.manual_seed(0)
        plain = copy.deepcopy(model := Model(6))
        optimizer, plain_optimizer = (torch.optim.SGD(m.parameters(), 0.1, 0.9) for m in (model, plain))
        update = TorchUpdate(sharding := Sharding(model, Options(stage=stage, resident_size=0)), optimizer)
        for _ in range(3):
            ids = torch.randint(10, (2, 5))
            model(ids[sharding.group.rank]).backward()
            plain(ids).backward()
            update.step(), plain_optimizer.step(), plain.zero_grad()
        with gathered(model.parameters()):
            torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("mode", MODES)
def test_it_trains_like_plain_pytorch(mode):
    run_ranks(train_both_ways, mode=mode)
