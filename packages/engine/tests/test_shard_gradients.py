"""After `shard`, `p.grad` is the mean gradient over the ranks: whatever a loop does with it gives PyTorch's result."""

import copy
import io
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import shardwise
from scenario import (
    ADAM,
    WIDTH,
    Scenario,
    assert_same_weights,
    batch,
    build,
    common_folder,
    logged,
    rank_and_world,
    shard,
)
from shardwise_comm import RankError, connect
from together import STAGES, Together

ranks = Together((("shared", 2), ("torch", 2), ("deferred", 3), ("shared", 1), ("cuda", 2)))
HABITS = []


class Model(Scenario):
    """With a parameter that nothing uses, one that is frozen, a scalar, and one that is not row-major."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.ones(3))
        self.frozen = nn.Parameter(torch.rand(WIDTH), requires_grad=False)
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.mix = nn.Parameter(torch.rand(WIDTH, WIDTH).t())

    def forward(self, x, rank=0, step=0):
        return super().forward(x @ self.mix) * self.gain + self.frozen


def habit(function):
    """It runs between backward and the step, on the plain model and on the sharded one. Its results are compared."""
    HABITS.append(function)
    return function


def trained(model):
    return [p for p in model.parameters() if p.grad is not None]


@habit
def read(model):
    return [None if p.grad is None else p.grad.clone() for p in model.parameters()]


@habit
def describe(model):
    return [(p.numel(), p.grad.numel(), tuple(p.grad.shape), p.grad is p.grad) for p in trained(model)]


@habit
def statistics(model):
    grads = [p.grad for p in trained(model)]
    flat = torch.cat([grad.flatten() for grad in grads])
    return flat, [(g.mean().item(), g.min().item(), g.abs().max().item(), bool(g.isnan().any())) for g in grads]


@habit
def leave_torch(model):
    grad, file = model.mix.grad, io.BytesIO()
    torch.save(grad, file)
    file.seek(0)
    return grad.tolist(), grad.cpu().numpy().tolist(), torch.load(file), copy.deepcopy(grad), float(model.gain.grad)


@habit
def clip_norm(model):
    return nn.utils.clip_grad_norm_(model.parameters(), 0.05)


@habit
def clip_other_norms(model):
    return [nn.utils.clip_grad_norm_(model.parameters(), 0.05, order) for order in (1, math.inf, 3)]


@habit
def clip_layers_apart(model):
    return [nn.utils.clip_grad_norm_(layer.parameters(), 0.02, foreach=True) for layer in model.layers]


@habit
def clip_values(model):
    nn.utils.clip_grad_value_(model.parameters(), 0.01)
    return read(model)


@habit
def scale(model):
    for p in trained(model):
        p.grad.mul_(3)
        p.grad /= 2
        p.grad.data.mul_(0.5)
        p.grad = p.grad * 1.25
    return read(model)


@habit
def decay_by_hand(model):
    for p in trained(model):
        p.grad.add_(p.detach(), alpha=0.1)


@habit
def mask(model):
    model.mix.grad[:2] = 0
    model.mix.grad.t()[1].mul_(4)
    model.layers[0].weight.grad.view(-1)[::3].zero_()
    model.layers[1].weight.grad *= (torch.arange(WIDTH) % 2).to(model.mix.device)
    model.layers[2].weight.grad.masked_fill_(model.layers[2].weight.grad > 0, 0)
    return read(model)


@habit
def centre(model):
    grad = model.layers[1].weight.grad
    grad.sub_(grad.mean(dim=1, keepdim=True))


@habit
def assign(model):
    model.unused.grad = torch.full_like(model.unused, 0.5)
    model.layers[0].weight.grad = None
    model.layers[1].weight.grad = model.layers[2].weight.grad.t().clone()
    model.mix.grad.data = torch.ones_like(model.mix)
    return read(model)


@habit
def keep_past_clearing(model):
    kept, doubled = model.mix.grad, model.layers[0].bias.grad * 2
    model.mix.grad = None
    model.layers[0].zero_grad(set_to_none=False)
    return kept.clone(), doubled.clone(), read(model)


@habit
def rebind(model):
    first, second, third = (layer.weight for layer in model.layers)
    old = first.grad.data
    first.grad.data = torch.ones_like(old)
    first.grad.add_(old)
    same = second.grad
    second.grad = None
    second.grad = same
    same.mul_(0.1)
    third.grad = doubled = third.grad * 2
    doubled.clamp_(max=0.01)
    return old.clone(), read(model)


def backward(model, index, sharded):
    """Of one batch for each rank."""
    rank, world = rank_and_world()
    for each in [rank] if sharded else range(world):
        loss = model.loss(model, batch(each, index).to(model.gain.device), each, 0)
        (loss if sharded else loss / world).backward()


def both_ways(loop, stage, make_optimizer=lambda params: torch.optim.AdamW(params, **ADAM), **keywords):
    """`loop(model, optimizer, backward)` gives the same with and without `shard`, and leaves the same weights."""
    plain, model = build(Model), build(Model)
    model, optimizer = shard(model, make_optimizer(model.parameters()), stage=stage, **keywords)
    expected = loop(plain, make_optimizer(plain.parameters()), lambda index: backward(plain, index, False))
    got = loop(model, optimizer, lambda index: backward(model, index, True))
    torch.testing.assert_close(got, expected, atol=2e-5, rtol=1e-4, check_device=False)
    assert_same_weights(model, plain)


def loop_with(habit):
    def loop(model, optimizer, backward):
        results = []
        for step in range(2):
            backward(3 * step)
            backward(3 * step + 1)
            results.append(habit(model))
            if step:  # More is added to what the habit has left.
                backward(3 * step + 2)
            optimizer.step()
            optimizer.zero_grad()
        return results

    return loop


@ranks.case(habit=HABITS, stage=STAGES)
def between_backward_and_the_step(habit, stage):
    both_ways(loop_with(habit), stage)


@ranks.case(habit=(clip_norm, scale, assign))
def with_an_optimizer_that_is_not_fused(habit):
    both_ways(loop_with(habit), 3, lambda params: torch.optim.SGD(params, 0.1, 0.9))


@ranks.case(habit=(read, clip_norm, mask))
def with_gradients_on_disk(habit):
    with common_folder() as folder:
        both_ways(loop_with(habit), 3, offload_optimizer="nvme", offload_path=folder)


@ranks.case(stage=STAGES)
def gradients_stay_until_they_are_cleared(stage):
    def loop(model, optimizer, backward):
        backward(0)
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        after_step = read(model)
        optimizer.step()
        backward(1)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        zeros = read(model)
        optimizer.step()  # Momentum and decay go on with zeros, but not with None.
        model.zero_grad()
        optimizer.step()
        return after_step, zeros, read(model)

    both_ways(loop, stage)


@ranks.case(stage=STAGES)
def clearing_at_the_top_and_a_varying_count_of_passes(stage):
    def loop(model, optimizer, backward):
        for step, passes in enumerate((1, 1, 3, 3, 2, 1)):
            optimizer.zero_grad()
            for index in range(passes):
                backward(3 * step + index)
            if step == 3:  # A batch is dropped.
                optimizer.zero_grad()
            optimizer.step()

    both_ways(loop, stage)


@ranks.case(stage=STAGES)
def the_first_rank_logs_alone(stage):
    def loop(model, optimizer, backward):
        logs = []
        for step in range(3):
            backward(step)
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            if rank_and_world()[0] == 0:
                logs.append([(p.grad.norm().item(), p.grad.std(correction=0).item()) for p in trained(model)])
            optimizer.step()
            optimizer.zero_grad()
        return logs

    both_ways(loop, stage)


@ranks.case(stage=STAGES)
def join_leads_from_reading_alone_to_a_collective(stage):
    def loop(model, optimizer, backward):
        backward(0)
        logs = [read(model), model.mix.sum().item()] if rank_and_world()[0] == 0 else []
        if type(model.gain) is not nn.Parameter:
            shardwise.join(model)
            dist.all_reduce(torch.ones(1, device=model.gain.device))
        backward(1)
        optimizer.step()
        return logs

    both_ways(loop, stage)


@ranks.case(stage=STAGES)
def torchs_grad_scaler(stage):
    def loop(model, optimizer, backward):
        scaler = torch.amp.GradScaler(model.gain.device.type, init_scale=256.0)
        rank, world = rank_and_world()
        sharded = type(model.gain) is not nn.Parameter
        for step in range(3):
            for each in [rank] if sharded else range(world):
                loss = model.loss(model, batch(each, step).to(model.gain.device), each, 0) / (1 if sharded else world)
                scaler.scale(loss * (math.inf if (step, each) == (1, world - 1) else 1)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return scaler.get_scale()

    both_ways(loop, stage)


@ranks.case(stage=STAGES)
def a_loss_scale_does_not_show(stage):
    plain = build(Model)
    model, _ = shard(build(Model), stage=stage, loss_scale=1024)
    backward(plain, 0, False)
    rank, _ = rank_and_world()
    shardwise.scale_loss(model, model.loss(model, batch(rank, 0).to(model.gain.device), rank, 0)).backward()
    for habit in (read, clip_norm, clip_values, assign):
        torch.testing.assert_close(habit(model), habit(plain), check_device=False)


@ranks.case(stage=(1, 2, 3))
def norms_and_clipping_cost_one_small_collective(stage):
    if dist.get_world_size() == 1:
        pytest.skip("One rank has no collectives.")
    model, _ = shard(build(Model), stage=stage)
    backward(model, 0, True)
    grads, events = [p.grad for p in trained(model)], []
    unsubscribe = connect().events.subscribe(events.append, timed=False)
    norms = [nn.utils.clip_grad_norm_(model.parameters(), 0.05), nn.utils.get_total_norm(grads)]
    norms.append(sum(p.grad.detach().data.norm(2).item() ** 2 for p in trained(model)) ** 0.5)
    norms.append(sum((grad.float() ** 2).sum() for grad in grads).sqrt())
    unsubscribe()
    assert norms[0] > 0.05 and [float(norm) for norm in norms[1:]] == pytest.approx([0.05] * 3, rel=1e-4)
    collectives = [event.kind for event in events if not event.kind.endswith("wait")]
    assert [kind for kind in collectives if kind != "vote"] == ["all_reduce_sum"]


def add_ones(grad, times):
    for _ in range(times):
        grad.add_(torch.ones_like(grad))
    return grad


def saved_across_zeroing(grad):
    saved = grad / 2
    return grad.zero_().add_(saved)


UNLIKE = {
    "one_rank": lambda grad, rank: grad.mul_(2) if rank == 0 else grad,
    "factor": lambda grad, rank: grad.mul_(1 + rank),
    "divisor": lambda grad, rank: grad.div_(torch.tensor(4096 + rank)),
    "out_of_place": lambda grad, rank: grad / (1 + rank),
    "through_a_copy": lambda grad, rank: grad.copy_(grad * (1 + rank)),
    "noise": lambda grad, rank: grad.add_(batch(rank, 0)[0].to(grad.device)) / 2,
    "then_gathered": lambda grad, rank: grad.add_(batch(rank, 0)[0].to(grad.device)).clone(),
    "long_ago": lambda grad, rank: add_ones(grad.add_(batch(rank, 0)[0].to(grad.device)), 9) / 2,
    "saved": lambda grad, rank: saved_across_zeroing(grad.mul_(1 + rank)),
    "order": lambda grad, rank: grad.mul_(torch.arange(grad.shape[-1], device=grad.device).roll(rank)),
    "row": lambda grad, rank: (grad[0].fill_(rank), grad)[1],
}


def needs_two_ranks():
    if dist.get_world_size() == 1:
        pytest.skip("It needs two ranks.")


@ranks.case(edit=UNLIKE, stage=(0, 3))
def edits_that_differ_are_an_error(edit, stage):
    needs_two_ranks()
    model, optimizer = shard(build(Model), stage=stage)
    backward(model, 0, True)
    model.mix.grad = UNLIKE[edit](model.mix.grad, dist.get_rank())
    backward(model, 1, True)
    with pytest.raises(RankError, match="in different ways"):
        optimizer.step()


@ranks.case()
def a_copy_that_ranks_edit_differently_cannot_be_gathered():
    needs_two_ranks()
    model, _ = shard(build(Model), stage=2)
    backward(model, 0, True)
    doubled = (model.mix.grad * 2).add_(batch(dist.get_rank(), 0)[0].to(model.mix.device))
    with pytest.raises(RankError, match="in different ways"):
        doubled.clone()


@ranks.case(stage=(0, 3))
def zeroing_after_backward_on_one_rank_is_an_error(stage):
    needs_two_ranks()
    model, optimizer = shard(build(Model), stage=stage)
    backward(model, 0, True)
    optimizer.zero_grad(set_to_none=False)
    backward(model, 1, True)
    if dist.get_rank() == 0:
        optimizer.zero_grad(set_to_none=False)
    with pytest.raises(RankError, match="in different ways"):
        optimizer.step()


@ranks.case(stage=(0, 3))
def an_assigned_tensor_that_is_not_zeroed_is_named(stage):
    model, optimizer = shard(build(Model), stage=stage)
    model.mix.grad = held = torch.ones_like(model.mix)
    with logged() as lines:
        optimizer.zero_grad(set_to_none=False)
    assert held.all() and sum("not the tensor that was assigned" in line for line in lines) == 1


@ranks.case(stage=(0, 3))
def a_sparse_gradient_can_be_assigned(stage):
    model, optimizer = shard(build(Model), stage=stage)
    if model.mix.is_cuda:
        pytest.skip("The simulated device has no sparse tensors.")
    for layer in model.layers:
        layer.weight.grad = torch.eye(WIDTH).to_sparse()
    optimizer.step()
    for layer in model.layers:
        torch.testing.assert_close(layer.weight.grad.clone(), torch.eye(WIDTH))


@ranks.case()
def learning_rates_that_differ_are_an_error():
    needs_two_ranks()
    model, optimizer = shard(build(Model))
    backward(model, 0, True)
    optimizer.param_groups[0]["lr"] /= 1 + dist.get_rank()
    with pytest.raises(RankError, match="different learning rates"):
        optimizer.step()


@ranks.case(stage=(0, 3))
def a_change_to_an_assigned_tensor_arrives_or_is_an_error(stage):
    model, optimizer = shard(build(Model), stage=stage)
    model.mix.grad = assigned = torch.ones_like(model.mix)
    assigned.mul_(2)
    assert model.mix.grad.norm().item() == pytest.approx(2 * WIDTH)
    assigned.data.zero_()
    with pytest.raises(RuntimeError, match="has been changed since"):
        optimizer.step()


@ranks.case(stage=(0, 3))
def harmless_differences_and_views_of_one_buffer_pass(stage):
    def loop(model, optimizer, backward):
        for step in range(2):
            backward(step)
            params = list(model.layers.parameters())
            flat = torch.empty(sum(p.numel() for p in params), device=model.gain.device)
            for p, piece in zip(params, flat.split([p.numel() for p in params]), strict=True):
                p.grad = piece.view_as(p).copy_(p.grad)
                p.grad.norm()
            optimizer.step()
            optimizer.zero_grad()
            backward(step + 2)
            for _ in range(1 + rank_and_world()[0]):
                optimizer.zero_grad(set_to_none=False)

    both_ways(loop, stage)


@ranks.case(stage=(0, 3))
def fp16_takes_an_assigned_gradient(stage):
    model, _ = shard(build(Model), stage=stage, dtype=torch.float16)
    model.mix.grad = torch.full_like(model.mix, 0.25)
    shardwise.scale_loss(model, model.mix.float().sum() * 0.125).backward()
    model.gain.grad = torch.full_like(model.gain, 0.25)
    assert (model.mix.grad.max().item(), model.gain.grad.item()) == (0.375, 0.25)


@ranks.case(stage=STAGES)
def hooks_see_this_ranks_gradient(stage):
    def loop(model, optimizer, backward):
        for param in model.layers.parameters():
            param.register_post_accumulate_grad_hook(lambda param: (param.grad.mul_(0.1), None)[1])
            param.register_hook(lambda grad: grad * 3)
        for step in range(2):
            backward(step)
            optimizer.step()
            optimizer.zero_grad()

    if dist.get_world_size() == 1:  # The plain model's hook would scale the earlier ranks' gradients again.
        both_ways(loop, stage)
        return
    plain, (model, _) = build(Model), shard(build(Model), stage=stage)
    model.mix.register_post_accumulate_grad_hook(lambda param: (param.grad.mul_(0.1), None)[1])
    backward(plain, 0, False), backward(model, 0, True)
    torch.testing.assert_close(model.mix.grad.cpu().clone(), plain.mix.grad * 0.1)


@ranks.case()
def a_graph_that_grad_lacks_is_named():
    model, _ = shard(build(Model))
    with logged() as lines:
        model(batch(0, 0).to(model.gain.device)).sum().backward(create_graph=True)
        assert not model.mix.grad.requires_grad
    assert sum("has no graph" in line for line in lines) == 1


@ranks.case(stage=(0, 3))
def a_compiled_function_may_do_the_whole_step(stage):
    def loop(model, optimizer, backward):
        def step(index):
            backward(index)
            getattr(model.mix, "grad").mul_(0.5)  # noqa: B009
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
            model.zero_grad()

        step = step if type(model.gain) is nn.Parameter else torch.compile(step, backend="eager")
        for index in range(3):
            step(index)

    torch.compiler.reset()
    both_ways(loop, stage)


@ranks.case()
def torchs_checkpoints_are_refused_and_do_not_hang():
    model, _ = shard(build(Model))
    with common_folder() as folder:
        with pytest.raises(dcp.CheckpointException, match=r"shardwise\.save"):
            dcp.save(model.state_dict(), checkpoint_id=folder)
        dcp.save(copy.deepcopy(model.state_dict()), checkpoint_id=folder)


test_gradients = ranks.test()
