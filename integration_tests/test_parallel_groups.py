"""Tensor, pipeline, expert and hybrid parallelism on 4 ranks, against one process."""

import functools
import gc
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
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
    config,
    logged,
    start,
    train,
    train_plain,
    weights,
)
from shardwise import utils
from shardwise._deepspeed.data import LoaderPart
from shardwise._deepspeed.layout_mpu import latest
from shardwise.utils import groups as registry
from shardwise_comm import connect
from together import STAGES, Together

ranks = Together((("shared", 4), ("deferred", 4)))
CLIP = 0.05


@functools.cache
def groups():
    """This rank's pair of neighbours, and its pair across."""
    made = [dist.new_group(pair) for pair in ([0, 1], [2, 3], [0, 2], [1, 3])]
    return made[dist.get_rank() // 2], made[2 + dist.get_rank() % 2]


def one_process(model, loss, data_ranks):
    optimizer, norms = torch.optim.AdamW(model.parameters(), **ADAM), []
    for step in range(3):
        for rank in range(data_ranks):
            (loss(batch(rank, step)) / data_ranks).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        optimizer.step(), optimizer.zero_grad()
    assert min(norms) > CLIP
    return norms


def run(engine, loss):
    norms = []
    for step in range(3):
        engine.backward(loss(batch(engine.get_data_parallel_rank(), step)))
        engine.step()
        norms.append(engine.get_global_grad_norm())
    return pytest.approx(norms, rel=1e-4)


class SumForward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        dist.all_reduce(x := x.clone(), group=groups()[0])
        return x

    @staticmethod
    def backward(context, gradient):
        return gradient


def sum_backward(x):
    x = x.clone()
    x.register_hook(SumForward.apply)
    return x


class Halves(nn.Module):
    """A replicated layer, then a hidden layer in halves that one or two ranks hold."""

    def __init__(self, only=None):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(WIDTH, WIDTH)
        halves = [nn.Sequential(nn.Linear(WIDTH, 5), nn.Tanh(), nn.Linear(5, WIDTH)) for _ in range(2)]
        self.halves = nn.ModuleList(halves if only is None else [halves[only]])
        for param in self.halves.parameters():
            param.tensor_model_parallel = True

    def forward(self, x):
        if len(self.halves) == 2:
            return (sum(half(self.first(x)) for half in self.halves) - x).square().mean()
        return (SumForward.apply(self.halves[0](sum_backward(self.first(x)))) - x).square().mean()


@ranks.case(stage=STAGES, init=(False, True))
def tensor_parallel_counts_replicated_weights_once(stage, init):
    half = dist.get_rank() % 2
    mpu = SimpleNamespace(get_data_parallel_group=lambda: groups()[1], get_model_parallel_rank=lambda: half)
    with shardwise.zero.Init(mpu=mpu, enabled=init):
        model = Halves(half)
    engine = shardwise.initialize(model=model, mpu=mpu, config=config(stage, gradient_clipping=CLIP))[0]
    assert (engine.train_batch_size(), engine.dp_world_size, engine.mp_world_size) == (8, 2, 2)
    plain = Halves()
    assert one_process(plain, plain, 2) == run(engine, engine)
    assert_same_weights(model.first, plain.first)
    assert_same_weights(model.halves[0], plain.halves[half])


@ranks.case(stage=STAGES, kind=["megatron"])
@ranks.case(stage=[2, 3], kind=["ulysses"])
def ranks_that_split_a_sequence_sum_their_gradients(stage, kind):
    (pair, across), half = groups(), dist.get_rank() % 2
    mpu = SimpleNamespace(
        get_sequence_parallel_world_size=lambda: 2,
        get_sequence_parallel_group=lambda: pair,
        get_sequence_data_parallel_group=lambda: dist.group.WORLD,
        get_model_parallel_rank=lambda: half if kind == "ulysses" else 0,
    )
    if kind == "megatron":
        mpu.get_data_parallel_group = lambda: across
    with shardwise.zero.Init(mpu=mpu, enabled=kind == "megatron" and stage == 3):
        model = Halves()
    engine = shardwise.initialize(model=model, mpu=mpu, config=config(stage, gradient_clipping=CLIP))[0]
    assert (engine.train_batch_size(), engine.dp_world_size, engine.seq_dp_world_size) == (8, 2, 4)
    plain = Halves()
    assert one_process(plain, plain, 2) == run(engine, lambda x: engine(x.chunk(2)[half]) / 2)
    assert_same_weights(model, plain)
    with logged() as lines:
        engine.backward(engine(batch(0, 0)))
        model.first.weight.grad = torch.ones_like(model.first.weight)
        engine.step()
    assert ["first.weight is averaged" in line for line in lines] == [True] * (stage > 0)


@ranks.case(is_older=(False, True))
def an_own_sequence_mpu_is_published_and_its_loader_resumes(is_older):
    mpu = SimpleNamespace(
        get_sequence_parallel_world_size=lambda: 2,
        get_sequence_parallel_group=lambda: groups()[0],
        get_sequence_data_parallel_group=lambda: dist.group.WORLD,
    )
    data = torch.arange(64.0)
    engine, _, loader, _ = shardwise.initialize(model=Halves(), mpu=mpu, config=config(1), training_data=data)
    assert registry._get_sequence_parallel_world_size() == 2
    assert registry._get_sequence_parallel_rank() == dist.get_rank() % 2

    def save_for_each_rank(part, contents):
        contents.objects["loader"] = loader.get_position(4)

    next(batches := iter(loader))
    with common_folder() as folder:
        with mock.patch.object(LoaderPart, "save", save_for_each_rank if is_older else LoaderPart.save):
            engine.save_checkpoint(folder)
        second = next(batches)
        engine.load_checkpoint(folder)
    assert next(iter(loader)).tolist() == second.tolist()
    engine.destroy()
    assert latest() is not mpu


@ranks.case(call=["get_sequence_parallel_world_size", "get_context_parallel_world_size"])
def split_sequences_without_their_group_are_refused(call):
    mpu = SimpleNamespace(get_data_parallel_group=lambda: groups()[1], **{call: lambda: 2})
    with pytest.raises((TypeError, NotImplementedError), match="get_sequence_data_parallel_group"):
        shardwise.initialize(model=Halves(), mpu=mpu, config=config(2))


@ranks.case(stage=(0, 3))
def an_overflow_in_a_weight_that_is_counted_elsewhere_skips_the_step(stage):
    half = dist.get_rank() % 2
    mpu = SimpleNamespace(get_data_parallel_group=lambda: groups()[1], get_model_parallel_rank=lambda: half)
    engine = shardwise.initialize(model=Halves(half), mpu=mpu, config=config(stage))[0]
    engine.first.weight.register_hook(lambda gradient: gradient * (float("inf") if dist.get_rank() == 1 else 1))
    engine.backward(engine(batch(0, 0)))
    engine.step()
    assert engine.skipped_steps == 1


@ranks.case(stage=STAGES)
def pipeline_stages_count_shared_weights_once(stage):
    """Two stages with a layer each, and one weight that both use and whose gradients the script sums."""
    (pipe, across), last = groups(), dist.get_rank() % 2
    plain, model = build(), build()
    del model.layers[2 - 2 * last]
    tied = model.layers[1 - last]
    for param in tied.parameters():
        param.ds_pipe_replicated = bool(last)
    mpu = SimpleNamespace(get_data_parallel_group=lambda: across, get_tensor_model_parallel_rank=lambda: 0)
    engine = shardwise.initialize(model=model, mpu=mpu, config=config(stage, gradient_clipping=CLIP))[0]
    norms = []
    for step in range(3):
        x = batch(engine.get_data_parallel_rank(), step)
        hidden = torch.empty_like(x) if last else engine(x)
        dist.broadcast(hidden.data, group=pipe, group_src=0)
        if last:
            engine.backward((engine(hidden.requires_grad_()) - x).square().mean())
        dist.broadcast(gradient := hidden.grad if last else torch.empty_like(x), group=pipe, group_src=1)
        if not last:
            engine.backward((hidden * gradient).sum() / engine.optimizer.loss_scale, scale_wrt_gas=False)
        for param in tied.parameters():
            dist.all_reduce(total := utils.safe_get_full_grad(param), group=pipe)
            utils.safe_set_full_grad(param, total)
        engine.step()
        norms.append(engine.get_global_grad_norm())

    def loss(x):
        return (functools.reduce(lambda y, i: plain.layers[i](y).tanh(), (0, 1, 1, 2), x) - x).square().mean()

    assert one_process(plain, loss, 2) == pytest.approx(norms, rel=1e-4)
    assert_same_weights(model.layers, nn.ModuleList(plain.layers[last : last + 2]))


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(context, x, group):
        context.group = group
        dist.all_to_all_single(result := torch.empty(x.shape), x.contiguous(), group=group)
        return result

    @staticmethod
    def backward(context, gradient):
        return Exchange.apply(gradient, context.group), None


class Expert(nn.Linear):
    def __init__(self, uses_gain):
        super().__init__(WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.register_buffer("uses_gain", torch.tensor(uses_gain))

    def forward(self, x):
        return super().forward(x) * (self.gain if self.uses_gain else 1)


class TwoExperts(nn.Module):
    """Each half of a batch goes to its expert. The second expert has a weight that is never used."""

    def __init__(self, group=None):
        super().__init__()
        torch.manual_seed(0)
        self.common, self.exchange = nn.Linear(WIDTH, WIDTH), lambda x: Exchange.apply(x, group)
        experts = {str(index): Expert(index == 0) for index in range(2)}
        self.experts = nn.ModuleDict({k: e for k, e in experts.items() if group is None or int(k) == group.rank()})

    def forward(self, x):
        if len(self.experts) == 2:
            y = torch.cat([e(half) for e, half in zip(self.experts.values(), self.common(x).chunk(2), strict=True)])
        else:
            y = self.exchange(next(iter(self.experts.values()))(self.exchange(self.common(x))))
        return (y - x).square().mean()


@ranks.case(stage=STAGES, way=("attributes", "name", "process_group", "consecutive"))
def experts_are_reduced_over_their_own_ranks(stage, way):
    exchange, holders = reversed(groups()) if way == "consecutive" else groups()
    model, plain = TwoExperts(exchange), TwoExperts()
    expert_group = {"params": list(model.experts.parameters())}
    if way == "process_group":
        expert_group["process_group"] = holders
    elif way == "name":
        expert_group |= {"moe": True, "name": "ep_size_2"}
    else:
        for param in expert_group["params"]:
            param.allreduce, param.group_name = False, "ep_size_2"
    settings = config(stage, gradient_clipping=CLIP, use_data_before_expert_parallelism=way == "consecutive")
    params = [{"params": list(model.common.parameters())}, expert_group]
    engine = shardwise.initialize(model=model, model_parameters=params, config=settings)[0]
    assert one_process(plain, plain, 4) == run(engine, engine)
    got = weights(engine)
    torch.testing.assert_close(got, {name: weights(plain)[name] for name in got}, atol=2e-5, rtol=0)


@ranks.case(way=("muon", "own optimizer"))
def marks_in_model_parameters_keep_experts_apart(way):
    model = build(seed=dist.get_rank() % 2)
    before, expert = model.layers[1].weight.detach().clone(), list(model.layers[1].parameters())
    params = [{"params": list(model.layers[0].parameters())}, {"params": expert, "moe": True, "name": "ep_size_2"}]
    optimizer = None if way == "muon" else torch.optim.SGD(model.layers[:2].parameters())
    settings = config(2, optimizer={"type": "Muon"})
    engine = shardwise.initialize(model=model, optimizer=optimizer, model_parameters=params, config=settings)[0]
    assert torch.equal(model.layers[1].weight, before)
    with pytest.raises(ValueError, match="Mark them before initialize"):
        engine.optimizer.add_param_group({"params": model.layers[2].parameters(), "process_group": groups()[1]})


@ranks.case()
def replicas_are_averaged_in_the_wire_type():
    engine = start(2, zero={"mics_shard_size": 2}, communication_data_type="bf16")
    engine.backward(engine.layers[0].weight.sum() * 2.0 ** (-10 * (dist.get_rank() // 2)))
    assert utils.safe_get_full_grad(engine.layers[0].weight).unique().tolist() == [0.5]


@ranks.case()
def experts_that_cannot_be_placed_are_named():
    model = build()
    model.layers[1].weight.allreduce = False
    with pytest.raises(ValueError, match=r"layers\.1\.weight is marked as an expert"):
        shardwise.initialize(model=model, config=config(2))
    with shardwise.zero.Init():
        model = build()
    model.layers[1].weight.allreduce, model.layers[1].weight.group_name = False, "ep_size_2"
    with pytest.raises(ValueError, match="build experts outside that block"):
        shardwise.initialize(model=model, config=config(3))


class Uneven(Scenario):
    accumulate, clip = 2, CLIP

    def forward(self, x, rank, step):
        return self.layers[1 + (rank == 3)](self.layers[0](x))


@ranks.case(stage=(1, 2, 3))
def hybrid_sharding_keeps_a_copy_in_each_group(stage):
    engine = train(start(stage, Uneven, {"mics_shard_size": 2, "zero_hpz_partition_size": 2}))
    assert_same_weights(engine, train_plain(build(Uneven)))
    parts = [None] * 4
    dist.all_gather_object(parts, torch.cat([utils.safe_get_local_fp32_param(p) for p in engine.parameters()]).tolist())
    assert parts[:2] == parts[2:]
    assert len(parts[0] + parts[1]) == 216


@ranks.case(key=("zero_hpz_partition_size", "mics_shard_size"))
def a_group_size_that_does_not_divide_is_refused(key):
    with pytest.raises(ValueError, match="Choose a divisor"):
        start(3, zero={key: 3})


SECONDARY = {"zero_hpz_partition_size": 2}


@ranks.case()
def with_a_secondary_copy_only_a_steps_first_gather_leaves_the_group():
    engine = train(start(3, Uneven, SECONDARY))
    assert_same_weights(engine, train_plain(build(Uneven)))
    assert sum(utils.safe_get_local_fp32_param(p).numel() for p in engine.parameters()) <= 216 // 2

    engine = start(3, zero=SECONDARY, gradient_accumulation_steps=2)
    engine.module.accumulate = 2
    engine.module.layers[1].requires_grad_(False)
    engine.module.layers[1].weight.ds_tensor.numpy()  # It costs the copy only as long as it lives.
    train(engine, range(2))
    gathers = []
    stop = connect().events.subscribe(gathers.append, ["all_gather"], timed=False)
    train(engine, [2])
    stop()
    if connect().transport.name != "shared memory":  # There a gather copies nothing.
        assert Counter(event.world_size for event in gathers) == {4: 2, 2: 8}


@ranks.case(is_frozen=(False, True))
def with_a_secondary_copy_a_guessed_pass_still_sees_an_edit(is_frozen):
    def run(zero):
        engine = start(3, zero=zero)
        engine.module.layers[1].requires_grad_(not is_frozen)
        train(engine, range(5))
        votes = []
        stop = connect().events.subscribe(votes.append, ["vote"], timed=False)
        train(engine, [5])
        stop()
        if dist.get_rank() == 1:
            engine.module.layers[1].weight.ds_tensor.mul_(2)
        return len(votes), train(engine, [6])

    gc.collect()  # Another model's copies would cost a vote, and so would its death.
    votes, engine = run(SECONDARY)
    assert votes == 3 + (is_frozen and connect().transport.name != "shared memory")
    assert_same_weights(engine, run({})[1], 0)


class EditsItself(Scenario):
    """Its first layer is gathered again after its edit, with no vote in between."""

    def forward(self, x, rank=0, step=0):
        x = super().forward(x)
        with torch.no_grad():
            self.layers[0].bias.add_(0.25)
        return super().forward(self.layers[2](x))


@ranks.case(zero=({}, {"offload_param": {"device": "cpu"}}))
def a_secondary_copy_is_never_stale(zero):
    """After each change, the next pass must compute what one without the copy does."""

    def outputs(engine, folder):
        layer = engine.module.layers[1]

        def on_one_rank():
            if dist.get_rank() == 1:
                layer.weight.ds_tensor.mul_(2)

        def gathered():
            with shardwise.zero.GatheredParameters([layer.weight], modifier_rank=0):
                layer.weight.data.add_(dist.get_rank() + 1)

        def parked():
            engine.offload_states()
            engine.reload_states()

        views = []
        changes = [
            lambda: engine.save_checkpoint(folder),
            on_one_rank,
            lambda: layer.weight.ds_tensor.chunk(1)[0].add_(0.1),
            lambda: layer.weight.ds_tensor.as_subclass(torch.Tensor).mul_(0.5),
            lambda: torch.from_dlpack(layer.weight.ds_tensor).neg_(),
            lambda: views.append(layer.weight.ds_tensor.numpy()),
            lambda: views.pop().fill(0.1),
            gathered,
            lambda: layer.bias.data.add_(1),
            lambda: engine.module.load_state_dict(build(seed=1).state_dict()),
            lambda: train(engine, [0]),
            parked,
            lambda: engine.load_checkpoint(folder),
        ]
        for change in changes:
            with torch.no_grad():
                engine(batch(0, 0).to(engine.device))
            change()
            engine.join()
            with torch.no_grad():
                yield engine(batch(0, 0).to(engine.device))

    with common_folder() as folder:
        ours, plain = (list(outputs(start(3, zero=zero | extra), folder)) for extra in (SECONDARY, {}))
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)
    model, engine = build(EditsItself), start(3, EditsItself, zero | SECONDARY)
    with torch.no_grad():
        for _ in range(3):
            torch.testing.assert_close(engine(batch(0, 0)), model(batch(0, 0)))


test_parallel_groups = ranks.test()
