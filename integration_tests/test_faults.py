"""A dead, stuck or different rank ends in a message that says who is where."""

import os
import signal
import time

import pytest
import torch

import shardwise
from multirank import run_ranks
from scenario import build, config, logged, rank_and_world, start, train
from together import Together

on_both_transports = pytest.mark.parametrize("mode", ["shared", "torch"])


def one_is_killed(stage):
    engine = train(start(stage), range(2))
    if rank_and_world()[0] == 1:
        engine.layers[1].register_forward_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(RuntimeError) as error:
        train(engine)
    return str(error.value)


@on_both_transports
@pytest.mark.parametrize(("stage", "world"), [(1, 2), (3, 3)])
def test_a_dead_rank_stops_the_others(mode, stage, world):
    # The ranks' own limit is ten minutes, so finishing at all shows that they did not wait for it.
    messages = run_ranks(one_is_killed, stage, world=world, mode=mode, may_die=True, seconds=60)
    assert messages.pop(1) is None
    assert all("rank 1 does not answer" in message for message in messages)


def waits_elsewhere():
    time.sleep(14)


def one_has_a_batch_fewer():
    engine = train(start(3), range(2))
    if rank_and_world()[0] == 1:
        return waits_elsewhere()
    with logged() as lines, pytest.raises(RuntimeError, match="timed out") as error:
        train(engine, [2])
    return [*lines, str(error.value)]


@on_both_transports
def test_an_absent_rank_gives_a_warning_and_then_an_error(mode):
    warning, error = run_ranks(one_has_a_batch_fewer, mode=mode, env={"DEEPSPEED_TIMEOUT": "0.15"})[0]
    for message in (warning, error):
        assert "rank 0 waits in the gather of model.layers.0 at " in message
        assert f"rank 1 is busy or stuck at {__file__}:{waits_elsewhere.__code__.co_firstlineno + 1}" in message


ranks = Together((("shared", 2), ("torch", 2)))


@ranks.case()
def a_call_on_rank_0_only_is_named_at_once():
    engine = train(start(3), [0])
    with pytest.raises(RuntimeError, match=r"rank 0 waits in GatheredParameters .* rank 1 waits in the optimizer step"):
        if rank_and_world()[0] == 0:
            with shardwise.zero.GatheredParameters(engine.parameters()):
                pass
        train(engine, [1])


@ranks.case()
def zero_grad_on_one_rank_only_is_refused():
    engine = start(2)
    engine.backward(engine(torch.ones(1, 8)).sum())
    if rank_and_world()[0] == 0:
        engine.zero_grad()
    with pytest.raises(RuntimeError, match="Only some ranks called zero_grad"):
        engine.step()


@ranks.case()
def different_models_and_configs_are_named_at_start_up():
    rank, model = rank_and_world()[0], build()
    with pytest.raises(RuntimeError, match=r"rank 0 has .*stage=1, but rank 1 has .*stage=2"):
        start(1 + rank)
    with pytest.raises(RuntimeError, match=r"rank 0 has gradient_clipping=0.0, but rank 1 has gradient_clipping=1.0"):
        start(1, gradient_clipping=rank)
    model.layers[1] = torch.nn.Linear(8, 8 + rank)
    with pytest.raises(RuntimeError, match=r"0 has layers.1.weight \(8, 8\).* rank 1 has layers.1.weight \(9, 8\)"):
        shardwise.initialize(model=model, config=config(3))


test_disagreements = ranks.test()
