"""Checkpointing, comm, the accelerator and the helpers for experts."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import shardwise
from scenario import Scenario, check, logged, rank_and_world, start, train
from shardwise import checkpointing, comm
from shardwise._deepspeed.checkpointing import _Settings
from shardwise.moe.utils import (
    is_moe_param,
    split_params_into_different_moe_groups_for_optimizer,
    split_params_into_shared_and_expert_params,
)
from shardwise_offload import Mover, OffloadActivations
from together import Together

ranks = Together([("shared", 2)])


@pytest.fixture(autouse=True)
def unconfigured(monkeypatch):
    monkeypatch.setattr("shardwise._deepspeed.checkpointing._settings", _Settings())


def test_a_checkpoint_recomputes_with_the_same_dropout():
    layer, x, calls = nn.Linear(8, 8), torch.randn(4, 8), []

    def block(x, *, debug):  # torch's checkpoint has a keyword of this name.
        calls.append(debug)
        return nn.functional.dropout(layer(x)).square() * debug

    def gradient(call):
        torch.manual_seed(0)
        return torch.autograd.grad(call().sum(), layer.weight)

    plain = gradient(lambda: block(x, debug=2))
    torch.testing.assert_close(gradient(lambda: checkpointing.checkpoint(block, x, debug=2)), plain)
    assert calls == [2, 2, 2]


def test_results_come_back_in_deepspeeds_form():
    x = torch.ones(1)
    assert checkpointing.checkpoint(lambda x: (x,), x) is x
    assert checkpointing.non_reentrant_checkpoint(lambda x: [x, None], x) == (x, None)


@pytest.mark.parametrize(("written", "argument", "moved"), [("false", None, False), (1, None, True), (1, False, False)])
def test_inputs_move_to_host_memory_when_asked(written, argument, moved):
    config = {"activation_checkpointing": {"cpu_checkpointing": written}}
    checkpointing.configure(None, config, checkpoint_in_cpu=argument)
    leaf = torch.ones(4, requires_grad=True)
    hidden = leaf * 3
    storage = StorageWeakRef(hidden.untyped_storage())
    result = checkpointing.checkpoint(torch.square, hidden)
    del hidden
    assert storage.expired() == moved
    result.sum().backward()
    assert leaf.grad.tolist() == [18] * 4


def test_inputs_return_under_the_twin_of_the_streams(monkeypatch):
    monkeypatch.setenv("SHARDWISE_STREAMS", "deferred")
    checkpointing.configure(None, checkpoint_in_cpu=True)
    leaf = torch.rand(4, requires_grad=True)
    plain = hidden = leaf
    for _ in range(5):
        plain, hidden = plain.sin(), checkpointing.checkpoint(torch.sin, hidden)
    assert torch.equal(*(torch.autograd.grad(result.sum(), leaf)[0] for result in (plain, hidden)))


def test_other_options_are_named():
    assert not checkpointing.is_configured()
    with logged() as lines:
        checkpointing.configure(mpu_=None, partition_activations=False, checkpoint_in_cpu=True)
        checkpointing.configure(None, {"activation_checkpointing": {"partition_activations": True}}, profile=True)
    assert checkpointing.is_configured()
    (line,) = lines
    assert "without effect: partition_activations, profile." in line


def expert(size, name="ep_size_2"):
    param = nn.Parameter(torch.zeros(size))
    param.allreduce, param.group_name = False, name
    return param


def test_experts_get_groups_of_their_own():
    dense, experts = nn.Parameter(torch.zeros(1)), [expert(9), expert(2), expert(3, "ep_size_4"), expert(4), expert(5)]
    assert (is_moe_param(dense), is_moe_param(experts[0])) == (False, True)
    assert split_params_into_shared_and_expert_params(iter([experts[0], dense])) == ([dense], [experts[0]])
    given = [{"params": iter([dense, *experts[:4]]), "lr": 1}, {"params": experts[4], "lr": 2, "name": "b"}]
    groups = split_params_into_different_moe_groups_for_optimizer(given, max_group_size=6)
    assert [(g.get("name"), g.get("moe"), g["lr"], [len(p) for p in g["params"]]) for g in groups] == [
        (None, None, 1, [1]),
        ("b", None, 2, []),
        ("ep_size_2", True, 1, [9]),
        ("ep_size_2", True, 1, [2, 4]),
        ("ep_size_4", True, 1, [3]),
        ("ep_size_2", True, 2, [5]),
    ]
    with pytest.raises(ValueError, match="no group_name"):
        split_params_into_different_moe_groups_for_optimizer({"params": [expert(1, None)]})


def test_both_accelerators_have_the_same_calls(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    cpu = shardwise.get_accelerator()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    cuda = shardwise.accelerator.get_accelerator()
    assert dir(cpu) == dir(cuda)
    assert (cpu.device_name(1), cuda.device_name(1), cuda.current_device_name()) == ("cpu", "cuda:1", "cuda:3")


def test_importing_starts_no_thread_and_touches_no_device():
    script = """
import sys, psutil, torch, torch.distributed
threads = psutil.Process().num_threads()
torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = lambda: sys.exit("a device was touched")
import shardwise
assert psutil.Process().num_threads() == threads and not torch.distributed.is_initialized()
assert not {"tensorboard", "wandb"} & set(sys.modules)
assert shardwise.runtime.lr_schedules.WarmupLR.__name__ in shardwise.runtime.lr_schedules.VALID_LR_SCHEDULES
"""
    subprocess.run([sys.executable, "-c", script], check=True)


class Checkpointed(Scenario):
    def forward(self, x, rank=0, step=0):
        for layer in self.layers:
            x = checkpointing.checkpoint(layer, x).tanh()
        return x


@ranks.case(in_cpu=(False, True))
def checkpoints_train_sharded_parameters(in_cpu):
    checkpointing.configure(None, checkpoint_in_cpu=in_cpu)
    check(Checkpointed, 3)


class PassingWeights(Scenario):
    def forward(self, x, rank=0, step=0):
        for layer in self.layers:
            x = checkpointing.checkpoint(lambda x, w, b: (x @ w + b).tanh(), x, layer.weight.t(), layer.bias)
        return x


class OffloadingEverything(Scenario):
    def forward(self, x, rank=0, step=0):
        with OffloadActivations(mover=Mover("cpu", deferred=True), min_bytes=0):
            return super().forward(x, rank, step)


@ranks.case()
def offloaded_activations_compose_with_sharded_weights():
    checkpointing.configure(None, checkpoint_in_cpu=True)
    check(PassingWeights, 3)
    check(OffloadingEverything, 3)


@ranks.case()
def collectives_take_deepspeeds_argument_names():
    rank, _ = rank_and_world()
    mine, whole, part = torch.tensor([1.0, 2.0]) + 10 * rank, torch.empty(4), torch.empty(1)
    comm.all_gather_into_tensor(output_tensor=whole, tensor=mine)
    assert whole.tolist() == [1, 2, 11, 12]
    comm.reduce_scatter_tensor(output_tensor=part, tensor=mine, op=comm.ReduceOp.MAX)
    assert part.item() == 11 + rank
    comm.all_to_all_single(output=whole[:2], tensor=mine, async_op=True).wait()
    assert whole[:2].tolist() == [1 + rank, 11 + rank]
    comm.all_reduce(tensor=mine, op=comm.ReduceOp.SUM, group=comm.get_world_group())
    assert mine.tolist() == [12, 14]
    assert comm.get_rank() == comm.get_local_rank() == comm.get_global_rank(group_rank=rank) == rank
    last = comm.new_group([1])
    assert rank == 0 or comm.get_global_rank(last, 0) == 1


@ranks.case()
def the_cpu_accelerator():
    accelerator = shardwise.get_accelerator()
    assert (accelerator.current_device(), accelerator.device_count()) == rank_and_world()
    accelerator.manual_seed_all(5)
    state = accelerator.get_rng_state()
    with accelerator.stream(accelerator.Stream()):
        first = torch.rand(3, device=accelerator.current_device_name())
    accelerator.set_rng_state(state)
    assert torch.rand(3).equal(first)
    assert (accelerator.initial_seed(), accelerator.on_accelerator(first)) == (5, True)

    large = torch.ones(2**24)
    high = accelerator.memory_allocated()
    del large
    assert accelerator.memory_allocated() < high - 2**25 < accelerator.max_memory_allocated()
    if os.access("/proc/self/clear_refs", os.W_OK):
        accelerator.reset_peak_memory_stats()
        assert accelerator.max_memory_allocated() < high - 2**25


@ranks.case()
def a_skipped_step_leaves_the_schedule_where_it_was():
    engine = start(2, scheduler={"type": "WarmupLR", "params": {"warmup_min_lr": 0.001, "warmup_num_steps": 2}})
    engine.backward(engine(torch.ones(4, 8)).sum() * torch.inf)
    engine.step()
    assert (engine.skipped_steps, engine.lr_scheduler.get_last_lr()) == (1, [0.001])
    assert train(engine).lr_scheduler.get_last_lr() == engine.get_lr() == [0.02]


@ranks.case()
def the_loader_deals_out_each_epoch_anew():
    loader, epochs = start(0).deepspeed_io(range(32), collate_fn=list), []
    for _ in range(2):
        shares = [None, None]
        comm.all_gather_object(shares, [sample for batch in loader for sample in batch])
        epochs.append(shares[0] + shares[1])
    assert epochs[0] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(32))


test_on_two_ranks = ranks.test()
