"""Choosing units, which needs no ranks."""

import random
from collections import Counter

import pytest
import torch
from torch import nn

from shardwise_zero_partition import Options, keep_together
from shardwise_zero_partition._layout.bucketing import choose_units
from shardwise_zero_partition._module.prepare import members_of

EVERYONE = "the mesh of all ranks"  # Bucketing only compares meshes.


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.table, self.head = nn.Embedding(10, width), nn.Linear(width, 10, bias=False)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.Linear(width, width)) for _ in range(4))
        self.head.weight = self.table.weight


def layout(model, **options):
    options = Options(**options)
    return choose_units(model, members_of(model, (), options, lambda _: EVERYONE), options, lambda _: True)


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


def test_a_hint_keeps_a_layer_whole_until_it_is_taken_back():
    model = Model(20)
    keep_together(model.layers[0])
    assert "model.layers.0" in [block.name for block in layout(model, resident_size=0, max_live=1000)[1]]
    keep_together(model.layers[0], False)
    assert "model.layers.0" not in [block.name for block in layout(model, resident_size=0, max_live=1000)[1]]


def random_tree(rng, made, depth):
    """With tied, empty and frozen parameters, of two dtypes."""
    module = rng.choice([nn.Module, nn.Identity, nn.ModuleList, nn.Sequential])()
    for index in range(rng.randint(depth == 0, 3)):
        if made and rng.random() < 0.15:
            param = rng.choice(made)
        else:
            values = torch.empty(rng.choice([0, 1, 7, 40, 300]), dtype=rng.choice([torch.float32, torch.bfloat16]))
            made.append(param := nn.Parameter(values, requires_grad=rng.random() < 0.8))
        module.register_parameter(f"p{index}", param)
    for index in range(rng.randint(1, 3) if depth else 0):
        module.add_module(str(index), random_tree(rng, made, depth - 1))
    return module


@pytest.mark.parametrize("stage", range(4))
def test_every_parameter_of_a_random_model_is_in_one_unit_within_the_limits(stage):
    for seed in range(60):
        rng = random.Random(seed)
        model = random_tree(rng, [], rng.randint(0, 3))
        limits = ("reduce_bucket", "gather_bucket", "resident_size", "resident_total", "max_live")
        options = Options(stage=stage, **{name: rng.choice([2, 50, 400, 10**6]) for name in limits})
        meshes = {id(p): rng.choice([EVERYONE, EVERYONE, "an expert's mesh"]) for p in model.parameters()}
        members = members_of(model, (), options, lambda p, meshes=meshes: meshes[id(p)])
        buckets, blocks = choose_units(model, members, options, lambda _: True)

        units = buckets + [unit for block in blocks for unit in block.units]
        assert Counter(id(m.param) for unit in units for m in unit) == Counter(map(id, model.parameters())), seed
        assert all(len({(m.dtype, m.param.requires_grad, m.mesh_info) for m in unit}) == 1 for unit in units), seed
        limit = min(options.reduce_bucket, options.gather_bucket) if stage in (1, 2) else options.reduce_bucket
        assert all(fits(bucket, limit) for bucket in buckets), seed
        assert all(fits([m for unit in block.units for m in unit], options.max_live // 2) for block in blocks), seed
        if stage == 3:
            resident = [m.numel for bucket in buckets for m in bucket]
            assert max(resident, default=0) <= options.resident_size and sum(resident) <= options.resident_total, seed
        else:
            assert blocks == [], seed


def fits(members, limit):
    """A parameter is never split, so one alone may be larger."""
    return len(members) == 1 or sum(member.numel for member in members) <= limit
