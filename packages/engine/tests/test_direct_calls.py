"""Autocast is entered by a call of the model, and code that goes past that call is told so."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise
from scenario import WIDTH, Scenario, batch, build, config, logged
from together import Together

ranks = Together([("shared", 2)])


class Exempts(Scenario):
    """Runs one layer outside autocast, and runs it again in backward."""

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            x = checkpoint(self.layers[0], x, use_reentrant=False)
        return self.layers[1](x)


def started(api, model, stage):
    """What to call, and what takes a step from an output."""
    if api == "shard":
        optimizer = torch.optim.AdamW(model.parameters())
        model, optimizer = shardwise.shard(model, optimizer, stage=stage, autocast=torch.bfloat16)
        return model, lambda y: (y.sum().backward(), optimizer.step(), optimizer.zero_grad())
    settings = config(stage, torch_autocast={"enabled": True, "dtype": "bfloat16"})
    engine = shardwise.initialize(model=model, model_parameters=model.parameters(), config=settings)[0]
    return engine, lambda y: (engine.backward(y.sum()), engine.step())


def assert_told_once(lines, api):
    assert len(lines) == (dist.get_rank() == 0)
    call = "model(...)" if api == "shard" else "engine(...)"
    assert all(call in line and 'torch.autocast("cpu", torch.bfloat16)' in line for line in lines)


@ranks.case(api=("shard", "engine"), stage=(0, 3))
def a_direct_call_is_told_of(api, stage):
    x = batch(0, 0)
    for direct in (lambda model: model.forward(x), lambda model: model.layers[1](x)):
        model = build(Exempts)
        call, step = started(api, model, stage)
        with logged() as lines:
            step(call(x))
            with torch.autocast("cpu", torch.bfloat16):
                y = direct(model)
            step(y)
            assert not lines
            with torch.no_grad():
                direct(model), direct(model)
        assert_told_once(lines, api)


@ranks.case(api=("shard", "engine"))
def a_step_tells_of_a_call_that_no_hook_saw(api):
    model = build(lambda: nn.Linear(WIDTH, WIDTH))
    call, step = started(api, model, 2)
    with logged() as lines:
        step(call(batch(0, 0)))
        assert not lines
        step(model.forward(batch(0, 0)))
    assert_told_once(lines, api)


@ranks.case()
def the_watch_breaks_no_graph():
    model = build()
    call, _ = started("engine", model, 0)
    model.compile(backend="eager", fullgraph=True)
    assert call(batch(0, 0)).dtype == torch.bfloat16


test_calls = ranks.test()
