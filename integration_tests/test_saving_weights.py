"""Weights leave a sharded model as plain tensors: through other people's writers, pickles and copies."""

import os
import tempfile
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch import nn

import shardwise
from multirank import run_ranks
from scenario import Scenario, build, common_folder, config, logged, start, train, train_plain, weights
from shardwise_comm import RankError
from together import Together

ranks = Together(layouts=(("shared", 2), ("deferred", 2), ("cuda", 2)))
FACES = ("engine", "shard")


def llama(lora=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, tie_word_embeddings=True, **sizes))
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False)) if lora else model


def sharded(model, face, stage=3):
    """Returns what must be kept alive, and the call that serves other ranks."""
    if face == "shard":
        return shardwise.shard(model, stage=stage, min_shard_size=0), lambda: shardwise.join(model)
    engine = shardwise.initialize(model=model, config=config(stage))[0]
    return engine, engine.join


def assert_same(got, want):
    torch.testing.assert_close(dict(got), dict(want), atol=2e-5, rtol=0, check_device=False)


@ranks.case(face=FACES, lora=(False, True), alone=(False, True))
def save_pretrained_writes_whole_weights(face, lora, alone):
    model = llama(lora)
    _kept, join = sharded(model, face)
    with common_folder() as folder:
        if dist.get_rank() == 0 or not alone:
            model.save_pretrained(folder / "got", is_main_process=dist.get_rank() == 0)
        if alone or lora:  # Otherwise every rank has asked for the same, and may go on to a barrier.
            join()
        dist.barrier()
        if dist.get_rank() == 0:
            llama(lora).save_pretrained(folder / "want")
            got, want = (next((folder / name).glob("*.safetensors")) for name in ("got", "want"))
            assert got.read_bytes() == want.read_bytes()


@ranks.case()
def a_state_dict_that_was_written_still_follows_the_model():
    engine, plain = start(3), build()
    state = engine.module.state_dict()
    safetensors.torch.save(state)
    train(engine, range(2))
    train_plain(plain, steps=range(2))
    assert_same(safetensors.torch.load(safetensors.torch.save(state)), plain.state_dict())
    for model, entries in ((engine.module, state), (plain, plain.state_dict())):
        model.layers[0].bias.data.add_(1)
        entries["layers.1.weight"].mul_(2)
    assert_same(safetensors.torch.load(safetensors.torch.save(state)), plain.state_dict())
    assert_same(weights(engine), plain.state_dict())
    with logged() as lines:
        state["layers.2.weight"][0].zero_()
        assert_same(safetensors.torch.load(safetensors.torch.save(state)), plain.state_dict())
    assert "did not reach the model" in lines[0]


@ranks.case()
def a_trainer_that_saves_the_live_model_on_rank_0_is_served():
    class Trainer(transformers.Trainer):
        """Like that of sentence-transformers, it ignores the state dict that was gathered for it."""

        def _save(self, output_dir, state_dict):
            if dist.get_rank() == 0:
                self.model.save_pretrained(output_dir)

    trainer = Trainer.__new__(Trainer)
    trainer.model = llama()
    trainer.deepspeed = trainer.model_wrapped = sharded(trainer.model, "engine")[0]
    trainer.is_deepspeed_enabled, trainer.is_fsdp_enabled = True, False
    trainer.args = mock.Mock(should_save=True, push_to_hub=False)
    trainer.accelerator = mock.Mock()
    with common_folder() as folder:
        trainer.save_model(folder)
        dist.barrier()
        assert_same(weights(transformers.LlamaForCausalLM.from_pretrained(folder)), weights(llama()))


def saves_alone_before_a_barrier():
    engine = start(3)
    if dist.get_rank() == 1:
        dist.barrier()
        return None
    with tempfile.TemporaryDirectory() as folder:
        with pytest.raises(RankError) as error:
            safetensors.torch.save_file(engine.module.state_dict(), f"{folder}/model.safetensors")
        assert not os.listdir(folder)
    dist.barrier()  # A script would exit here, which ends the other's wait too.
    return str(error.value)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["shared", "torch"])
def test_saving_alone_while_others_wait_in_a_barrier_is_named_in_seconds(mode):
    message = run_ranks(saves_alone_before_a_barrier, mode=mode, seconds=90)[0]
    assert "engine.join() on every rank before that barrier" in message
    assert "rank 1 waits in torch.distributed.barrier() at " in message


class ValueHead(Scenario):
    """Like TRL's: its state dict drops a prefix."""

    def __init__(self):
        super().__init__()
        self.layers[0].register_buffer("seen", torch.zeros(1))
        self.layers[0].bias.requires_grad_(False)

    def after_step(self, step):
        self.layers[0].seen += 1

    def state_dict(self, *args, **kwargs):
        return self.layers.state_dict(*args, **kwargs)


class HeadAlone(ValueHead):
    """Like TRL's around a PEFT model, and without torch's arguments."""

    def state_dict(self):
        return {"head.weight": self.layers[2].state_dict()["weight"], "seen": self.layers[0].seen}


@ranks.case(kind=(ValueHead, HeadAlone), stage=(1, 3))
def an_overridden_state_dict_loses_nothing(kind, stage):
    engine = train(start(stage, kind), range(2))
    plain = train_plain(build(kind), steps=range(2))
    state = engine._zero3_consolidated_16bit_state_dict()
    if dist.get_rank() == 0:
        assert_same(state, nn.Module.state_dict(plain) if stage == 3 else plain.state_dict())
    assert "state_dict" not in vars(engine.module)
    with common_folder() as folder:
        engine.save_checkpoint(folder)
        resumed = start(stage, kind)
        resumed.load_checkpoint(folder)
    assert_same(weights(train(resumed, range(2, 4))), weights(train_plain(build(kind))))
    assert resumed.module.layers[0].seen == 4


test_saving = ranks.test()
