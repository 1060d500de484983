"""Models that the engine splits by tensors and experts, against one plain process."""

import copy
import functools
import gc
import math
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

import shardwise
from scenario import common_folder, logged
from shardwise.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from shardwise_comm import RankError, connect
from shardwise_parallel import cuts_of
from together import STAGES, Together

two = Together((("deferred", 2), ("cuda", 2)))
four = Together((("shared", 4), ("cuda", 4)))
WORDS, WIDTH, HEADS, EXPERTS, MICRO_BATCHES, CLIP = 13, 16, 4, 4, 2, 0.5
ADAM = {"lr": 0.02, "eps": 0.01, "weight_decay": 0.1}
TENSOR, BY_EXPERTS, DATA = (2, 1), (1, 2), (1, 1)  # The tensor size and the expert size.


class Attention(nn.Module):
    def __init__(self, key_heads):
        super().__init__()
        self.num_heads, self.head_dim, self.num_key_value_groups = HEADS, WIDTH // HEADS, HEADS // key_heads
        self.q_proj, self.o_proj = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.k_proj, self.v_proj = (nn.Linear(WIDTH, key_heads * self.head_dim) for _ in range(2))
        self.q_norm = nn.LayerNorm(self.head_dim)

    def forward(self, x):
        q, k, v = (
            f(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for f in (self.q_proj, self.k_proj, self.v_proj)
        )
        k, v = (each.repeat_interleave(self.num_key_value_groups, 1) for each in (k, v))
        return self.o_proj(((self.q_norm(q) @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.bias = (
            nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 4),
            nn.Parameter(torch.zeros(EXPERTS, WIDTH)),
        )

    def forward(self, x, chosen, weights):
        outputs = ((x[:, None, None] @ self.up[chosen]).squeeze(2) + self.bias[chosen]).tanh()
        return (outputs * weights[..., None]).sum(1)


class Layer(nn.Module):
    def __init__(self, key_heads, dropout, lopsided):
        super().__init__()
        self.attention, self.router, self.experts = Attention(key_heads), nn.Linear(WIDTH, EXPERTS), Experts()
        self.fused, self.down, self.dropout = nn.Linear(WIDTH, 14), nn.Linear(7, WIDTH), nn.Dropout(dropout)
        if lopsided:  # The last rank's experts get nothing.
            self.router.bias.data[:2] += 20

    def forward(self, x):
        x = x + self.dropout(self.attention(x))
        x = x + self.down(F.glu(self.fused(x)))
        weights, chosen = self.router(x.flatten(0, 1)).softmax(-1).topk(2)
        return x + self.experts(x.flatten(0, 1), chosen, weights=weights).view_as(x)


class Model(nn.Module):
    def __init__(self, key_heads=2, dropout=0.0, lopsided=False, recompute=False):
        super().__init__()
        self.table, self.head = nn.Embedding(WORDS, WIDTH, padding_idx=WORDS - 1), nn.Linear(WIDTH, WORDS)
        self.head.weight, self.recompute = self.table.weight, recompute
        self.layers = nn.ModuleList(Layer(key_heads, dropout, lopsided) for _ in range(2))
        self.ep_plan = {"layers.*.experts": "ep_dispatch_experts"}
        self.tp_plan = {f"layers.*.attention.{name}_proj": "colwise" for name in "qkv"} | {
            "layers.*.attention.o_proj": "rowwise",
            "layers.*.attention.q_norm": "replicated_with_grad_allreduce",
            "layers.*.fused": "colwise_gather_output",
            "layers.*.down": "rowwise_split_input",
        }

    def get_input_embeddings(self):
        return self.table

    def get_output_embeddings(self):
        return self.head

    def forward(self, ids):
        x = self.table(ids) / 4
        for layer in self.layers:
            x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False) if self.recompute else layer(x)
        return F.cross_entropy(self.head(x)[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten())


def build(seed=0, **options):
    torch.manual_seed(seed)
    return Model(**options)


def batch(index, sample):
    """Each micro-batch has one sample for each rank of the job, of a length that no tensor group divides."""
    return torch.randint(WORDS, (1, 5 + 2 * (index % 2)), generator=torch.Generator().manual_seed(10 * index + sample))


def settings(sizes, stage, zero=None, vocabulary=False, **others):
    return {
        "train_micro_batch_size_per_gpu": sizes[0],
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": CLIP,
        "optimizer": {"type": "AdamW", "params": ADAM},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 20, "reduce_bucket_size": 600}
        | (zero or {}),
        "tensor_parallel": {"autotp_size": sizes[0], "vocab_parallel_lm_head": vocabulary},
        "expert_parallel": {"enabled": True, "autoep_size": sizes[1]},
        **others,
    }


def start(sizes, stage, model=None, optimizer=None, **others):
    """Ranks build different weights, and must all start from the first one's."""
    model = model or build(dist.get_rank())
    optimizer = optimizer and optimizer(model.parameters())
    return shardwise.initialize(model=model, optimizer=optimizer, config=settings(sizes, stage, **others))[0]


def train(engine, indices):
    size = engine.train_micro_batch_size_per_gpu()
    first = dist.get_rank() // size * size
    for index in indices:
        engine.backward(engine(torch.cat([batch(index, first + i) for i in range(size)]).to(engine.device)))
        engine.step()
    return engine


@functools.cache
def plain(steps, optimizer=None, **options):
    """The state dict, and the last gradient norm."""
    model, world = build(**options), dist.get_world_size()
    optimizer = (optimizer or torch_adam)(model.parameters())
    for step in range(steps):
        for index in range(step * MICRO_BATCHES, (step + 1) * MICRO_BATCHES):
            (model(torch.cat([batch(index, i) for i in range(world)])) / MICRO_BATCHES).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), CLIP).item()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict(), norm


def torch_adam(params):
    return torch.optim.AdamW(params, **ADAM)


def adagrad(params):
    """It makes its state before the model is split."""
    return torch.optim.Adagrad(params, lr=0.02, initial_accumulator_value=0.1)


class PlainLamb(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            step, mean, square = self.state.get(param, (1, 0, 0))
            mean, square = 0.9 * mean + 0.1 * param.grad, 0.999 * square + 0.001 * param.grad**2
            self.state[param] = step + 1, mean, square
            direction = mean / (square.sqrt() + ADAM["eps"]) + ADAM["weight_decay"] * param
            ratio = (param.norm() / direction.norm()).clamp(0.01, 10) if param.any() and direction.any() else 1
            param -= ADAM["lr"] * math.sqrt(1 - 0.999**step) / (1 - 0.9**step) * ratio * direction


class PlainMuon(torch.optim.AdamW):
    def __init__(self, params):
        params = list(params)
        super().__init__([p for p in params if p.ndim < 2], betas=(0.9, 0.95), **ADAM)
        self.momenta = {p: torch.zeros_like(p) for p in params if p.ndim >= 2}

    @torch.no_grad()
    def step(self):
        super().step()
        for param, momentum in self.momenta.items():
            x = param.grad.lerp(momentum.lerp_(param.grad, 0.05), 0.95)
            x /= torch.linalg.matrix_norm(x, keepdim=True) + 1e-7
            for _ in range(5):
                x = 3.4445 * x - 4.775 * (gram := x @ x.mT) @ x + 2.0315 * gram @ gram @ x
            param -= ADAM["lr"] * (x * max(1, x.shape[-2] / x.shape[-1]) ** 0.5 + ADAM["weight_decay"] * param)
            param.grad = None


WHOLE = {"Lamb": PlainLamb, "Muon": PlainMuon}


def start_with(name, sizes, stage, model=None, **others):
    config = settings(sizes, stage, **others) | {"optimizer": {"type": name, "params": ADAM}}
    return shardwise.initialize(model=model or build(dist.get_rank()), config=config)[0]


def assert_follows_plain(engine, tolerance=2e-5, **options):
    weights, norm = plain(engine.global_steps, **options)
    whole = engine._consolidated_16bit_state_dict()
    assert engine.get_global_grad_norm() == pytest.approx(norm, rel=10 * tolerance)
    if dist.get_rank() == 0:
        torch.testing.assert_close(dict(whole), dict(weights), atol=tolerance, rtol=0, check_dtype=False)


@two.case(sizes=(TENSOR, BY_EXPERTS, (2, 2)), stage=(0, 2, 3))
def follows_plain_pytorch(sizes, stage):
    engine = train(start(sizes, stage, vocabulary=stage == 3), range(4))
    layer = engine.module.layers[0]
    assert layer.attention.o_proj.weight.shape == (WIDTH, WIDTH // sizes[0])
    assert layer.experts.up.shape[0] == EXPERTS // sizes[1]
    assert engine.train_batch_size() == 2 * MICRO_BATCHES
    assert_follows_plain(engine)


@two.case(options=({"key_heads": 1}, {"lopsided": True}, {"recompute": True}))
def few_heads_idle_experts_and_recomputation(options):
    engine = start((2, 2) if "key_heads" in options else BY_EXPERTS, 3, build(**options))
    assert_follows_plain(train(engine, range(4)), **options)


@two.case()
def a_model_from_zero_init_with_offload():
    offload = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
    with shardwise.zero.Init():
        model = Model()
    model.load_state_dict(build().state_dict())
    assert_follows_plain(train(start((2, 2), 3, model, zero=offload, vocabulary=True), range(4)))


def resume(before, after, optimizer=None):
    """Saved in the middle of accumulation."""
    with common_folder() as folder:
        train(start(*before, optimizer=optimizer, vocabulary=True), range(3)).save_checkpoint(folder)
        exported = get_fp32_state_dict_from_zero_checkpoint(folder)
        torch.testing.assert_close(dict(exported), dict(plain(1, optimizer)[0]), atol=2e-5, rtol=0)
        engine = start(*after, build(7), optimizer)
        engine.load_checkpoint(folder)
    assert_follows_plain(train(engine, range(3, 6)), optimizer=optimizer)


@two.case()
def a_signal_reaches_the_other_parts_of_the_model():
    with common_folder() as folder:
        engine = train(start(TENSOR, 1, shardwise={"save_on_signal": str(folder)}), range(2))
        if dist.get_rank():
            signal.raise_signal(signal.SIGTERM)
        with pytest.raises(SystemExit):
            train(engine, range(2, 8))
        engine.destroy()
        engine = start(TENSOR, 1)
        engine.load_checkpoint(folder)
        assert engine.global_steps == 2
        assert_follows_plain(train(engine, range(4, 6)))


@two.case(case=range(4))
def checkpoints_load_on_other_layouts(case):
    resume(
        *[
            (((2, 2), 3), (DATA, 1)),
            ((DATA, 3), ((2, 2), 0)),
            ((TENSOR, 0), (BY_EXPERTS, 2), torch_adam),
            ((BY_EXPERTS, 1), (TENSOR, 0), adagrad),
        ][case]
    )


@mock.patch.dict("shardwise_precision._muon._METHODS", gram=((2, 3), torch.float32))  # On the device too.
def resume_with(name, before, after):
    """The vocabulary is cut unevenly, and the two halves differ in whether their slices are sharded."""
    zero = {"offload_optimizer": {"device": "cpu"}, "stage3_param_persistence_threshold": 100}
    with common_folder() as folder:
        train(start_with(name, *before, zero=zero, vocabulary=True), range(4)).save_checkpoint(folder)
        engine = start_with(name, *after, build(7))
        engine.load_checkpoint(folder)
    assert_follows_plain(train(engine, range(4, 6)), 1e-4, optimizer=WHOLE[name])


@two.case(name=WHOLE)
def lamb_and_muon_see_whole_tensors(name):
    resume_with(name, ((2, 2), 3), (BY_EXPERTS, 0))


@two.case(name=WHOLE)
def a_slice_without_a_gradient_steps_with_the_others(name):
    def whole_after(drop):
        engine = start_with(name, BY_EXPERTS, 2)
        experts = engine.module.layers[0].experts
        train(engine, range(2))
        for param in experts.parameters() if dist.get_rank() else ():
            drop(param)
        return train(engine, range(2, 4))._consolidated_16bit_state_dict()

    missing = whole_after(lambda param: param.requires_grad_(False))
    torch.testing.assert_close(missing, whole_after(lambda param: param.register_hook(torch.zeros_like)))


@two.case()
def slices_cannot_be_added_to_an_optimizer_that_needs_whole_tensors():
    model = build()
    engine = start(TENSOR, 1, model, lambda _: torch.optim.Adafactor(model.layers[0].router.parameters()))
    with pytest.raises(ValueError, match=r"down.weight is split over ranks, and Adafactor"):
        engine.optimizer.add_param_group({"params": [model.layers[0].down.bias, model.layers[0].down.weight]})
    assert len(train(engine, range(2)).optimizer.param_groups) == 1


@two.case()
def dropout_agrees_whatever_the_seeds():
    engine = start(TENSOR, 1, build(dropout=0.5))
    torch.manual_seed(dist.get_rank())
    losses = [engine(batch(0, 0).to(engine.device)).item() for _ in range(2)]
    router = train(engine, range(4)).module.layers[0].router.weight.tolist()
    first, second = connect().all_gather_object((losses, router))
    assert first == second and losses[0] != losses[1]


@two.case()
def a_dropout_layer_that_the_plan_names_differs_among_ranks():
    model, masks = build(), []
    model.layers[0].attention.q_norm = nn.Dropout(0.5)
    model.layers[0].attention.q_norm.register_forward_hook(lambda *call: masks.append((call[2] == 0).tolist()))
    router = train(start(TENSOR, 1, model), range(4)).module.layers[0].router.weight.tolist()
    first, second = connect().all_gather_object((masks, router))
    assert first[1] == second[1] and first[0][0] != second[0][0] and masks[0] != masks[2]


@two.case()
def state_dicts_copies_and_a_second_engine():
    engine = start((2, 2), 1, build(7))
    engine.module.load_state_dict(build().state_dict())
    with logged() as lines:
        own = engine.module.state_dict()
    assert len(lines) == (dist.get_rank() == 0) and own["layers.0.fused.bias"].shape == (7,)
    twin = copy.deepcopy(engine.module)
    assert_follows_plain(train(engine, range(2)))
    assert_follows_plain(train(start((2, 2), 2, twin), range(2)))

    states = connect().all_gather_object(tree_map_only(torch.Tensor, torch.Tensor.cpu, engine.optimizer.state_dict()))
    with pytest.raises(ValueError, match="another rank's slice"):
        engine.optimizer.load_state_dict(states[1 - dist.get_rank()])
    engine.optimizer.load_state_dict(states)
    assert_follows_plain(train(engine, range(2, 4)))
    with pytest.raises(ValueError, match="split already"):
        start(TENSOR, 1, twin)
    with pytest.raises(ValueError, match="slices for copies"):
        shardwise.shard(twin)
    with pytest.raises(NotImplementedError, match="cannot be compiled"):
        engine.compile()


@two.case()
def different_batches_and_an_incomplete_plan_are_errors():
    model = build()
    del model.tp_plan["layers.*.attention.q_norm"]
    engine = start(TENSOR, 0, model)
    with pytest.raises(RankError, match="differ in the input 0"):
        engine(batch(0, dist.get_rank()).to(engine.device))
    with pytest.raises(RankError, match=r"different gradients for layers.1.attention.q_norm"):
        train(engine, range(1))
    model = build()
    model.tp_plan["layers.*.attention.q_proj"] = "replicate"
    with pytest.raises(RuntimeError, match="a tp_plan that leaves that part whole"):
        train(start(TENSOR, 0, model), range(1))


@two.case(stage=(0, 3))
def one_rank_runs_a_branch_between_the_experts(stage):
    def branch(layer, args):
        return functools.reduce(lambda x, step: x + 0 * step(x), layer.tower[: 3 * dist.get_rank()], args[0])

    model = build()
    for layer in model.layers:
        layer.tower = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        layer.register_forward_pre_hook(branch)
    engine = train(start(BY_EXPERTS, stage, model, zero={"reduce_bucket_size": 100}), range(4))
    assert engine.get_global_grad_norm() == pytest.approx(plain(2)[1], rel=2e-4)


@two.case()
def edits_and_new_layers_reach_the_whole_tensor_group():
    def assert_alike(param):
        first, second = connect().all_gather_object(param.tolist())
        assert first == second

    engine = start(TENSOR, 1)
    layer = engine.module.layers[0]
    with shardwise.zero.GatheredParameters(layer.router.bias, modifier_rank=0):
        layer.router.bias.data += dist.get_rank() == 0
    assert_alike(layer.router.bias)
    torch.manual_seed(dist.get_rank())
    layer.router = nn.Linear(WIDTH, EXPERTS)
    train(start(TENSOR, 1, engine.module), range(2))
    assert_alike(layer.router.bias)


class Lora(nn.Module):
    """As PEFT's."""

    def __init__(self, base):
        super().__init__()
        self.base_layer, self.out_features = base, base.out_features
        self.lora_A = nn.ModuleDict({"a": nn.Linear(WIDTH, 2, bias=False)})
        self.lora_B = nn.ModuleDict({"a": nn.Linear(2, base.out_features, bias=False)})


@two.case()
def an_adapter_may_be_taken_away_but_not_added():
    model = build(key_heads=1)
    attention = model.layers[0].attention
    attention.v_proj = Lora(attention.v_proj)
    start(TENSOR, 1, model).destroy()
    attention.v_proj = attention.v_proj.base_layer
    assert_follows_plain(train(start(TENSOR, 1, model), range(2)), key_heads=1)
    attention.v_proj = Lora(attention.v_proj)
    with pytest.raises(ValueError, match="v_proj got an adapter after"):
        start(TENSOR, 1, model)


def with_rule(pattern, style):
    return lambda model: model.tp_plan.update({pattern: style})


REFUSALS = {
    "has no tp_plan": (TENSOR, lambda model: model.tp_plan.clear(), {}),
    "has no ep_plan": (BY_EXPERTS, lambda model: model.ep_plan.clear(), {}),
    'router cannot be split: its style is "packed"': (TENSOR, with_rule("layers.*.router", "packed"), {}),
    "q_norm cannot be split: it is a LayerNorm": (TENSOR, with_rule("layers.*.attention.q_norm", "colwise"), {}),
    "down cannot be split: .* 7 features": (TENSOR, with_rule("layers.*.down", "rowwise"), {}),
    "q_proj cannot be split: it has 3 heads": (TENSOR, lambda m: setattr(m.layers[1].attention, "num_heads", 3), {}),
    "on the meta device": (TENSOR, lambda model: model.layers[1].to("meta"), {}),
    "Adafactor is not known": (TENSOR, lambda model: None, {"optimizer": {"type": "Adafactor"}}),
    "divides their number": ((1, 3), lambda model: None, {}),
    'cannot be "auto"': (TENSOR, lambda model: None, {"zero_optimization": {"stage": "auto"}}),
}


@two.case()
def what_cannot_be_split_is_refused_and_left_whole():
    for message, (sizes, change, others) in REFUSALS.items():
        change(model := build())
        with pytest.raises(ValueError, match=message):
            shardwise.initialize(model=model, config=settings(sizes, 1) | others)
        assert not cuts_of(model) and not any("forward" in vars(module) for module in model.modules())
        assert [p.shape for p in model.parameters()] == [p.shape for p in build().parameters()]


@two.case()
def tp_model_init_gives_the_size_and_trainers_batch_size_is_taken():
    model = shardwise.tp_model_init(build(), 2, torch.float32)
    config = settings(TENSOR, 2, train_batch_size=2 * 2 * MICRO_BATCHES)
    with pytest.raises(shardwise.ConfigError, match="tp_size=2"):
        shardwise.initialize(model=model, config=config | {"tensor_parallel": {"autotp_size": 1}})
    with common_folder() as folder, pytest.raises(shardwise.ConfigError, match="train_batch_size: duplicate key"):
        (file := Path(folder, f"{dist.get_rank()}.json")).write_text('{"train_batch_size": 2, "train_batch_size": 4}')
        shardwise.initialize(model=model, config=file)
    del config["tensor_parallel"]
    engine = shardwise.initialize(model=model, config=config)[0]
    assert (engine.train_batch_size(), engine.mpu.get_tensor_model_parallel_world_size()) == (2 * MICRO_BATCHES, 2)
    assert_follows_plain(train(engine, range(2)))


@two.case(precision=("bf16", "fp16"))
def in_16_bits(precision):
    scale = {"loss_scale": 64} if precision == "fp16" else {}
    engine = train(start((2, 2), 3, build(lopsided=True), **{precision: {"enabled": True, **scale}}), range(4))
    assert math.isfinite(engine.get_global_grad_norm())
    assert_follows_plain(engine, 0.1 if precision == "bf16" else 0.02, lopsided=True)


def shard(sizes, stage, model=None, optimizer=torch_adam, **keywords):
    model = model or build(dist.get_rank())
    keywords |= {"tensor_parallel": sizes[0], "expert_parallel": sizes[1], "split_vocabulary": sizes[0] > 1}
    return shardwise.shard(model, optimizer(model.parameters()), stage=stage, min_shard_size=20, **keywords)


def go_backward(model, step):
    rank, shares = shardwise.data_share(model)
    for index in range(step * MICRO_BATCHES, (step + 1) * MICRO_BATCHES):
        ids = torch.cat([batch(index, i) for i in range(rank, dist.get_world_size(), shares)])
        (model(ids.to(connect().device)) / MICRO_BATCHES).backward()


def plain_loop(sizes, stage):
    """It clips by torch's function, and the engine resumes it."""
    model, optimizer = shard(sizes, stage, optimizer=adagrad)
    whole = build()
    for index in range(MICRO_BATCHES):
        (whole(torch.cat([batch(index, i) for i in range(dist.get_world_size())])) / MICRO_BATCHES).backward()
    go_backward(model, 0)
    cuts = cuts_of(model)
    for param, wanted in zip(model.parameters(), (each.grad for each in whole.parameters()), strict=True):
        torch.testing.assert_close(param.grad.clone().cpu(), cuts[param].slice_of(wanted) if param in cuts else wanted)
        assert param.grad.abs().max().item() == pytest.approx(wanted.abs().max().item(), abs=1e-6)
    norm = nn.utils.clip_grad_norm_(model.parameters(), CLIP)
    assert norm.item() == pytest.approx(plain(1, adagrad)[1], rel=1e-5)
    optimizer.step()
    with common_folder() as folder:
        shardwise.save(model, folder)
        engine = start(DATA, 1, build(7), adagrad)
        engine.load_checkpoint(folder)
    assert_follows_plain(train(engine, range(2, 4)), optimizer=adagrad)


@two.case(case=((TENSOR, 0), (BY_EXPERTS, 3)))
def by_the_keywords_of_shard(case):
    plain_loop(*case)


@two.case()
def a_plain_loop_cannot_go_wrong_unseen():
    for other in ({"compile": True}, {"stage": "auto"}, {"experts": {}}):
        with pytest.raises(ValueError, match=f"expert_parallel cannot go with {next(iter(other))}"):
            shardwise.shard(build(), expert_parallel=2, **other)
    model, _ = shard(BY_EXPERTS, 1)
    go_backward(model, 0)
    with pytest.raises(RuntimeError, match="up is split by experts"):
        model.layers[0].experts.up.grad = model.layers[0].experts.up.grad.clone()
    model, optimizer = shard(TENSOR, 1)
    go_backward(model, 0)
    own_norm = torch.cat([param.grad.flatten() for param in model.parameters()]).norm()
    nn.utils.clip_grads_with_norm_(model.parameters(), 0.01, own_norm)
    with pytest.raises(RankError, match="max_norm"):
        optimizer.step()


test_on_two_ranks = two.test()


@four.case(sizes=(TENSOR, BY_EXPERTS, (2, 4), (4, 1)), stage=STAGES[1::2])
def beside_data_parallelism(sizes, stage):
    assert_follows_plain(train(start(sizes, stage, vocabulary=True), range(4)))


@four.case()
def checkpoints_load_on_other_mixes():
    resume(((2, 4), 3), ((4, 1), 1))
    resume((TENSOR, 1), (BY_EXPERTS, 3), torch_adam)


@four.case(name=WHOLE)
def lamb_and_muon_on_sharded_slices(name):
    resume_with(name, ((2, 2), 3), ((2, 4), 1))


@four.case()
def a_plain_loop_beside_data_parallelism():
    plain_loop((2, 4), 2)


class Wide(nn.Module):
    """Layers of four matrices, and a tied pair. An initialiser reads the children's, which must be whole then."""

    pp_plan = ("first", "layers", "last")
    tp_plan = {"layers.*.0": "colwise", "layers.*.1": "rowwise"}  # noqa: RUF012
    ep_plan = {"layers.*.2": "ep_dispatch_experts"}  # noqa: RUF012
    SIDE = 256

    def __init__(self):
        super().__init__()
        linear = functools.partial(nn.Linear, self.SIDE, self.SIDE, bias=False)
        self.first = linear()
        self.layers = nn.ModuleList(nn.Sequential(*(linear() for _ in range(4))) for _ in range(8))
        self.last = linear()
        self.last.weight = self.first.weight

    def reset_parameters(self):
        self.layers[0][0].weight.mul_(self.layers[3][1].weight.norm())


@four.case(keyword=("tensor_parallel", "expert_parallel", "pipeline_stages"), how=("meta", "zero.Init"))
def start_up_holds_little_more_than_the_shards(keyword, how):
    def built():
        torch.manual_seed(dist.get_rank())
        with torch.device("meta") if how == "meta" else shardwise.zero.Init():
            return Wide()

    whole = {name: each.clone() for name, each in shardwise.shard(built())[0].state_dict().items()}
    if on_device := connect().device.type == "cuda":
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    with mock.patch("shardwise_zero_partition._params.unsettled._LEAST_BATCH", 0):  # It is half of this small model.
        model, _ = shardwise.shard(built(), min_shard_size=0, **{keyword: 2})
    if on_device:
        peak, final = (each - before for each in (torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()))
        print(f"In matrices: a peak of {peak / 4 / Wide.SIDE**2:.2f}, for {final / 4 / Wide.SIDE**2:.2f} at the end")
        assert peak - final < 7 * 4 * Wide.SIDE**2
    cuts = cuts_of(model)
    for name, param in model.named_parameters():
        assert torch.equal(param, cuts[param].slice_of(whole[name]) if param in cuts else whole[name]), name
    assert model.last.weight is model.first.weight


test_on_four_ranks = four.test()
