"""What a budget leaves over buys traffic, and so do the reuse limits. The weights stay those of plain PyTorch."""

import contextlib
import gc
import itertools
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn

import shardwise
import simulated_cuda
from scenario import (
    ADAM,
    WIDTH,
    Scenario,
    assert_same_weights,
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
    weights,
)
from shardwise._core.spare import Offer, choose
from shardwise.planning import plan
from shardwise_comm import connect
from together import Together

ranks = Together((("deferred", 2),))
on_device = Together((("cuda", 2),))
ROOMY = {"memory_budget": "1GB"}


class Accumulating(Scenario):
    accumulate, clip = 3, 0.5


@contextlib.contextmanager
def collectives():
    """The kinds of those that start, in order."""
    found, transport = [], connect().transport

    def noting(name, call):
        return lambda *args, **kwargs: (found.append(name), call(*args, **kwargs))[1]

    with contextlib.ExitStack() as stack:
        for name in ("all_gather", "reduce_scatter"):
            stack.enter_context(mock.patch.object(transport, name, noting(name, getattr(transport, name))))
        yield found


def steady(run):
    """The gathers and reductions of the last of four steps."""
    run(range(3))
    with collectives() as found:
        run([3])
    return found.count("all_gather"), found.count("reduce_scatter")


@ranks.case(stage=[2, 3], native=[False, True])
def each_unit_travels_once_each_way(stage, native):
    if native:
        model, optimizer = shard(build(Accumulating), stage=stage, reduce_bucket=72, **ROOMY)
        counts = steady(lambda steps: train_native(model, optimizer, steps))
    else:
        model = start(stage, Accumulating, {"reduce_bucket_size": 72}, shardwise=ROOMY)
        counts = steady(lambda steps: train(model, steps))
    assert counts == (3, 3)
    assert_same_weights(model, train_plain(build(Accumulating)))


@ranks.case()
def the_link_gets_its_work_early():
    engine = train(start(3, Accumulating, shardwise=ROOMY), range(3))
    with collectives() as found:
        for layer in engine.layers:
            layer.register_forward_hook(lambda *_: found.append("forward"))
            layer.register_full_backward_pre_hook(lambda *_: found.append("backward"))
        train(engine, [3])
    assert found[:4] == ["all_gather"] * 3 + ["forward"]
    assert found[-6:] == ["backward", "reduce_scatter"] * 3


@ranks.case(distance=[0, 10**9], live=[300, 10**9])
def weights_stay_between_micro_batches_within_the_limits(distance, live):
    zero = {"stage3_max_reuse_distance": distance, "stage3_max_live_parameters": live}
    engine = start(3, Accumulating, zero | {"stage3_prefetch_bucket_size": 0})
    gathers, reductions = steady(lambda steps: train(engine, steps))
    # The first layer is not used in backward, as its input needs no gradient.
    assert (gathers, reductions) == (15 if not distance else 5 if live > 300 else 10, 9)
    assert_same_weights(engine, train_plain(build(Accumulating)))


@ranks.case()
def under_a_budget_the_limits_keep_no_weights_between_micro_batches():
    engine = start(3, Accumulating, {"stage3_max_reuse_distance": 10**9}, shardwise={"memory_budget": "min"})
    assert steady(lambda steps: train(engine, steps)) == (9, 9)


class Adapted(Accumulating):
    """One layer is frozen, and another all but its bias."""

    def __init__(self):
        super().__init__()
        self.layers[1].requires_grad_(False)
        self.layers[2].weight.requires_grad_(False)

    def groups(self):
        return [param for param in self.parameters() if param.requires_grad]


@ranks.case()
def frozen_weights_outlast_the_step():
    engine = start(3, Adapted, shardwise=ROOMY)
    assert steady(lambda steps: train(engine, steps)) == (2, 2)
    assert_same_weights(engine, train_plain(build(Adapted)))


@ranks.case(change=["edit", "shard", "state_dict", "checkpoint", "thaw", "offload"])
def kept_weights_are_never_stale(change):
    engine = train(start(3, Adapted, shardwise=ROOMY))
    plain = train_plain(build(Adapted))
    x = batch(0, 0)
    if change == "edit":
        with torch.no_grad():
            for model in (engine.module, plain):
                model.layers[2].weight.mul_(2)
    elif change == "shard":
        engine.layers[1].weight.ds_tensor.mul_(2)
        plain.layers[1].weight.data.mul_(2)
    elif change == "state_dict":
        plain = build(Adapted, seed=1)
        engine.module.load_state_dict(plain.state_dict())
    elif change == "checkpoint":
        with common_folder() as folder:
            torch.manual_seed(1)
            plain = Adapted()
            other = Adapted()
            other.load_state_dict(plain.state_dict())
            shardwise.initialize(model=other, model_parameters=other.groups(), config=config(3))[0].save_checkpoint(
                folder
            )
            engine.load_checkpoint(folder)
    elif change == "thaw":
        engine.layers[1].weight.requires_grad_(True)
        engine.optimizer.add_param_group({"params": [engine.layers[1].weight]})
        train(engine, [4])
        with torch.no_grad():
            kept = engine(x)
        plain.load_state_dict(engine._zero3_consolidated_16bit_state_dict() or plain.state_dict())
        assert rank_and_world()[0] or torch.allclose(kept, plain(x), atol=1e-5)
        return
    else:
        engine.offload_states(include=["lp_params"])
        engine.reload_states()
    torch.testing.assert_close(engine(x), plain(x), atol=1e-4, rtol=0)


@ranks.case(budget=[False, True], editors=["all", "numpy", "one"])
def an_edit_of_shards_is_seen_or_named(budget, editors):
    engine = start(3, Adapted, {"stage3_max_reuse_distance": 0 if budget else 10**9}, shardwise=ROOMY if budget else {})
    rank, weight, x = rank_and_world()[0], engine.layers[1].weight, batch(0, 0)
    view = weight.ds_tensor.numpy() if editors == "numpy" else None
    train(engine, range(2))
    engine.optimizer.param_groups[0]["lr"] = 0.0
    outputs = []
    with logged() as lines:
        for index in range(6):
            if index == 1 and view is not None:
                view *= 2
            elif index == 1 and (editors == "all" or rank == 0):
                weight.ds_tensor.mul_(2)
            outputs.append(engine(x))
            engine.backward(outputs[-1].sum())
            engine.step()
    plain = build(Adapted)
    plain.load_state_dict(weights(engine))
    for output in outputs[3 if editors == "one" else 1 :]:
        torch.testing.assert_close(output, plain(x))
    assert sum("Only some ranks have edited" in line for line in lines) == (editors == "one" and rank == 0)


@ranks.case(stage=(1, 2, 3))
def a_model_may_be_dropped_while_its_sums_are_kept(stage):
    """Only one rank collects it before another model's pass."""
    other, dropped = shard(build(), stage=3), shard(build(), stage=stage, memory_budget="1GB")
    gc.collect()
    gc.disable()
    try:
        for index in range(7):
            dropped[0](batch(0, index)).sum().backward()
            if index % 2:
                dropped[1].step()
                dropped[1].zero_grad()
        del dropped
        while rank_and_world()[0] and gc.collect():
            pass
        train_native(*other)
    finally:
        gc.enable()
        while gc.collect():
            pass
    assert_same_weights(other[0], train_plain(build()))


@ranks.case(stage=(0, 1, 2), through=("scale_loss", "another model"))
def a_rank_with_no_last_gradient_still_serves(stage, through):
    """Or it would wait in the all-reduce of the script, and the other in a reduction."""
    rank = rank_and_world()[0]
    (model, optimizer), plain = shard(build(), stage=stage, memory_budget="1GB"), build()
    other, plain_optimizer = shard(build(), stage=1)[0], torch.optim.AdamW(plain.parameters(), **ADAM)
    for step in range(4):
        model(batch(rank, step)).sum().backward()
        if step < 3 or rank:
            model(batch(rank, 9)).sum().backward()
        elif through == "scale_loss":
            shardwise.scale_loss(model, torch.zeros((), requires_grad=True)).backward()
        else:
            other(batch(rank, 9)).sum().backward()
        torch.distributed.all_reduce(torch.ones(1))
        optimizer.step()
        optimizer.zero_grad()
        inputs = [batch(0, step), batch(1, step), batch(1, 9), *[batch(0, 9)] * (step < 3)]
        (plain(torch.cat(inputs)).sum() / 2).backward()
        plain_optimizer.step()
        plain_optimizer.zero_grad()
    assert_same_weights(model, plain)


@ranks.case()
def sums_that_one_rank_has_left_are_served_for_once():
    """Only rank 0 uses the first model in the last step. The second model's later passes end with no vote."""
    rank, stages = rank_and_world()[0], (1, 1, 2)
    pairs = [shard(build(seed=seed), stage=stage) for seed, stage in enumerate(stages)]
    plain = build()
    plain_optimizer = torch.optim.AdamW(plain.parameters(), **ADAM)
    for step in range(4):
        first = [0] * (step < 3 or rank == 0)
        for used in ([1, *first], [2, *[0] * (step < 3)], [1], [1]):
            sum(pairs[index][0](batch(rank, step)).sum() for index in used).backward()
            torch.distributed.all_reduce(torch.ones(1))
        inputs = [batch(0, step), batch(1, step)] * 2 if step < 3 else [batch(0, step)]
        (plain(torch.cat(inputs)).sum() / 2).backward()
        for optimizer in (*(pair[1] for pair in pairs), plain_optimizer):
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(pairs[0][0], plain)


class Wide(Scenario):
    """The rows of a micro-batch are repeated, which changes its memory and not its loss."""

    accumulate, steps = 2, 5

    def __init__(self):
        super().__init__()
        sides = [WIDTH, *[256] * 8, WIDTH]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(sides))
        self.calls = Counter()

    def loss(self, call, x, rank, step):
        self.calls[rank, step] += 1
        is_long = (rank, step, self.calls[rank, step]) == (1, 1, 2)
        x = x.repeat(50 if is_long else 1, 1)
        return (call(x) - x).square().mean()


@on_device.case(stage=[2, 3])
def one_rank_takes_its_memory_back_for_a_while(stage):
    def run(steps, **own):
        gc.collect()
        before = torch.cuda.memory_allocated()
        engine = start(stage, Wide, {"reduce_bucket_size": 70_000, "stage3_prefetch_bucket_size": 0}, shardwise=own)
        peaks, counts = [], []
        for step in range(steps):
            torch.cuda.reset_peak_memory_stats()
            with collectives() as found:
                train(engine, [step])
            peaks.append(torch.cuda.max_memory_allocated() - before)
            counts.append(len(found))
        if own:
            assert_same_weights(engine, train_plain(build(Wide)))
        engine.destroy()
        return max(connect().all_gather_object(max(peaks))), counts

    least, plain = run(2)
    budget = int((least + 1_200_000) / 0.9)
    with mock.patch("shardwise._core.spare._REVIEW_STEPS", 2):
        peak, counts = run(Wide.steps, memory_budget=budget)
    assert peak <= 0.9 * budget
    assert least < peak or simulated_cuda.is_replaced()  # The two are closer than torch's allocator rounds.
    assert counts[4] < counts[3] < plain[1]


def test_the_plan_counts_what_is_bought():
    def row(reuse_distance=0, **own):
        settings = config(
            3, {"stage3_max_reuse_distance": reuse_distance}, gradient_accumulation_steps=3, shardwise=own
        )
        inputs = torch.ones(4, WIDTH)
        rows = plan(Wide(), config=settings, inputs=inputs, ranks=2, memory="1GB").rows
        return next(each for each in rows if (each.stage, each.offload_optimizer) == (3, "none"))

    whole = sum(param.nbytes for param in Wide().parameters())
    plain, roomy = row(), row(**ROOMY)
    assert plain.sent_bytes == pytest.approx(4.5 * whole, rel=0.01)
    assert row(10**9).sent_bytes == pytest.approx(2 * whole, rel=0.01)
    assert roomy.sent_bytes == pytest.approx(whole, rel=0.01)
    assert row(10**9, memory_budget="min").sent_bytes == pytest.approx(3 * whole, rel=0.01)
    assert roomy.device_bytes > plain.device_bytes + 2 * whole


@pytest.mark.parametrize(("room", "bought"), [(0, ""), (10, "b"), (14, "bc"), (30, "bac")])
def test_the_best_bytes_come_first(room, bought):
    offers = [Offer("a", True, 10, 10), Offer("b", False, 10, 30), Offer("c", False, 4, 1), Offer("d", False, 0, 0)]
    assert "".join(offer.name for offer in choose(offers, room).offers) == bought


test_on_ranks = ranks.test()
test_on_the_device = on_device.test()
