"""What projects' own helpers for generation reach for at stage 3, with nothing patched."""

import pytest
import torch

import shardwise
from scenario import assert_same_weights, batch, build, config, start, train, train_plain
from shardwise.zero import GatheredParameters
from together import Together

ranks = Together((("shared", 2), ("torch", 2)))


def generate(engine, put_back):
    """As such helpers do: gather, take the hooks off, run the model, and put them back by the method of that name."""
    holder = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
    with GatheredParameters(engine.parameters()), torch.no_grad():
        for _, param in (*holder.module.named_parameters(recurse=True), *holder.module.ds_external_parameters()):
            param.ds_active_sub_modules.clear()
        for hook in (*holder.forward_hooks, *holder.backward_hooks):
            hook.remove()
        holder.forward_hooks, holder.backward_hooks = [], []
        loss = engine.loss(engine.module, batch(0, 0), 0, 0)
        getattr(holder, put_back)(holder.module)
    return loss


@ranks.case(put_back=("_register_deepspeed_module", "_register_hooks_recursively"))
def training_goes_on_after_generating(put_back):
    engine = train(start(3), [0])
    generate(engine, put_back)
    assert_same_weights(train(engine, [1]), train_plain(build(), steps=[0, 1]))


@ranks.case()
def an_engine_that_does_not_train_generates():
    engine, optimizer, _, _ = shardwise.initialize(model=build(), config=config(3, optimizer=None))
    plain = build()
    torch.testing.assert_close(generate(engine, "_register_deepspeed_module"), plain.loss(plain, batch(0, 0), 0, 0))
    assert optimizer is None and engine.get_lr() == []
    with pytest.raises(RuntimeError, match="needs an optimizer"):
        engine.step()


@ranks.case()
def a_missing_attribute_says_whose_engine_it_is():
    with pytest.raises(AttributeError, match=r"'_configure_optimizer'.*Shardwise"):
        start(3)._configure_optimizer  # noqa: B018


test_generation_helpers = ranks.test()
