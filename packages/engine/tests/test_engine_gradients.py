"""What scripts do with `.grad` under the engine, which keeps the gradients apart from stage 1 on."""

import copy
import pickle

import pytest
import torch
from torch import nn

from scenario import ADAM, WIDTH, Scenario, assert_same_weights, batch, build, check, logged, rank_and_world, start
from scenario import train as train_engine
from shardwise.utils import safe_get_full_grad
from together import STAGES, Together

ranks = Together((("shared", 2), ("deferred", 2), ("cuda", 2)))


class Own(nn.Parameter):
    pass


class WithOwnClass(Scenario):
    def __init__(self):
        super().__init__()
        self.layers[1].weight = Own(self.layers[1].weight.detach())


def halve_rows(param):
    param.grad[::2] = 0


def drop(param):
    param.grad = None


def replace(param):
    param.grad = param.grad.triu()


def backward(engine, step=0):
    x = batch(rank_and_world()[0], step).to(engine.device)
    engine.backward(engine.module.loss(engine, x, 0, step))


def both_ways(stage, kind, prepare=lambda model: None, edit=lambda param: None):
    """`edit` gets the middle weight between backward and the step."""
    engine, plain, (_, world) = start(stage, kind), build(kind), rank_and_world()
    optimizer = torch.optim.AdamW(plain.parameters(), **ADAM)
    prepare(engine.module), prepare(plain)
    for step in range(3):
        backward(engine, step)
        sum(plain.loss(plain, batch(rank, step), rank, step) / world for rank in range(world)).backward()
        edit(engine.module.layers[1].weight), edit(plain.layers[1].weight)
        engine.step(), optimizer.step(), optimizer.zero_grad()
    assert_same_weights(engine, plain)


@ranks.case(hook=(halve_rows, drop, replace), kind=(Scenario, WithOwnClass), stage=STAGES)
def a_hook_added_after_initialize_edits_the_gradient(hook, kind, stage):
    with logged() as lines:
        both_ways(stage, kind, prepare=lambda model: model.layers[1].weight.register_post_accumulate_grad_hook(hook))
    assert not [line for line in lines if ".grad" in line]


@ranks.case(stage=(0, 3))
def hooks_from_before_and_after_keep_their_order_and_their_handles(stage):
    calls = []

    class Hooked(Scenario):
        def __init__(self):
            super().__init__()
            self.handle = self.layers[1].weight.register_post_accumulate_grad_hook(lambda p: calls.append("before"))

    engine = start(stage, Hooked)
    weight = engine.module.layers[1].weight
    later = torch.Tensor.register_post_accumulate_grad_hook(weight, lambda p: calls.append(p.grad.shape))
    train_engine(engine, [0])
    engine.module.handle.remove()
    train_engine(engine, [1])
    later.remove()
    train_engine(engine, [2])
    assert calls == ["before", (WIDTH, WIDTH), (WIDTH, WIDTH)]
    handle = engine.module.layers[0].weight.register_post_accumulate_grad_hook(drop)
    assert pickle.loads(pickle.dumps(handle)).id == copy.deepcopy(handle).id == handle.id


@ranks.case(stage=(0, 2))
def a_hook_that_misses_earlier_passes_is_told(stage):
    engine = start(stage, gradient_accumulation_steps=2)
    engine.module.layers[1].weight.register_post_accumulate_grad_hook(halve_rows)
    with logged() as lines:
        train_engine(engine)
    assert ["layers.1.weight" in line and "only the gradient of this pass" in line for line in lines] == [True]


def assign(param):
    param.grad = torch.eye(WIDTH, device=param.device)


def assign_twice(param):
    assign(param)
    param.grad = param.grad * 3


def assign_and_edit(param):
    assign(param)
    param.grad.neg_()


def fill_if_missing(param):
    if param.grad is None:
        param.grad = torch.zeros(WIDTH, WIDTH, device=param.device)
    param.grad = param.grad + 0.1


EDITS = (assign, assign_twice, assign_and_edit, fill_if_missing, drop)


@ranks.case(edit=EDITS, kind=(Scenario, WithOwnClass), stage=STAGES)
def an_assignment_replaces_the_gradient(edit, kind, stage):
    both_ways(stage, kind, edit=edit)


def assign_to_data(param):
    param.grad.data = param.grad.data * 0.1


@ranks.case()
def stage_0_takes_an_assignment_to_the_gradients_data():
    both_ways(0, Scenario, edit=assign_to_data)


@ranks.case(wrap=(copy.copy, nn.Sequential), stage=(1, 3))
def zero_grad_of_a_module_around_the_parameters_clears_them(wrap, stage):
    engine = start(stage)
    backward(engine, 9)
    wrap(engine.module).zero_grad()
    assert_same_weights(train_engine(engine), train_engine(start(stage)), 0)


class AssignsMidway(Scenario):
    accumulate = 3

    def learn(self, call, backward, x, rank, step):
        super().learn(call, backward, x, rank, step)
        # The plain process runs the ranks in turn, so it assigns after the last.
        self.turns = getattr(self, "turns", 0) + (call is not self or rank == rank_and_world()[1] - 1)
        if self.turns % 3 == 2 and (call is not self or rank == rank_and_world()[1] - 1):
            assign(self.layers[1].weight)


@ranks.case(stage=STAGES)
def later_passes_add_to_an_assigned_gradient(stage):
    check(AssignsMidway, stage)


def scale_by_hand(model):
    for param in model.parameters():
        if param.grad is not None:
            param.grad.mul_(0.1)


def clip_those_with_a_gradient(model):
    nn.utils.clip_grad_norm_([param for param in model.parameters() if param.grad is not None], 0.1)


def clip_the_own_class(model):
    nn.utils.clip_grad_norm_(model.layers[1].weight, 0.1)


@ranks.case(habit=(scale_by_hand, clip_those_with_a_gradient, clip_the_own_class), stage=(1, 2, 3))
def code_that_finds_no_gradient_gets_one_warning(habit, stage):
    engine = start(stage, WithOwnClass)
    with logged() as lines:
        for step in range(2):
            backward(engine, step)
            habit(engine.module)
            engine.step()
    assert ["gradient_clipping" in line and "safe_get_full_grad" in line for line in lines] == [True]


@ranks.case()
def stage_0_warns_where_gradients_are_summed_in_another_dtype():
    engine = start(0, bf16={"enabled": True}, data_types={"grad_accum_dtype": "fp32"})
    engine.backward(engine(batch(0, 0).to(engine.device, torch.bfloat16)).sum())
    with logged() as lines:
        scale_by_hand(engine.module)
    assert ["safe_get_full_grad" in line for line in lines] == [True]


@ranks.case(stage=(1, 3))
def clipping_by_value_names_the_cure(stage):
    backward(engine := start(stage))
    with pytest.raises(RuntimeError, match="safe_set_full_grad"):
        nn.utils.clip_grad_value_(engine.parameters(), 0.01)


@ranks.case(stage=STAGES)
def looking_where_nothing_is_missed_is_quiet(stage):
    engine = start(stage)
    with logged() as lines:
        scale_by_hand(engine.module)
        backward(engine)
        engine.module.to(engine.device)
        assert safe_get_full_grad(engine.module.layers[0].weight).any()
        engine.step()
        scale_by_hand(engine.module)
        engine.module.zero_grad()
    assert lines == []


@ranks.case()
def a_hook_that_reads_another_gradient_is_told():
    engine = start(2)
    layers = engine.module.layers
    layers[0].weight.register_post_accumulate_grad_hook(lambda _: layers[2].weight.grad and None)
    with logged() as lines:
        backward(engine)
    assert ["layers.2.weight was read as None inside backward" in line for line in lines] == [True]


def once_on_first_rank():
    return [True] * (rank_and_world()[0] == 0)


@ranks.case(stage=(0, 3))
def a_second_optimizer_is_named(stage):
    engine = start(stage)
    second = torch.optim.SGD(engine.module.layers[0].parameters(), lr=0.1)
    apart = torch.optim.SGD([nn.Parameter(torch.ones(2))], lr=0.1)
    backward(engine)
    with logged() as lines:
        engine.step()
        apart.step()
    assert lines == []
    with logged() as lines:
        second.step()
        second.step()
    assert ["SGD steps parameters of the engine's model" in line for line in lines] == once_on_first_rank()


@ranks.case()
def an_optimizer_of_a_late_parameter_is_named():
    engine = start(2)
    engine.module.late = nn.Parameter(torch.ones(2))
    with logged() as lines:
        torch.optim.SGD([engine.module.late], lr=0.1).step()
    assert ["joined the model after initialize" in line for line in lines] == once_on_first_rank()


@ranks.case()
def a_step_inside_backward_is_named():
    engine = start(0)
    weight = engine.module.layers[0].weight
    inner = torch.optim.SGD([weight], lr=0.1)
    weight.register_post_accumulate_grad_hook(lambda _: inner.step())
    with logged() as lines:
        backward(engine)
    assert ["SGD steps inside backward" in line for line in lines] == once_on_first_rank()


test_gradients = ranks.test()
