"""`BF16_Optimizer` and `FP16_Optimizer`, alone and from `initialize`, beside mixed precision in plain PyTorch."""

import copy
import math
import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise
from scenario import ADAM, Scenario, batch, build, common_folder, config, logged, rank_and_world, start
from shardwise.ops.adam import FusedAdam
from shardwise.runtime.bf16_optimizer import BF16_Optimizer
from shardwise.runtime.fp16.fused_optimizer import FP16_Optimizer
from shardwise.utils import safe_get_full_fp32_param
from together import Together

ranks = Together((("shared", 2), ("deferred", 3), ("cuda", 2)))
BF16 = torch.bfloat16
MICRO_BATCHES = 2


class Grouped(Scenario):
    """Its groups interleave within a unit, and one parameter is frozen."""

    accumulate = MICRO_BATCHES

    def __init__(self):
        super().__init__()
        self.layers[0].bias.requires_grad_(False)

    def groups(self):
        weights, biases = ([getattr(layer, name) for layer in self.layers] for name in ("weight", "bias"))
        return [{"params": weights}, {"params": biases, "weight_decay": 0.0}]


def device():
    shardwise.init_distributed()
    return torch.device(shardwise.get_accelerator().current_device_name())


def loss_of(model, index, rank=None):
    weight = next(model.parameters())
    x = batch(rank_and_world()[0] if rank is None else rank, index).to(weight.device, weight.dtype)
    return (model(x) - x).float().square().mean()


class Plain:
    """16-bit weights, with fp32 masters and sums. One process does the work of every rank."""

    def __init__(self, dtype=BF16):
        self.model = build(Grouped).to(device(), dtype)
        self.masters = copy.deepcopy(self.model).float()
        self.optimizer = torch.optim.AdamW(self.masters.groups(), **ADAM)

    def step(self, step, clip=0.0, order=2, scale=1.0):
        world = rank_and_world()[1]
        pairs = [
            pair
            for pair in zip(self.model.parameters(), self.masters.parameters(), strict=True)
            if pair[0].requires_grad
        ]
        for _, master in pairs:
            master.grad = torch.zeros_like(master)
        for index in range(step * MICRO_BATCHES, (step + 1) * MICRO_BATCHES):
            for rank in range(world):
                self.model.zero_grad()
                (loss_of(self.model, index, rank) * scale / MICRO_BATCHES).backward()
                for param, master in pairs:
                    master.grad += param.grad.float() / world / scale
        norm = nn.utils.clip_grad_norm_(self.masters.parameters(), clip or math.inf, order)
        self.optimizer.step()
        self.model.load_state_dict(self.masters.state_dict())
        return float(norm)

    def assert_equals(self, model, tolerance=2e-4):
        for param, master in zip(model.parameters(), self.masters.parameters(), strict=True):
            ours = safe_get_full_fp32_param(param)
            torch.testing.assert_close(ours, master.detach(), atol=tolerance, rtol=0)
            assert torch.equal(param, ours.to(param.dtype))


def alone(immediate=False, kind=torch.optim.AdamW, **arguments):
    model = build(Grouped).to(device(), BF16)
    names = {param: name for name, param in model.named_parameters()}
    section = SimpleNamespace(enabled=True, immediate_grad_update=immediate)
    return model, BF16_Optimizer(
        kind(model.groups(), **ADAM), names, section, grad_acc_dtype=torch.float32, **arguments
    )


def engine_with(**bf16):
    return start(1, Grouped, bf16={"enabled": True, **bf16}, data_types={"grad_accum_dtype": "fp32"})


def by_its_backward(model, optimizer, loss):
    optimizer.backward(loss)


def by_hand(model, optimizer, loss):
    model.zero_grad()
    loss.backward()
    optimizer.update_hp_grads()


def in_two_calls(model, optimizer, loss):
    optimizer.backward(loss, update_hp_grads=False)
    optimizer.update_hp_grads(clear_lp_grads=True)
    optimizer.update_hp_grads()  # It adds zeros.


def averaged_by_the_loop(model, optimizer, loss):
    optimizer.backward(loss)
    dense, experts = optimizer.get_grads_for_reduction()
    assert not experts
    for flat in dense:
        dist.all_reduce(flat.div_(dist.get_world_size()))


def one_step(model, optimizer, step, way=by_its_backward):
    for index in range(step * MICRO_BATCHES, (step + 1) * MICRO_BATCHES):
        way(model, optimizer, loss_of(model, index) / MICRO_BATCHES)
    optimizer.step()


def engine_step(engine, step, backward=None):
    for index in range(step * MICRO_BATCHES, (step + 1) * MICRO_BATCHES):
        (backward or engine.backward)(loss_of(engine, index))
        engine.step()


@ranks.case(way=(by_its_backward, by_hand, in_two_calls, averaged_by_the_loop), immediate=(False, True))
def alone_it_trains_as_plain_pytorch(way, immediate):
    (model, optimizer), plain = alone(immediate, FusedAdam if way is by_hand else torch.optim.AdamW), Plain()
    for step in range(2):
        one_step(model, optimizer, step, way), plain.step(step)
    plain.assert_equals(model)


@ranks.case(order=(1, 2, 3.5, math.inf))
def it_clips_by_the_norm_type(order):
    (model, optimizer), plain = alone(clip_grad=0.02, norm_type=order), Plain()
    one_step(model, optimizer, 0)
    norm = plain.step(0, 0.02, order)
    assert norm > 0.04 and optimizer._global_grad_norm == pytest.approx(norm, rel=1e-4)
    plain.assert_equals(model)


@ranks.case(immediate=(False, True))
def immediate_says_where_a_gradient_is_after_backward(immediate):
    (model, optimizer), plain = alone(immediate), Plain().model
    loss_of(model, 0).backward(), loss_of(plain, 0).backward()
    expected = [p.grad for group in plain.groups() for p in group["params"] if p.requires_grad]
    params = [param for group in optimizer.bf16_groups for param in group]
    if immediate:
        assert all(param.grad is None for param in params)
    else:
        torch.testing.assert_close([param.grad for param in params], expected)
        assert optimizer.get_grads_for_norm() == ([], {})
        optimizer.update_hp_grads()
    torch.testing.assert_close(optimizer.get_grads_for_norm(True), [each.float().flatten() for each in expected])
    optimizer.clear_hp_grads()
    assert not any(flat.any() for flat in optimizer.get_grads_for_reduction()[0])
    assert all((param.grad is None) == immediate for param in params)


@ranks.case(
    bf16=({}, {"immediate_grad_update": False}, {"immediate_grad_update": True}), way=("engine", "loss", "optimizer")
)
def under_the_engine_it_trains_as_plain_pytorch(bf16, way):
    engine, plain = engine_with(**bf16), Plain()
    assert type(engine.optimizer) is BF16_Optimizer
    leaves = bf16.get("immediate_grad_update") is False or (not bf16 and way == "optimizer")

    def backward(loss):
        if way == "optimizer":
            engine.optimizer.backward(loss / MICRO_BATCHES)
        else:
            engine.backward(loss) if way == "engine" else loss.backward()
        assert (engine.module.layers[0].weight.grad is not None) == leaves

    for step in range(2):
        engine_step(engine, step, backward), plain.step(step)
    plain.assert_equals(engine.module)


@ranks.case(bf16=({}, {"immediate_grad_update": False}, {"immediate_grad_update": True}))
def under_the_engine_each_gradient_counts_once_whoever_adds_or_clears_it(bf16):
    engine, plain = engine_with(**bf16), Plain()
    engine_step(engine, 0, lambda loss: by_hand(engine, engine.optimizer, loss)), plain.step(0)

    def then_cleared(model, optimizer, loss):
        optimizer.backward(loss)
        model.zero_grad()

    one_step(engine, engine.optimizer, 1, then_cleared), plain.step(1)
    plain.assert_equals(engine.module)


@ranks.case()
def it_shows_its_group_and_its_timers():
    engine = engine_with()
    given = {"mpu": None, "timers": engine.timers, "dp_process_group": dist.group.WORLD}
    for optimizer in (engine.optimizer, alone(**given)[1]):
        assert {name: getattr(optimizer, name) for name in given} == given


@ranks.case()
def assignments_to_a_left_grad_count_and_late_edits_are_named():
    engine = engine_with(immediate_grad_update=False)
    first, second, third = (layer.weight for layer in engine.module.layers)
    engine.backward(2 * (first.sum() + second.sum() + third.sum()))
    first.grad, second.grad = None, torch.full_like(second, 3)
    with logged() as lines:
        third.grad.mul_(5)
        found = [param.get_full_hp_grad().unique().item() for param in (first, second, third)]
    assert found == [0, 3, 1] and "layers.2.weight was edited" in "".join(lines)
    engine.offload_states(["lp_grads"]), engine.reload_states()
    assert third.grad is None and third.get_full_hp_grad().eq(1).all()


@ranks.case()
def a_partition_follows_a_setter_and_a_load_undoes_its_edits():
    engine = engine_with()
    flat = engine.optimizer.fp32_groups_flat_partition[0]
    for param in engine.optimizer.bf16_groups[0]:
        param.set_full_hp_param(torch.ones_like(param))
    assert flat.eq(1).all()
    with common_folder() as folder:
        engine.save_checkpoint(folder)
        flat.add_(1)
        engine.load_checkpoint(folder)
    assert flat.eq(1).all() and param.get_full_hp_param().eq(1).all()


@ranks.case()
def edits_of_reduced_gradients_reach_the_step():
    engine, plain = engine_with(), Plain()
    engine.backward(loss_of(engine, 0)), engine.step()
    engine.zero_grad()  # In DeepSpeed it reaches only `.grad`.
    engine.backward(loss_of(engine, 1))
    gradients = engine.optimizer.get_grads_for_norm(for_clipping=True)
    norm = float(torch.cat(gradients).norm())
    for gradient in gradients:
        gradient.mul_(0.02 / norm)
    engine.step()
    assert norm == pytest.approx(plain.step(0, clip=0.02), rel=1e-4)
    plain.assert_equals(engine.module)


@ranks.case()
def masters_and_weights_follow_each_other():
    model, optimizer = alone()
    one_step(model, optimizer, 0)
    weight = model.layers[1].weight
    before, partitions = weight.get_full_hp_param(), optimizer.fp32_groups_flat_partition
    counts = torch.tensor([len(flat) for flat in partitions], device=device())
    dist.all_reduce(counts)
    assert counts.tolist() == [3 * 64, 2 * 8]

    weight.data.fill_(7)
    partitions[0].data.add_(1)
    optimizer.update_lp_params()
    assert torch.equal(weight.get_full_hp_param(), before + 1) and torch.equal(weight, (before + 1).to(BF16))
    optimizer.refresh_fp32_params()
    assert torch.equal(weight.get_full_hp_param(), weight.float()) and not torch.equal(weight.float(), before + 1)

    partitions[0].zero_()
    one_step(model, optimizer, 1)
    assert 0 < weight.abs().max() < 2 * ADAM["lr"]
    if (mapping := weight._hp_mapping) is not None:
        inside, among = mapping.lp_fragment_address, mapping.get_hp_fragment_address()
        assert torch.equal(
            partitions[0][among.start :][: among.numel].to(BF16), weight.flatten()[inside.start :][: inside.numel]
        )


@ranks.case(stage=(1, 2))
def parameters_reach_their_masters_gradients_and_state(stage):
    engine = start(stage, bf16={"enabled": True})
    weight, value = engine.module.layers[1].weight, torch.linspace(0, 1, 64, device=engine.device).view(8, 8)
    assert not weight.get_full_hp_grad().any()
    engine.backward(loss_of(engine, 0))
    weight.set_full_hp_grad(torch.ones(64, device=engine.device))
    assert weight.get_full_hp_grad().eq(1).all()
    engine.step()
    torch.testing.assert_close(weight.get_full_hp_param("exp_avg"), torch.full_like(value, 0.1))
    weight.set_full_hp_param(value), weight.set_full_hp_param(2 * value, "exp_avg")
    found = torch.zeros(2, 64, device=engine.device)
    if (mapping := weight._hp_mapping) is not None:
        place = slice(mapping.lp_fragment_address.start, mapping.lp_fragment_address.start + len(mapping.lp_fragment))
        found[:, place] = torch.stack([mapping.get_hp_fragment(), mapping.get_hp_fragment("exp_avg")])
    dist.all_reduce(found)
    assert torch.equal(found, torch.stack([value.flatten(), 2 * value.flatten()]))
    assert not hasattr(pickle.loads(pickle.dumps(weight)), "_hp_mapping") and not hasattr(weight, "ds_persist")
    engine.optimizer.destroy()
    assert type(weight) is nn.Parameter and not hasattr(weight, "get_full_hp_param")


@ranks.case(masters=(True, False))
def a_list_of_state_dicts_loads(masters):
    model, optimizer = alone(clip_grad=0.5)
    one_step(model, optimizer, 0)
    saved = [None] * dist.get_world_size()
    saved[dist.get_rank()] = copy.deepcopy(optimizer.state_dict())
    other, resumed = alone()
    if not masters:
        other.load_state_dict(model.state_dict())
        optimizer.refresh_fp32_params()
    resumed.load_state_dict(saved, load_from_fp32_weights=masters)
    assert resumed.clip_grad == 0.5
    one_step(model, optimizer, 1), one_step(other, resumed, 1)
    torch.testing.assert_close(resumed.fp32_groups_flat_partition, optimizer.fp32_groups_flat_partition, atol=0, rtol=0)


@ranks.case()
def it_loads_a_checkpoints_folder_and_takes_the_order_of_the_other_optimizers():
    engine, plain, (model, optimizer) = engine_with(), Plain(), alone(kind=FusedAdam)
    engine_step(engine, 0), plain.step(0)
    with common_folder() as folder:
        engine.save_checkpoint(folder, "tag")
        optimizer.load_state_dict(None, checkpoint_folder=folder / "tag")
    one_step(model, optimizer, 1), plain.step(1)
    plain.assert_equals(model)
    other = engine_with()
    fresh = other.optimizer
    fresh.load_state_dict(engine.optimizer.state_dict(), False, False)
    assert not fresh.state
    fresh.load_state_dict(state_dict=engine.optimizer.state_dict())
    assert fresh.state


@ranks.case(dynamic=(False, True))
def fp16_alone_scales_clips_and_skips(dynamic):
    model, plain = build(Grouped).to(device(), torch.float16), Plain(torch.float16)
    scales = {"dynamic_loss_scale": True, "initial_dynamic_scale": 256} if dynamic else {"static_loss_scale": 128}
    optimizer = FP16_Optimizer(torch.optim.AdamW(model.groups(), **ADAM), clip_grad=0.05, **scales)
    optimizer.backward(loss_of(model, 0) * (math.inf if dist.get_rank() else 1))
    assert optimizer.step() is True and optimizer.loss_scale == 128
    for step in range(2):
        one_step(model, optimizer, step), plain.step(step, 0.05, scale=128)
    plain.assert_equals(model)


@ranks.case()
def initialize_gives_the_class_that_deepspeed_gives():
    bf16, sums = {"bf16": {"enabled": True}}, {"data_types": {"grad_accum_dtype": "fp32"}}
    assert isinstance(start(0, fp16={"enabled": True}).optimizer, FP16_Optimizer)
    for engine in (start(1, **bf16), start(2, **bf16, **sums), start(0)):
        assert not isinstance(engine.optimizer, BF16_Optimizer | FP16_Optimizer)


@ranks.case()
def mistakes_are_named():
    model, optimizer = alone()
    loss_of(model, 0).backward()
    with logged() as lines:
        optimizer.step()
    assert ("update_hp_grads" in "".join(lines)) == (dist.get_rank() == 0)
    with pytest.raises(RuntimeError, match=r"Call its step\(\)"):
        optimizer.optimizer.step()
    with pytest.raises(TypeError, match="wrapped already"):
        BF16_Optimizer(optimizer.optimizer)
    with pytest.raises(TypeError, match="belongs to another engine"):
        shardwise.initialize(model=model, optimizer=optimizer, config=config(1))
    for name, value in (("norm_type", 0), ("clip_grad", -1), ("grad_acc_dtype", torch.float16)):
        with pytest.raises(ValueError, match=name):
            BF16_Optimizer(torch.optim.SGD(model.parameters()), **{name: value})


test_16_bit_optimizers = ranks.test()
