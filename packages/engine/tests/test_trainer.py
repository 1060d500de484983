"""The trainer without DeepSpeed's engine, and what passes between the two."""

import gc
import pickle
import pkgutil
import subprocess
import sys
import weakref
from unittest import mock

import pytest
import torch

from scenario import (
    ADAM,
    Scenario,
    assert_same_weights,
    batch,
    build,
    common_folder,
    logged,
    rank_and_world,
    start,
    train,
    train_plain,
    weights,
)
from shardwise._core.settings import Settings, Step
from shardwise._core.trainer import Trainer
from shardwise._core.updater import Updater
from shardwise_comm import Mesh
from shardwise_zero_partition import Options
from together import STAGES, Together

ranks = Together([("shared", 2)])


class Accumulating(Scenario):
    accumulate = 2


def make_trainer(stage, kind=Accumulating, seed=0, **step):
    model = build(kind, seed)
    settings = Settings(sharding=Options(stage=stage, resident_size=0, reduce_bucket=200), step=Step(**step))
    return Trainer(model, torch.optim.AdamW(model.parameters(), **ADAM), settings, Mesh.over())


def run(trainer, micro_batches, zero_grad=True):
    """A loop that keeps no count of its own."""
    model, (rank, _) = trainer.module, rank_and_world()
    results = []
    for index in micro_batches:
        with trainer.forward():
            loss = model.loss(model, batch(rank, index), rank, 0)
        trainer.backward(loss, divisor=model.accumulate)
        if (index + 1) % model.accumulate == 0:
            results.append(trainer.step())
            if zero_grad:
                trainer.updater.zero_grad()
            trainer.counters.count(results[-1].skipped)
    return results


@ranks.case(stage=STAGES)
def a_step_takes_no_norm_unless_it_is_needed(stage):
    trainer = make_trainer(stage)
    with mock.patch.object(Updater, "judge", side_effect=AssertionError):
        assert run(trainer, range(8)) == [(False, None)] * 4
    assert_same_weights(trainer.module, train_plain(build(Accumulating)))
    trainer.close()


@ranks.case(skip=(False, True))
def a_step_is_skipped_only_if_asked(skip):
    trainer = make_trainer(2, max_norm=1.0, skip_non_finite=skip)
    trainer.backward(trainer.module(batch(0, 0)).sum() * torch.nan)
    assert trainer.step().skipped == skip
    assert all(weight.isfinite().all() == skip for weight in weights(trainer.module).values())
    trainer.close()


@ranks.case(stage=(0, 3), writer=("trainer", "engine"))
def a_trainer_resumes_in_the_middle_of_accumulation(stage, writer):
    rank, _ = rank_and_world()
    resumed = make_trainer(3 - stage, seed=1)
    with common_folder() as folder:
        if writer == "trainer":
            first = make_trainer(stage)
            run(first, range(3))
            first.checkpoints.save(folder, user_state={"next": 3})
            first.close()
        else:
            engine = train(start(stage, Accumulating), range(1))
            engine.module.learn(engine, engine.backward, batch(rank, 2), rank, 1)
            engine.step()
            engine.save_checkpoint(folder, client_state={"next": 3})
        loaded = resumed.checkpoints.load(folder)
    assert (loaded.user_state, loaded.restored_gradients, resumed.counters.steps) == ({"next": 3}, True, 1)
    run(resumed, range(3, 8))
    assert_same_weights(resumed.module, train_plain(build(Accumulating)))
    resumed.close()


@ranks.case(micro_batches=(4, 5))
def an_engine_resumes_from_a_trainers_last_step(micro_batches):
    first, engine = make_trainer(3), start(1, Accumulating)
    run(first, range(micro_batches))
    with common_folder() as folder, logged() as lines:
        first.checkpoints.save(folder)
        engine.load_checkpoint(folder)
    first.close()
    assert (engine.global_steps, engine.micro_steps, engine.global_samples) == (2, 4, 32)
    assert any("starts afresh" in line for line in lines) == (micro_batches == 5 and engine.global_rank == 0)
    assert_same_weights(train(engine, range(2, 4)), train_plain(build(Accumulating)))


@ranks.case(stage=(0, 3))
def gradients_that_a_step_has_used_are_kept_but_not_saved(stage):
    trainer = make_trainer(stage)
    run(trainer, range(2), zero_grad=False)
    assert all(param.grad is not None for param in trainer.module.parameters())
    with common_folder() as folder:
        trainer.checkpoints.save(folder)
        assert not trainer.checkpoints.load(folder).restored_gradients
    run(trainer, range(2, 8))
    assert_same_weights(trainer.module, train_plain(build(Accumulating)))
    trainer.close()


@ranks.case(stage=(0, 2))
def an_engine_that_its_model_refers_to_is_collected(stage):
    engine = train(start(stage), range(1))
    engine.module.owners = [engine]
    basic, reference = engine.basic_optimizer, weakref.ref(engine)
    del engine
    gc.collect()
    assert reference() is None
    assert basic.param_groups[0]["params"] == []


test_on_two_ranks = ranks.test()

# Where the first release defined them, and where they are public.
MOVED = {
    "_config.findings ConfigError": "ConfigError",
    "_labels ZeroParamStatus": "zero.ZeroParamStatus",
    "_data RepeatingLoader": "utils.RepeatingLoader",
    "_offload.states OffloadStateTypeEnum": "runtime.zero.offload_config.OffloadStateTypeEnum",
    "_plan.results Plan": "planning.Plan",
    "_schedules WarmupLR": "runtime.lr_schedules.WarmupLR",
    "ops.adam DeepSpeedCPUAdam": "ops.adam.DeepSpeedCPUAdam",
}


def pickled_class(place):
    return "cshardwise.{}\n{}\n.".format(*place.split()).encode()


@pytest.mark.parametrize("place", MOVED)
def test_a_class_that_moved_loads_from_an_earlier_pickle(place):
    assert pickle.loads(pickled_class(place)) is pkgutil.resolve_name(f"shardwise.{MOVED[place]}")


def test_such_a_pickle_loads_before_anything_has_imported_shardwise():
    code = f"import pickle; pickle.loads({pickled_class('_offload.states OffloadStateTypeEnum')!r})"
    subprocess.run([sys.executable, "-c", code], check=True)
