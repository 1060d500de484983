"""Pickles, copies and state dicts of a sharded model hold nothing of ours, and neither does a destroyed engine's."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

from scenario import Scenario, assert_same_weights, build, common_folder, shard, start, train, train_plain, weights
from together import STAGES, Together

ranks = Together(layouts=(("shared", 2), ("cuda", 2)))


class Marked(nn.Parameter):
    pass


class Tied(Scenario):
    def __init__(self):
        super().__init__()
        self.layers[2].weight = self.layers[0].weight
        self.layers[0].bias = Marked(self.layers[0].bias.data)


def sharded(face, stage):
    """Returns the model, and what must be kept alive. At stage 3 the biases stay whole, in one bucket."""
    if face == "shard":
        return shard(build(Tied), stage=stage, min_shard_size=10, autocast=torch.bfloat16)
    engine = start(stage, Tied, {"stage3_param_persistence_threshold": 10})
    return engine.module, engine


def through_a_file(value, **options):
    torch.save(value, file := io.BytesIO())
    assert b"shardwise" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), **options)


def assert_plain(got, want):
    torch.testing.assert_close(got, want, atol=0, rtol=0, check_device=False)
    for tensor in got.values():
        assert type(tensor) in (torch.Tensor, nn.Parameter, Marked)
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


@ranks.case(face=("engine", "shard"), stage=STAGES)
def files_and_copies_hold_the_weights_alone(face, stage):
    (model, _kept), plain = sharded(face, stage), build(Tied)
    model.layers[1].bias.note = "the user's"
    parameters = through_a_file(dict(model.layers[1].named_parameters()))
    assert_plain(parameters, dict(plain.layers[1].named_parameters()))
    assert vars(parameters["bias"]) == {"note": "the user's"}
    for state in (through_a_file(model.state_dict()), copy.deepcopy(model.state_dict())):
        assert_plain(state, plain.state_dict())
        assert state["layers.0.weight"].data_ptr() == state["layers.2.weight"].data_ptr()
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))
    twin = copy.deepcopy(model)
    assert_plain(dict(twin.named_parameters()), dict(plain.named_parameters()))
    assert [set(vars(each)) for each in twin.modules()] == [set(vars(each)) for each in plain.modules()]
    assert_same_weights(train_plain(twin.cpu()), train_plain(build(Tied)), 0)
    assert calls
    assert_plain(through_a_file(model.layers, weights_only=False).state_dict(), plain.layers.state_dict())
    assert_same_weights(model, plain, 0)


@ranks.case(face=("engine", "shard"), stage=(0, 3))
def a_module_that_took_over_anothers_attributes_is_copied_as_itself(face, stage):
    model, _kept = sharded(face, stage)
    other = Tied.__new__(Tied)
    vars(other).update(vars(model), _modules={"layers": build(Tied, seed=1).layers})
    for twin in (copy.deepcopy(other), through_a_file(other, weights_only=False)):
        assert_same_weights(twin, build(Tied, seed=1), 0)


@ranks.case()
def copying_the_engine_names_its_module():
    with pytest.raises(TypeError, match=r"engine\.module"):
        copy.deepcopy(start(1))


@ranks.case(stage=(1, 3))
def safetensors_saves_a_model_whose_entries_stay_live(stage):
    (model, _engine), plain = sharded("engine", stage), build(Tied)
    for each in (model, plain):
        each.state_dict()["layers.1.bias"].mul_(2)
    with common_folder() as folder:
        safetensors.torch.save_model(model, path := str(folder / f"{dist.get_rank()}.safetensors"))
        safetensors.torch.load_model(loaded := build(Tied, seed=1), path)
    assert_same_weights(loaded, plain, 0)


@ranks.case(stage=(2, 3))
def client_state_takes_weights(stage):
    engine = start(stage)
    head = engine.module.layers[2]
    with common_folder() as folder:
        engine.save_checkpoint(folder, client_state={"head": head.state_dict(), "list": [head.weight]})
        state = engine.load_checkpoint(folder)[1]
    assert_plain(state["head"], build().layers[2].state_dict())
    assert torch.equal(state["list"][0], state["head"]["weight"])


@ranks.case(stage=(0, 2))
def a_destroyed_engine_leaves_a_plain_model(stage):
    engine = train(start(stage, Tied), range(2))
    model, plain = engine.module, build(Tied)
    plain.load_state_dict(weights(model), strict=False)
    engine.destroy()
    engine.destroy()
    assert_plain(dict(model.named_parameters()), dict(plain.named_parameters()))
    assert [vars(p) for p in model.parameters()] == [{}] * 5
    assert b"shardwise" not in pickle.dumps([vars(each) for each in model.modules()])
    assert_same_weights(train_plain(model.cpu()), train_plain(plain), 0)


@ranks.case()
def destroying_an_earlier_engine_leaves_the_later_one_alone():
    earlier = start(1)
    later = train(start(2, lambda: earlier.module), range(2))
    earlier.destroy()
    assert_same_weights(train(later, range(2, 4)), train_plain(build()))
    through_a_file(later.module, weights_only=False)


test_copies = ranks.test()
