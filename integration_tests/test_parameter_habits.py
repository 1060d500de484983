"""What people do to parameters around a training loop gives plain PyTorch's result, or a message."""

import copy
import multiprocessing
import pickle
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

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
    rank_and_world,
    shard,
    start,
    train,
    train_native,
    train_plain,
    weights,
)
from shardwise.utils import safe_get_full_fp32_param
from shardwise.zero import GatheredParameters, ZeroParamStatus
from shardwise_comm import RankError
from shardwise_zero_partition import _torch_private, segment_of
from shardwise_zero_partition._storage import compact
from together import Together

ranks = Together((("shared", 2), ("deferred", 2)))
on_device = Together((("cuda", 2),))
APIS = ("engine", "shard")


class Run:
    """One model under either API. At stage 3 its biases stay whole."""

    def __init__(self, api, stage, kind=Scenario, dtype=torch.float32, zero=None, **settings):
        self.dtype, self.steps, self.engine = dtype, 0, None
        if api == "engine":
            small = {"stage3_param_persistence_threshold": WIDTH, **(zero or {})}
            self.engine = start(stage, kind, small, bf16={"enabled": dtype == torch.bfloat16}, **settings)
            self.model = self.engine.module
        else:
            model, options = build(kind), {"min_shard_size": WIDTH + 1} if stage == 3 else {}
            optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
            self.model, self.optimizer = shardwise.shard(model, optimizer, stage=stage, dtype=dtype, **options)
        self.layers, self.params = self.model.layers, list(self.model.parameters())

    def train(self, count=2):
        steps = range(self.steps, self.steps + count)
        self.steps += count
        train(self.engine, steps, self.dtype) if self.engine else train_native(self.model, self.optimizer, steps)
        return self.model

    def save(self, folder):
        self.engine.save_checkpoint(folder) if self.engine else shardwise.save(self.model, folder)

    def export(self, folder):
        if self.engine:
            self.engine._zero3_consolidated_16bit_state_dict()
        else:
            torch.save(self.model.state_dict(), folder / f"{rank_and_world()[0]}.pt")

    def load(self, folder):
        self.engine.load_checkpoint(folder) if self.engine else shardwise.load(self.model, folder)

    def masters(self):
        return [safe_get_full_fp32_param(param) for param in self.params]


def first_rank_heard(lines, *words):
    """Exactly one line, which has these words. Other ranks say nothing."""
    return [all(word in line for word in words) for line in lines] == [True] * (rank_and_world()[0] == 0)


def twins():
    """Equal matrices, which have one name while the model is being built."""
    with shardwise.zero.Init(config_dict_or_path=config(3)):
        return [nn.Linear(WIDTH, WIDTH, bias=False).weight for _ in range(3)]


@ranks.case()
def ranks_gather_in_any_order():
    matrices, rank = twins(), rank_and_world()[0]
    with GatheredParameters(matrices[::-1] if rank else set(matrices), modifier_rank=0), torch.no_grad():
        for index, matrix in enumerate(matrices):
            matrix.fill_(index + 10 * rank)
    assert [matrix.unique().tolist() for matrix in matrices] == [[0], [1], [2]]


@ranks.case()
def ranks_that_gather_different_twins_are_told():
    matrices = twins()
    with pytest.raises(RankError, match="different calls"), GatheredParameters(matrices[rank_and_world()[0]], 0):
        pass


@ranks.case()
def ds_id_is_the_order_of_creation():
    ids = [param.ds_id for param in (*twins(), *start(3).parameters())]
    everyone = [None] * rank_and_world()[1]
    torch.distributed.all_gather_object(everyone, ids)
    assert all(theirs == list(range(ids[0], ids[0] + 9)) for theirs in everyone)


@ranks.case()
def ds_status_is_the_member():
    layer = start(3, zero={"stage3_param_persistence_threshold": WIDTH}).layers[0]
    kept = layer.weight.ds_status
    with GatheredParameters(layer.weight):
        assert {layer.weight.ds_status, layer.bias.ds_status} == {ZeroParamStatus.AVAILABLE}
        assert kept is ZeroParamStatus.NOT_AVAILABLE
    with pytest.raises(AttributeError, match="GatheredParameters"):
        layer.weight.ds_status = ZeroParamStatus.AVAILABLE
    assert not hasattr(start(2).layers[0].weight, "ds_status")


def assign(param, value):
    old, param.data = param.data, value
    return old


def copy_in(param, value):
    old = param.data.clone()
    param.data.copy_(value)
    return old


def offloaded():
    return {"zero": {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}}


def torchs_adam():
    return {"optimizer": {"type": "AdamW", "params": {**ADAM, "torch_adam": True}}}


@on_device.case(api=("engine",), stage=(3,), swap=(assign,), setup=(offloaded,))
@on_device.case(api=("engine",), stage=(2, 3), swap=(assign,))
@ranks.case(api=("engine",), stage=(2, 3), swap=(assign,), setup=(torchs_adam,))
@ranks.case(api=APIS, stage=(0, 2, 3), swap=(assign, copy_in))
def a_save_of_a_swapped_in_average_changes_nothing(api, stage, swap, setup=dict):
    run, undisturbed, loaded = (Run(api, stage, dtype=torch.bfloat16, **setup()) for _ in range(3))
    average = [param.detach().clone() for param in run.params]
    expected = [value.clone() for value in average]
    run.train(), undisturbed.train()
    with common_folder() as folder, logged() as lines:
        own = [swap(param, value) for param, value in zip(run.params, average, strict=True)]
        evaluate(run), run.save(folder), run.export(folder), run.masters()
        (run.engine or run).optimizer.state_dict()
        for param, value in zip(run.params, own, strict=True):
            swap(param, value)
        loaded.load(folder)
        run.train(), undisturbed.train()
    assert not lines
    torch.testing.assert_close(run.masters(), undisturbed.masters(), atol=0, rtol=0)
    torch.testing.assert_close([master.bfloat16() for master in loaded.masters()], expected, atol=0, rtol=0)


class Habit(Scenario):
    """What it does after each step gives plain PyTorch's weights, with no warning."""


class ExchangesTwoLayers(Habit):
    def after_step(self, step):
        for a, b in zip(self.layers[0].parameters(), self.layers[2].parameters(), strict=True):
            a.data, b.data = b.data, a.data


class KeepsOldValuesOverAStep(Habit):
    def after_step(self, step):
        for param in self.parameters():
            if step == 0:
                self.__dict__.setdefault("old", []).append(assign(param, param.data * 0.5))
            if step == 2:
                param.data.add_(self.old.pop(0))


class BacksUpInAStateDict(Habit):
    def after_step(self, step):
        backups = self.state_dict(), self.state_dict()
        for param in self.parameters():
            param.data = torch.ones_like(param)
        self.load_state_dict(backups[step % 2])


class AssignsToAStateDict(Habit):
    def after_step(self, step):
        for entry in self.state_dict().values():
            entry.data = entry.data * 0.5
        for index, entry in enumerate(self.__dict__.setdefault("kept", self.state_dict()).values()):
            if index >= 4:
                entry.data_ptr()  # As a writer of files does.
            entry.data *= 0.9


class AveragesOverViewsTakenOnce(Habit):
    def after_step(self, step):
        if step == 0:
            self.__dict__["live"] = [param.detach() for param in self.parameters()]
            self.__dict__["average"] = [view.clone() for view in self.live]
        self.layers[0].weight.data.mul_(0.9)
        torch._foreach_lerp_(self.average, self.live, 0.5)
        if step == 1:
            own = [assign(param, value) for param, value in zip(self.parameters(), self.average, strict=True)]
            for param, value in zip(self.parameters(), own, strict=True):
                param.data = value
        if step == 3:
            for param, value in zip(self.parameters(), self.average, strict=True):
                param.data.copy_(value)


class KeepsViewsOfOneAssignedWeight(Habit):
    def after_step(self, step):
        layer = self.layers[1]
        if step == 0:
            self.__dict__["old"] = [layer.bias.detach(), layer.state_dict()["bias"], self.layers[2].bias.detach()]
            layer.bias.data = layer.bias.data * 0.5
        if step == 2:
            layer.bias.data.add_(sum(self.old))


class RestoresBackupsThatLiveOn(Habit):
    def after_step(self, step):
        self.__dict__["backups"] = [param.detach().clone() for param in self.parameters()]
        for param in self.parameters():
            (assign, copy_in)[step % 2](param, torch.zeros_like(param))
        self(torch.ones(1, WIDTH))
        for param, backup in zip(self.parameters(), self.backups, strict=True):
            param.data = backup


class SharesWeightsWithOtherParameters(Habit):
    def after_step(self, step):
        layer = self.layers[0]
        if step == 0:
            other = nn.Linear(WIDTH, WIDTH)
            other.load_state_dict(self.layers[1].state_dict(), assign=True)
            self.__dict__["others"] = [copy.copy(layer.weight), nn.Parameter(self.layers[2].weight), other.weight]
        layer.bias.data.add_(sum(self.others).detach()[0])


class OneRankKeepsAView(Habit):
    def after_step(self, step):
        weight = self.layers[1].weight
        if step == 0 and rank_and_world()[0] == 0:
            self.__dict__["row"] = weight.detach()[-1]
        now = weight.detach().clone() if step else None
        assert step == 0 or "row" not in self.__dict__ or torch.equal(self.row, now[-1])


class TiesTheParameterItself(Habit):
    def after_step(self, step):
        self.layers[2].weight = self.layers[0].weight


class CountsFirstInAPenalty(Habit):
    def loss(self, call, x, rank, step):
        penalty = sum(param.numel() * param.abs().mean() for param in self.parameters())
        return super().loss(call, x, rank, step) + penalty / sum(param.numel() for param in self.parameters())


@on_device.case(kind=(AveragesOverViewsTakenOnce,), api=("engine",), stage=(3,))
@ranks.case(kind=Habit.__subclasses__(), api=APIS, stage=(2, 3))
def matches(kind, api, stage):
    with logged() as lines:
        model = Run(api, stage, kind).train(4)
    assert not lines
    assert_same_weights(model, train_plain(build(kind)))


class TrainsOnFromItsAverage(Scenario):
    def after_step(self, step):
        others = self.__dict__.setdefault("others", [torch.zeros_like(param) for param in self.parameters()])
        for param, other in zip(self.parameters(), others, strict=True):
            param.data, other.data = other.data, param.data


@on_device.case(api=APIS, stage=(2,))
@ranks.case(api=APIS, stage=(0, 2, 3))
def the_old_memory_keeps_its_values_when_all_weights_are_assigned(api, stage):
    matches(TrainsOnFromItsAverage, api, stage)


class WorksOnAFlatVector(Scenario):
    def after_step(self, step):
        if step == 0:
            self.__dict__["flat"] = nn.utils.parameters_to_vector(self.parameters()).detach()
            nn.utils.vector_to_parameters(self.flat, self.parameters())
        self.flat.mul_(0.9 if step else 1).add_(self.flat.mean() * bool(step))


@on_device.case(api=("engine",), stage=(2,))
@ranks.case(api=APIS, stage=(0, 2))
def an_assigned_tensor_follows_the_training_until_it_is_dropped(api, stage):
    run = Run(api, stage, WorksOnAFlatVector)
    assert_same_weights(run.train(4), train_plain(build(WorksOnAFlatVector)))
    run.model.__class__ = Scenario
    del run.model.flat
    run.train(1)
    assert all(p.untyped_storage() is segment_of(p).unit.storage.unsharded.untyped_storage() for p in run.params)


@ranks.case()
def one_ranks_edit_of_its_shard_reaches_a_weight_that_was_assigned():
    run, kept = Run("engine", 3), torch.ones(WIDTH)
    bias = run.layers[0].bias
    bias.data = kept
    run.train(1)
    segment = segment_of(bias)
    if segment.stop > segment.start:
        bias.ds_tensor.fill_(2)
    run.engine.join()
    assert bias.tolist() == [2] * WIDTH


@ranks.case(api=APIS)
def an_assigned_tensor_that_cannot_follow_is_reported(api):
    run, kept = Run(api, 3), []
    with logged() as lines:
        for _ in range(2):
            kept.append(torch.ones(WIDTH, WIDTH))
            run.layers[1].weight.data = kept[-1]
            run.train(1)
    assert ["layers.1.weight is sharded" in line and "will not follow" in line for line in lines] == [True]


@ranks.case(api=APIS, stage=(2, 3), view=("view_as", "expand_as"))
def a_hook_on_the_accumulating_node_fires(api, stage, view):
    run, calls = Run(api, stage), []
    nodes = [getattr(param, view)(param).grad_fn.next_functions[0][0] for param in run.params]
    for node in nodes:
        node.register_hook(lambda *_: calls.append(1))
    assert_same_weights(run.train(4), train_plain(build()))
    assert len(calls) == 4 * len(nodes)


def send_entries(model, state):
    for entry in state.values():
        ForkingPickler.loads(ForkingPickler.dumps(entry))


def share_the_model(model, state):
    model.share_memory()


@ranks.case(api=APIS, stage=(0, 3), share=(send_entries, share_the_model))
def a_state_dict_that_moves_to_shared_memory_is_reported(api, stage, share):
    run = Run(api, stage)
    state = run.train().state_dict()
    expected = state["layers.0.bias"].clone()
    compact._warn_of_sharing.cache_clear()
    with logged() as lines:
        share(run.model, state)
    assert ["will not follow the training" in line for line in lines] == [True]
    assert_same_weights(run.train(), train_plain(build()))
    assert state["layers.0.bias"].is_shared() and torch.equal(state["layers.0.bias"], expected)


@ranks.case(api=APIS)
def a_sharded_weight_that_is_sent_is_reported_but_not_one_that_is_pickled(api):
    weight = Run(api, 3).layers[0].weight
    compact._warn_of_sharing.cache_clear()
    for dumps, expected in ((pickle.dumps, []), (ForkingPickler.dumps, [True])):
        with logged() as lines:
            assert torch.equal(pickle.loads(dumps(weight)), build().layers[0].weight)
        assert ["will not follow the training" in line for line in lines] == expected


@ranks.case()
def a_step_gathers_only_for_views_that_are_alive():
    run = Run("engine", 3)

    def traffic():
        counts = run.engine._trainer.mesh.data.transport.traffic
        before = counts.copy()
        run.train(1)
        return counts - before

    run.train(3)
    steady = traffic()
    view = run.layers[0].weight.data
    traffic()
    assert traffic() != steady
    del view
    traffic()
    assert traffic() == steady


@ranks.case(api=APIS, stage=(0, 2, 3))
def a_tie_through_data_is_refused(api, stage):
    run = Run(api, stage)
    run.layers[2].weight.data = run.layers[0].weight.data
    with pytest.raises(RuntimeError, match=r"layers.2.weight was given the memory of layers.0.weight"):
        run.train()


def tie_by_data(target, source):
    target.weight.data = source.weight.data


def tie_by_wrapping(target, source):
    target.weight = nn.Parameter(source.weight)


@ranks.case(tie=(tie_by_data, tie_by_wrapping), source_stays=(True, False))
def a_tie_of_memory_inside_init_is_reported(tie, source_stays):
    with shardwise.zero.Init(config_dict_or_path=config(3)):
        model = build()
        source = model.layers[0] if source_stays else nn.Sequential(nn.Linear(WIDTH, WIDTH))[0]
        tie(model.layers[2], source)
    with logged() as lines:
        train(start(3, lambda: model))
    assert ["2.weight was given the memory of layers.0.weight" in line for line in lines] == [True] * source_stays


class SwapsTensors(Scenario):
    accumulate = 2

    def after_step(self, step):
        other = self.__dict__.setdefault("other", nn.Parameter(torch.full((WIDTH, WIDTH), 0.1)))
        if step != 1:
            torch.utils.swap_tensors(self.layers[1].weight, other)


@ranks.case(stage=(0, 2), direct=(False, True))
def the_engine_takes_back_a_swapped_tensor(stage, direct):
    run, loaded = Run("engine", stage, SwapsTensors), Run("engine", stage)
    if direct:
        run.model.learn = lambda call, _, *args: run.model.loss(call, *args).backward()
    with common_folder() as folder, logged() as lines:
        run.train(4), run.save(folder), loaded.load(folder)
    assert not lines
    assert_same_weights(loaded.model, train_plain(build(SwapsTensors)))


@ranks.case(api=("shard",), stage=(2,))
@ranks.case(api=APIS, stage=(3,))
def swapping_the_tensor_itself_is_refused(api, stage):
    run = Run(api, stage)
    torch.utils.swap_tensors(run.layers[1].weight, nn.Parameter(torch.ones(WIDTH, WIDTH)))
    with pytest.raises(RuntimeError, match=r"layers.1.weight was swapped .* p.data.copy_"):
        run.train(1)


@ranks.case(stage=(0, 3))
def a_view_from_before_sharding_is_reported(stage):
    model = build()
    kept = model.layers[1].bias.detach()
    with logged() as lines:
        shard(model, stage=stage)
    assert any("A view of layers.1.bias" in line for line in lines) and len(kept) == WIDTH


@ranks.case()
def the_view_that_spectral_norm_keeps_is_not_reported():
    model = build()
    nn.utils.spectral_norm(model.layers[1])
    with logged() as lines:
        shard(model, stage=3)
    assert not lines


@ranks.case()
def slicing_a_module_list_neither_walks_the_model_nor_recompiles():
    run = Run("engine", 2)
    run.train(1)
    compiled = torch.compile(lambda model, x: model.layers[:2][1](x), backend="eager", fullgraph=True)
    for stance in ("default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            compiled(run.model, torch.ones(WIDTH, device=run.layers[0].weight.device))
        assert len(run.layers[:2]) == 2
    with mock.patch.object(nn.Module, "named_parameters", side_effect=AssertionError):
        run.train(1)


@ranks.case(api=APIS, stage=(2, 3))
def parameters_that_come_later_are_reported(api, stage):
    run = Run(api, stage)
    run.train(1)
    run.layers[1] = nn.Linear(WIDTH, WIDTH)
    with logged() as lines:
        run.train()
    assert ["layers.1.weight was put into the model after sharding" in line for line in lines] == [True]
    run.layers[2].bias = nn.Parameter(torch.zeros(1))
    with pytest.raises(RuntimeError, match=r"layers.2.bias was sharded as \(8,\).*Resize the model before"):
        run.train()


@ranks.case(api=APIS, stage=(2, 3))
def a_resized_parameter_is_named_though_autograd_knew_its_shape(api, stage):
    run = Run(api, stage)
    kept = run.model(batch(0, 0))
    with pytest.raises(RuntimeError, match=r"layers.2.bias was sharded as.*Resize"):
        run.layers[2].bias.data = torch.zeros(1)
        run.train()
    assert kept.requires_grad


def by_data(param):
    param.data.add_(1)


def in_place(param):
    with torch.no_grad():
        param.add_(1)


def by_assignment(param):
    param.data = param.data + 1


@on_device.case(api=("shard",), stage=(2, 3), edit=(by_data,))
@ranks.case(api=("engine",), stage=(2, 3), edit=(by_data, in_place, by_assignment))
@ranks.case(api=("shard",), stage=(0, 3), edit=(by_data,))
def an_edit_on_one_rank_is_reported(api, stage, edit):
    run = Run(api, stage)
    weight = run.layers[1].weight
    with logged() as lines:
        run.train()
        edit(weight)
        with GatheredParameters(run.layers[0].weight, modifier_rank=0):
            if rank_and_world()[0] == 0:
                edit(run.layers[0].weight)
        run.train()
        assert not lines
        if rank_and_world()[0] == 1:
            edit(weight)
        run.train()
    assert first_rank_heard(lines, "edited layers.1.weight differently", "modifier_rank")


@ranks.case(stage=(0, 3))
def an_edit_that_leaves_no_trace_is_found_by_a_save(stage):
    run, rank = Run("engine", stage), rank_and_world()[0]
    run.train()
    weight = run.layers[1].weight
    with common_folder() as folder, logged() as lines:
        weight.detach().numpy()[0] = 1
        if stage == 3:
            with GatheredParameters(weight):
                weight.ds_tensor.add_(rank)
        run.save(folder)
        assert not lines
        weight.detach().numpy()[0] = rank
        run.save(folder)
    assert first_rank_heard(lines, "edited layers.1.weight differently")


class Normed(Scenario):
    def __init__(self):
        super().__init__()
        self.layers.insert(1, nn.BatchNorm1d(WIDTH))


@ranks.case(api=APIS)
def buffers_that_drift_apart_are_reported(api):
    with logged() as lines:
        Run(api, 3, Normed).train(3)
    assert first_rank_heard(lines, "layers.1.running_mean", "SyncBatchNorm")


@ranks.case(api=APIS, stage=(1, 3))
def steady_steps_compare_nothing(api, stage):
    run = Run(api, stage)
    run.train()
    audit = shardwise_model(run).parts.audit
    audit.compare = lambda **_: pytest.fail("a steady step compared the ranks' weights")
    for _ in range(3):
        assert all(param.data.isfinite().all() for param in run.params)
        run.train(1)


def shardwise_model(run):
    return segment_of(run.params[0]).unit.owner


@on_device.case()
@ranks.case()
def an_average_is_kept_shard_by_shard():
    run, slow, plain, expected = Run("engine", 3), Run("engine", 3), build(), build()
    optimizer = torch.optim.AdamW(plain.parameters(), **ADAM)
    for step in range(3):
        for average, model in (slow.model, run.train(1)), (expected, train_plain(plain, optimizer, [step])):
            for old, new in zip(average.parameters(), model.parameters(), strict=True):
                getattr(old, "ds_tensor", old).data.lerp_(getattr(new, "ds_tensor", new).data, 0.5)
        x = batch(0, step)
        torch.testing.assert_close(slow.model(x.to(slow.engine.device)).cpu(), expected(x))
    assert_same_weights(slow.model, expected)


@ranks.case()
def shards_are_swapped_by_assignment():
    run = Run("engine", 3)
    run.train()
    own = [assign(param.ds_tensor, torch.zeros_like(param.ds_tensor)) for param in run.params]
    assert not run.model(batch(0, 0)).any()
    for param, values in zip(run.params, own, strict=True):
        param.ds_tensor = values
    assert_same_weights(run.train(), train_plain(build()))
    with pytest.raises(RuntimeError, match="offload_states"):
        run.params[0].ds_tensor.data = torch.empty(1000)


@ranks.case()
def shards_are_live_beside_gathered_copies_and_before_initialize():
    with shardwise.zero.Init(config_dict_or_path=config(3)):
        early = build()
    for weight in early.layers[0].weight, start(3).layers[0].weight:
        weight.data.fill_(1)
        weight.ds_tensor[:].mul_(2)
        with GatheredParameters(weight):
            weight.ds_tensor.add_(1)
        assert weight.unique().tolist() == [3]
    assert not hasattr(start(2).layers[0].weight, "ds_tensor")
    with pytest.raises(RuntimeError, match="do not match"):
        weight.ds_tensor.copy_(early.layers[0].weight.ds_tensor)


@on_device.case()
def shards_that_move_to_the_host_free_the_device():
    run = Run("engine", 3)
    run.train()
    before = torch.cuda.memory_allocated()
    for device in "cpu", run.engine.device, "cpu":
        for param in run.params:
            param.ds_tensor.data = param.ds_tensor.data.to(device, non_blocking=True)
        assert (torch.cuda.memory_allocated() < before) == (device == "cpu")
    assert_same_weights(run.train(), train_plain(build()))


def read_a_weight(run):
    run.layers[0].weight.data.norm()


def evaluate(run):
    run.model(batch(0, 0).to(run.params[0].device, run.dtype))


def gather(run):
    with GatheredParameters(run.params):
        pass


def save(run):
    with tempfile.TemporaryDirectory() as folder:
        run.save(folder)


@ranks.case(api=("engine",), look=(gather, save))
@ranks.case(api=APIS, look=(read_a_weight, evaluate))
def a_watching_thread_is_refused_and_training_goes_on(api, look):
    run, done, errors = Run(api, 3), threading.Event(), set()
    run.train(1)
    may_look = False

    def watch():
        while not done.wait(0.001):
            try:
                if may_look:
                    look(run)
            except RuntimeError as error:
                errors.add(str(error))

    watcher = threading.Thread(target=watch if rank_and_world()[0] == 0 else int)
    watcher.start()
    may_look = True  # While this thread waited for the start, another could have taken the model over.
    try:
        run.train(3)
        while not errors and watcher.is_alive():
            time.sleep(0.001)
    finally:
        done.set()
    while watcher.is_alive():  # A thread that waits in `join` has handed the model over.
        time.sleep(0.001)
    assert first_rank_heard(errors, "is sharded", "hand over a clone")
    assert_same_weights(run.model, train_plain(build()))


@on_device.case(api=("shard",))
@ranks.case(api=APIS)
def a_loop_may_run_in_other_threads(api):
    def in_thread(function, *args):
        if device is not None:
            torch.cuda.set_device(device)
        return function(*args)

    device = torch.cuda.current_device() if torch.cuda.is_available() else None
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(in_thread, Run, api, 3).result()
        pool.submit(run.train).result()
        run.train(1)
        pool.submit(run.train, 1).result()
    torch.testing.assert_close(run.params[0].detach().cpu(), weights(train_plain(build()))["layers.0.weight"])


@ranks.case()
def a_loaders_worker_is_refused():
    run = Run("shard", 3)
    multiprocessing.current_process().daemon = False
    loader = DataLoader([0], collate_fn=lambda _: run.params[0].sum(), num_workers=1, multiprocessing_context="fork")
    with pytest.raises(RuntimeError, match="num_workers=0"):
        next(iter(loader))
    assert_same_weights(run.train(4), train_plain(build()))


@ranks.case()
def numel_is_true_and_passes_for_deepspeeds_zero():
    weight = start(3).layers[0].weight

    def forward():
        return weight.numel()

    for count in weight.numel(), forward(), (weight.sum(), weight.numel())[1]:
        assert count == 0 and (count + 0, int(count), len(torch.empty(count))) == (64, 64, 64)
    nn.init.orthogonal_(weight)  # It skips a tensor that is empty.
    torch.testing.assert_close(weight @ weight.T, torch.eye(WIDTH))


@ranks.case()
def viewing_all_weights_takes_linear_time():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(60)))
    shard(model, torch.optim.SGD(model.parameters()), stage=3)
    with mock.patch.object(_torch_private, "has_other_users", wraps=_torch_private.has_other_users) as looks:
        views = [param.data for param in model.parameters()]
    assert looks.call_count < 5 * len(views)


@ranks.case()
def an_external_parameter_is_registered_once():
    layers = start(3).layers
    for _ in range(3):
        with GatheredParameters(layers[0].weight, fwd_module=layers[1]):
            pass
    assert len(layers[1]._shardwise_external) == 1


test_habit = ranks.test()
test_habit_on_device = on_device.test()
