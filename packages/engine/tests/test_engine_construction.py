"""zero.Init, the meta device, and several engines in one process."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import shardwise
from scenario import (
    ADAM,
    WIDTH,
    Scenario,
    assert_same_weights,
    batch,
    build,
    config,
    rank_and_world,
    start,
    train,
    train_plain,
    weights,
)
from shardwise.pipe import LayerSpec, PipelineModule
from shardwise.runtime.pipe.module import PipelineError
from shardwise.zero import GatheredParameters, Init
from together import STAGES, Together

ranks = Together((("shared", 2), ("torch", 2), ("deferred", 3)))


class Initialised(Scenario):
    """A parent that sets its children's weights, ties them and clones them."""

    def __init__(self):
        super().__init__()
        self.layers.extend(copy.deepcopy(self.layers[0]) for _ in range(2))
        self.layers.append(nn.LayerNorm(WIDTH))
        for layer in self.layers[:4]:
            nn.init.orthogonal_(layer.weight)
            layer.bias.data.normal_()
        self.layers[2].weight = self.layers[1].weight


@ranks.case()
def a_pipeline_module_is_refused_where_it_cannot_work():
    world = rank_and_world()[1]
    specs = [LayerSpec(nn.Linear, 2, 2 + index) for index in range(world)]
    for block, cause in ((lambda: torch.device("meta"), "meta device"), (Init, "zero.Init")):
        with block():
            layers = [spec.build() for spec in specs]
        with pytest.raises(PipelineError, match=cause):
            PipelineModule(layers, world, partition_method="uniform")
        with pytest.raises(PipelineError, match=cause), block():
            PipelineModule(specs, world, partition_method="uniform")
    with pytest.raises(ValueError, match="cannot run a PipelineModule"):
        shardwise.shard(PipelineModule(specs, world), pipeline_stages=world)


@ranks.case(stage=STAGES)
def init_gives_rank_0s_plain_weights(stage):
    with Init(config_dict_or_path=config(stage, gradient_accumulation_steps="auto")):
        model = build(Initialised, seed=rank_and_world()[0])
    assert all(p.numel() == 0 for p in model.parameters())
    assert model.layers[0].weight.ds_shape == (WIDTH, WIDTH)
    torch.testing.assert_close(model(batch(0, 0)), build(Initialised)(batch(0, 0)))
    engine = shardwise.initialize(model=model, config=config(stage))[0]
    assert_same_weights(train(engine), train_plain(build(Initialised)))


@ranks.case()
def init_nests_and_takes_later_modules():
    def make(context):
        torch.manual_seed(0)
        with context():
            model = Scenario()
            with context():
                model.layers.append(nn.Linear(WIDTH, WIDTH))
            model.layers.append(nn.Linear(WIDTH, WIDTH))
        model.layers.append(nn.Linear(WIDTH, WIDTH))
        return model

    model = make(Init)
    assert [layer.weight.numel() for layer in model.layers] == [0] * 5 + [64]
    engine = shardwise.initialize(model=model, config=config(3))[0]
    assert_same_weights(train(engine), train_plain(make(lambda: Init(enabled=False))))


@ranks.case()
def init_builds_torchs_own_models_and_parametrizations():
    def make():
        layers = [nn.Linear(WIDTH, WIDTH) for _ in range(2)]
        wrapped = parametrizations.weight_norm(layers[0]), parametrizations.orthogonal(layers[1])
        return nn.ModuleList([nn.Transformer(WIDTH, 2, 2, 2, 16, batch_first=True), *wrapped])

    with Init():
        model = build(make)
    assert_same_weights(model, build(make), 0)


@ranks.case()
def init_leaves_nothing_behind_even_after_an_error():
    with pytest.raises(ZeroDivisionError), Init():
        nn.Linear(2, 1 // len(nn.Sequential()))
    assert [p.numel() for p in build().parameters()] == [64, 8] * 3


@ranks.case()
def initialize_may_be_called_inside_init():
    with Init():
        engine = start(3)
        train(engine, range(2))
    assert_same_weights(train(engine, range(2, 4)), train_plain(build()))


@ranks.case()
def init_casts_and_allows_resizing():
    with Init(config_dict_or_path=config(3, bf16={"enabled": True})):
        table = nn.Embedding(4, WIDTH)
    assert table.weight.dtype == torch.bfloat16
    with GatheredParameters(table.weight, modifier_rank=0):
        table.weight.data = torch.ones(6, WIDTH) * (1 + rank_and_world()[0])
    engine = shardwise.initialize(model=table.double(), config=config(3))[0]
    assert torch.equal(weights(engine)["weight"], torch.ones(6, WIDTH, dtype=torch.float64))


@ranks.case()
def init_shards_an_existing_model():
    Init(module=(model := build()))
    assert all(p.numel() == 0 for p in model.parameters())
    assert_same_weights(model, build(), 0)


class Tied(Scenario):
    def __init__(self):
        super().__init__()
        self.layers.extend([nn.BatchNorm1d(WIDTH), nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0.0)])
        self.layers[2].weight = self.layers[0].weight


@ranks.case(stage=STAGES)
def a_meta_model_is_initialised_by_its_modules(stage):
    with torch.device("meta"):
        model = Tied()
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    engine = shardwise.initialize(model=model, optimizer=optimizer, config=config(stage))[0]
    assert model.layers[2].weight is model.layers[0].weight
    assert 0.1 < model.layers[1].weight.std() < 0.3
    plain = build(Tied)
    plain.load_state_dict(model.state_dict())
    assert plain.layers[3].running_var.tolist() == [1] * WIDTH
    assert_same_weights(train(engine), train_plain(plain), 1e-4)


@ranks.case()
def a_meta_tensor_with_no_initialiser_is_named():
    with torch.device("meta"):
        model = Scenario()
        model.gain = nn.Parameter(torch.ones(3))
    with pytest.raises(ValueError, match=r"model\.gain is on the meta device"):
        shardwise.initialize(model=model, config=config(3))


@ranks.case(first=STAGES, second=(1, 3))
def a_new_engine_takes_over_the_model(first, second):
    old = train(start(first))
    new = shardwise.initialize(model=old.module, config=config(second))[0]
    assert_same_weights(train(new), train_plain(train_plain(build())))
    with pytest.raises(RuntimeError, match="taken over"):
        train(old)


class Branching(Scenario):
    def forward(self, x, rank, step):
        return self.layers[2](self.layers[(rank + step) % 2](x).tanh())


@ranks.case(stages=((0, 3), (3, 1), (2, 2), (3, 3)), direct=(False, True))
def one_loss_flows_through_three_engines(stages, direct):
    def loss(models, rank, index):
        x = batch(rank, index)
        for model in models:
            x = model(x, rank, index)
        return x.square().mean()

    plain = [build(Branching, seed) for seed in range(3)]
    optimizer = torch.optim.AdamW([*plain[0].parameters(), *plain[2].parameters()], **ADAM)
    settings = [config(stages[0]), config(3), config(stages[1])]
    del settings[1]["optimizer"]
    engines = [
        shardwise.initialize(model=build(Branching, seed), config={**each, "gradient_accumulation_steps": 2})[0]
        for seed, each in enumerate(settings)
    ]
    rank, world = rank_and_world()
    for index in range(6):
        (torch.Tensor.backward if direct else engines[0].backward)(loss(engines, rank, index))
        engines[0].step(), engines[2].step()
        for other in range(world):
            (loss(plain, other, index) / (2 * world)).backward()
        if index % 2:
            optimizer.step(), optimizer.zero_grad()
    for engine, model in zip(engines, plain, strict=True):
        assert_same_weights(engine, model)
    assert [p.grad for p in engines[1].parameters()] == [None] * 6


@ranks.case(stage=STAGES)
def adversaries_take_turns(stage):
    def play(maker, judge, backward, step, noises):
        judge.zero_grad()
        for x in noises:
            backward(judge, judge(maker(x).detach()).mean() - judge(x).mean())
        step(judge)
        for x in noises:
            backward(maker, -judge(maker(x)).mean())
        step(maker)

    plain = [build(seed=seed) for seed in range(2)]
    optimizers = {model: torch.optim.AdamW(model.parameters(), **ADAM) for model in plain}
    engines = [shardwise.initialize(model=build(seed=seed), config=config(stage))[0] for seed in range(2)]
    rank, world = rank_and_world()
    for index in range(3):
        play(*engines, lambda engine, loss: engine.backward(loss), lambda engine: engine.step(), [batch(rank, index)])
        everyone = [batch(other, index) for other in range(world)]
        play(
            *plain, lambda _, loss: (loss / world).backward(), lambda m: (optimizers[m].step(), m.zero_grad()), everyone
        )
    for engine, model in zip(engines, plain, strict=True):
        assert_same_weights(engine, model)


test_engine_construction = ranks.test()
