"""Seeded mixes of everyday habits around a training loop, under both APIs.

In fp32 a mix must give what it gives in one plain process. In bf16, where that process has no master weights, the
habits that only look must leave every bit as it is.
"""

import contextlib
import copy
import io
import random

import pytest
import torch

import shardwise
from scenario import ADAM, batch, build, common_folder, rank_and_world, shard, start, weights
from together import STAGES, Together

STEPS = 8


class Plain:
    """One process does the work of every rank. The other loops override what their API does differently."""

    dtype = torch.float32

    def __init__(self):
        self.model = build()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **ADAM)

    def begin(self, folder):
        self.folder, self.device = folder, self.model.layers[0].weight.device
        self.accumulate, self.batches = 1, 0
        self.seen, self.handles, self.copies, self.tags, self.saved = [], [], [], [], {}

    def loss(self, rank):
        return self.model.loss(self.model, batch(rank, self.batches).to(self.device, self.dtype), rank, 0)

    def train(self, before_step):
        for index in range(self.accumulate):
            self.backward()
            self.batches += 1
            if index == self.accumulate - 1:
                before_step()
            self.end_batch(index == self.accumulate - 1)

    def backward(self):
        world = rank_and_world()[1]
        for rank in range(world):
            (self.loss(rank) / (world * self.accumulate)).backward()

    def end_batch(self, is_last):
        if is_last:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def set_accumulation(self, count):
        self.accumulate = count

    def save(self, tag):
        self.saved[tag] = copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))

    def load(self, tag):
        model, optimizer = copy.deepcopy(self.saved[tag])
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)

    def edit_on_first_rank(self, param, edit):
        edit(param)

    def note(self, label, tensor):
        self.seen.append((label, tensor.detach().to("cpu", copy=True)))

    def evaluate(self, label, model):
        with torch.no_grad():
            self.note(label, model(batch(0, 99).to(self.device, self.dtype)))


class Native(Plain):
    def __init__(self, stage, dtype, offload, whole_below):
        self.dtype = dtype
        keywords = {"offload_optimizer": "cpu"} if offload else {}
        self.model, self.optimizer = shard(build(), stage=stage, dtype=dtype, min_shard_size=whole_below, **keywords)

    def backward(self):
        (self.loss(rank_and_world()[0]) / self.accumulate).backward()

    def save(self, tag):
        shardwise.save(self.model, self.folder, tag=tag)

    def load(self, tag):
        shardwise.load(self.model, self.folder, tag=tag)

    def edit_on_first_rank(self, param, edit):
        with shardwise.zero.GatheredParameters(param, modifier_rank=0):
            if rank_and_world()[0] == 0:
                edit(param)


class Engine(Native):
    def __init__(self, stage, dtype, offload, whole_below):
        zero = {"stage3_param_persistence_threshold": whole_below}
        if offload:
            zero["offload_optimizer"] = {"device": "cpu"}
        self.engine = start(stage, zero=zero, bf16={"enabled": dtype == torch.bfloat16})
        self.dtype, self.model, self.optimizer = dtype, self.engine.module, self.engine.optimizer

    def backward(self):
        self.engine.backward(self.loss(rank_and_world()[0]))

    def end_batch(self, is_last):
        self.engine.step()

    def set_accumulation(self, count):
        self.accumulate = count
        self.engine.set_train_batch_size(count * self.engine.train_micro_batch_size_per_gpu() * rank_and_world()[1])

    def save(self, tag):
        self.engine.save_checkpoint(self.folder, tag)

    def load(self, tag):
        self.engine.load_checkpoint(self.folder, tag)


def some_parameter(loop, dice):
    return dice.choice(list(loop.model.parameters()))


def noise(param, dice):
    values = torch.randn(param.shape, generator=torch.Generator().manual_seed(dice.randrange(1000)))
    return values.to(param.device, param.dtype) / 3


@contextlib.contextmanager
def swapped_by_assignment(params, values):
    own = [param.data for param in params]
    for param, value in zip(params, values, strict=True):
        param.data = value
    yield
    for param, value in zip(params, own, strict=True):
        param.data = value


@contextlib.contextmanager
def swapped_by_copy(params, values):
    own = [param.detach().clone() for param in params]
    for param, value in zip(params, values, strict=True):
        param.data.copy_(value)
    yield
    for param, value in zip(params, own, strict=True):
        param.data.copy_(value)


def swap(loop, dice):
    params = [param for param in loop.model.parameters() if dice.random() < 0.7]
    with dice.choice([swapped_by_assignment, swapped_by_copy])(params, [noise(param, dice) for param in params]):
        for habit in dice.sample([evaluate, save, copy_model, pickle_weights], dice.randint(0, 3)):
            habit(loop, dice)


def evaluate(loop, dice):
    loop.evaluate("evaluate", loop.model)
    for each in loop.copies:
        loop.evaluate("an earlier copy", each)


def save(loop, dice):
    loop.tags.append(f"save{len(loop.tags)}")
    loop.save(loop.tags[-1])


def copy_model(loop, dice):
    loop.copies.append(copy.deepcopy(loop.model))


def pickle_weights(loop, dice):
    torch.save(
        dice.choice([loop.model.state_dict, lambda: dict(loop.model.named_parameters())])(), file := io.BytesIO()
    )
    file.seek(0)
    for name, tensor in torch.load(file).items():
        loop.note(f"pickled {name}", tensor)


def read(loop, dice):
    param = some_parameter(loop, dice)
    loop.note("read", dice.choice([torch.sum, torch.clone, lambda p: p.data[0], lambda p: p.detach().T])(param))


def restore(loop, dice):
    if loop.tags:
        loop.load(dice.choice(loop.tags))


def edit(loop, dice):
    param = some_parameter(loop, dice)
    value = noise(param, dice)
    edits = [
        lambda: param.data.mul_(0.9),
        lambda: param.clamp_(-0.2, 0.2),
        lambda: param[0].fill_(0),
        lambda: setattr(param, "data", param.data + value),
        lambda: loop.edit_on_first_rank(param, lambda whole: whole.data.add_(value)),
        lambda: loop.model.load_state_dict({key: each * 1.1 for key, each in loop.model.state_dict().items()}),
    ]
    with torch.no_grad():
        dice.choice(edits)()


def mask_rows(param):
    param.grad[::2] = 0


def hook(loop, dice):
    param = some_parameter(loop, dice)
    if loop.handles and dice.random() < 0.3:
        loop.handles.pop(0).remove()
    elif param.requires_grad and dice.random() < 0.5:
        loop.handles.append(param.register_hook(lambda gradient: gradient * 0.5))
    elif param.requires_grad:
        loop.handles.append(param.register_post_accumulate_grad_hook(mask_rows))


def freeze(loop, dice):
    param = dice.choice(list(loop.model.layers[:2].parameters()))
    param.requires_grad_(not param.requires_grad)


def reset_state(loop, dice):
    state, param = loop.optimizer.state, some_parameter(loop, dice)
    resets = [
        lambda: [each["exp_avg"].zero_() for each in state.values() if each],
        lambda: [each["exp_avg_sq"].mul_(2) for each in state.values() if each],
        lambda: state.pop(param, None),
        state.clear,
    ]
    dice.choice(resets)()


def change_batch(loop, dice):
    loop.set_accumulation(dice.randint(1, 3))


def change_rate(loop, dice):
    for group in loop.optimizer.param_groups:
        group["lr"] *= dice.uniform(0.5, 1.5)


def replace_gradient(loop, dice):
    param = some_parameter(loop, dice)
    param.grad = dice.choice([None, noise(param, dice)])


LOOKING = (swap, swap, evaluate, save, copy_model, pickle_weights, read)
CHANGING = (restore, edit, edit, hook, freeze, reset_state, change_batch, change_rate)
BEFORE_THE_STEP = (replace_gradient, evaluate, read, edit)


def run(loop, seed, between, before_step=()):
    dice = random.Random(seed)

    def practise(habits, most):
        for habit in dice.choices(habits, k=dice.randint(0, most)) if habits else ():
            print(type(loop).__name__, habit.__name__)
            habit(loop, dice)

    with common_folder() as folder:
        loop.begin(folder)
        for _ in range(STEPS):
            practise(between, 3)
            loop.train(lambda: practise(before_step, 1))
        evaluate(loop, dice)
    return weights(loop.model), loop.seen


def sharded(api, stage, seed, dtype):
    dice = random.Random(seed)
    return api(stage, dtype, offload=stage > 0 and dice.random() < 0.25, whole_below=dice.choice([0, 0, 10]))


ranks = Together((("shared", 2), ("deferred", 2)))
slow_ranks = Together((("shared", 3), ("cuda", 2)))


@ranks.case(api=(Engine, Native), seed=range(3))
@slow_ranks.case(api=(Engine, Native), seed=range(6, 8))
def habits_give_the_plain_result(api, seed):
    for index, stage in enumerate((*STAGES, 3)):
        mix = 10 * seed + index
        expected, expected_seen = run(Plain(), mix, LOOKING + CHANGING, BEFORE_THE_STEP)
        got, seen = run(sharded(api, stage, mix, torch.float32), mix, LOOKING + CHANGING, BEFORE_THE_STEP)
        for (label, tensor), (_, reference) in zip(seen, expected_seen, strict=True):
            torch.testing.assert_close(tensor, reference, atol=5e-5, rtol=0, msg=f"stage {stage}: {label}: {{}}".format)
        torch.testing.assert_close(got, expected, atol=5e-5, rtol=0, msg=f"stage {stage}: {{}}".format)


@ranks.case(api=(Engine, Native), seed=range(2))
@slow_ranks.case(api=(Engine, Native), seed=range(2, 3))
def looking_changes_no_bit_in_bf16(api, seed):
    for stage in STAGES:
        mix = 10 * seed + stage
        expected, _ = run(sharded(api, stage, mix, torch.bfloat16), mix, ())
        got, _ = run(sharded(api, stage, mix, torch.bfloat16), mix, LOOKING, (evaluate, read))
        torch.testing.assert_close(got, expected, atol=0, rtol=0, msg=f"stage {stage}: {{}}".format)


test_random_habits = ranks.test()
test_random_habits_on_more_ranks_and_the_device = pytest.mark.slow(slow_ranks.test())
