"""Offload against plain PyTorch. Under the deferred streams, memory outside the stores stands for the device."""

import contextlib
import gc
import itertools
import os
import tempfile
import threading
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from test_engine_checkpoints import PRECISIONS, assert_identical, everything
from torch import nn, optim

import shardwise
import shardwise_kernels
from multirank import run_ranks
from scenario import (
    ADAM,
    WIDTH,
    Scenario,
    assert_same_weights,
    batch,
    build,
    common_folder,
    config,
    start,
    train,
    train_plain,
    weights,
)
from shardwise import utils
from shardwise._core.offload.tensors import StateKind
from shardwise.runtime.zero.offload_config import OffloadDeviceEnum, OffloadStateTypeEnum
from shardwise.runtime.zero.offload_states import get_state_devices
from shardwise_offload import HostStore, OffloadError, place_of
from shardwise_zero_partition import segment_of
from together import STAGES, Together

ranks = Together(layouts=[("deferred", 2)])
shared = Together(layouts=[("shared", 2)])
BF16, DISK = PRECISIONS["bf16"][0], OffloadDeviceEnum.nvme


def away(optimizer="none", param="none", **more):
    place = {"nvme_path": tempfile.gettempdir()}
    zero = {"offload_optimizer": {"device": optimizer, **place, **more}, "sub_group_size": 64}
    return zero | {"offload_param": {"device": param, **place}}


def places(engine):
    return {
        place_of(tensor)
        for tensor in engine._trainer.model.state_tensors.of_kind(StateKind.OPTIMIZER)
        if tensor.numel()
    }


class Busy(Scenario):
    """It accumulates, clips, ties, skips a layer on one rank, and edits a weight between steps."""

    accumulate, clip = 2, 0.1

    def __init__(self):
        super().__init__()
        self.layers[2].weight = self.layers[0].weight
        self.wide = nn.Sequential(nn.Linear(WIDTH, 21), nn.Linear(21, WIDTH))

    def forward(self, x, rank=0, step=0):
        return super().forward(self.wide(x) if rank or step % 2 else x)

    def after_step(self, step):
        self.layers[1].weight.data.mul_(0.9)


class Steady(Busy):
    def forward(self, x, rank=0, step=0):
        return super().forward(x, 1)


@ranks.case(stage=STAGES, optimizer=["cpu", "nvme"], param=["none"])
@ranks.case(stage=[3], optimizer=["none", "cpu", "nvme"], param=["cpu", "nvme"])
@shared.case(stage=[1, 3], optimizer=["nvme"], param=["none", "nvme"])
def offload_matches_plain_pytorch(stage, optimizer, param):
    engine = train(start(stage, Busy, away(optimizer, param)))
    assert_same_weights(engine, train_plain(build(Busy)))
    assert places(engine) == {None if optimizer == "none" else optimizer}
    assert (DISK in get_state_devices(engine, "lp_params")) == (param == "nvme" and stage == 3)


@ranks.case(name=["AdamW", "Lamb", "Muon", "Adagrad"], place=["cpu", "nvme"])
def offload_changes_no_bit_in_bf16(name, place):
    settings = {"optimizer": {"type": name, "params": {"lr": 0.02}}, **BF16}
    first, second = (start(3, Busy, zero, **settings) for zero in (None, away(place, place)))
    assert_identical(*(weights(train(engine, range(3), torch.bfloat16)) for engine in (first, second)))


class Halving(optim.SGD):
    """Not element-wise, and it counts its own calls."""

    calls = 0

    def step(self):
        self.calls += 1
        for param in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            param.grad /= param.grad.norm() * self.calls
        super().step()


CLIENTS = {
    "AdamW": lambda params: optim.AdamW(params, **ADAM),
    "Adagrad": lambda params: optim.Adagrad(params, 0.1, eps=0.1),
    "Halving": lambda params: Halving(params, 0.1, momentum=0.9),
}


@ranks.case(name=CLIENTS, layout=[(0, "cpu", "none"), (2, "nvme", "none"), (3, "cpu", "nvme")])
def client_optimizers_work_as_they_are(name, layout):
    def begin():
        model, settings = build(Busy), config(layout[0], away(*layout[1:]), gradient_accumulation_steps=2)
        settings |= {"optimizer": None, "gradient_clipping": Busy.clip}
        return shardwise.initialize(model=model, optimizer=CLIENTS[name](model.parameters()), config=settings)[0]

    plain, engine = build(Busy), train(begin(), range(2))
    with common_folder() as folder:
        engine.save_checkpoint(folder)
        (resumed := begin()).load_checkpoint(folder)
    resumed.basic_optimizer.calls = 2
    train_plain(plain, CLIENTS[name](plain.parameters()))
    for each in (engine, resumed):
        assert_same_weights(train(each, range(2, 4)), plain)
        assert places(each) == {layout[1]}


@ranks.case()
def a_ratio_offloads_a_part():
    engine = train(start(2, Busy, away("cpu", ratio=0.5)))
    assert_same_weights(engine, train_plain(build(Busy)))
    assert places(engine) == {None, "cpu"}


@ranks.case(place=["cpu", "nvme"])
def checkpoints_move_between_offload_modes(place):
    engine = train(start(3, Steady, away(place, place), **BF16), range(2), torch.bfloat16)
    with common_folder() as folder:
        engine.save_checkpoint(folder)
        expected = everything(train(engine, range(2, 4), torch.bfloat16))
        for zero in (None, away(place, place)):
            (resumed := start(3, Steady, zero, **BF16)).load_checkpoint(folder)
            assert_identical(everything(train(resumed, range(2, 4), torch.bfloat16)), expected)


@ranks.case(place=["cpu", "nvme"])
def offloaded_state_can_be_read_and_set(place):
    def edit(engine):
        weight = train(engine, range(1)).layers[0].weight
        engine.backward(engine.module.loss(engine, batch(dist.get_rank(), 0), 0, 0))
        utils.safe_set_full_grad(weight, utils.safe_get_full_grad(weight) * 3)
        utils.safe_set_full_fp32_param(weight, utils.safe_get_full_fp32_param(weight) + 1)
        utils.safe_set_full_optimizer_state(weight, torch.ones(WIDTH, WIDTH), "exp_avg")
        engine.step()
        return everything(engine)

    assert_identical(edit(start(3, zero=away(place, place))), edit(start(3)))


@ranks.case()
def a_model_is_built_on_disk_and_runs_without_an_optimizer():
    settings = config(3, away(param="nvme")) | {"optimizer": None}
    with shardwise.zero.Init(config_dict_or_path=settings):
        model = build()
    assert {place_of(segment_of(p).unit.weights) for p in model.parameters()} == {"nvme"}
    engine = shardwise.initialize(model=model, config=settings)[0]
    assert get_state_devices(engine, "lp_params") == {DISK}
    for _ in range(3):
        torch.testing.assert_close(engine(batch(0, 0)), build()(batch(0, 0)))


@shared.case()
def a_folder_missing_on_one_rank_stops_all():
    zero = away("nvme", nvme_path="/no/such/folder" if dist.get_rank() else tempfile.gettempdir())
    with pytest.raises(OffloadError, match="/no/such/folder" if dist.get_rank() else "Rank 1"):
        start(2, zero=zero)
    with pytest.raises(OffloadError):
        start(2).offload_states(device="nvme", nvme_path=zero["offload_optimizer"]["nvme_path"])


@ranks.case()
def a_move_that_fails_halfway_is_undone():
    engine, real, calls = train(start(2), range(2)), HostStore.allocate, itertools.count()

    def scarce(store, numel, dtype):
        if next(calls) == 1:
            raise OffloadError("no room")
        return real(store, numel, dtype)

    with mock.patch.object(HostStore, "allocate", scarce), pytest.raises(OffloadError, match="no room"):
        engine.optimizer.offload_states(["optim_states"])
    assert places(engine) == {None, "cpu"}
    with pytest.raises(RuntimeError, match="reload_states"):
        engine.module(batch(0, 0)).sum().backward()
    engine.optimizer.reload_states()
    assert places(engine) == {None}
    assert_same_weights(train(engine, range(2, 4)), train_plain(build()))
    engine.offload_states()
    engine.destroy()
    assert {place_of(param) for param in engine.module.parameters()} == {None}


@shared.case()
def engines_leave_no_files_or_threads_behind():
    def in_use():
        train(start(3, zero=away("nvme", "nvme")), range(1)).destroy()
        while gc.collect():
            pass
        return psutil.Process().num_fds(), threading.active_count()

    assert in_use() == in_use() == in_use()


@ranks.case(stage=STAGES, device=["cpu", "nvme"], client=[False, True])
@shared.case(stage=[3], device=["nvme"], client=[False])
def states_go_and_come_back_at_any_moment(stage, device, client):
    def run(offload):
        model, settings = build(Busy), config(stage, gradient_accumulation_steps=2, **({} if client else BF16))
        optimizer = optim.AdamW(model.parameters(), **ADAM) if client else None
        engine = shardwise.initialize(model=model, optimizer=optimizer, config=settings)[0]
        for index in range(6):
            x = batch(dist.get_rank(), index).to(model.layers[0].weight.dtype)
            engine.backward(model.loss(engine, x, 1, index))
            offload(engine, index)
            engine.step()
        return everything(engine)

    def offload(engine, index):
        kinds = list(OffloadStateTypeEnum)
        for include in ([kinds[index % 5]], None):
            engine.offload_states(include, device, non_blocking=index == 3, nvme_path=tempfile.gettempdir())
        if index > 1:
            assert places(engine) == {device}
            for kind in ("lp_params", "hp_params", "lp_grads", "optim_states") if device == "nvme" else ():
                assert get_state_devices(engine, kind) == {DISK}
        for call in (lambda: engine(batch(0, 0)), lambda: engine.backward(torch.ones(()))):
            with pytest.raises(RuntimeError, match="reload_states"):
                call()
        engine.reload_states()
        assert places(engine) <= {None} and get_state_devices(engine, "lp_params") == {engine.device}

    assert_identical(run(offload), run(lambda *_: None))


@shared.case()
def generation_runs_while_the_optimizer_is_away():
    engine = train(start(3, zero=away()))
    engine.offload_states([OffloadStateTypeEnum.optim_states], DISK)
    torch.testing.assert_close(engine(batch(0, 0)), train_plain(build())(batch(0, 0)), atol=1e-4, rtol=0)
    with pytest.raises(RuntimeError, match="optim_states"):
        engine.step()
    with pytest.raises(ValueError, match="Choose from optim_states"):
        engine.offload_states(["weights"])


test_offload_on_the_device_twin = ranks.test()
test_offload_in_shared_memory = shared.test()


def _without_native_code():
    assert not shardwise_kernels.status().cpu.startswith("native")
    assert_same_weights(train(start(3, zero=away("nvme", "nvme"))), train_plain(build()))


def test_offload_needs_no_compiler():
    run_ranks(_without_native_code, env={"SHARDWISE_KERNELS": "torch"})


def _resident_megabytes(folder):
    """Of a model with 128 MB of weights, and so 256 MB of state on each of two ranks."""

    def resident():
        return psutil.Process().memory_info().rss / 1e6

    def peak():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1e3

    def trained(zero):
        settings = config(3, zero | {"reduce_bucket_size": 10**6, "stage3_prefetch_bucket_size": 10**6})
        del settings["zero_optimization"]["stage3_max_reuse_distance"]
        with shardwise.zero.Init(config_dict_or_path=settings):
            model = nn.Sequential(*(nn.Linear(500, 500) for _ in range(128)))
        engine = shardwise.initialize(model=model, config=settings)[0]
        for _ in range(2):
            engine.backward(engine(torch.ones(1, 500)).sum())
            engine.step()
        return engine

    train(start(3, zero=away("nvme", "nvme"))).save_checkpoint(folder)
    before, found = resident(), {}
    with contextlib.suppress(OSError), open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    engine = trained(away("nvme", "nvme") | {"sub_group_size": 10**5})
    engine.save_checkpoint(folder)
    engine.load_checkpoint(folder)
    found["on disk"] = peak() - before
    engine.destroy()
    engine = trained({})
    found["in memory"] = resident() - before
    engine.offload_states(device="nvme", nvme_path=folder)
    found["handed back"] = resident() - before
    return found


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="needs Linux's memory figures")
def test_state_on_disk_is_not_resident(tmp_path):
    for found in run_ranks(_resident_megabytes, tmp_path):
        assert found["in memory"] > 250 and found["on disk"] < 110 and found["handed back"] < 70, found
