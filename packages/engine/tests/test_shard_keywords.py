"""Each keyword of `shard` does what the engine's config does, and bad ones are named."""

import copy
import inspect
import io
import math
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import shardwise
from scenario import (
    ADAM,
    WIDTH,
    Scenario,
    assert_same_weights,
    build,
    check_native,
    common_folder,
    logged,
    shard,
    start,
    train,
    train_native,
    train_plain,
    weights,
)
from shardwise._native.keywords import TUNING
from shardwise.planning import PlanError
from shardwise.settings import Compile, LossScale, Offload, Offloading, Telemetry
from shardwise_comm import RankError, connect
from shardwise_zero_partition import segment_of
from together import STAGES, Together

ranks = Together((("shared", 2), ("torch", 2), ("deferred", 2), ("cuda", 2)))
four = Together((("shared", 4), ("torch", 4)))


class Accumulating(Scenario):
    steps, accumulate, clip = 7, 2, 0.05  # More steps than the compiler's warm-up.


class Clipped(Scenario):
    clip = 0.05


def shard_elements(model):
    return sum(len(unit.weights) for unit in {segment_of(p).unit for p in model.parameters()})


@ranks.case(stage=STAGES)
def the_same_objects_come_back_with_true_sizes(stage):
    model = build()
    params, optimizer = list(model.parameters()), torch.optim.AdamW(model.parameters())
    assert shardwise.shard(model, optimizer, stage=stage, min_shard_size=0) == (model, optimizer)
    assert list(map(id, params)) == list(map(id, model.parameters()))
    assert [p.numel() for p in params] == [p.numel() for p in build().parameters()]
    assert not any(hasattr(p, "ds_tensor") or hasattr(p, "ds_id") for p in params)
    assert all(isinstance(p, nn.Parameter) for p in params)


@ranks.case(size=(0, WIDTH, WIDTH + 1, WIDTH * WIDTH + 1))
def smaller_parameters_stay_whole(size):
    model, _ = shard(build(), min_shard_size=size)
    for param in model.parameters():
        assert segment_of(param).unit.policy.shards_parameters == (param.numel() >= size)


@ranks.case(stage=STAGES, name=("bf16", "fp16"))
def sixteen_bits_give_the_engines_weights(stage, name):
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[name]
    engine = train(start(stage, **{name: {"enabled": True}}), dtype=dtype)
    model, optimizer = shard(build(), stage=stage, dtype=dtype)
    model.loss = lambda call, x, *rest: Scenario.loss(model, call, x.to(dtype), *rest)
    assert_same_weights(train_native(model, optimizer), engine, 0)


@ranks.case(stage=(1, 3))
def inputs_are_cast_and_autocast_is_entered(stage):
    x = torch.ones(WIDTH, device=connect().device)
    assert shard(build(), stage=stage, dtype=torch.bfloat16)[0](x=x).dtype == torch.bfloat16
    model, _ = shard(build(), stage=stage, autocast=torch.bfloat16)
    assert (model(x).dtype, model.layers[0].weight.dtype) == (torch.bfloat16, torch.float32)
    assert not torch.is_autocast_enabled(x.device.type)


@ranks.case(stage=(0, 3))
def fp16_needs_a_scaled_loss_and_skips_an_overflow(stage):
    model, optimizer = shard(build(), stage=stage, dtype=torch.float16, loss_scale=LossScale(initial=8, hysteresis=1))
    x, one = torch.ones(WIDTH, device=connect().device), torch.ones((), requires_grad=True)
    before = weights(model)
    shardwise.scale_loss(model, model(x).sum() * (math.inf if dist.get_rank() else 1)).backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.testing.assert_close(weights(model), before, atol=0, rtol=0)
    assert shardwise.scale_loss(model, one) == 4
    with pytest.raises(RuntimeError, match="scale_loss"):
        model(x).sum().backward()


@ranks.case(stage=STAGES)
def the_step_clips_only_if_asked(stage):
    model, optimizer = shard(build(), stage=stage, max_norm=Clipped.clip)
    assert_same_weights(train_native(model, optimizer), train_plain(build(Clipped)))


@ranks.case(stage=(1, 3), place=("cpu", "nvme"))
def offload(stage, place):
    with common_folder() as folder:
        keywords = {"offload_optimizer": place, "offload_params": place if stage == 3 else None}
        path = folder if place == "nvme" else None
        model, optimizer = shard(build(Accumulating), stage=stage, offload_path=path, **keywords)
        unit = segment_of(model.layers[0].weight).unit
        assert unit.state_is_offloaded or (place == "cpu" and unit.device.type == "cpu")
        assert_same_weights(train_native(model, optimizer), train_plain(build(Accumulating)))


@ranks.case(stage=(1, 2, 3), compile=(True, "without passes"))
def compiling(stage, compile):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compile = compile is True or Compile(schedule_communication=False)
    check_native(Accumulating, stage, compile=compile, compile_options={"backend": backend})
    assert graphs


class Bare(nn.Module):
    """With no stack of layers, and with a word in its code that gradients have too."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return {"grad": x @ self.weight}


@ranks.case(stage=(0, 3))
def a_model_compiles_as_one_graph(stage):
    torch.compiler.reset()
    model, options = Bare(), {"backend": "eager", "fullgraph": True}
    shard(model, torch.optim.AdamW(model.parameters()), stage=stage, compile=True, compile_options=options)
    model(torch.full((WIDTH,), 2.0, device=model.weight.device))["grad"].backward()
    assert model.weight.grad.tolist() == [2.0] * WIDTH


@ranks.case(stage=(1, 3))
def the_users_own_torch_compile(stage):
    torch.compiler.reset()
    model, optimizer = shard(build(Clipped), stage=stage)
    model.compile(backend="aot_eager")
    assert_same_weights(train_native(model, optimizer), train_plain(build(Clipped)))


@ranks.case()
def auto_plans_a_stage():
    with logged("INFO") as lines:
        check_native(Clipped, "auto", device_memory="8GB")
    assert any('stage="auto"' in line for line in lines) == (dist.get_rank() == 0)
    with pytest.raises(PlanError, match="device_memory"):
        shard(build(), stage="auto", device_memory="1KiB")


@ranks.case()
def a_meta_model_is_built_in_shards():
    with torch.device("meta"):
        model = Scenario()
    model, optimizer = shard(model)
    plain = build()
    plain.load_state_dict(weights(model))
    assert_same_weights(train_native(model, optimizer), train_plain(plain))


@ranks.case(stage=STAGES)
def copies_and_pickles_are_plain_models(stage):
    model, _ = shard(build(), stage=stage, autocast=torch.bfloat16)
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert {type(p) for p in twin.parameters()} == {nn.Parameter}
        assert_same_weights(train_plain(twin.cpu()), train_plain(build()))
        with pytest.raises(ValueError, match="not a part or a copy"):
            shardwise.wait_for_save(twin)


@ranks.case()
def telemetry():
    with common_folder() as folder, logged("INFO") as lines:
        wanted = Telemetry(log_every=2, timings=True, csv=str(folder))
        train_native(*shard(build(), telemetry=wanted, batch_size=4))
        if dist.get_rank() == 0:
            assert [line for line in lines if "step 4" in line.replace("=", " ")], lines
            (rates,) = folder.rglob("*lr.csv")
            assert rates.read_text().splitlines()[-1] == f"32,{ADAM['lr']}"


@ranks.case()
def what_has_no_effect_is_named():
    def named(*, trains=True, effective=(), **keywords):
        model = build()
        with logged() as lines:
            shardwise.shard(model, torch.optim.Adam(model.parameters()) if trains else None, **keywords)
        names = {line.partition(" has no effect, because ")[0] for line in lines}
        assert names == (keywords.keys() - {"stage", *effective} if dist.get_rank() == 0 else set()), lines

    named()
    named(stage=2, offload_params="cpu", offload_path="x", tokens=8, compile_options={"mode": "default"})
    named(stage=1, min_shard_size=5, prefetch=5, max_live=5, max_reuse_distance=5, resident_total=5)
    named(gather_bucket=5, batch_size=4, element_wise=True, cast_inputs=False, sparse_embeddings=True)
    named(trains=False, max_norm=1.0, loss_scale=4, fused=False, offload_optimizer="cpu", buffer_dtype=torch.float32)
    named(dtype=torch.float64, grad_dtype=torch.float32, reduce_dtype=torch.float32, effective=["dtype"])
    working = {"prefetch": 5, "min_shard_size": 5, "grad_dtype": torch.bfloat16, "max_norm": 1.0}
    named(**working, effective=working)
    model = build()
    with logged() as lines:
        shard(model, uncounted=model.layers[0].parameters(), offloading=Offloading(threads=2))
    assert {line.split()[0] for line in lines} == (set() if dist.get_rank() else {"uncounted", "offloading.threads"})


@ranks.case()
def a_loss_scale_without_fp16_is_named_as_the_cause():
    model, _ = shard(build(), loss_scale=128)
    with pytest.raises(RuntimeError, match="with a loss_scale needs a scaled loss"):
        model(torch.ones(WIDTH, device=connect().device)).sum().backward()


@ranks.case(keyword=("stage", "max_norm", "dtype"))
def ranks_must_agree(keyword):
    value = {"stage": 1, "max_norm": 1.0, "dtype": torch.bfloat16}[keyword]
    with pytest.raises(RankError, match=keyword):
        shard(build(), **({keyword: value} if dist.get_rank() else {}))


test_keywords = ranks.test()


@four.case(shape=((4,), (2, 2), (4, 1)), stage=STAGES)
def a_mesh_says_where_to_shard(shape, stage):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    model, optimizer = shard(build(Accumulating), stage=stage, mesh=mesh)
    assert segment_of(model.layers[0].weight).unit.transport.world_size == (shape[-1] if stage else 4)
    assert_same_weights(train_native(model, optimizer), train_plain(build(Accumulating)))


test_meshes = four.test()


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"stage": 4}, ValueError, "Choose 0, 1, 2, 3"),
        ({"stage": True}, ValueError, "stage is True"),
        ({"dtype": "bf16"}, ValueError, "torch.bfloat16"),
        ({"min_shard_size": -1}, ValueError, "min_shard_size is -1"),
        ({"min_shard_sise": 1}, TypeError, "Did you mean min_shard_size"),
        ({"prefetch": "a lot"}, ValueError, "prefetch is 'a lot'"),
        ({"max_norm": math.nan}, ValueError, "max_norm is nan"),
        ({"loss_scale": 0}, ValueError, "more than 0"),
        ({"offload_optimizer": "disk"}, ValueError, 'Choose "cpu", "nvme"'),
        ({"offload_optimizer": "nvme"}, ValueError, "offload_path"),
        ({"offload_params": "cpu", "offloading": Offloading()}, ValueError, "Not both"),
        ({"offloading": Offloading(optimizer=Offload(device="gpu"))}, ValueError, "offloading.optimizer.device"),
        ({"compile": "yes"}, TypeError, "shardwise.settings.Compile"),
        ({"telemetry": {"timings": True}}, TypeError, "shardwise.settings.Telemetry"),
        ({"stage": "auto", "device_memory": 80}, ValueError, "device_memory is 80"),
        ({"mesh": (2, 2)}, TypeError, "DeviceMesh"),
        ({"uncounted": [torch.ones(3)]}, ValueError, r"uncounted has a tensor of shape \(3,\)"),
        ({"experts": {"weight": None}}, ValueError, "experts has 'weight', which is no parameter"),
        ({"fused": "no"}, TypeError, "fused must be True or False"),
    ],
)
def test_bad_keywords_are_named_before_anything_starts(keywords, error, message):
    model = nn.Linear(2, 2)
    with pytest.raises(error, match=message):
        shardwise.shard(model, torch.optim.SGD(model.parameters()), **keywords)
    assert type(model.weight) is nn.Parameter and not dist.is_initialized()


def test_the_manual_names_every_keyword():
    manual = (Path(__file__).parents[3] / "docs" / "shard.md").read_text()
    names = [*inspect.signature(shardwise.shard).parameters, *TUNING]
    assert [name for name in names if f"`{name}`" not in manual] == ["tuning"]
