"""Tiny Transformers models at stage 3, against plain PyTorch."""

import pytest
import torch
import transformers as hf

import shardwise
from multirank import run_ranks
from scenario import Scenario, assert_same_weights, build, check, config, rank_and_world, start, train, train_plain
from shardwise_comm import connect
from together import Together

SIZE = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {"vocab_size": 40, "num_key_value_heads": 2, **SIZE}
WHISPER = {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 24}.items()
} | dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=40, n_positions=32, n_embd=16, n_layer=2, n_head=2)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(vocab_size=40, **SIZE)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=40, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2, decoder_start_token_id=0)
    ),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, num_labels=40, **SIZE)),
    "whisper": lambda: hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(vocab_size=40, d_model=16, num_mel_bins=4, max_source_positions=6, **WHISPER)
    ),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(num_local_experts=4, num_experts_per_tok=1, **DECODER)),
}


class Wrapped(Scenario):
    steps, clip, tolerance = 3, 1.0, 1e-4

    def __init__(self, name, recompute=False):
        super().__init__()
        self.name, self.layers = name, MODELS[name]().train(recompute)  # Evaluation mode has no dropout.
        if recompute:
            self.layers.gradient_checkpointing_enable()

    def forward(self, **inputs):
        return self.layers(**inputs)

    def loss(self, call, x, rank, step):
        ids = (x.abs() * 100).long()[:2] % 40
        if self.name == "vit":
            return call(pixel_values=x.repeat(6, 2).view(2, 3, 8, 8), labels=ids[:, 0]).loss
        if self.name == "whisper":
            return call(input_features=x.repeat(1, 3).view(2, 4, 12), labels=ids).loss
        return call(input_ids=ids, labels=ids).loss


ranks = Together((("shared", 2), ("torch", 2)))


@ranks.case(name=MODELS, limit=(400, 1e9))
def matches(name, limit):
    check(lambda: Wrapped(name), 3, {"reduce_bucket_size": limit, "stage3_max_live_parameters": limit})


@ranks.case()
def matches_with_gradient_checkpointing():
    check(lambda: Wrapped("llama", recompute=True), 3, {"reduce_bucket_size": 1e9})


@ranks.case()
def recomputation_gathers_no_more():
    def gathered_bytes(recompute):
        engine = train(start(3, lambda: Wrapped("llama", recompute), {"reduce_bucket_size": 1e9}))
        (traffic := connect().transport.traffic).clear()
        train(engine, [0])
        return traffic["gather bytes"]

    assert gathered_bytes(True) == gathered_bytes(False)


@ranks.case(name=MODELS)
def matches_when_built_sharded(name):
    with shardwise.zero.Init():
        model = build(lambda: Wrapped(name))
    engine = shardwise.initialize(model=model, config=config(3, gradient_clipping=1.0))[0]
    assert_same_weights(train(engine), train_plain(build(lambda: Wrapped(name))), 1e-4)


@ranks.case(name=("llama", "gpt2"))
def trains_from_the_meta_device(name):
    with torch.device("meta"):
        model = Wrapped(name)
    engine = shardwise.initialize(model=model, config=config(3, gradient_clipping=1.0))[0]
    plain = build(lambda: Wrapped(name))
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))
    assert 0.015 < model.layers.get_input_embeddings().weight.std() < 0.025  # The model's own initialiser ran.
    plain.load_state_dict(model.state_dict())
    assert_same_weights(train(engine), train_plain(plain), 1e-4)


@ranks.case(name=("llama", "t5"))
def generates_between_steps(name):
    engine, plain = start(3, lambda: Wrapped(name)), build(lambda: Wrapped(name))
    optimizer = torch.optim.AdamW(plain.parameters(), **engine.config["optimizer"]["params"])
    length = 2 + 3 * rank_and_world()[0]
    prompt = {"input_ids": torch.tensor([[3, 4, 5]]), "min_new_tokens": length, "max_new_tokens": length}
    for step in range(2):
        train(engine, [step]), train_plain(plain, optimizer, [step])
        assert engine.layers.generate(**prompt).tolist() == plain.layers.generate(**prompt).tolist()
    assert_same_weights(engine, plain, 1e-4)


@ranks.case(name=("llama", "gpt2"), stage=(0, 2, 3))
def resizing_the_embeddings_too_late_is_named(name, stage):
    engine = train(start(stage, lambda: Wrapped(name)), [0])
    with pytest.raises(RuntimeError, match=r"\.weight was sharded as \(40, 16\).*Resize.* the model before"):
        engine.layers.resize_token_embeddings(44, mean_resizing=False)
        train(engine, [1])


test_transformers_models = ranks.test()


def _under_inductor(name):
    def make():
        model = Wrapped(name)
        model.layers.config.use_cache = False
        return model

    engine = start(3, make, {"reduce_bucket_size": 1e9}, compile={"deepcompile": True})
    engine.compile()
    assert_same_weights(train(engine, range(8)), train_plain(build(make), steps=range(8)), 1e-4)
    assert engine.get_compile_plan().kept_weights


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_inductor_matches_across_the_new_plan(name):
    run_ranks(_under_inductor, name, mode="torch", seconds=600)
