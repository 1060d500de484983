"""Masters as remainders, no masters, and moments in bf16 and in 8 bits, through both faces."""

import copy
import types

import pytest
import torch
from torch import nn

import shardwise
from scenario import (
    ADAM,
    WIDTH,
    Scenario,
    build,
    common_folder,
    config,
    logged,
    shard,
    start,
    train,
    train_native,
    train_plain,
    weights,
)
from shardwise import utils
from shardwise.runtime.bf16_optimizer import BF16_Optimizer
from shardwise_zero_partition import segment_of
from together import Together

BF16 = torch.bfloat16
NO_MASTERS = {"enabled": True, "bf16_master_weights_and_grads": True}
EIGHT_BITS = {"shardwise": {"optimizer_state": "8bit"}}
# The settings, and the bytes of masters and moments for each element.
FORMS = {
    "split": ({"bf16": {"enabled": True}}, 10),
    "all_bf16": ({"bf16": NO_MASTERS | {"bf16_optimizer_states": True}}, 4),
    "8bit": ({"bf16": {"enabled": True}, **EIGHT_BITS}, 4.0625),
    "fp16": ({"fp16": {"enabled": True, "loss_scale": 128, "fp16_master_weights_and_grads": True}}, 8),
    "fp32_8bit": (EIGHT_BITS, 2.0625),
}
ranks = Together([("shared", 2), ("cuda", 2)])


class Wide(Scenario):
    """Its matrices span several blocks and both ranks, and end within a block."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(WIDTH, 75), nn.Linear(75, WIDTH)])


def begin(form, stage, zero=None, **settings):
    return start(stage, Wide, zero, **FORMS[form][0], **settings)


def run(engine, steps=range(3)):
    return train(engine, steps, next(engine.parameters()).dtype)


def masters(engine):
    return [utils.safe_get_full_fp32_param(p).cpu() for p in engine.parameters()]


def moments(engine, names=("exp_avg", "exp_avg_sq")):
    return [utils.safe_get_full_optimizer_state(p, name).cpu() for p in engine.parameters() for name in names]


def bytes_for_each_element(model, update):
    units = {segment_of(p).unit for p in model.parameters()}
    tensors = [t for unit in units for t in (*unit.tensors()["masters"], *update.state_tensors(unit))]
    sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
    return sum(sizes.values()) / sum(len(unit.weights) for unit in units)


def kept_bytes(engine):
    return bytes_for_each_element(engine, engine._trainer.updater.update)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_near(actual, expected, share):
    actual, expected = (torch.cat([t.flatten() for t in tensors]) for tensors in (actual, expected))
    assert torch.dist(actual, expected) <= share * expected.norm()


@ranks.case(form=FORMS)
def a_form_is_small_follows_plain_pytorch_and_has_the_same_bits_in_every_layout(form):
    engine = run(begin(form, 3))
    assert kept_bytes(engine) == FORMS[form][1]
    plain = build(Wide)
    before = [p.detach().to(next(engine.parameters()).dtype, copy=True).float() for p in plain.parameters()]
    moved = [
        p.detach() - q
        for p, q in zip(train_plain(plain, steps=range(3)).parameters(), build(Wide).parameters(), strict=True)
    ]
    assert_near([p - q for p, q in zip(masters(engine), before, strict=True)], [p.detach() for p in moved], 0.15)
    with common_folder() as folder:
        places = [{"device": "cpu"}, {"device": "nvme", "nvme_path": str(folder)}]
        others = [begin(form, 0), begin(form, 1, graph_harvesting=engine.device.type == "cuda")]
        others += [begin(form, 2 + i, {"offload_optimizer": to, "sub_group_size": 64}) for i, to in enumerate(places)]
        for other in map(run, others):
            assert_equal(masters(other) + moments(other), masters(engine) + moments(engine))


@ranks.case(form=("split", "all_bf16", "8bit"))
def a_checkpoint_resumes_to_the_bit_and_loads_under_the_other_forms(form):
    with common_folder() as folder:
        engine = run(begin(form, 3), [0, 1])
        engine.save_checkpoint(folder)
        state = copy.deepcopy(engine.optimizer.state_dict()), weights(engine)
        for other in (begin(name, 1) for name in ("split", "all_bf16", "fp32_8bit")):
            other.load_checkpoint(folder)
            assert_near(masters(other), masters(engine), 0.004)
            assert_near(moments(other), moments(engine), 0.04)
        from_files, from_dicts = begin(form, 2), begin(form, 3)
        from_files.load_checkpoint(folder)
        assert kept_bytes(from_files) <= FORMS[form][1]
        from_dicts.optimizer.load_state_dict(state[0])  # Before the weights that its masters belong to.
        from_dicts.module.load_state_dict(state[1])
        run(engine, [2, 3])
        for resumed in (run(from_files, [2, 3]), run(from_dicts, [2, 3])):
            assert_equal(masters(resumed) + moments(resumed), masters(engine) + moments(engine))


def edit_through_data(model):
    model.layers[0].weight.data[:40].mul_(0.5)


def edit_in_place(model):
    with torch.no_grad():
        model.layers[1].weight.clamp_(-0.05, 0.05)
        model.layers[1].weight[0] = 0.25


def load_other_weights(model):
    model.load_state_dict(build(Wide, seed=1).state_dict())


def edit_gathered(model):
    with shardwise.zero.GatheredParameters(model.parameters(), modifier_rank=0):
        nn.init.constant_(model.layers[0].weight, 0.25)


def edit_a_view_on_one_rank(model):
    with shardwise.zero.GatheredParameters(model.parameters(), modifier_rank=0), torch.no_grad():
        if torch.distributed.get_rank() == 0:
            model.layers[1].weight[:5].fill_(0.25)


@ranks.case(stage=(0, 3))
def edits_reach_split_masters_as_they_reach_whole_ones(stage):
    engine = run(begin("split", stage), [0])
    for edit in (edit_through_data, edit_in_place, load_other_weights, edit_gathered, edit_a_view_on_one_rank):
        before = masters(engine)
        edit(engine.module)
        edited = weights(engine).values()
        assert_equal(masters(engine), [torch.where(m.to(BF16) == w, m, w) for m, w in zip(before, edited, strict=True)])
        run(engine, [1, 2])
        assert kept_bytes(engine) == 10


@ranks.case()
def an_unannounced_edit_is_within_half_a_step_and_a_loop_of_them_resumes():
    def step_and_halve(engine, steps):
        for step in steps:
            run(engine, [step]).layers[0].weight.detach().mul_(0.5)
            assert_equal(masters(engine)[0].to(BF16), engine.layers[0].weight.detach().cpu())
        return engine

    engine, resumed = step_and_halve(begin("split", 1), [0, 1]), begin("split", 1)
    with common_folder() as folder:
        engine.save_checkpoint(folder)
        resumed.load_checkpoint(folder)
    assert_equal(masters(step_and_halve(resumed, [2])), masters(step_and_halve(engine, [2])))
    assert_equal(masters(engine)[0], engine.layers[0].weight.detach().float().cpu())


@ranks.case()
def accessors_and_offload_states_reach_packed_state():
    engine, undisturbed = (run(begin("8bit", 3), [0]) for _ in range(2))
    with common_folder() as folder:
        engine.offload_states(device="nvme", nvme_path=str(folder))
        assert_equal(masters(engine) + moments(engine), masters(undisturbed) + moments(undisturbed))
        engine.reload_states()
    assert_equal(masters(run(engine, [1])), masters(run(undisturbed, [1])))
    param = engine.layers[0].weight
    values = torch.arange(600.0, device=engine.device).view(75, WIDTH) % 9 - 4
    utils.safe_set_full_optimizer_state(param, values, "exp_avg")
    engine.optimizer.state[param]["exp_avg"].mul_(2)
    assert_equal(utils.safe_get_full_optimizer_state(param, "exp_avg"), 2 * values)
    utils.safe_set_full_fp32_param(param, ties := torch.full_like(values, 1 + 2**-8))
    assert_equal(utils.safe_get_full_fp32_param(param), ties)


@ranks.case(name=("Lamb", "Lion", "Adagrad", "SGD", "Muon"))
def other_fused_optimizers_follow_their_fp32_form(name):
    params = {"lr": 0.02} | {"SGD": {"momentum": 0.9}, "Adagrad": {"initial_accumulator_value": 0.1}}.get(name, {})
    optimizer = {"optimizer": {"type": name, "params": params}}
    before = masters(full := start(2, Wide, **optimizer, **FORMS["split"][0]))
    with logged() as lines:
        small = start(2, Wide, **optimizer, **FORMS["8bit"][0] | ({"bf16": NO_MASTERS} if name == "Muon" else {}))
    assert any("Muon keeps" in line for line in lines) == (name == "Muon" and small.global_rank == 0)
    moves = [[p - q for p, q in zip(masters(run(engine)), before, strict=True)] for engine in (small, full)]
    assert_near(*moves, 0.3 if name in ("Lion", "Muon") else 0.05)


@ranks.case()
def torchs_adamw_is_fused_for_a_smaller_state_and_another_optimizer_is_named():
    model = build(Wide)
    settings = config(2, **FORMS["all_bf16"][0])
    del settings["optimizer"]
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    calls = []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    engine = run(shardwise.initialize(model=model, optimizer=optimizer, config=settings)[0])
    assert calls == ["before", "after"] * 3
    assert_equal(masters(engine), masters(run(begin("all_bf16", 2))))
    assert optimizer.state[model.layers[0].weight]["exp_avg"].dtype is BF16
    model = build(Wide)
    with logged() as lines:
        shard(model, torch.optim.RMSprop(model.parameters()), dtype=BF16, optimizer_state="8bit", master_weights="none")
    assert sum("has no effect: RMSprop" in line for line in lines) == 2 * (engine.global_rank == 0)
    with pytest.raises(ValueError, match="optimizer_state is '4bit'"):
        shard(build(Wide), optimizer_state="4bit")


@ranks.case()
def torchs_own_state_dict_of_a_rank_loads_once_its_optimizer_is_fused():
    def with_adamw(form):
        model, settings = build(Wide), config(2, **FORMS[form][0])
        del settings["optimizer"]
        optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
        return shardwise.initialize(model=model, optimizer=optimizer, config=settings)[0], optimizer

    (engine, own), (small, fused) = with_adamw("split"), with_adamw("all_bf16")
    run(engine, [0])
    fused.load_state_dict(state := copy.deepcopy(own.state_dict()))
    assert_equal(moments(small), [moment.to(BF16).float() for moment in moments(engine)])
    state["state"][0]["exp_avg"] = torch.zeros(3, 3)
    with pytest.raises(ValueError, match=r"layers.0.weight has the shape \(3, 3\)"):
        fused.load_state_dict(state)


@ranks.case()
def a_plain_loop_and_a_bf16_optimizer_get_what_the_config_gives():
    model, optimizer = shard(build(Wide), dtype=BF16, optimizer_state="8bit")
    train_native(model, optimizer, range(2))
    state = copy.deepcopy(optimizer.state_dict())
    optimizer.load_state_dict(state)
    assert state["state"][0]["exp_avg"].shape == (75, WIDTH)
    alone = build(Wide).to(next(model.parameters()).device, BF16)
    section = types.SimpleNamespace(**FORMS["all_bf16"][0]["bf16"])
    wrapper = BF16_Optimizer(torch.optim.AdamW(alone.parameters()), {}, section)
    wrapper.backward(alone(alone.layers[0].weight.new_ones(WIDTH)).sum())
    wrapper.step()
    assert bytes_for_each_element(alone, wrapper._updater.update) == 4
    train_native(model, optimizer, [2])
    undisturbed = train_native(*shard(build(Wide), stage=1, dtype=BF16, optimizer_state="8bit"), range(3))
    assert_equal(weights(model), weights(undisturbed))


test_on_ranks = ranks.test()
