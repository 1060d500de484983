"""A parameter stays the same object while its class changes, and its copies are ordinary."""

import copy
import io
import pickle

import torch
from partition_cases import SHARED, STAGES, WIDTH, Net, Pair, on_ranks
from torch import nn

from shardwise_zero_partition import Options, ShardedModule, gathered, segment_of
from shardwise_zero_partition._params.classes import Resident, restore_class
from shardwise_zero_partition._params.parameter import ShardedParameter, UnshardedParameter


class Marked(nn.Parameter):
    def doubled(self):
        return self.detach() * 2


def pickled(value):
    return pickle.loads(pickle.dumps(value))


def saved(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


def with_a_subclass():
    model = Net()
    model.layers[0].weight = Marked(model.layers[0].weight.data)
    return model


@on_ranks(SHARED)
def test_the_class_follows_the_block_and_the_object_stays():
    model = Net()
    weight, bias = model.layers[0].parameters()
    weight.lr_scale = 0.5
    ShardedModule(model, Options(resident_size=WIDTH))
    assert model.layers[0].weight is weight and weight.lr_scale == 0.5 and isinstance(weight, nn.Parameter)
    assert (type(weight), type(bias), weight.numel()) == (ShardedParameter, Resident, WIDTH * WIDTH)
    with gathered([weight, bias]):
        assert (type(weight), type(bias)) == (UnshardedParameter, Resident)
    assert type(weight) is ShardedParameter and type(weight * 2) is torch.Tensor


@on_ranks(SHARED, stage=STAGES)
def test_a_subclass_keeps_its_behaviour(stage):
    pair = Pair(stage, with_a_subclass())
    weight = pair.model.layers[0].weight
    assert isinstance(weight, Marked) and segment_of(weight).is_sharded == (stage == 3)
    assert torch.equal(weight.doubled(), pair.plain.layers[0].weight * 2)
    pair.backward()
    pair.assert_same_gradients()
    assert type(copy.deepcopy(weight)) is Marked and segment_of(copy.deepcopy(weight)) is None
    restore_class(weight)
    assert type(weight) is Marked


@on_ranks(SHARED, stage=(0, 2, 3), duplicate=(copy.deepcopy, pickled, saved))
def test_a_copy_of_the_model_is_ordinary_and_apart(stage, duplicate):
    pair = Pair(stage)
    twin = duplicate(pair.model)
    assert all(type(p) is nn.Parameter and segment_of(p) is None for p in twin.parameters())
    x = torch.randn(4, WIDTH)
    twin(x).backward(), pair.plain(x).backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (twin, pair.plain)))
    twin.zero_grad()
    assert all(p.grad is None for p in (*twin.parameters(), *pair.model.parameters()))
    twin.layers[0].weight.data.zero_()
    pair.assert_same_weights()


@on_ranks(SHARED, before=(1, 3), after=(0, 3))
def test_sharding_anew_undoes_the_classes_of_before(before, after):
    pair = Pair(before, with_a_subclass())
    pair.backward()
    pair.plain.zero_grad()
    ShardedModule(pair.model, Options(stage=after, resident_size=0))
    assert type(pair.model.layers[0].weight).original_class is Marked
    assert type(pair.model.layers[1].weight) is (ShardedParameter if after else Resident)
    pair.backward()
    pair.assert_same_gradients()
    pair.assert_same_weights()
