"""Whatever order and number of calls a model makes, on each step and each rank, the weights are plain PyTorch's."""

import contextlib
import functools
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from scenario import (
    WIDTH,
    Scenario,
    assert_same_weights,
    build,
    check,
    check_native,
    rank_and_world,
    start,
    train,
    train_plain,
)
from together import STAGES, Together


class Case(Scenario):
    pass


class Steady(Case):
    accumulate, clip = 3, 0.02


class OppositeOrders(Case):
    def forward(self, x, rank, step):
        for layer in self.layers[:: 1 if (rank + step) % 2 else -1]:
            x = layer(x).tanh()
        return x


class RepeatsDifferByRank(Case):
    def forward(self, x, rank, step):
        x = self.layers[0](x)
        for _ in range(1 + 2 * rank):
            x = self.layers[1](x).tanh()
        return x


class EarlyExit(Case):
    steps = 6

    def forward(self, x, rank, step):
        for layer in self.layers[: 1 + (rank + step) % 3]:
            x = layer(x).tanh()
        return x


class Experts(Case):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 8), nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(8))

    def forward(self, x, rank, step):
        gate, choice = self.router(x).softmax(-1).max(-1)
        return torch.stack([self.experts[c](row) * g for row, g, c in zip(x, gate, choice.tolist(), strict=True)])


class Fork(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, left):
        return (self.left if left else self.right)(x).tanh()


class BranchesInsideBlocks(Case):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Fork() for _ in range(7))

    def forward(self, x, rank, step):
        for index, layer in enumerate(self.layers):
            x = layer(x, index % 2 or (rank + step) % 2) + x
        return x


class BranchOnlyInLastMicroBatch(Case):
    accumulate = 3

    def __init__(self):
        super().__init__()
        self.late = nn.Linear(WIDTH, WIDTH)

    def loss(self, call, x, rank, step):
        self.calls = getattr(self, "calls", {})
        self.calls[rank] = self.calls.get(rank, 0) + 1
        y = call(x)
        return (self.late(y) if self.calls[rank] % 3 == 0 else y).square().mean()


class ForwardsDifferByRank(Case):
    def loss(self, call, x, rank, step):
        return sum(call(x * (1 + turn)).square().mean() for turn in range(1 + (rank + step) % 3))


class BackwardsDifferByRank(Case):
    def learn(self, call, backward, x, rank, step):
        for turn in range((rank + step) % 3):
            backward(call(x + turn).square().mean())


class RetainedGraph(Case):
    def learn(self, call, backward, x, rank, step):
        y = call(x)
        backward(y.square().mean(), retain_graph=True)
        backward(y.abs().mean())


class ThrownAwayForward(Case):
    def loss(self, call, x, rank, step):
        self.kept = call(-x)
        return super().loss(call, x, rank, step)


class FailedForward(Case):
    def loss(self, call, x, rank, step):
        with contextlib.suppress(RuntimeError):
            call(x[:, 1:])
        return super().loss(call, x, rank, step)


class DecodesOfDifferentLengths(Case):
    def generate(self, x, length):
        for _ in range(length):
            x = self(x)
        return x

    def loss(self, call, x, rank, step):
        with torch.inference_mode() if step % 2 else torch.no_grad():
            target = call.generate(x, 1 + 3 * rank)
        return F.mse_loss(call(x), target.clone() + 1)


class MethodsInsteadOfForward(Case):
    def loss(self, call, x, rank, step):
        return self.layers[2].forward(self.layers[rank % 2](x)).square().mean()


class Checkpointed(Case):
    options = (("use_reentrant", False),)

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)) for _ in range(4))
        self.layers[1].requires_grad_(False)

    def forward(self, x, rank, step):
        x = self.layers[0](x)
        for index in (1, 2, 3, 2)[: 3 + rank % 2]:
            x = checkpoint(self.layers[index], x, **dict(self.options))
        return x


class Reentrant(Checkpointed):
    options = (("use_reentrant", True),)


def keep_products(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.addmm.default else CheckpointPolicy.PREFER_RECOMPUTE


class Selective(Checkpointed):
    options = (
        ("use_reentrant", False),
        ("context_fn", functools.partial(create_selective_checkpoint_contexts, keep_products)),
    )


class CheckpointAroundEverything(Checkpointed):
    def loss(self, call, x, rank, step):
        return (checkpoint(call, x, rank, step, use_reentrant=False) - x).square().mean()


class Recomputing(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.rand(WIDTH), requires_grad=False)

    def forward(self, x):
        return checkpoint(lambda y: self.linear(y).sin() * self.gain, x, use_reentrant=False)


class CheckpointInsideBlock(Case):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Recomputing() for _ in range(3))


class OwnSavedTensorHooks(Case):
    def loss(self, call, x, rank, step):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach() * 2, lambda t: t / 2):
            return super().loss(call, x, rank, step)


class InputGradientPenalty(Case):
    def loss(self, call, x, rank, step):
        y = call(x.requires_grad_())
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return y.square().mean() + slope.square().mean()


class WeightGradientPenalty(Case):
    def loss(self, call, x, rank, step):
        loss = super().loss(call, x, rank, step)
        slopes = torch.autograd.grad(loss, list(self.parameters()), create_graph=True, materialize_grads=True)
        return loss + sum(slope.square().sum() for slope in slopes)


class FunctionalJacobian(Case):
    def __init__(self):
        super().__init__()
        self.layers.insert(1, nn.LayerNorm(WIDTH))

    def loss(self, call, x, rank, step):
        return torch.func.vmap(torch.func.jacrev(call))(x).square().mean()


@dataclass
class Parcel:
    items: dict


class Packing(nn.Linear):
    def forward(self, parcel):
        self.side_loss = super().forward(-parcel.items["x"]).square().mean()
        return Parcel({"x": super().forward(parcel.items["x"]).tanh_(), "note": "text"})


class OpaqueStructures(Case):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Packing(WIDTH, WIDTH) for _ in range(3))

    def forward(self, parcel):
        return functools.reduce(lambda value, layer: layer(value), self.layers, parcel)

    def loss(self, call, x, rank, step):
        return call(Parcel({"x": x})).items["x"].mean() + sum(layer.side_loss for layer in self.layers)


def descendants(kind):
    return [found for child in kind.__subclasses__() for found in (child, *descendants(child))]


ranks = Together((("shared", 2), ("torch", 2), ("deferred", 3), ("shared", 1), ("cuda", 2)))


@ranks.case(kind=descendants(Case), stage=STAGES)
def matches(kind, stage):
    check(kind, stage)


@ranks.case(kind=descendants(Case), stage=(1, 3))
def matches_in_a_plain_loop(kind, stage):
    check_native(kind, stage)


@ranks.case(kind=descendants(Case))
def matches_when_weights_are_kept(kind):
    check(kind, 3, {"stage3_max_reuse_distance": 1e9, "stage3_param_persistence_threshold": WIDTH})


class Compiled(Scenario):
    def __init__(self):
        super().__init__()
        self.layers[1] = nn.Sequential(self.layers[1], nn.LayerNorm(WIDTH))
        self.layers[1].compile(backend="aot_eager")


@ranks.case(stage=(2, 3))
def matches_under_torch_compile(stage):
    check(Compiled, stage)


class CollectiveInBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        torch.distributed.all_reduce(gradient.new_ones(1))
        return gradient


class DivergentWithCollective(Scenario):
    """Stands for SyncBatchNorm under layers that one rank skips."""

    synced = False

    def forward(self, x, rank, step):
        x = self.layers[0](x)
        x = CollectiveInBackward.apply(x) if self.synced else x
        return self.layers[2](self.layers[1](x)) if rank else x


@ranks.case(stage=(0, 2))
def reducing_after_backward_leaves_room_for_the_models_own_collectives(stage):
    engine = start(stage, DivergentWithCollective, shardwise={"reduce_after_backward": True})
    engine.module.synced = True
    assert_same_weights(train(engine), train_plain(build(DivergentWithCollective)))


@ranks.case()
def join_leads_from_uneven_evaluation_to_a_collective():
    engine, (rank, world) = start(3), rank_and_world()
    with torch.no_grad():
        count = torch.tensor(len([engine(torch.ones(WIDTH, device=engine.device)) for _ in range(rank)]))
    engine.join()
    torch.distributed.all_reduce(count := count.to(engine.device))
    assert count == sum(range(world))


test_control_flow = ranks.test()
