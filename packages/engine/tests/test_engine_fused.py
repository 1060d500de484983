"""Every fused optimizer, and Muon, against plain arithmetic in one process."""

import copy
import functools
import itertools
import math
from unittest import mock

import pytest
import torch
from torch import nn, optim

import shardwise
import shardwise_kernels as kernels
from scenario import WIDTH, Scenario, assert_same_weights, batch, build, config, logged, rank_and_world, start, train
from shardwise.ops import adagrad, adam, lamb, lion
from shardwise.utils import (
    safe_get_full_fp32_param,
    safe_get_full_grad,
    safe_get_full_optimizer_state,
    safe_get_local_optimizer_state,
    safe_set_full_optimizer_state,
)
from shardwise_comm import connect
from shardwise_kernels import _native
from shardwise_precision import UpdateGraph
from shardwise_precision import _graph as graph
from shardwise_precision import _muon as muon
from together import STAGES, Together

# gloo would round a bf16 sum of three twice, and Lion and Muon magnify a gradient's last bit.
ranks = Together((("deferred", 2), ("shared", 3)))


class Plain(optim.Optimizer):
    def __init__(self, params, **defaults):
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                state["step"] = state.get("step", 0) + 1
                self.move(p, state, **{key: group[key] for key in self.defaults})

    def average(self, state, name, beta, value):
        state[name] = beta * state.get(name, 0) + (1 - beta) * value
        return state[name]


class PlainLamb(Plain):
    def move(self, p, state, lr, betas, eps, weight_decay, min_coeff=0.01, max_coeff=10, eps_inside_sqrt=False):
        m, v = self.average(state, "exp_avg", betas[0], p.grad), self.average(state, "exp_avg_sq", betas[1], p.grad**2)
        direction = m / ((v + eps).sqrt() if eps_inside_sqrt else v.sqrt() + eps) + weight_decay * p
        state["trust"] = (p.norm() / direction.norm()).clamp(min_coeff, max_coeff).item() if p.any() else 1.0
        p -= (
            lr * math.sqrt(1 - betas[1] ** state["step"]) / (1 - betas[0] ** state["step"]) * state["trust"] * direction
        )


class PlainLion(Plain):
    def move(self, p, state, lr, betas, weight_decay):
        p -= lr * (weight_decay * p + (betas[0] * state.get("exp_avg", 0) + (1 - betas[0]) * p.grad).sign())
        self.average(state, "exp_avg", betas[1], p.grad)


def by_singular_values(x):
    """Newton-Schulz steps leave the singular vectors alone."""
    u, s, v = torch.linalg.svd(x.double(), full_matrices=False)
    s = s / (s.norm(dim=-1, keepdim=True) + 1e-7)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (u * s.unsqueeze(-2) @ v).float() * max(1, x.shape[-2] / x.shape[-1]) ** 0.5


class PlainMuon(Plain):
    def move(self, p, state, muon_lr, adam_lr, momentum, betas, eps, weight_decay, ns_method=None):
        if p.expects_muon:
            blend = (1 - momentum) * p.grad + momentum * self.average(state, "momentum_buffer", momentum, p.grad)
            p -= muon_lr * (weight_decay * p + by_singular_values(blend.flatten(1)).view(p.shape))
        else:
            m = self.average(state, "exp_avg", betas[0], p.grad) / (1 - betas[0] ** state["step"])
            v = self.average(state, "exp_avg_sq", betas[1], p.grad**2) / (1 - betas[1] ** state["step"])
            p -= adam_lr * (weight_decay * p + m / (v.sqrt() + eps))


DECAY = {"lr": 0.02, "weight_decay": 0.1}
LION = {**DECAY, "betas": (0.8, 0.9)}
ADAM = {**LION, "eps": 0.05}
MUON = {"muon_lr": 0.02, "adam_lr": 0.01, "momentum": 0.8, "betas": (0.8, 0.9), "eps": 0.05, "weight_decay": 0.1}
# The config's name and params, and the reference, which takes the same.
CASES = {
    "adamw": (ADAM, optim.AdamW),
    "LAMB": ({**ADAM, "min_coeff": 2.0, "max_coeff": 6.0}, PlainLamb),
    "lion": (LION, PlainLion),
    "AdaGrad": ({**DECAY, "lr_decay": 0.3, "initial_accumulator_value": 0.01}, optim.Adagrad),
    "sgd": ({**DECAY, "momentum": 0.8, "dampening": 0.3}, optim.SGD),
    "muon": (MUON, PlainMuon),
}
VARIANTS = {
    "OneBitLamb": ({**ADAM, "eps_inside_sqrt": True}, PlainLamb),
    "SGD": ({**DECAY, "momentum": 0.8, "nesterov": True}, optim.SGD),
    "Sgd": (DECAY, optim.SGD),
    "Adagrad": ({**DECAY, "eps": 0.05, "maximize": True}, optim.Adagrad),
    "Muon": ({**MUON, "ns_method": "standard"}, PlainMuon),
}


class Varied(Scenario):
    """Tall and wide matrices, a filter, an embedding, a tensor of zeros, and a layer that sits out a step."""

    clip, steps = 0.2, 3

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(WIDTH, 13), nn.Linear(13, WIDTH), nn.Linear(WIDTH, WIDTH)])
        self.embedding = nn.Embedding(4, WIDTH)
        self.filter = nn.Parameter(torch.randn(WIDTH, 2, 2, 2).to(memory_format=torch.channels_last) / 3)
        self.unused = nn.Linear(3, 3)
        nn.init.zeros_(self.layers[0].bias)

    def forward(self, x, rank=0, step=0):
        x = (x + self.embedding.weight) @ self.filter.flatten(1)
        for layer in self.layers[: 2 if step == 1 else 3]:
            x = layer(x).tanh()
        return x

    def groups(self):
        matrices, rest = ([p for p in self.parameters() if (p.ndim == 2) == flag] for flag in (True, False))
        return [{"params": matrices}, {"params": rest, "weight_decay": 0.3}]


def reference(make, dtype=torch.float32):
    """One process does every rank's work, on a copy in `dtype` of fp32 masters."""
    model, (_, world) = build(Varied).to(dtype), rank_and_world()
    precise = copy.deepcopy(model).float()
    for name, p in precise.named_parameters():
        p.expects_muon = p.ndim > 1 and name != "embedding.weight"
    optimizer, pairs = make(precise.groups()), list(zip(precise.parameters(), model.parameters(), strict=True))
    for step in range(model.steps):
        each = []
        for rank in range(world):
            loss = model.loss(model, batch(rank, step).to(dtype), rank, step)
            each.append(torch.autograd.grad(loss, list(model.parameters()), allow_unused=True))
        for (master, _), parts in zip(pairs, zip(*each, strict=True), strict=True):
            master.grad = None if parts[0] is None else (sum(p.float() for p in parts) * (1 / world)).to(dtype).float()
        nn.utils.clip_grad_norm_(precise.parameters(), model.clip)
        optimizer.step()
        for master, weight in pairs:
            weight.detach().copy_(master.detach())
    return precise, optimizer


@functools.cache
def reference_by_name(name, dtype):
    params, kind = (CASES | VARIANTS)[name]
    return reference(functools.partial(kind, **params), dtype)


def configured(name, stage, **settings):
    return start(stage, Varied, optimizer={"type": name, "params": (CASES | VARIANTS)[name][0]}, **settings)


def assert_follows(engine, plain, optimizer, tolerance=2e-5):
    close = functools.partial(torch.testing.assert_close, atol=tolerance, rtol=0)
    for p, expected in zip(engine.module.parameters(), plain.parameters(), strict=True):
        close(safe_get_full_fp32_param(p), expected.detach())
        for key, value in optimizer.state.get(expected, {}).items():
            if key == "step":
                assert safe_get_full_optimizer_state(p, key) == value
            elif isinstance(value, torch.Tensor):
                close(safe_get_full_optimizer_state(p, key), value)


@ranks.case(name=CASES, stage=STAGES, dtype=(torch.float32, torch.bfloat16))
def weights_and_state_follow_one_process(name, stage, dtype):
    engine = train(configured(name, stage, bf16={"enabled": dtype is torch.bfloat16}), dtype=dtype)
    assert engine._trainer.updater.update.__class__.__name__ == "FusedUpdate"
    plain, optimizer = reference_by_name(name, dtype)
    # In bf16, a master that differs in its last bit may round the other way. A step is 0.02.
    assert_follows(engine, plain, optimizer, 2e-5 if dtype is torch.float32 else 5e-4)
    if name == "LAMB":
        expected = [
            optimizer.state[p]["trust"] for g in optimizer.param_groups for p in g["params"] if p.grad is not None
        ]
        assert engine.optimizer.optimizer.get_lamb_coeffs() == pytest.approx(expected, rel=1e-2)
        assert 6.0 in expected and any(2.0 < trust < 6.0 for trust in expected)


@ranks.case(name=VARIANTS)
def options_are_honoured(name):
    engine, (plain, _) = train(configured(name, 2)), reference_by_name(name, torch.float32)
    assert_same_weights(engine, plain)


OBJECTS = {
    adam.DeepSpeedCPUAdam: ({**ADAM, "adamw_mode": False}, functools.partial(optim.Adam, **ADAM)),
    lamb.FusedLamb: (ADAM, functools.partial(PlainLamb, **ADAM)),
    lion.FusedLion: (LION, functools.partial(PlainLion, **LION)),
    lion.DeepSpeedCPULion: (LION, functools.partial(PlainLion, **LION)),
    adagrad.DeepSpeedCPUAdagrad: ({**DECAY, "eps": 0.05}, functools.partial(optim.Adagrad, eps=0.05, **DECAY)),
}


@ranks.case(kind=OBJECTS)
def an_object_works_alone_and_hands_its_state_to_the_engine(kind):
    model, (arguments, plain), (_, world) = build(Varied), OBJECTS[kind], rank_and_world()
    optimizer = kind(model.groups(), **arguments)
    sum(model.loss(model, batch(rank, 0), rank, 0) / world for rank in range(world)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), model.clip)
    optimizer.step()
    optimizer.zero_grad()
    settings = {key: value for key, value in config(3, gradient_clipping=model.clip).items() if key != "optimizer"}
    engine = train(shardwise.initialize(model=model, optimizer=optimizer, config=settings)[0], [1, 2])
    assert engine._trainer.updater.update.__class__.__name__ == "FusedUpdate"
    assert_same_weights(engine, reference(plain)[0])


@ranks.case(name=("sgd", "muon"))
def state_that_was_set_is_used(name):
    engine = train(configured(name, 3), [0])
    weight = engine.module.layers[1].weight
    safe_set_full_optimizer_state(weight, torch.full((WIDTH, 13), 100.0), "momentum_buffer")
    train(engine, [1])
    assert (safe_get_full_optimizer_state(weight, "momentum_buffer") - 80).abs().max() < 0.5


class Marked(Varied):
    def groups(self):
        self.embedding.weight.use_muon, self.layers[0].weight.use_muon = True, False
        self.lm_head = self.unused
        del self.unused
        return list(self.parameters())


@ranks.case()
def muon_takes_hidden_matrices_unless_they_are_marked():
    engine = start(3, Marked, optimizer={"type": "Muon"})
    first, second = engine.optimizer.param_groups
    names = {name for name, p in engine.module.named_parameters() if any(p is q for q in first["params"])}
    assert names == {"filter", "embedding.weight", "layers.1.weight", "layers.2.weight"}
    assert (first["lr"], second["lr"], first["name"]) == (0.02, 3e-4, "muon-params")
    vector = nn.Parameter(torch.ones(2))
    with pytest.raises(ValueError, match="not a real matrix"):
        engine.optimizer.add_param_group({"params": [vector], "use_muon": True})


class Deep(Scenario):
    """Layers in the proportions of Llama's, and a batch of experts. Most shards begin inside a matrix."""

    def __init__(self):
        super().__init__()
        widths = (WIDTH, 32, 32, 32, 32, 88, 32, 88, WIDTH)
        pairs = list(itertools.pairwise(widths))
        self.layers = nn.ModuleList(nn.Sequential(*(nn.Linear(*p, bias=False) for p in pairs)) for _ in range(2))
        self.experts = nn.Parameter(torch.randn(7, WIDTH, WIDTH) / 3)

    def forward(self, x, rank=0, step=0):
        return (super().forward(x) @ self.experts).mean(0)


@ranks.case(stage=(1, 2, 3))
def muon_orthogonalises_each_matrix_once_and_sends_little_more_than_adam(stage):
    def sent(name):
        engine = start(stage, Deep, {"reduce_bucket_size": 13000}, optimizer={"type": name})
        events = []
        stop = connect().events.subscribe(events.append, ("all_gather", "reduce_scatter", "all_to_all"), timed=False)
        train(engine, [0])
        stop()
        return sum(event.bytes for event in events)

    with mock.patch.object(muon, "orthogonalised", wraps=muon.orthogonalised) as calls:
        ratio = sent("Muon") / sent("Adam")
    counts = connect().all_gather_object(sum(call.args[0].shape[:-2].numel() for call in calls.call_args_list))
    assert sum(counts) == 2 * 8 + 7 and min(counts) > 0
    assert 1 < ratio <= 1.1 or (stage == 3 and connect().transport.name == "shared memory")  # It gathers nothing.


@ranks.case(stage=(2, 3), options=({}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}))
def torchs_muon_has_sharded_state_and_follows_its_own_step(stage, options):
    def build_muon(model):
        return optim.Muon(model.layers.parameters(), lr=0.02, **options)

    model, plain, (_, world) = build(Deep), build(Deep), rank_and_world()
    settings = {key: value for key, value in config(stage).items() if key != "optimizer"}
    engine = shardwise.initialize(model=model, optimizer=build_muon(model), config=settings)[0]
    optimizer = build_muon(plain)
    for step in range(2):  # With the engine's own gradients, since bf16 magnifies their last bit.
        engine.backward(model.loss(engine, batch(engine.global_rank, step), 0, step))
        for p, twin in zip(model.layers.parameters(), plain.layers.parameters(), strict=True):
            twin.grad = safe_get_full_grad(p)
        engine.step()
        optimizer.step()
    assert_follows(engine, plain, optimizer, 1e-6)
    own = sum(safe_get_local_optimizer_state(p, "momentum_buffer").numel() for p in model.layers.parameters())
    assert own < 1.2 * sum(p.numel() for p in plain.layers.parameters()) / world


class Twin:
    """A CUDA graph for the CPU: it records native calls without running them, and repeats their very bytes."""

    def __init__(self):
        self.captures = self.replays = 0

    def __call__(self, launch, device):
        self.captures += 1
        with mock.patch.object(_native, "call") as recorded:
            launch()
        calls = [(call.args[:2], call.args[3:]) for call in recorded.call_args_list]

        def replay():
            self.replays += 1
            for kernel, arguments in calls:
                _native.call(*kernel, torch.empty(0), *arguments)

        return replay


@ranks.case(name=("adamw", "sgd"), stage=STAGES)
def a_replayed_update_is_the_ordinary_one(name, stage):
    if not kernels.status().cpu_native:
        return  # The fallback makes no calls to record, and is never captured.
    settings = {"bf16": {"enabled": True}, "scheduler": {"type": "ExponentialLR", "params": {"gamma": 0.7}}}
    steps = [0, 2, 3, 1, 4, 5, 6]  # At step 1 a layer gets no gradient, and the ranks that own it capture twice more.
    expected, twin = train(configured(name, stage, **settings), steps, torch.bfloat16), Twin()
    with mock.patch.object(UpdateGraph, "obstacle", lambda weights: None), mock.patch.object(graph, "capture", twin):
        engine = train(configured(name, stage, graph_harvesting=True, **settings), steps, torch.bfloat16)
        captures, replays = twin.captures, twin.replays
        assert captures in (1, 3) and replays == len(steps) - captures
        for buffers in engine._trainer.updater.update._buffers.values():
            buffers[0] = buffers[0].clone()
        train(engine, [7], torch.bfloat16), train(expected, [7], torch.bfloat16)
        assert twin.captures == captures + 1
    assert_same_weights(engine, expected, tolerance=0)


@ranks.case(name=("adamw", "LAMB"))
def a_graph_that_cannot_be_had_is_named(name):
    with logged() as lines:
        configured(name, 1, graph_harvesting=True)
    said = [line for line in lines if "graph_harvesting" in line]
    assert [("GPU" if name == "adamw" else "LAMB") in line for line in said] == [True] * (rank_and_world()[0] == 0)


@pytest.mark.parametrize("method", ["gram", "standard"])
@pytest.mark.parametrize("shape", [(16, 48), (48, 16), (3, 8, 24)])
def test_orthogonalising_holds_up_in_the_dtypes_of_a_gpu(method, shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 1e6
    actual, expected = muon.orthogonalised(values, *muon._METHODS[method]), by_singular_values(values)
    assert (actual - expected).norm() < 0.06 * expected.norm()


def test_adagrad_takes_sparse_gradients_unless_it_decays():
    table = nn.Embedding(4, 2, sparse=True)
    before = table.weight.detach().clone()
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(TypeError, match="dense"):
        adagrad.DeepSpeedCPUAdagrad(table.parameters(), weight_decay=0.1).step()
    with pytest.warns(UserWarning, match="fp32_optimizer_states"):
        optimizer = adagrad.DeepSpeedCPUAdagrad(table.parameters(), lr=0.5, fp32_optimizer_states=False)
    optimizer.step()
    before[1] -= 0.5
    torch.testing.assert_close(table.weight.detach(), before)
    assert optimizer.state[table.weight]["exp_avg_sq"].sum() == 2


test_engine_fused = ranks.test()
