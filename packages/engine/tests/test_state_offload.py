"""`offload_adam_states` and its siblings, and the calls of a stage 3 optimizer and its parameters."""

import gc
import math

import pytest
import torch
import torch.distributed as dist
from torch import optim

import shardwise
from scenario import (
    ADAM,
    assert_same_weights,
    batch,
    build,
    common_folder,
    config,
    shard,
    start,
    train,
    train_native,
    train_plain,
)
from shardwise.runtime.zero import offload_states
from shardwise.runtime.zero.offload_states import offload_adam_states, reload_adam_states
from shardwise.runtime.zero.partition_parameters import ZeroParamStatus
from together import Together

ranks = Together((("shared", 2), ("cuda", 2)))
LEAST_STATE = 3 * 24 * 2 * 4  # The bytes of both moments on the second rank, which has 24 elements of each layer.
PLAIN = {
    "adam": lambda params: optim.AdamW(params, amsgrad=True, **ADAM),
    "sgd": lambda params: optim.SGD(params, lr=0.1, momentum=0.9),
    "adafactor": optim.Adafactor,
    "lbfgs": lambda params: optim.LBFGS(params, max_iter=3),  # It keeps lists of tensors.
}


def allocated():
    gc.collect()
    return torch.cuda.memory_allocated() if torch.cuda.is_available() else 0


@ranks.case(kind=PLAIN, name=("adam", "optimizer"))
def a_plain_optimizers_state_leaves_and_returns(kind, name):
    shardwise.init_distributed()
    device = torch.device(shardwise.get_accelerator().current_device_name())
    offload, reload = (getattr(offload_states, f"{verb}_{name}_states") for verb in ("offload", "reload"))

    def run(moves):
        model = build().to(device)
        optimizer = PLAIN[kind](model.parameters())
        for step in range(3):

            def closure(step=step):
                optimizer.zero_grad()
                loss = model.loss(model, batch(0, step).to(device), 0, step)
                loss.backward()
                return loss

            optimizer.step(closure)
            if moves:
                held = torch.utils._pytree.tree_leaves(list(optimizer.state.values()))
                held = [each for each in held if torch.is_tensor(each) and each.ndim]
                before, addresses = allocated(), {each.data_ptr() for each in held}
                offload(optimizer, "cpu", pin_memory=step > 0, non_blocking=step > 1)
                assert all(each.is_cpu for each in held) and {each.data_ptr() for each in held} != addresses
                assert device.type == "cpu" or before - allocated() >= sum(each.nbytes for each in held)
                reload(optimizer, device, non_blocking=step > 1)
                assert {each.device for each in held} == {device}
        return model

    assert_same_weights(run(moves=True), run(moves=False), tolerance=0)


@ranks.case(stage=(1, 3), fused=(False, True))
def an_engines_state_leaves_and_returns(stage, fused):
    model = build()
    client = None if fused else optim.AdamW(model.parameters(), **ADAM)
    engine = train(shardwise.initialize(model=model, optimizer=client, config=config(stage))[0], range(2))
    given = engine.optimizer.optimizer if stage == 3 else engine.optimizer
    before, weight = allocated(), model.layers[0].weight
    offload_adam_states(given, "cpu", pin_memory=True)
    assert engine.optimizer.get_hp_param_device(weight, "exp_avg") == torch.device("cpu")
    assert engine.optimizer.get_hp_param_device(weight) == engine.device
    assert engine.device.type == "cpu" or before - allocated() >= LEAST_STATE
    with pytest.raises(RuntimeError, match="reload_adam_states"):
        engine.optimizer.step()
    engine.offload_states(["lp_params"])
    reload_adam_states(given, engine.device)
    assert engine.optimizer.get_hp_param_device(weight, "exp_avg") == engine.device
    with pytest.raises(RuntimeError, match=r"offloaded \(lp_params\)"):
        engine.optimizer.step()
    engine.reload_states()
    assert_same_weights(train(engine, range(2, 4)), train_plain(build()))


@ranks.case()
def the_state_of_a_plain_loop_leaves_and_returns():
    model, optimizer = shard(build(), stage=3)
    train_native(model, optimizer, range(2))
    before, device = allocated(), model.layers[0].weight.device
    offload_adam_states(optimizer, "cpu")
    assert device.type == "cpu" or before - allocated() >= LEAST_STATE
    with pytest.raises(ValueError, match="steps on"):
        reload_adam_states(optimizer, "meta")
    with pytest.raises(ValueError, match="for a disk"):
        offload_adam_states(optimizer, "nvme")
    reload_adam_states(optimizer, device)
    assert_same_weights(train_native(model, optimizer, range(2, 4)), train_plain(build()))


@ranks.case(stage=(0, 1, 3))
def check_overflow_looks_at_all_ranks_and_changes_nothing(stage):
    engine = start(stage, fp16={"enabled": True, "initial_scale_power": 4, "hysteresis": 1})
    for factor, expected in ((math.inf if dist.get_rank() else 1, True), (1, False)):
        engine.backward(engine(batch(0, 0).to(engine.device).half()).mean() * factor)
        scale = engine.optimizer.loss_scale
        engine.optimizer.check_overflow()
        assert (engine.optimizer.overflow, engine.optimizer.loss_scale) == (expected, scale)
        engine.step()
        assert engine.was_step_applied() != expected


@ranks.case()
def a_parameter_is_gathered_and_partitioned_by_hand():
    engine, plain = start(3, zero={"stage3_param_persistence_threshold": 8}), build()
    first, _, last = engine.module.layers
    assert (first.weight.ds_persist, first.bias.ds_persist) == (False, True)
    first.weight.all_gather([last.weight, first.weight])
    first.weight.all_gather(async_op=True)[0].wait()
    assert first.weight.ds_summary()["status"] == "AVAILABLE"
    first.weight.data.mul_(2), plain.layers[0].weight.data.mul_(2)
    first.weight.partition(has_been_updated=True)
    assert (first.weight.ds_status, last.weight.ds_status) == (ZeroParamStatus.NOT_AVAILABLE, ZeroParamStatus.AVAILABLE)
    assert_same_weights(train(engine), train_plain(plain))
    assert last.weight.ds_status == ZeroParamStatus.NOT_AVAILABLE
    last.weight.all_gather()
    engine.empty_partition_cache()
    assert last.weight.ds_summary()["numel"] == 0
    last.weight.all_gather()
    assert_same_weights(shardwise.initialize(model=engine.module, config=config(2))[0], plain)


@ranks.case(by_hand=(False, True))
def weights_that_are_gathered_leave_and_return(by_hand):
    engine, plain = start(3), build()
    weight = engine.module.layers[0].weight
    with common_folder() as folder, shardwise.zero.GatheredParameters([] if by_hand else weight):
        if by_hand:
            weight.all_gather()
        weight.data.mul_(2), plain.layers[0].weight.data.mul_(2)
        engine.offload_states(device="nvme", nvme_path=folder)
        assert (weight.ds_status == ZeroParamStatus.NOT_AVAILABLE) == by_hand
        engine.reload_states()
    assert_same_weights(train(engine), train_plain(plain))


test_state_offload = ranks.test()
