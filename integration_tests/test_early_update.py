"""The host's update during backward has the bits of the ordinary step, whatever a script does before that step."""

import contextlib
import math
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise
from scenario import WIDTH, Scenario, batch, build, common_folder, config, logged, rank_and_world, shard, start
from shardwise import utils
from shardwise._deepspeed.tensor_access import state_parts
from shardwise.planning import plan
from shardwise.settings import Offload, Offloading
from shardwise_offload import Mover
from shardwise_precision import KernelCall
from shardwise_zero_partition import segment_of
from together import Together

ranks = Together(layouts=[("shared", 2), ("deferred", 2), ("cuda", 2)])
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 6, "loss_scale_window": 3, "hysteresis": 1}}


def offloaded(early, pin=True, **zero):
    return {"offload_optimizer": {"device": "cpu", "pin_memory": pin, "super_offload": early}, **zero}


def first(model):
    return next(model.parameters())


def update_of(model):
    return segment_of(first(model)).unit.owner.updater.update


def bits(model):
    """This rank's weights, masters and state."""
    update, found = update_of(model), []
    for segment in update.segments():
        state = update.saved_state(segment)
        found += [state.pop("step", 0), segment.current_part(), segment.precise_part()]
        found += [each if isinstance(each, torch.Tensor) else each.read() for each in state.values()]
    return [each.tolist() if isinstance(each, torch.Tensor) else each for each in found]


def let_it_finish(model):
    """A step does by itself what the worker has not begun. Gives how many units are done."""
    return len([guess.done.result() for guess in getattr(update_of(model), "_guesses", {}).values()])


def backward(engine, index, factor=1.0):
    x = batch(rank_and_world()[0], index).to(engine.device, first(engine).dtype)
    engine.backward(engine.module.loss(engine, x, rank_and_world()[0], index) * factor)


def edit_weights(engine):
    with shardwise.zero.GatheredParameters(first(engine), modifier_rank=0):
        first(engine).data.mul_(0.5)


def edit_unseen(engine):
    """No version counter shows it."""
    let_it_finish(engine)
    segment_of(first(engine)).unit.weights.data.mul_(0.5)


def edit_held_weights(engine):
    held = segment_of(first(engine)).unit.weights.data
    backward(engine, 49)
    let_it_finish(engine)
    held.data.mul_(0.5)


def change_rate(engine):
    engine.optimizer.param_groups[0]["lr"] /= 2


def edit_gradient(engine):
    utils.safe_set_full_grad(first(engine), utils.safe_get_full_grad(first(engine)) * 2)


def edit_masters(engine):
    utils.safe_set_full_fp32_param(first(engine), utils.safe_get_full_fp32_param(first(engine)) * (1 + 1e-5))


def edit_state(engine):
    state_parts(segment_of(first(engine)))["exp_avg"].data.zero_()


def edit_held_state(engine):
    held = state_parts(segment_of(first(engine)))["exp_avg"]
    backward(engine, 50)
    held.data.add_(1)


def save_and_load(engine):
    with common_folder() as folder:
        engine.save_checkpoint(folder)
        engine.load_checkpoint(folder)
    backward(engine, 51)


def move_away(engine):
    with common_folder() as folder:
        engine.offload_states(device="nvme", nvme_path=folder)
        engine.reload_states()


def clear(engine):
    engine.module.layers[0].zero_grad()


def again(engine):
    backward(engine, 52)


def overflow(engine):
    backward(engine, 53, math.inf)


def fail(engine):
    with contextlib.suppress(ZeroDivisionError):
        x = batch(0, 54).to(engine.device, first(engine).dtype).requires_grad_()
        x.register_hook(lambda _: 1 / 0)
        engine.backward(engine(x).sum())


HABITS = (edit_weights, change_rate, edit_gradient, edit_masters, edit_state, edit_held_state)
HABITS += (edit_unseen, edit_held_weights, save_and_load, move_away, clear, again, overflow, fail)


def compare(stage, habits, kind=Scenario, zero=None, **settings):
    """A quiet step comes before each habit, and after the last. Gives how many units each step took early."""
    found, taken = [], []
    for early in (False, True):
        engine = start(stage, kind, offloaded(early, **zero or {}), **settings)
        for step, habit in enumerate([None, *(each for one in habits for each in (None, one)), None]):
            for index in range(kind.accumulate):
                backward(engine, step * kind.accumulate + index)
                if habit and index == kind.accumulate - 1:
                    habit(engine)
                if habit is not again:
                    let_it_finish(engine)
                engine.step()
            if early:
                taken.append(len(update_of(engine).taken))
        found.append(bits(engine))
        engine.destroy()
    assert found[0] == found[1] and "nan" not in repr(found[0])
    return taken


@ranks.case(setup=["2, bf16", "3, fp16"])
def what_a_script_does_before_the_step_counts(setup):
    is_slow = torch.cuda.is_available()  # The simulated device gets those that touch a device.
    habits = (edit_unseen, edit_gradient, again, move_away) if is_slow else HABITS
    taken = compare(int(setup[0]), habits, **BF16 if "bf16" in setup else FP16)
    assert taken[0] == 0 and taken[-1] == taken[1] > 0
    expected = dict.fromkeys((edit_unseen, edit_gradient, edit_state, edit_held_state), taken[1] - 1)
    expected |= {change_rate: 0, move_away: 0}
    assert all(count == expected.get(habit, count) for habit, count in zip(habits, taken[2::2], strict=False))


class Late(Scenario):
    """A layer gets a second gradient after its reduction, and another gets one on a single rank."""

    accumulate = 2

    def forward(self, x, rank=0, step=0):
        x = self.layers[0](x)
        for _ in range(1 + step % 3):
            x = checkpoint(self.layers[1], x.tanh(), use_reentrant=True)
        return self.layers[2](x) if rank == step % 2 else x


@ranks.case(stage=[1, 3])
def late_and_missing_gradients_count(stage):
    zero = {"pin": False} if stage == 1 else {"offload_param": {"device": "cpu", "pin_memory": True}}
    assert all(compare(stage, [None, None], Late, zero)[1:])


@ranks.case()
def a_step_is_early_while_its_norm_is_under_the_limit():
    def spike(engine):
        backward(engine, 55, 1e4)

    state = {"shardwise": {"optimizer_state": "8bit"}}
    taken = compare(2, [spike, None], gradient_clipping=100.0, **BF16, **state)
    assert [bool(count) for count in taken] == [False, True, False, False, True, True]


@ranks.case(stage=[1, 3])
def the_update_is_done_before_backward_is_and_the_weights_wait(stage):
    """With `shard`, and a clip that the script makes."""

    class Deep(Scenario):
        def __init__(self):
            super().__init__()
            self.layers.extend(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    found = []
    for early in (False, True):
        offloading = Offloading(optimizer=Offload(device="cpu", pin_memory=True), update_in_backward=early)
        model, optimizer = shard(build(Deep), stage=stage, offloading=offloading)
        update, done = update_of(model), []
        for step in range(3):
            x = batch(rank_and_world()[0], step).to(first(model).device).requires_grad_()
            x.register_hook(lambda _, model=model, done=done: done.append(let_it_finish(model)))
            before = [unit.storage.shard.tolist() for unit in segment_of(first(model)).unit.owner.units]
            model(x).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 100.0)
            assert before == [unit.storage.shard.tolist() for unit in segment_of(first(model)).unit.owner.units]
            let_it_finish(model)
            with mock.patch.object(KernelCall, "run", None) if early and step else contextlib.nullcontext():
                optimizer.step()  # It has no kernel left to run.
            optimizer.zero_grad()
        found.append(bits(model))
    assert found[0] == found[1]
    assert len(update.taken) == len(before) and done[-1] >= len(before) - 3  # Two reductions may be in flight.


@ranks.case(pin=[True, False])
def a_gradient_leaves_before_the_next_layer_goes_backward(pin):
    engine = start(3, zero=offloaded(False, pin))
    if engine.device.type != "cuda":
        pytest.skip("Only a GPU has streams.")
    backward(engine, 1)  # The first pass may be taken for that of an earlier case's model.
    engine.step()
    order, copy = [], Mover.copy

    def noted(mover, target, source, **options):
        order.append("copy")
        return copy(mover, target, source, **options)

    def hook(layer, inputs):
        inputs[0].register_hook(lambda _: order.append("layer"))

    for layer in engine.module.layers[1:]:
        layer.register_forward_pre_hook(hook)
    with mock.patch.object(Mover, "copy", noted):
        backward(engine, 0)
    assert order == ["copy", "layer", "copy", "layer", "copy"]


@ranks.case()
def what_cannot_apply_is_named():
    with common_folder() as folder:
        disk = {"offload_optimizer": {"device": "nvme", "nvme_path": str(folder)}}
        for reason, stage, zero, settings in (
            ("not offloaded", 2, {}, {}),
            ("on disk", 2, disk, {}),
            ("at stage 0", 0, offloaded(False), {}),
            ("on the device", 2, offloaded(False), {"optimizer": {"type": "Lamb"}}),
            ("its own step", 2, offloaded(False), {"optimizer": {"type": "Adam", "params": {"amsgrad": True}}}),
        ):
            with logged() as lines:
                start(stage, zero={"reflow": {"pin_main_thread": True}, **zero}, **settings).destroy()
            if rank_and_world()[0] == 0:
                assert any("reflow has no effect" in line and reason in line for line in lines), (reason, lines)
                assert any("reflow.pin_main_thread" in line for line in lines)


test_early_update = ranks.test()


def test_the_plan_counts_the_spares():
    def row(early, **others):
        settings = config(3, offloaded(early), **BF16, **others)
        model = nn.Linear(64, 64, bias=False)
        rows = plan(model, inputs=torch.ones(1, 64), ranks=2, memory="1GB", config=settings).rows
        return next(row for row in rows if row.stage == 3 and row.offload_param == "none" and row.host_bytes)

    own_step = {"optimizer": {"type": "Adam", "params": {"amsgrad": True}}}
    assert row(True, **own_step).host_bytes == row(False, **own_step).host_bytes
    with_spares, without = row(True), row(False)
    assert with_spares.host_bytes - without.host_bytes == 14 * 64 * 32
    assert with_spares.pinned_bytes - without.pinned_bytes == 4 * 64 * 32
