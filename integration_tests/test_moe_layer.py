"""DeepSpeed's MoE layer, its distributed attention and its gathering of slices, against one plain process."""

import copy
import functools
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shardwise
from scenario import common_folder, config, logged
from shardwise.module_inject.layers import GatherReplacedLayerParams
from shardwise.moe.layer import MoE
from shardwise.moe.utils import split_params_into_different_moe_groups_for_optimizer
from shardwise.sequence.layer import DistributedAttention
from shardwise.utils import groups
from shardwise.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from shardwise.zero import GatheredParameters
from together import Together

two = Together((("deferred", 2), ("cuda", 2)))
four = Together((("shared", 4),))
WIDTH, EXPERTS, CLIP, FACTOR = 6, 4, 0.5, 0.7
ADAM = {"lr": 0.02, "eps": 0.01, "weight_decay": 0.1}


class Expert(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("gain", torch.ones(WIDTH))
        self.shift = 0.0

    def forward(self, x):
        return super().forward(x).tanh() * self.gain.to(x.dtype) + self.shift, None

    def get_extra_state(self):
        return self.shift

    def set_extra_state(self, state):
        self.shift = state


class Model(nn.Module):
    def __init__(self, sizes=(1, 1), **options):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)
        self.tp_plan = {"up": "colwise", "down": "rowwise"}
        options |= {"capacity_factor": FACTOR, "min_capacity": 1, "top2_2nd_expert_sampling": False}
        self.layers = nn.ModuleList(
            MoE(WIDTH, Expert(), EXPERTS, size, k, **options) for k, size in zip((2, 3), sizes, strict=True)
        )

    def forward(self, x, run=MoE.__call__):
        x, total = self.down(self.up(x).tanh()), 0
        for layer in self.layers:
            output, loss, _ = run(layer, x)
            x, total = x + output, total + loss
        return x.square().mean() + total


def by_hand(layer, x):
    """One token at a time."""
    k, experts = layer.deepspeed_moe.gate.k, layer.deepspeed_moe.experts.deepspeed_experts
    chances = layer.deepspeed_moe.gate.wg(x).softmax(1)
    chosen = chances.topk(k).indices.tolist()
    routes = [(token, row[turn]) for turn in range(k) for token, row in enumerate(chosen)]
    counted = routes[: len(x)] if k == 2 else list(routes)
    if k > 2:
        routes.sort(key=lambda route: -chances[route].item())
    room, kept = [math.ceil(len(x) / EXPERTS * FACTOR * k)] * EXPERTS, [[] for _ in x]
    for token, expert in routes:
        room[expert] -= 1
        kept[token] += [expert] * (room[expert] >= 0)
    rows = [
        sum((experts[e](x[t])[0] * chances[t, e] / chances[t, some].sum() for e in some), torch.zeros(WIDTH))
        for t, some in enumerate(kept)
    ]
    return torch.stack(rows), sum(chances[:, e].mean() for _, e in counted) * EXPERTS / len(counted), None


def build():
    torch.manual_seed(0)
    model = Model()
    for expert in (each for each in model.modules() if isinstance(each, Expert)):
        expert.reset_parameters()
        expert.gain.uniform_(0.5, 1.5)
        expert.shift = torch.rand(()).item()
    return model


def batch(step, rank):
    """The ranks have different numbers of tokens."""
    return torch.randn(7 + 4 * (rank % 2), WIDTH, generator=torch.Generator().manual_seed(10 * step + rank))


@functools.cache
def plain(steps, ranks):
    model = build()
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    for step in range(steps):
        for param in model.parameters():  # An expert without tokens has a gradient too.
            param.grad = torch.zeros_like(param)
        for rank in range(ranks):
            (model(batch(step, rank), by_hand) / ranks).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), CLIP).item()
        optimizer.step()
    return model.state_dict(), norm


def start(sizes, stage, model=None, mpu=None, **settings):
    model = model or Model(sizes)
    params = split_params_into_different_moe_groups_for_optimizer({"params": model.parameters(), "name": "all"})
    settings = config(stage, gradient_clipping=CLIP, optimizer={"type": "AdamW", "params": ADAM}, **settings)
    engine = shardwise.initialize(model=model, model_parameters=params, config=settings, mpu=mpu)[0]
    model.load_state_dict(build().state_dict())
    return engine


def train(engine, steps):
    for step in range(engine.global_steps, engine.global_steps + steps):
        engine.backward(engine(batch(step, engine.data_parallel_group.rank()).to(engine.device)))
        engine.step()
    return engine


def assert_follows_plain(engine):
    weights, norm = plain(engine.global_steps, engine.dp_world_size)
    whole = engine._consolidated_16bit_state_dict()
    assert engine.get_global_grad_norm() == pytest.approx(norm, rel=1e-4)
    if dist.get_rank() == 0:
        torch.testing.assert_close(dict(whole), dict(weights), atol=2e-5, rtol=0)


def resume(before, after, **settings):
    with common_folder() as folder, logged() as lines:
        engine = train(start(*before), 2)
        assert_follows_plain(engine)
        engine.save_checkpoint(folder)
        expected = {name: value for name, value in plain(2, engine.dp_world_size)[0].items() if "extra" not in name}
        exported = get_fp32_state_dict_from_zero_checkpoint(folder)
        torch.testing.assert_close(dict(exported), expected, atol=2e-5, rtol=0)
        engine = start(*after, **settings)
        for expert in (each for each in engine.modules() if isinstance(each, Expert)):
            expert.shift = expert.gain.zero_().sum().item()
        engine.load_checkpoint(folder)
    assert_follows_plain(train(engine, 2))
    assert not lines


@two.case(case=range(2))
def trains_and_resumes_with_other_sizes(case):
    resume(*[(((2, 2), 3), ((1, 1), 1)), (((1, 2), 0), ((2, 1), 2))][case])


@two.case()
def a_model_from_zero_init_and_its_copy():
    with shardwise.zero.Init():
        model = Model((2, 1))
    twin = copy.deepcopy(start((2, 1), 3, model).module)
    with pytest.raises(ValueError, match="slices for copies"):
        shardwise.shard(twin)
    assert_follows_plain(train(start((2, 1), 1, twin), 2))
    assert groups._get_expert_parallel_rank(groups._get_max_expert_size_name()) == dist.get_rank()


@two.case(options=({"noisy_gate_policy": "RSample", "use_residual": True}, {"noisy_gate_policy": "Jitter"}))
def one_expert_for_each_token(options):
    layer = MoE(WIDTH, nn.Identity(), EXPERTS, 2, capacity_factor=0.5, min_capacity=0, **options)
    engine = shardwise.initialize(model=layer, config=config(2))[0]
    x = batch(0, 1).to(engine.device)
    used = torch.arange(len(x), device=x.device) > 0
    output, loss, counts = engine(x, used)
    engine.backward(output.sum() + loss)
    assert counts.sum() == len(x) - 1
    layer.eval().deepspeed_moe.gate.drop_tokens = False
    expected = x * layer.deepspeed_moe.gate.wg(x).softmax(1).amax(1, keepdim=True)
    torch.testing.assert_close(layer.deepspeed_moe(x, used).cpu(), (expected * used[:, None]).cpu())


@two.case()
def sizes_that_do_not_fit():
    with pytest.raises(RuntimeError, match="does not know its ranks"):
        Model((2, 2))(batch(0, 0))
    with pytest.raises(ValueError, match="ep_size=4, and there are 2"):
        start((4, 1), 0)


@two.case(layout=("tokens first", "batch first", "heads second"))
def distributed_attention(layout):
    """Three key heads, so the ranks get two and one."""
    rank, device = dist.get_rank(), shardwise.get_accelerator().current_device_name()
    order, arguments, batch_dim = {
        "tokens first": ((2, 0, 1, 3), (2, 0), 1),
        "batch first": ((0, 2, 1, 3), (2, 0), 0),
        "heads second": ((0, 1, 2, 3), (1, 2), 0),
    }[layout]
    back = [order.index(dim) for dim in range(4)]
    torch.manual_seed(0)
    whole = [torch.randn(3, heads, 10, 4, requires_grad=True) for heads in (6, 3, 3)]
    attend = functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    expected = attend(*whole)
    expected.sin().sum().backward()

    def local(*inputs):
        output = attend(*(x.permute(back) for x in inputs)).permute(order)
        return output.flatten(2) if batch_dim else output

    def own(x):
        return x.detach().chunk(2, 2)[rank].permute(order)

    inputs = [own(x).to(device).requires_grad_() for x in whole]
    attention = DistributedAttention(local, dist.group.WORLD, *arguments, validate_shards=True)
    output = attention(*inputs, batch_dim)
    output.sin().sum().backward()
    torch.testing.assert_close(output.cpu().flatten(2), own(expected).flatten(2))
    torch.testing.assert_close([x.grad.cpu() for x in inputs], [own(x.grad) for x in whole])
    with pytest.raises(ValueError, match=r"query sequence lengths are \[5, 4\]"):
        attention(inputs[0].narrow(order.index(2), 0, 5 - rank), *inputs[1:], batch_dim)


def gathers_slices(stage):
    engine = start((1, 1), stage, tensor_parallel={"autotp_size": 2})
    model, first = engine.module, build()
    weight = model.down.weight
    with torch.no_grad():
        weight.zero_()
    with logged() as lines:
        with GatherReplacedLayerParams([weight], model), GatheredParameters([weight], modifier_rank=0):
            if dist.get_rank() == 0:
                weight.data.copy_(first.down.weight)
        train(engine, 1)
        with GatheredParameters([weight]), GatherReplacedLayerParams(model.parameters(), engine):
            assert getattr(weight, "ds_shape", weight.shape) == (WIDTH, 8)
            found = {name: param.clone().cpu() for name, param in model.named_parameters()}
            model.down.load_state_dict(model.down.state_dict())
            with pytest.raises(RuntimeError, match="cannot run inside"):
                model.up(batch(0, 0).to(engine.device))
            with pytest.raises(RuntimeError, match="saving needs their slices"):
                engine._consolidated_16bit_state_dict()
    expected = plain(1, engine.dp_world_size)[0]
    torch.testing.assert_close(found, {name: expected[name] for name in found}, atol=2e-5, rtol=0)
    assert weight.shape == (WIDTH, 4) and not lines
    assert_follows_plain(train(engine, 1))


@two.case(stage=(0, 3))
def slices_are_whole_inside_the_block(stage):
    gathers_slices(stage)


test_on_two_ranks = two.test()


@four.case()
def experts_with_several_holders():
    resume(((2, 4), 3), ((4, 2), 2), use_data_before_expert_parallelism=True)


@four.case(stage=(1, 3))
def sharded_slices_are_whole_inside_the_block(stage):
    gathers_slices(stage)


@four.case()
def beside_tensor_parallelism():
    assert_follows_plain(train(start((2, 1), 3, tensor_parallel={"autotp_size": 2}), 2))


@four.case()
def with_an_mpu_whose_tensor_ranks_built_other_experts():
    class Mpu:
        tensor = dist.new_subgroups(2)[0]
        data = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]
        get_model_parallel_rank, get_model_parallel_group, get_data_parallel_group = (
            staticmethod(each) for each in (tensor.rank, lambda: Mpu.tensor, lambda: Mpu.data)
        )

    torch.manual_seed(dist.get_rank())
    model = Model((2, 1))
    weight = model.layers[0].deepspeed_moe.experts.deepspeed_experts[0].weight
    weight.tensor_model_parallel = True
    shardwise.initialize(model=model, config=config(0), mpu=Mpu)
    found = [None] * 4
    dist.all_gather_object(found, weight.tolist())
    assert found[0] == found[1] != found[2] == found[3]
    with common_folder() as folder:
        train(start((2, 1), 1, model, Mpu), 1).save_checkpoint(folder)
        engine = start((1, 2), 2, mpu=Mpu)
        engine.load_checkpoint(folder)
    assert_follows_plain(train(engine, 1))


test_on_four_ranks = four.test()
