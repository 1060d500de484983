"""Code that reads a stage 3 weight past its module's hooks and past `__torch_function__`."""

import copy
import ctypes
import functools
import warnings

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, grad_and_value, jacfwd, jacrev, vjp, vmap

import shardwise
from scenario import (
    WIDTH,
    Scenario,
    batch,
    build,
    check,
    check_native,
    config,
    shard,
    start,
    train,
    train_native,
    train_plain,
)
from together import Together

ranks = Together((("shared", 2), ("deferred", 2)))


def error(hidden, weight, bias):
    return (nn.functional.linear(hidden, weight, bias).tanh() - hidden).square().sum() / 32


class Chunked(torch.autograd.Function):
    """Finds its gradients during forward, a chunk at a time, as Liger's losses do."""

    @staticmethod
    def forward(ctx, hidden, weight, bias, compiled):
        slopes = grad_and_value(error, argnums=(0, 1, 2))
        if compiled:
            slopes = torch.compile(slopes, backend=compiled, fullgraph=True)
        gradients, losses = zip(*(slopes(chunk, weight, bias) for chunk in hidden.detach().chunk(2)), strict=True)
        to_hidden, to_weight, to_bias = zip(*gradients, strict=True)
        ctx.save_for_backward(torch.cat(to_hidden), sum(to_weight), sum(to_bias))
        return sum(losses)

    @staticmethod
    def backward(ctx, upstream):
        return *(upstream * gradient for gradient in ctx.saved_tensors), None


def at(address, shape):
    """What a kernel would find there."""
    return torch.tensor((ctypes.c_float * shape.numel()).from_address(address)[:]).view(shape)


def as_an_extension_reads(tensor):
    with torch._C.DisableTorchFunctionSubclass():
        return at(tensor.data_ptr(), tensor.shape)


class Kernel(torch.autograd.Function):
    """A product through raw pointers."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ as_an_extension_reads(weight)

    @staticmethod
    def backward(ctx, upstream):
        x, weight = ctx.saved_tensors
        return upstream @ as_an_extension_reads(weight).T, x.T @ upstream


@functools.cache
def scripted():
    def product(x, weight):
        return (x @ weight).tanh() * weight[0] + weight[1]

    return torch.jit.script(product)


class Opaque(torch.Tensor):
    """Answers for every class in a call, as quantised and distributed tensors do."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def under_own_hooks(x, head):
    with torch.autograd.graph.save_on_cpu():
        return (x @ head.weight * head.bias).square().mean()


def per_sample(x, head):
    def loss(weights, row):
        return functional_call(head, weights, (row,)).square().mean()

    slopes = vmap(grad(loss), in_dims=(None, 0))(dict(head.named_parameters()), x)
    return slopes["weight"].square().mean() + slopes["bias"].square().mean()


def pulled_back(x, head):
    output, pull = vjp(lambda weight: (x @ weight).tanh(), head.weight)
    return pull(output)[0].square().mean()


LOSSES = {
    "chunked": lambda x, head: Chunked.apply(x, head.weight, head.bias, None),
    "kernel": lambda x, head: Kernel.apply(x, head.weight).square().mean(),
    "grad": lambda x, head: grad(error, argnums=1)(x, head.weight, head.bias).square().sum(),
    "closure": lambda x, head: grad(lambda y: (y @ head.weight * head.bias).sin().sum())(x).square().mean(),
    "vjp": pulled_back,
    "jacrev": lambda x, head: vmap(jacrev(lambda row: head(row).tanh()))(x).square().mean(),
    "jacfwd": lambda x, head: jacfwd(lambda bias: (x * bias).sin())(head.bias).square().mean(),
    "vmap": lambda x, head: vmap(lambda row: (x @ row).tanh())(head.weight).square().mean(),
    "per_sample": per_sample,
    "own_hooks": under_own_hooks,
    "scripted": lambda x, head: scripted()(x, head.weight).square().mean(),
    "as_tensor": lambda x, head: (x.double() @ torch.as_tensor(head.weight, dtype=torch.float64)).square().mean(),
    "subclass": lambda x, head: (x.as_subclass(Opaque) @ head.weight).square().mean(),
}


class Head(nn.Linear):
    def forward(self, x, loss=None):
        return super().forward(x) if loss is None else loss(x, self)


def with_head(read, place):
    """The loss reads the head within the head's own forward, within the model's, or after that."""

    class Headed(Scenario):
        steps = 3

        def __init__(self):
            super().__init__()
            self.head = Head(WIDTH, WIDTH)

        def forward(self, x, rank=0, step=0):
            x = super().forward(x)
            if place == "outside":
                return x
            return self.head(x, read) if place == "owner" else read(x, self.head)

        def loss(self, call, x, rank, step):
            return read(call(x), self.head) if place == "outside" else call(x)

    return Headed


PLACES = ("owner", "model", "outside")


@ranks.case(loss=LOSSES)
def a_loss_may_read_the_head(loss):
    for place in PLACES:
        check(with_head(LOSSES[loss], place), 3)
        check_native(with_head(LOSSES[loss], place), 3)


@ranks.case(head=("tied", "frozen"))
def the_head_may_be_tied_or_frozen(head):
    for place in PLACES:

        class Changed(with_head(LOSSES["chunked"], place)):
            def __init__(self):
                super().__init__()
                if head == "tied":
                    self.head.weight = self.layers[0].weight
                else:
                    self.head.requires_grad_(False)

        check(Changed, 3)
        check_native(Changed, 3)


@ranks.case()
def the_head_may_be_another_engines():
    kind = with_head(LOSSES["chunked"], "model")
    settings = config(3)
    del settings["optimizer"]
    teachers = [build(kind, 1), shardwise.initialize(model=build(kind, 1), config=settings)[0].module]

    def taught(teacher):
        def loss(x, head):
            return Chunked.apply(x, head.weight, teacher.head.bias, None) + LOSSES["grad"](x, teacher.head)

        return with_head(loss, "model")

    engine = train(start(3, taught(teachers[1])))
    plain = train_plain(build(taught(teachers[0])))
    torch.testing.assert_close(engine.module.head.weight.detach(), plain.head.weight.detach())


@ranks.case()
def layers_are_released_again_after_a_transform():
    """Our saved-tensor hooks are back, so that autograd keeps no gathered buffer."""

    def loss(x, head):
        first = LOSSES["chunked"](x, head)
        product = nn.functional.linear(x, head.weight)
        assert type(product.grad_fn._raw_saved_mat2.data).__name__ == "_Address"
        return first + product.mean()

    train(start(3, with_head(loss, "owner")), range(1))


@ranks.case()
def copies_and_aliases_have_the_values():
    plain = build().layers[1].weight.detach()
    for model in (start(3).module, shard(build(), stage=3)[0]):
        weight = model.layers[1].weight
        alias = torch.zeros(WIDTH, WIDTH)
        alias.data = weight
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            reads = [torch.tensor(weight), plain.new_tensor(weight), torch.asarray(weight, copy=True), alias + 0]
            reads += [torch.tensor(model.state_dict()["layers.1.weight"]), torch.tensor(alias.tolist())]
        reads += [torch.from_numpy(weight.detach().numpy()), torch.from_dlpack(weight.data)]
        for values in reads:
            torch.testing.assert_close(values.detach(), plain)
    train_native(*(pair := shard(build(), stage=3)), range(1))
    alias.data = pair[0].layers[1].weight
    train_native(*pair, range(1, 2))
    torch.testing.assert_close(alias + 0, train_plain(build(), steps=range(2)).layers[1].weight.detach())


@ranks.case()
def a_released_weight_makes_new_tensors():
    """`trunc_normal_` asks it to."""
    plain = build().layers[1].weight
    for model in (start(3).module, shard(build(), stage=3)[0]):
        weight = model.layers[1].weight
        assert model.state_dict()["layers.1.weight"].new_tensor(data=[1, 2]).tolist() == [1.0, 2.0]
        for each in (weight, plain):
            nn.init.trunc_normal_(each, generator=torch.Generator().manual_seed(1))
        torch.testing.assert_close(weight.detach(), plain.detach())


@ranks.case()
def backward_may_follow_the_block_that_gathered():
    class Gathering(with_head(None, "outside")):
        def loss(self, call, x, rank, step):
            x = call(x)
            with shardwise.zero.GatheredParameters(self.head.parameters()):
                return (x @ self.head.weight * self.head.bias).square().mean()

    check(Gathering, 3)


TRACERS = {
    "jit.trace": torch.jit.trace,
    "export": lambda model, x: torch.export.export(model, (x,), strict=False).module(),
    "export strict": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
}


@ranks.case(tracer=TRACERS)
def a_tracer_is_refused_and_a_copy_is_right(tracer):
    x = batch(0, 0)
    expected = build()(x)
    for model in (start(3).module, shard(build(), stage=3)[0]):
        for traced in (model, model.layers[0]):
            with pytest.raises(RuntimeError, match=rf"torch\.{tracer.split()[0]} .* copy\.deepcopy"):
                TRACERS[tracer](traced, x)
        torch.testing.assert_close(TRACERS[tracer](copy.deepcopy(model), x)(x), expected)
        torch.testing.assert_close(model(x), expected)


@ranks.case()
def scripting_is_refused_by_name():
    with pytest.raises(AttributeError, match=r"torch\.jit\.script .* copy\.deepcopy"):
        torch.jit.script(start(3).module.layers[0])


test_reads = ranks.test()
