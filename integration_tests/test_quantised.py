"""Frozen weights in classes of their own. The real packages are in ecosystem/test_quantised_packages.py."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import shardwise
from multirank import run_ranks
from scenario import (
    WIDTH,
    Scenario,
    batch,
    build,
    common_folder,
    config,
    logged,
    rank_and_world,
    shard,
    start,
    train,
    train_native,
    train_plain,
)
from shardwise.zero import GatheredParameters
from shardwise_zero_partition import parts_of, segment_of
from together import STAGES, Together

ranks = Together((("shared", 2), ("deferred", 3), ("cuda", 2)))
compiling = Together((("deferred", 2),))


class Codes(nn.Parameter):
    """Its floats are only storage for integers. Like bitsandbytes' class, it builds a new one when it is moved."""

    def __new__(cls, data, requires_grad=False):
        return super().__new__(cls, data, requires_grad)

    def to(self, *args, **kwargs):
        return Codes(super().to(*args, **kwargs))

    def unpacked(self):
        return self.data.view(torch.int8).float() * 0.004


class Doubling(nn.Parameter):
    """It counts twice in a linear layer."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return 2 * result if func is F.linear else result


class Opaque(torch.Tensor):
    """Looks like a float matrix and holds int8."""

    def __new__(cls, codes, scale):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)
        self.codes, self.scale = codes, scale
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        aten, first = torch.ops.aten, args[0]
        if func in (aten.detach.default, aten.clone.default):
            return cls(func(first.codes), func(first.scale))
        if func is aten._to_copy.default:
            return cls(first.codes.to(kwargs.get("device")), first.scale.to(kwargs.get("device")))
        if func is aten.copy_.default:
            first.codes.copy_(args[1].codes)
            first.scale.copy_(args[1].scale)
            return first
        return func(*tree_map_only(cls, cls.unpacked, args), **kwargs or {})

    def unpacked(self):
        return (self.codes.float() - 1) * self.scale[:, None]


class Flat(Opaque):
    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, shape, stride):
        return Flat(inner["codes"], inner["scale"])


class Layer(nn.Module):
    def __init__(self, form):
        super().__init__()
        codes = torch.randint(-100, 100, (WIDTH, WIDTH), dtype=torch.int8)
        if form is Codes:
            self.weight = Codes(codes.view(torch.float32))
        else:
            self.weight = nn.Parameter(form(codes, torch.rand(WIDTH) * 0.01), requires_grad=False)
        self.adapter = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return F.linear(x, self.weight.unpacked()) + self.adapter(x)


class WithFlat(Scenario):
    form = Flat

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer(self.form) for _ in range(3))


class WithOpaque(WithFlat):
    form = Opaque


class WithCodes(WithFlat):
    form = Codes


class ReadFromOutside(WithFlat):
    def forward(self, x, rank=0, step=0):
        return super().forward(x) + F.linear(x.detach() + self.layers[0](x), self.layers[rank].weight)


class Recomputed(WithFlat):
    def forward(self, x, rank=0, step=0):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False).tanh()
        return x


class EditsItsCopy(WithFlat):
    def forward(self, x, rank=0, step=0):
        weight = self.layers[0].weight.unpacked()
        weight.data.mul_(3)
        return super().forward(x) @ weight.t_()


class WithDoubling(Scenario):
    def __init__(self):
        super().__init__()
        for layer in self.layers:
            layer.weight = Doubling(layer.weight.data)

    def forward(self, x, rank=0, step=0):
        return F.linear(super().forward(x), self.layers[0].weight)


def output(model):
    device = next(model.parameters()).device
    with torch.no_grad():
        return model(batch(0, 99).to(device)).cpu()


def assert_same_output(model, plain):
    torch.testing.assert_close(output(model), output(plain), atol=2e-5, rtol=0)


@ranks.case(kind=(WithCodes, WithFlat, WithOpaque), stage=STAGES)
def matches(kind, stage):
    plain = train_plain(build(kind))
    assert_same_output(train(start(stage, kind)), plain)
    assert_same_output(train_native(*shard(build(kind), stage=stage)), plain)


@ranks.case(kind=(ReadFromOutside, Recomputed, EditsItsCopy, WithDoubling))
def matches_at_stage_3(kind):
    assert_same_output(train(start(3, kind)), train_plain(build(kind)))


@ranks.case()
def a_parameter_class_is_sharded_and_keeps_its_behaviour():
    model, plain = start(3, WithCodes).module, build(WithCodes)
    weight = model.layers[0].weight
    assert weight.numel() == 0 and isinstance(weight, Codes) and type(weight).__name__ == "Codes"
    assert_same_output(model.to(weight.device), plain)
    for other in (copy.deepcopy(weight), weight.to("cpu"), type(weight)(weight.data.clone())):
        assert torch.equal(other.unpacked().cpu(), plain.layers[0].weight.unpacked())
    assert type(copy.deepcopy(weight)) is Codes


@ranks.case()
def a_rank_holds_its_share_also_between_forward_and_backward():
    engine = start(3, WithFlat)
    parts = [part for param in engine.parameters() for part in parts_of(param).values()]
    units = {segment_of(part).unit for part in parts}
    assert len(parts) == 6 and all(len(unit.weights) * rank_and_world()[1] == unit.numel for unit in units)
    saved = []

    def keep(tensor):
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = engine(batch(0, 0).to(engine.device).requires_grad_()).sum()
    matrices = [tensor for tensor in saved if tensor.shape == (WIDTH, WIDTH)]
    assert len(matrices) == 3 and all(tensor.source.values is None for tensor in matrices)
    assert all(unit.storage.unsharded is None for unit in units)
    engine.backward(loss)


@ranks.case(stage=(0, 3))
def all_ranks_start_from_the_first_ranks_codes(stage):
    model, _ = shard(build(WithFlat, seed=rank_and_world()[0]), stage=stage)
    assert_same_output(model, build(WithFlat))


@ranks.case(kind=(WithCodes, WithFlat))
def is_sharded_as_it_is_built(kind):
    model = build(kind)
    shardwise.zero.Init(model, config_dict_or_path=config(3))
    weight = model.layers[0].weight
    assert all(segment_of(stored).is_sharded for stored in parts_of(weight).values() or [weight])
    engine = shardwise.initialize(model=model, model_parameters=model.groups(), config=config(3))[0]
    assert_same_output(train(engine), train_plain(build(kind)))


@ranks.case(kind=(WithCodes, WithFlat), stages=((3, 1), (0, 3)))
def resumes_with_the_saved_codes(kind, stages):
    first = train(start(stages[0], kind), range(2))
    model = build(kind, seed=5)
    second = shardwise.initialize(model=model, model_parameters=model.groups(), config=config(stages[1]))[0]
    with common_folder() as folder:
        first.save_checkpoint(folder)
        second.load_checkpoint(folder)
    assert_same_output(train(second, range(2, 4)), train_plain(build(kind)))


@ranks.case(kind=(WithCodes, WithFlat))
def is_offloaded(kind):
    with common_folder() as folder:
        engine = start(3, kind, {"offload_param": {"device": "nvme", "nvme_path": str(folder), "max_in_cpu": 0}})
        weight = engine.module.layers[0].weight
        assert all(segment_of(stored).unit.is_offloaded for stored in parts_of(weight).values() or [weight])
        assert_same_output(train(engine), train_plain(build(kind)))
        engine.destroy()


@ranks.case(stage=(2, 3))
def state_dicts_go_both_ways(stage):
    model, other = shard(build(WithFlat), stage=stage)[0], build(WithFlat, seed=5)
    model.load_state_dict({key: value.to(model.layers[0].weight.device) for key, value in other.state_dict().items()})
    assert_same_output(model, other)
    with torch.inference_mode():
        assert_same_output(model, other)
    assert_same_output(copy.deepcopy(model), other)
    torch.save(model.state_dict(), file := io.BytesIO())
    file.seek(0)
    (plain := build(WithFlat)).load_state_dict(torch.load(file, weights_only=False))
    assert_same_output(plain, other)


@ranks.case(stage=(2, 3))
def a_conversion_that_changes_nothing_leaves_a_wrapper_in_its_units(stage):
    first, second = start(stage, WithFlat), shard(build(WithFlat, seed=5), stage=stage)[0]
    for model in (first.module, second):
        model.to(first.device).float()
    assert nn.Module._apply.__code__.co_name == "_apply" and "_apply" not in vars(copy.deepcopy(second.layers[0]))
    with common_folder() as folder:
        first.save_checkpoint(folder)
        shardwise.load(second, folder)
    assert_same_output(second, build(WithFlat))
    with pytest.raises(RuntimeError, match=r"layers.0.weight.codes is part of .* Cast or move the model before"):
        second.layers[0].double()


@ranks.case()
def a_wrapper_that_is_replaced_is_named_and_still_saved():
    def replaced(seed):
        engine = start(3, WithFlat)
        engine.module.layers[1].weight = build(WithFlat, seed).layers[1].to(engine.device).weight
        return engine

    with logged() as lines:
        first = train(replaced(1), range(2))
    assert sum("layers.1.weight, were replaced after sharding" in line for line in lines) == 1
    with common_folder() as folder:
        first.save_checkpoint(folder)
        for second in (start(3, WithFlat), replaced(2)):
            second.load_checkpoint(folder)
            assert_same_output(second, first)


class Slotted(nn.Parameter):
    __slots__ = ("factor",)

    def __deepcopy__(self, memo):
        twin = super().__deepcopy__(memo)
        twin.factor = self.factor
        return twin


@ranks.case(stage=(2, 3))
def a_parameter_class_with_slots_is_copied(stage):
    model = build()
    model.layers[0].weight = Slotted(model.layers[0].weight.data)
    model.layers[0].weight.factor = 3
    twin = copy.deepcopy(shard(model, stage=stage)[0])
    assert type(twin.layers[0].weight) is Slotted and twin.layers[0].weight.factor == 3
    assert_same_output(twin, build())


@compiling.case()
def no_compiled_graph_gets_a_sharded_wrapper():
    """Inductor's kernels would read at its address, which is null."""

    def backend(graph, inputs):
        given.extend(map(type, inputs))
        return graph.forward

    given = []
    engine = start(3, WithFlat)
    engine.compile(backend=backend)
    assert_same_output(train(engine), train_plain(build(WithFlat)))
    assert torch.Tensor in given and Flat not in given
    torch.compiler.reset()


@compiling.case(kind=(WithCodes, WithFlat), scheduled=(False, True))
def compiles(kind, scheduled):
    engine = start(3, kind, compile={"deepcompile": scheduled})
    engine.compile(backend="aot_eager")
    assert_same_output(train(engine), train_plain(build(kind)))
    torch.compiler.reset()


@ranks.case()
def the_consolidated_state_has_whole_wrappers():
    engine = start(3, WithFlat)
    whole, trained = (engine._zero3_consolidated_16bit_state_dict(flag) for flag in (False, True))
    if rank_and_world()[0] == 0:
        weight = whole["layers.0.weight"]
        assert type(weight) is Flat and type(weight.codes) is torch.Tensor
        assert torch.equal(weight.unpacked(), build(WithFlat).layers[0].weight.unpacked())
        assert list(trained) == [f"layers.{index}.adapter.weight" for index in range(3)]


@ranks.case()
def one_rank_edits_the_gathered_scales():
    model = start(3, WithFlat).module
    with GatheredParameters(model.layers[0].weight, modifier_rank=1):
        if rank_and_world()[0] == 1:
            model.layers[0].weight.scale.fill_(2)
    assert model.layers[0].weight.scale.tolist() == [2] * WIDTH


@ranks.case(kind=(WithFlat, WithOpaque), optimizer_kind=(torch.optim.AdamW, torch.optim.RMSprop))
def an_optimizer_may_list_frozen_wrappers(kind, optimizer_kind):
    def built():
        model = build(kind)
        optimizer = optimizer_kind(model.parameters(), lr=0.01)
        return model, optimizer

    model, optimizer = shardwise.shard(*built(), min_shard_size=0)
    plain, plain_optimizer = built()
    for each, its_optimizer in ((model, optimizer), (plain, plain_optimizer)):
        each(batch(0, 0).to(each.layers[0].weight.device)).square().mean().backward()
        its_optimizer.step()
    assert_same_output(model, plain)
    assert not optimizer.state[model.layers[0].weight]
    assert optimizer.state_dict()["state"].keys() == plain_optimizer.state_dict()["state"].keys()
    with common_folder() as folder:
        shardwise.save(model, folder)
        shardwise.load(model, folder)


@ranks.case()
def a_wrapper_that_is_trained_is_refused():
    with pytest.raises(ValueError, match=r"layers.0.weight is a Flat.*Freeze it"):
        shard(build(WithFlat).requires_grad_())
    model = shard(build(WithFlat), stage=1)[0].requires_grad_()
    weight = model.layers[0].weight
    with pytest.raises(RuntimeError, match=r"layers.0.weight is a Flat.*Freeze it"):
        F.linear(batch(0, 0).to(weight.device), weight).sum().backward()


@ranks.case()
def what_stays_whole_is_named():
    model = build(WithOpaque)
    model.scripted = torch.jit.script(nn.Linear(WIDTH, WIDTH, bias=False))
    model.register_buffer("packed", torch.zeros(2 << 20, dtype=torch.uint8))
    with logged() as lines:
        shard(model, stage=3)
    expected = ["layers.0.weight (96 bytes)", "scripted.weight (256 bytes)", "packed (2.0 MiB)"]
    assert len(lines) == (0 if rank_and_world()[0] else 3)
    assert all(text in line for text, line in zip(expected, lines, strict=False))


class Routed(nn.Module):
    _keep_in_fp32_modules_strict = ("router",)
    _keep_in_fp32_modules = ("body",)

    def __init__(self):
        super().__init__()
        self.body, self.router = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.router.register_buffer("shift", torch.rand(WIDTH))

    def forward(self, x):
        return self.router(self.body(x.to(self.body.weight.dtype)).to(self.router.weight.dtype))


def fp32_names(model):
    return {name for name, value in model.state_dict(keep_vars=True).items() if value.dtype == torch.float32}


ROUTER = {"router.weight", "router.bias", "router.shift"}


@ranks.case(stage=(0, 3), early=(False, True))
def listed_modules_stay_fp32(stage, early):
    settings, plain = config(stage, bf16={"enabled": True}, data_types={"buffer_dtype": "bf16"}), build(Routed)
    with shardwise.zero.Init(config_dict_or_path=settings, enabled=early):
        model = Routed()
    model.load_state_dict(plain.state_dict())
    engine = shardwise.initialize(model=model, model_parameters=model.parameters(), config=settings)[0]
    assert fp32_names(model) == ROUTER
    assert all(torch.equal(model.state_dict()[name].cpu(), plain.state_dict()[name]) for name in sorted(ROUTER))
    engine.backward(engine(batch(0, 0).to(engine.device)).square().mean())
    engine.step()
    assert 0 < (model.router.weight.cpu() - plain.router.weight).abs().max() < 0.03


@ranks.case()
def the_dtype_and_the_config_choose_what_stays_fp32():
    for dtype, expected in ((torch.bfloat16, ROUTER), (torch.float16, {*ROUTER, "body.weight", "body.bias"})):
        assert fp32_names(shardwise.shard(Routed(), None, dtype=dtype)[0]) == expected
    for patterns, expected in (
        ([], {"router.shift"}),
        (["b*.weight"], {"body.weight", "router.shift"}),
        ("auto", ROUTER),
    ):
        settings = config(3, bf16={"enabled": True}, data_types={"keep_in_fp32_modules": patterns})
        assert fp32_names(shardwise.initialize(model=Routed(), config=settings)[0].module) == expected


@ranks.case()
def a_pattern_that_is_invalid_or_matches_nothing_is_named():
    def start_with(pattern):
        settings = config(3, bf16={"enabled": True}, data_types={"keep_in_fp32_modules": [pattern]})
        shardwise.initialize(model=Routed(), config=settings)

    with pytest.raises(ValueError, match=r"keep in fp32, \['router\('\], are no valid patterns"):
        start_with("router(")
    with logged() as lines:
        start_with("ruoter")
    assert any("ruoter is to stay in fp32" in line for line in lines) == (rank_and_world()[0] == 0)


test_quantised = ranks.test()
test_compiled = pytest.mark.slow(compiling.test())


def save_or_resume(folder):
    shardwise.init_distributed()
    model, optimizer = shard(build(WithFlat, seed=rank_and_world()[1]), stage=3)
    if folder.exists():
        shardwise.load(model, folder)
    else:
        torch.distributed.barrier()
        train_native(model, optimizer)
        shardwise.save(model, folder)
    return output(model).tolist()


def test_resumes_on_another_number_of_ranks(tmp_path):
    saved, resumed = (run_ranks(save_or_resume, tmp_path / "run", world=world)[0] for world in (2, 3))
    assert resumed == saved


def test_a_plan_counts_the_codes():
    def peak(form):
        weight = form(torch.zeros(4096, 4096, dtype=torch.int8), torch.ones(4096))
        model = build(WithFlat)
        model.layers[0].weight = nn.Parameter(weight, requires_grad=False)
        rows = shardwise.planning.plan(model, ranks=4, memory="1GB", config=config(0)).rows
        return rows[0].device_bytes

    assert peak(Flat) == pytest.approx(4096 * 4100, rel=0.02)
