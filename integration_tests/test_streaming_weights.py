"""`stream_weights`, against plain PyTorch and PEFT's own merging."""

import copy
import itertools

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import shardwise
from scenario import (
    Scenario,
    assert_same_weights,
    build,
    config,
    logged,
    shard,
    start,
    train,
    train_native,
    train_plain,
    weights,
)
from shardwise import stream_weights
from together import Together

ranks = Together(layouts=(("shared", 2), ("cuda", 2)))
ADAPTERS = {
    "plain": {"target_modules": "all-linear", "use_rslora": True, "modules_to_save": ["norm"]},
    "dora": {"target_modules": ["q_proj"], "use_dora": True},
    "bias": {"target_modules": ["q_proj"], "lora_bias": True},
    "embeddings": {"target_modules": ["embed_tokens", "lm_head"]},
    "tokens": {"target_modules": ["v_proj"], "trainable_token_indices": [1, 3]},
    "gpt2": {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True},
}


def adapted(kind, tied=False):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    if kind == "gpt2":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_positions=8, **sizes))
    else:
        options = {"intermediate_size": 24, "attention_bias": True, "tie_word_embeddings": tied}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **options))
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, **ADAPTERS[kind]))
    for param in model.parameters():
        if param.requires_grad:
            nn.init.normal_(param, std=0.3)
    return model


def assert_same(got, want):
    assert {type(tensor) for tensor in got.values()} == {torch.Tensor}
    torch.testing.assert_close(got, dict(want), atol=2e-5, rtol=0, check_device=False)


class WithBuffers(Scenario):
    def __init__(self):
        super().__init__()
        self.layers[2].weight = self.layers[0].weight
        self.register_buffer("kept", torch.ones(2))
        self.register_buffer("scratch", torch.ones(2), persistent=False)


@ranks.case(face=("engine", "shard"), stage=(2, 3))
def the_weights_are_the_consumers_own(face, stage):
    if face == "engine":
        model = train(start(stage, WithBuffers))
    else:
        model = torch.compile(train_native(*shard(build(WithBuffers), stage=stage)), backend="eager")
    plain = train_plain(build(WithBuffers))
    got = dict(stream_weights(model))
    assert_same(got, {"kept": plain.kept, **dict(plain.named_parameters())})
    for tensor in got.values():
        tensor.zero_()
    assert_same(dict(stream_weights(model)), dict(stream_weights(plain)))


@ranks.case(kind=tuple(ADAPTERS))
def merging_gives_what_peft_gives(kind):
    model = adapted(kind)
    shardwise.shard(model, stage=3, min_shard_size=0)
    with logged() as lines, stream_weights(model, merge_lora=True) as stream:
        assert_same(dict(stream), adapted(kind).merge_and_unload().named_parameters())
    assert not lines
    assert_same_weights(model, adapted(kind), 0)


@ranks.case(stage=(1, 3))
def merging_follows_the_active_adapters(stage):
    def with_two():
        model = adapted("plain")
        model.add_adapter("other", peft.LoraConfig(r=3, target_modules=["q_proj"], init_lora_weights=False))
        model.set_adapter("other")
        return model

    engine = shardwise.initialize(model=with_two(), config=config(stage))[0]
    assert_same(dict(stream_weights(engine)), with_two().named_parameters())
    merged = dict(with_two().merge_and_unload().named_parameters())
    assert_same(dict(stream_weights(engine, merge_lora=True)), merged)
    with engine.module.disable_adapter():
        assert_same(dict(stream_weights(engine, merge_lora=True)), with_two().unload().named_parameters())
    with shardwise.zero.GatheredParameters(engine.parameters()):
        engine.module.merge_adapter()
        assert_same(dict(stream_weights(engine, merge_lora=True)), merged)


@ranks.case()
def an_adapter_on_a_tied_weight_unties_it():
    model = adapted("embeddings", tied=True)
    shardwise.shard(model, stage=3, min_shard_size=0)
    with logged() as lines:
        got = dict(stream_weights(model, merge_lora=True))
    assert "tie_word_embeddings=False" in lines[0]
    plain = adapted("embeddings", tied=True)
    base = transformers.LlamaForCausalLM(copy.deepcopy(adapted("embeddings").config))
    base.load_state_dict(got)
    tokens = torch.arange(8)[None]
    torch.testing.assert_close(base(tokens).logits, plain(tokens).logits)


@ranks.case()
def ranks_may_read_alone_stop_early_or_fail():
    engine, plain = start(3), build()
    is_first = dist.get_rank() == 0
    optimizer = torch.optim.AdamW(plain.parameters(), **config(3)["optimizer"]["params"])
    for step, count in enumerate([6 if is_first else 0, 1 if is_first else 5]):
        with stream_weights(engine) as stream:
            got = dict(itertools.islice(stream, count))
        dist.barrier()
        torch.testing.assert_close(got, dict(list(weights(plain).items())[:count]), check_device=False)
        train(engine, [step])
        train_plain(plain, optimizer, [step])
    try:
        with stream_weights(engine) as stream:
            for _ in stream:
                if is_first:
                    raise ConnectionError
    except ConnectionError:
        with pytest.raises(RuntimeError, match="Read the weights inside it"):
            next(stream)
    dist.barrier()
    next(stream := stream_weights(engine))
    assert_same_weights(train(engine, [2]), train_plain(plain, optimizer, [2]))
    with pytest.raises(RuntimeError, match="mix two versions"):
        next(stream)


class Layer(nn.Module):
    def forward(self, x):
        return sum(linear(x) for linear in self.children())


@ranks.case(matrices=(1, 2, 7))
def a_merging_stream_takes_two_blocks(matrices):
    if not torch.cuda.is_available():
        pytest.skip("only the device counts its bytes exactly")
    side = 256
    layers = [Layer() for _ in range(6)]
    for layer, index in itertools.product(layers, range(matrices)):
        layer.add_module(f"w{index}", nn.Linear(side, side, bias=False))
    lora = peft.LoraConfig(r=2, target_modules=[f"w{i}" for i in range(matrices)])
    model = peft.get_peft_model(nn.Sequential(*layers), lora)
    shardwise.shard(model, stage=3, min_shard_size=0)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert len([name for name, _ in stream_weights(model, merge_lora=True)]) == 6 * matrices
    blocks = (torch.cuda.max_memory_allocated() - before) / (matrices * side * (side + 4) * 4)
    print(f"{matrices} matrices in a block: {blocks:.2f} blocks")
    assert 1 <= blocks < 2.05, blocks
    assert torch.cuda.memory_allocated() == before


def test_what_cannot_be_streamed_is_named():
    with pytest.raises(TypeError, match="a model or an engine"):
        stream_weights({})
    prompts = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="learns prompts"):
        stream_weights(peft.get_peft_model(adapted("dora").unload(), prompts), merge_lora=True)


test_streaming = ranks.test()
