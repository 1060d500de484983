"""Models whose layers are shared out among stages, against one plain process."""

import copy
import functools
import itertools
import operator
import types

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shardwise
import shardwise_comm
from multirank import RankError as RankFailed
from multirank import run_ranks
from scenario import common_folder, logged
from shardwise._deepspeed.shim import _accelerate
from shardwise.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from shardwise.runtime.pipe.module import PipelineError
from shardwise.runtime.pipe.topology import PipeModelDataParallelTopology
from shardwise.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from shardwise_comm import connect
from together import Together

two = Together((("deferred", 2), ("cuda", 2)))
four = Together((("shared", 4), ("cuda", 4)))
WORDS, WIDTH, MICRO_BATCHES, CLIP = 13, 8, 3, 0.5
ADAM = {"lr": 0.02, "eps": 0.01, "weight_decay": 0.1}


class Layer(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.up, self.down, self.dropout = nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH), nn.Dropout(dropout)

    def forward(self, x, gate=1, penalties=None):
        y = self.dropout(self.down(self.up(x).tanh())) * gate
        if penalties is not None:
            penalties.append(y.square().mean())
        return x + y


class Model(nn.Module):
    """The gate is in no stage, the head is tied, and the layers tell the loss of their penalties."""

    pp_plan = ("table", "dropout", "layers", "head")
    tp_plan = {"layers.*.up": "colwise", "layers.*.down": "rowwise"}  # noqa: RUF012

    def __init__(self, dropout=0.0):
        super().__init__()
        self.table, self.dropout = nn.Embedding(WORDS, WIDTH), nn.Dropout(dropout)
        self.gate = nn.Parameter(torch.rand(WIDTH))
        self.layers = nn.ModuleList(Layer(dropout) for _ in range(4))
        self.head = nn.Linear(WIDTH, WORDS)
        self.head.weight = self.table.weight

    def forward(self, ids):
        x, penalties = self.dropout(self.table(ids)) / 4, []
        for layer in self.layers:
            x = layer(x, self.gate, penalties=penalties)
        return next_token_loss(self.head(x), ids) + sum(penalties).float()


def next_token_loss(logits, ids):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten())


def build(seed=0, **options):
    torch.manual_seed(seed)
    return Model(**options)


def batch(index, share):
    return torch.randint(WORDS, (2, 5 + index % 2), generator=torch.Generator().manual_seed(10 * index + share))


def batches(engine, indices):
    return (batch(index, engine.get_data_parallel_rank()) for index in indices)


def start(model, stage, stages=2, tensor=1, zero=None, optimizer=None, **others):
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": CLIP,
        "optimizer": {"type": "AdamW", "params": ADAM},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 20, "reduce_bucket_size": 300}
        | (zero or {}),
        "pipeline": {"stages": stages},
        "tensor_parallel": {"autotp_size": tensor},
    }
    return shardwise.initialize(model=model, optimizer=optimizer, config=config | others)[0]


def train(engine, steps):
    data = batches(engine, itertools.count(engine.micro_steps))
    return [engine.train_batch(data).item() for _ in range(steps)]


def by_calls(engine, indices, loss_of=operator.call):
    for ids in batches(engine, indices):
        engine.backward(loss_of(engine, ids.to(engine.device)))
        engine.step()
    return engine


@functools.cache
def plain(steps, shares, make=build, loss_of=operator.call):
    """The model, its losses, and the last gradient norm."""
    model, losses = make(), []
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    for step in range(steps):
        indices = itertools.product(range(step * MICRO_BATCHES, (step + 1) * MICRO_BATCHES), range(shares))
        loss = torch.stack([loss_of(model, batch(*each)) for each in indices]).mean()
        loss.backward()
        losses.append(loss.item())
        norm = nn.utils.clip_grad_norm_(model.parameters(), CLIP).item()
        optimizer.step()
        optimizer.zero_grad()
    return model, losses, norm


def assert_follows_plain(engine, losses=(), tolerance=2e-5, **options):
    model, wanted, norm = plain(engine.global_steps, engine.dp_world_size, **options)
    whole = engine._consolidated_16bit_state_dict()
    assert engine.get_global_grad_norm() == pytest.approx(norm, rel=10 * tolerance)
    assert list(losses) == pytest.approx(wanted[len(wanted) - len(losses) :], abs=tolerance)
    assert (whole is None) == (dist.get_rank() > 0)
    if whole is not None:
        torch.testing.assert_close(dict(whole), dict(model.state_dict()), atol=tolerance, rtol=0, check_dtype=False)


@two.case(stage=(0, 3))
def by_the_config(stage):
    """The ranks build different weights, and must start from the first one's."""
    engine = start(build(dist.get_rank()), stage)
    assert isinstance(engine, shardwise.PipelineEngine) and engine.stage_id == dist.get_rank()
    assert 2 * sum(p.shape.numel() for p in engine.module.layers.parameters()) == 4 * (2 * 12 * WIDTH + 12 + WIDTH)
    assert_follows_plain(engine, train(engine, 2))
    model = plain(2, 1)[0]
    wanted = torch.stack([model(ids) for ids in batches(engine, range(2))]).mean().item()
    assert engine.eval_batch(batches(engine, range(2)), num_micro_batches=2).item() == pytest.approx(wanted, abs=1e-5)


def of_two_calls_and_a_tied_weight(model, ids):
    return model(ids) * model(ids.flip(1)) / 4 + model.gate.square().sum()


@two.case()
def a_plain_loop_works_too():
    engine = by_calls(start(build(), 2), range(2 * MICRO_BATCHES), of_two_calls_and_a_tied_weight)
    assert_follows_plain(engine, loss_of=of_two_calls_and_a_tied_weight)


def hooked(model=None):
    model = model or build()
    for layer in model.layers:
        layer.register_forward_hook(lambda _, x, y: y * 0.9)
    return model


@two.case()
def a_hook_on_a_layer_acts_once():
    before, after = start(hooked(), 3), start(build(), 3)
    hooked(after.module)
    for engine in (before, after):
        assert_follows_plain(engine, train(engine, 1), make=hooked)


def remembering():
    """Each layer keeps the penalty that it hands on, as the MoE layer does."""
    model = build()
    for layer in model.layers:
        layer.register_forward_hook(
            lambda own, _, named, __: setattr(own, "last", named["penalties"][-1]), with_kwargs=True
        )
    return model


@two.case()
def a_loss_that_travels_may_be_kept_too():
    engine = start(remembering(), 1)
    assert_follows_plain(engine, train(engine, 1))


class Clamping(Model):
    def forward(self, ids):
        x = self.table(ids)
        for layer in self.layers:
            x = layer(x.clamp(-9, 9) if x.isinf().any() else x)
        return self.head(x)


@two.case()
def what_may_miss_the_other_stages_gets_a_warning():
    def with_penalty(logits, ids):
        return next_token_loss(logits, ids) + sum(param.square().sum() for param in engine.module.parameters())

    with logged() as lines:
        train(start(build(), 1), 1)
        assert not lines
        engine = start(Clamping(), 1)
        engine.train_batch(itertools.repeat((batch(0, 0), batch(0, 0))), loss_fn=with_penalty)
    assert sum("made a Python value" in line for line in lines) == 1
    assert sum("depends on layers.2.up.weight by another way" in line for line in lines) == engine.stage_id


@two.case()
def dropout_is_that_of_one_process():
    engine = start(build(dropout=0.3), 1)
    model, ids = build(dropout=0.3).to(engine.device), batch(0, 0).to(engine.device)
    torch.manual_seed(0)
    wanted = [model(ids).item() for _ in range(2)]
    torch.manual_seed(dist.get_rank())
    assert [engine(ids).item() for _ in range(2)] == pytest.approx(wanted)

    masks, before = [], torch.get_rng_state()
    engine.module.layers[2 * engine.stage_id].dropout.register_forward_hook(lambda _, x, y: masks.append(y == 0))
    engine.train_batch(itertools.repeat(ids))
    seen = [str(mask) for some in connect().all_gather_object([mask.tolist() for mask in masks]) for mask in some]
    assert len(set(seen)) == 2 * MICRO_BATCHES and torch.equal(before, torch.get_rng_state())


@two.case()
def data_that_runs_out_loses_nothing_and_checkpoints_load_on_other_layouts():
    engine = start(build(), 1)
    with pytest.raises(StopIteration):
        engine.train_batch(batches(engine, range(1)))
    train(engine, 1)
    with pytest.raises(StopIteration):
        engine.train_batch(batches(engine, range(3, 5)))
    with common_folder() as folder:
        engine.save_checkpoint(folder)
        exported = get_fp32_state_dict_from_zero_checkpoint(folder)
        torch.testing.assert_close(dict(exported), dict(plain(1, 1)[0].state_dict()), atol=2e-5, rtol=0)
        (engine := start(build(7), 3, stages=1, tensor=2)).load_checkpoint(folder)
        assert_follows_plain(by_calls(engine, [5, 6]))
        engine.save_checkpoint(folder)
        (engine := start(build(7), 0, pipeline={"stages": 2, "partition": "uniform"})).load_checkpoint(folder)
    train(engine, 1)
    assert_follows_plain(engine, train(engine, 1))


@two.case()
def state_dicts_copies_and_a_second_engine():
    engine = start(build(7), 1)
    engine.module.load_state_dict(build().state_dict())
    with logged() as lines:
        own = engine.module.state_dict()
    assert len(lines) == (dist.get_rank() == 0) and ("layers.0.up.bias" in own) == engine.is_first_stage()
    twin = copy.deepcopy(engine.module)
    with pytest.raises(RuntimeError, match="in another stage"):
        twin.layers[2 - 2 * engine.stage_id](torch.zeros(WIDTH))
    with pytest.raises(ValueError, match="split already"):
        start(twin, 1, stages=1)
    with pytest.raises(ValueError, match="for copies"):
        shardwise.shard(twin)
    engine = start(twin, 3, optimizer=torch.optim.AdamW(twin.parameters(), **ADAM))
    assert_follows_plain(engine, train(engine, 2))


@two.case()
def in_fp16_from_zero_init_with_offload():
    with shardwise.zero.Init():
        model = Model()
    model.load_state_dict(build().state_dict())
    offload = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
    engine = start(model, 3, zero=offload, fp16={"enabled": True, "loss_scale": 64})
    assert_follows_plain(engine, train(engine, 2), 0.01)


@two.case()
def what_cannot_be_split_is_refused_and_left_whole():
    refusals = {
        "it has no pp_plan": ("pp_plan", None),
        "it has no module tabel": ("pp_plan", ["tabel", "layers"]),
        "names 0 lists of layers": ("pp_plan", ["table"]),
        "with a module inside or around it": ("pp_plan", ["layers.0.up", "layers"]),
        "it has 1 layer": ("layers", nn.ModuleList([Layer()])),
        "norm cannot be split into stages: it keeps statistics": ("norm", nn.BatchNorm1d(2)),
    }
    for message, change in refusals.items():
        setattr(model := build(), *change)
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(ValueError, match=message):
            start(model, 0)
        torch.testing.assert_close(model.state_dict(), before)


# The same, as a list of layers.


def with_mask(x):
    return x.relu_(), x[..., :1] > 0.1


class Masked(nn.Linear):
    def forward(self, pair):
        return super().forward(pair[0]) * pair[1]


def listed(stages, **options):
    shared = seeded(lambda: nn.Linear(WIDTH, WIDTH))
    layers = [
        TiedLayerSpec("table", nn.Embedding, WORDS, WIDTH),
        shared,
        LayerSpec(Layer),
        with_mask,
        LayerSpec(Masked, WIDTH, WIDTH),
        shared,
        LayerSpec(Layer),
        TiedLayerSpec("table", nn.Embedding, WORDS, WIDTH, forward_fn=lambda table, x: x @ table.weight.T),
    ]
    options = {"partition_method": "uniform", "seed_layers": True} | options
    return PipelineModule(layers, stages, loss_fn=next_token_loss, **options)


def seeded(make, seed=0):
    torch.manual_seed(seed)
    return make()


class Unlisted(nn.Module):
    def __init__(self):
        super().__init__()
        self.tied_modules = nn.ModuleDict({"table": seeded(lambda: nn.Embedding(WORDS, WIDTH), 1234)})
        shared = seeded(lambda: nn.Linear(WIDTH, WIDTH))
        masked = seeded(lambda: Masked(WIDTH, WIDTH), 1238)
        for index, layer in {1: shared, 2: seeded(Layer, 1236), 4: masked, 5: shared, 6: seeded(Layer, 1240)}.items():
            self.add_module(str(index), layer)

    def forward(self, ids):
        x = table = self.tied_modules["table"]
        x = table(ids)
        for name in "12456":
            x = self.get_submodule(name)(with_mask(x) if name == "4" else x)
        return next_token_loss(x @ table.weight.T, ids)


def train_listed(engine, steps):
    pairs = ((ids, ids) for ids in batches(engine, itertools.count(engine.micro_steps)))
    engine.set_dataiterator(pairs if engine.is_first_stage() or engine.is_last_stage() else None)
    return [engine.train_batch().item() for _ in range(steps)]


@two.case()
def a_list_of_layers_resumes_with_other_stages():
    engine = start(listed(2, activation_checkpoint_interval=2), 3)
    assert engine.module.parts == [0, 4, 8]
    with pytest.raises(PipelineError, match="train_batch"):
        engine(batch(0, 0))
    assert_follows_plain(engine, train_listed(engine, 1), make=Unlisted)
    with common_folder() as folder:
        engine.save_checkpoint(folder)
        (engine := start(listed(2, partition_method="type:^masked|with", base_seed=1), 1)).load_checkpoint(folder)
    assert_follows_plain(engine, train_listed(engine, 1), make=Unlisted)

    ids = batch(0, 0)
    loss, logits = engine.eval_batch(itertools.repeat((ids, ids)), return_logits=True)
    assert loss.item() == pytest.approx(plain(2, 1, Unlisted)[0](ids).item(), abs=1e-5)
    assert logits.shape == (2, 5, WORDS) if engine.is_last_stage() else logits is None


@two.case()
def a_stage_may_have_nothing_to_train():
    frozen, trained = (seeded(lambda: nn.Linear(2, 2)).requires_grad_(flag) for flag in (False, True))
    for layers in ([frozen, trained], [trained, torch.tanh]):
        engine = start(PipelineModule(copy.deepcopy(layers), 2, loss_fn=F.mse_loss, partition_method="uniform"), 1)
        data = itertools.repeat((torch.ones(2, 2), torch.ones(2, 2)))
        assert engine.train_batch(data) > engine.train_batch(data)


@two.case()
def a_recomputed_span_may_begin_in_place():
    def losses(interval):
        layers = [
            LayerSpec(nn.Linear, 2, 2),
            nn.Identity(),
            nn.LeakyReLU(0.5, inplace=True),
            LayerSpec(nn.Linear, 2, 2),
        ]
        model = PipelineModule(layers * 2, 2, loss_fn=F.mse_loss, seed_layers=True, partition_method="uniform")
        model.set_checkpoint_interval(interval)
        engine = start(model, 1)
        data = itertools.repeat((torch.tensor([[-3.0, 2], [3, -2]]), torch.ones(2, 2)))
        found = [engine.train_batch(data).item() for _ in range(2)]
        assert (engine.prev_stage, engine.next_stage) == [(-1, 1), (0, 2)][engine.stage_id]
        total = None if engine.total_loss is None else engine.total_loss.item()
        assert total == (pytest.approx(MICRO_BATCHES * found[-1]) if engine.is_last_stage() else None)
        return found

    assert losses(2) == pytest.approx(losses(0))


def shard(stage, model=None, **keywords):
    model = model or build(dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    return shardwise.shard(model, optimizer, stage=stage, min_shard_size=20, **{"pipeline_stages": 2} | keywords)


@two.case(keywords=({"stage": 0}, {"stage": 3, "loss_scale": 8.0}, {"stage": 1, "pipeline_stages": 1}))
def by_the_keywords_of_shard(keywords):
    """One step with overlap, one by plain calls, and one by the engine."""
    model, optimizer = shard(**keywords)
    rank, shares = shardwise.data_share(model)
    for step in range(2):
        some = [batch(step * MICRO_BATCHES + index, rank) for index in range(MICRO_BATCHES)]
        if step == 0:
            losses = connect().all_gather_object(shardwise.forward_backward(model, some).item())
            assert sum(losses) / 2 == pytest.approx(plain(1, shares)[1][0])
        for ids in some * step:
            shardwise.scale_loss(model, model(ids.to(connect().device)) / MICRO_BATCHES).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), CLIP, foreach=bool(step))
        assert norm.item() == pytest.approx(plain(step + 1, shares)[2], rel=1e-4)
        assigned = [model.gate] if step else list(model.layers[0].parameters())  # On all stages, and on one.
        for param in assigned:
            param.grad = param.grad.clone()
        optimizer.step()
        optimizer.zero_grad()
    with common_folder() as folder:
        shardwise.save(model, folder)
        engine = start(build(7), 2, stages=2 // shares)
        engine.load_checkpoint(folder)
    assert_follows_plain(by_calls(engine, range(2 * MICRO_BATCHES, 3 * MICRO_BATCHES)))


@two.case()
def the_norm_of_one_stage_does_not_pass_for_the_whole():
    model, optimizer = shard(1)
    shardwise.forward_backward(model, [batch(0, 0)])
    with pytest.raises(RuntimeError, match=r"lacks .* max_norm"):
        nn.utils.clip_grad_norm_(model.layers.parameters(), CLIP)
    with logged() as lines:
        own_norm = sum(param.grad.norm() ** 2 for param in model.parameters()).sqrt()
    assert ["only this stage's" in line for line in lines] == [True] * (dist.get_rank() == 0)
    nn.utils.clip_grads_with_norm_(model.parameters(), 0.01, own_norm)
    with pytest.raises(shardwise_comm.RankError, match="max_norm"):
        optimizer.step()
    model, optimizer = shard(1)
    scaler = torch.amp.GradScaler(connect().device.type)
    scaler.scale(model(batch(0, 0).to(connect().device))).backward()
    with pytest.raises(NotImplementedError, match="scale_loss"):
        scaler.step(optimizer)


test_on_two_ranks = two.test()


@four.case(case=((4, 1, 0), (2, 1, 1), (2, 1, 2), (2, 1, 3), (2, 2, 3)))
def beside_other_axes(case):
    stages, tensor, stage = case
    engine = start(build(dist.get_rank()), stage, stages, tensor)
    assert_follows_plain(engine, train(engine, 2))
    tied = connect().all_gather_object(engine.module.gate.tolist())
    assert all(each == tied[0] for each in tied)


@four.case()
def a_list_of_layers_on_four_stages_and_on_a_topology():
    engine = start(listed(4), 0, stages=1)
    assert_follows_plain(engine, train_listed(engine, 2), make=Unlisted)
    engine = start(listed(None, topology=PipeModelDataParallelTopology(2, 1, 2)), 2)
    assert_follows_plain(engine, train_listed(engine, 2), make=Unlisted)


test_on_four_ranks = four.test()


def test_accelerate_does_not_share_out_the_data_of_a_pipeline():
    class Accelerator:
        deepspeed_plugin = None

        def prepare_data_loader(self, loader):
            return loader

    _accelerate._refuse_loaders_of_pipelines(Accelerator)
    accelerator = Accelerator()
    assert accelerator.prepare_data_loader([1]) == [1]
    accelerator.deepspeed_plugin = types.SimpleNamespace(deepspeed_config={"pipeline": {"stages": 2}})
    with pytest.raises(ValueError, match="train_batch"):
        accelerator.prepare_data_loader([1])


class Skipping(Model):
    def forward(self, ids):
        x = first = self.table(ids)
        for layer in self.layers:
            x = layer(x) + first
        return next_token_loss(self.head(x), ids)


class Reading(Model):
    def forward(self, ids):
        x = functools.reduce(lambda x, layer: layer(x), self.layers, self.table(ids))
        return (x @ self.layers[0].up.weight.T).sum()


class Masking(Model):
    def forward(self, ids):
        x = self.table(ids)
        mask = x[..., :1] > 0
        return functools.reduce(lambda x, layer: layer(x, mask), self.layers, x).sum()


class Pooling(Model):
    def forward(self, ids):
        x = self.table(ids)
        return (functools.reduce(lambda x, layer: layer(x), self.layers, x) * (x > 0)).sum()


class Keeping(Model):
    def forward(self, ids):
        x, penalties = self.table(ids), [0]  # Only an empty list travels.
        return functools.reduce(lambda x, layer: layer(x, 1, penalties), self.layers, x).sum() + sum(penalties)


def one_batch(kind, is_shared):
    start(kind(), 0).train_batch(itertools.repeat(batch(0, 0 if is_shared else dist.get_rank())))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "is_shared", "message"),
    [
        (Skipping, True, "layers.2 cannot be split into stages: an argument of it is computed from"),
        (Masking, True, "an argument of it is computed from"),
        (Pooling, True, "its output is computed from"),
        (Keeping, True, "it keeps a loss in an object"),
        (Reading, True, "layers.0.up.weight cannot be split from the code that reads it"),
        (Model, False, "differ in the input 0"),
    ],
)
def test_what_only_one_stage_can_see_ends_the_job(kind, is_shared, message):
    with pytest.raises(RankFailed, match=message):
        run_ranks(one_batch, kind, is_shared)
