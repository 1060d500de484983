"""The optimizers of bitsandbytes, torchao and schedulefree, against one plain process."""

import functools

import bitsandbytes as bnb
import pytest
import schedulefree
import torch
import torchao.optim

import shardwise
from multirank import run_ranks
from other_optimizers import (
    APIS,
    Run,
    check_earlier_state,
    check_modes,
    check_resume,
    check_state_dicts,
    check_training,
)
from scenario import ADAM, common_folder, logged, rank_and_world
from together import STAGES, Together

ranks = Together((("shared", 2),))
LOW_BIT = {
    "bnb": functools.partial(bnb.optim.AdamW8bit, **ADAM),
    "ao8": functools.partial(torchao.optim.AdamW8bit, **ADAM),
    "ao4": functools.partial(torchao.optim.AdamW4bit, **ADAM),
}
OTHERS = {
    "bnb32": functools.partial(bnb.optim.AdamW32bit, **ADAM),
    "Lion8bit": functools.partial(bnb.optim.Lion8bit, lr=0.01),
    "aoFp8": functools.partial(torchao.optim.AdamWFp8, **ADAM),
}
SCHEDULE_FREE = {
    "AdamW": functools.partial(schedulefree.AdamWScheduleFree, warmup_steps=2, **ADAM),
    "SGD": functools.partial(schedulefree.SGDScheduleFree, lr=0.3),
}


def eager(case):
    """torchao compiles its step for each size, which takes minutes here."""

    @functools.wraps(case)
    def run(**arguments):
        with torch.compiler.set_stance("force_eager"):
            case(**arguments)

    return run


@ranks.case(name=["bnb"], api=APIS, stage=[1, 2])
@ranks.case(name=LOW_BIT | OTHERS, api=["initialize"], stage=[3])
@eager
def low_bit_state_is_sharded(name, api, stage):
    check_training(api, (LOW_BIT | OTHERS)[name], stage=stage)


@ranks.case(name=["bnb"], api=["initialize"], offload=["nvme"])
@ranks.case(name=["ao4"], api=["shard"], offload=["nvme"])
@eager
def low_bit_state_serves_bf16_and_is_offloaded(name, api, offload):
    check_training(api, LOW_BIT[name], stage=3, dtype=torch.bfloat16, offload=offload)
    check_resume(LOW_BIT[name], (api, 3), (api, 3), dtype=torch.bfloat16, offload=offload)


@ranks.case(name=["bnb", "ao4"], stages=[(3, 1), (0, 3), (2, 0)])
@eager
def low_bit_state_resumes_in_any_layout(name, stages):
    check_resume(LOW_BIT[name], ("initialize", stages[0]), ("shard", stages[1]))


@ranks.case()
def a_save_has_nothing_to_say_of_bitsandbytes_state_dict():
    run = Run("shard", LOW_BIT["bnb"]).train([0])
    with common_folder() as folder, logged() as lines:
        run.save(folder)
    assert not lines


@ranks.case(name=["bnb", "ao4"], api=APIS, stage=[3])
@eager
def low_bit_state_dicts_load(name, api, stage):
    check_state_dicts(api, LOW_BIT[name], stage=stage)
    check_earlier_state(api, LOW_BIT[name], stage=stage)


@ranks.case(api=["initialize"], stage=[0])
@ranks.case(api=["shard"], stage=[2])
def bitsandbytes_overrides_reach_their_parameters(api, stage):
    def override(run):
        manager.register_module_override(run.model[1][0], "weight", {"optim_bits": 32})
        manager.override_config(run.model[2][0].weight, "lr", 0.0)

    manager = bnb.optim.GlobalOptimManager.get_instance()
    run = Run(api, LOW_BIT["bnb"], stage=stage, before=override).train(range(3))
    assert [run.own.state[run.model[index][0].weight]["state1"].dtype for index in (1, 2)] == [
        torch.float32,
        torch.uint8,
    ]
    run.assert_like(Run(None, LOW_BIT["bnb"], before=override).train(range(3)))
    manager.initialize()


@ranks.case(order=[1, -1], stages=[(2, 2), (0, 0)])
def a_namesake_of_torchs_class_does_not_take_its_state(order, stages):
    """Trainer builds its 8-bit optimizer in this way."""
    kinds = [functools.partial(bnb.optim.AdamW, optim_bits=8), torch.optim.AdamW][::order]
    saved, other = (Run("shard", kind, stage=stage) for kind, stage in zip(kinds, stages, strict=True))
    with common_folder() as folder:
        saved.train([0]).save(folder)
        with pytest.raises(Exception, match=r"bitsandbytes.*Use the same optimizer"):
            other.load(folder)
    with pytest.raises(ValueError, match=r"bitsandbytes.*Use the same optimizer"):
        other.optimizer.load_state_dict(Run(None, kinds[0]).train([0]).optimizer.state_dict())


@ranks.case(name=["bnb", "ao8"], api=APIS)
@eager
def groups_are_added_and_state_is_popped(name, api):
    runs = [Run(each, lambda params: LOW_BIT[name](list(params)[:4]), stage=3).train(range(2)) for each in (api, None)]
    for run in runs:
        run.model.zero_grad()
        run.optimizer.add_param_group({"params": list(run.model.parameters())[4:]})
        run.train([2]).optimizer.state.pop(run.model[1][0].weight)
        run.train([3, 4])
    runs[0].assert_like(runs[1])


@ranks.case(name=["LAMB8bit", "AdEMAMix8bit"])
def what_cannot_be_cut_stays_whole_with_a_warning(name):
    make = functools.partial(getattr(bnb.optim, name), lr=0.01)
    run = Run("initialize", make).train(range(3))
    run.assert_like(Run(None, make).train(range(3)))
    assert any("whole tensors" in line for line in run.lines) == (rank_and_world()[0] == 0)
    check_resume(make, ("initialize", 2), ("initialize", 3))


@ranks.case(name=["AdamW"], api=APIS, stage=STAGES)
@ranks.case(name=["SGD"], api=["initialize"], stage=[2])
def schedule_free_modes_reach_the_weights(name, api, stage):
    check_training(api, SCHEDULE_FREE[name], stage=stage)
    check_modes(api, SCHEDULE_FREE[name], stage=stage)


@ranks.case(api=APIS, offload=["nvme"])
def schedule_free_modes_reach_the_masters(api, offload):
    check_modes(api, SCHEDULE_FREE["AdamW"], stage=3, dtype=torch.bfloat16, offload=offload)


@ranks.case(api=APIS)
def a_step_in_evaluation_mode_is_refused(api):
    with pytest.raises(Exception, match="not in train mode"):
        Run(api, SCHEDULE_FREE["AdamW"]).train([0])


test_ecosystem_optimizers = ranks.test()


def save_or_resume(folder, saves):
    shardwise.init_distributed()
    for name in ("bnb", "ao4"):
        with torch.compiler.set_stance("force_eager"):
            run = Run("initialize", LOW_BIT[name], stage=3, seed=0 if saves else 1)
            run.train(range(2)).save(folder / name) if saves else run.load(folder / name)
            run.train([2]).assert_like(Run(None, LOW_BIT[name]).train(range(3)))


def test_low_bit_state_resumes_on_other_ranks(tmp_path):
    for world in (2, 4):
        run_ranks(save_or_resume, tmp_path, world == 2, world=world)
