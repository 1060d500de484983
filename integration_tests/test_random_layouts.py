"""A drawn family of Transformers, on a drawn mix of axes and a drawn stage, resumed on another, against one process.

SHARDWISE_LAYOUT_SEEDS sets how many are drawn, and SHARDWISE_LAYOUT_RANKS=8 lets all four axes meet.
"""

import functools
import itertools
import math
import os
import random

import pytest
import torch
import torch.distributed as dist
import transformers as hf

import shardwise
from scenario import common_folder
from together import STAGES, Together

WORLD = int(os.environ.get("SHARDWISE_LAYOUT_RANKS", "4"))
ranks = Together((("shared", WORLD), ("cuda", WORLD)))
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "head_dim": 4}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "eos_token_id": None}
ROUTED = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
ROUTED |= {"experts_implementation": "eager"}
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True},
    "mistral": {"sliding_window": 3},
    "qwen3": {"num_key_value_heads": 1},
    "mixtral": {"num_local_experts": 4, **ROUTED},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 8, "mlp_only_layers": [0, 1], **ROUTED},
}
ADAM = {"lr": 0.02, "eps": 0.01, "weight_decay": 0.1}


def build(family, seed=0):
    torch.manual_seed(seed)
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(family, **SIZES | FAMILIES[family]))


def batch(index, device="cpu"):
    ids = torch.randint(32, (2, 7 + index % 3), generator=torch.Generator().manual_seed(index))
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return {key: value.to(device) for key, value in inputs.items()}


@functools.cache
def plain(family):
    """After two steps, of one micro-batch for each rank."""
    model = build(family)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    for step in range(2):
        (sum(model(**batch(step * WORLD + index)).loss for index in range(WORLD)) / WORLD).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return model


def draw_mix(generator, family, least_axes):
    """The sizes: pipeline, sequence, tensor and experts."""
    mixes = itertools.product((1, 2), (1, 2), (1, 2), (1, 2, 4) if "num_experts_per_tok" in FAMILIES[family] else (1,))
    fitting = [mix for mix in mixes if math.prod(mix[:3]) <= WORLD and mix[0] * mix[3] <= WORLD]
    return generator.choice([mix for mix in fitting if sum(size > 1 for size in mix) >= least_axes])


def start(model, mix, generator):
    pipeline, sequence, tensor, experts = mix
    if generator.random() < 0.3:
        # Reentrant checkpointing drops the gradient of a router's loss, in one process too.
        is_reentrant = generator.random() < 0.5 and not hasattr(model, "router_aux_loss_coef")
        model.activation_checkpointing_enable({"use_reentrant": is_reentrant})
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": pipeline * sequence * tensor,
        "gradient_clipping": 0.5,
        "optimizer": {"type": "AdamW", "params": ADAM},
        "zero_optimization": {"stage": generator.choice(STAGES), "stage3_param_persistence_threshold": 20},
        "pipeline": {"stages": pipeline},
        "sequence_parallel_size": sequence,
        "tensor_parallel": {"autotp_size": tensor, "vocab_parallel_lm_head": generator.random() < 0.5},
        "expert_parallel": {"enabled": True, "autoep_size": experts},
    }
    if config["zero_optimization"]["stage"] and generator.random() < 0.3:
        config["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
    if dist.get_rank() == 0:
        print(model.config.model_type, config)
    return shardwise.initialize(model=model, config=config)[0]


def train_one_step(engine, generator):
    first = engine.global_steps * WORLD + engine.get_data_parallel_rank()
    data = (batch(index, engine.device) for index in itertools.count(first, engine.dp_world_size))
    if isinstance(engine, shardwise.PipelineEngine) and generator.random() < 0.7:
        engine.train_batch(data)
        return
    for _ in range(engine.gradient_accumulation_steps()):
        engine.backward(engine(**next(data)).loss)
        engine.step()


@ranks.case(seed=range(int(os.environ.get("SHARDWISE_LAYOUT_SEEDS", "6"))))
def any_mix_follows_plain_pytorch(seed):
    generator = random.Random(seed)
    has_three_axes = seed % 2 == 0
    family = generator.choice(["mixtral", "qwen3_moe"] if has_three_axes else list(FAMILIES))
    engine = start(build(family), draw_mix(generator, family, 3 if has_three_axes else 1), generator)
    train_one_step(engine, generator)
    with common_folder() as folder:
        engine.save_checkpoint(folder)
        engine = start(build(family, 7), draw_mix(generator, family, 0), generator)
        engine.load_checkpoint(folder)
    train_one_step(engine, generator)
    whole = engine._consolidated_16bit_state_dict()
    if dist.get_rank() == 0:
        torch.testing.assert_close(dict(whole), dict(plain(family).state_dict()), atol=3e-5, rtol=0)


@ranks.case()
def a_pipeline_gives_all_outputs_and_generates():
    model = build("mistral").eval()
    engine = start(build("mistral").eval(), (2, 1, 1, 1), random.Random(0))
    model.to(engine.device)
    inputs = batch(0, engine.device)
    wanted, got = (each(**inputs, output_hidden_states=True) for each in (model, engine))
    torch.testing.assert_close((got.logits, got.hidden_states), (wanted.logits, wanted.hidden_states))
    texts = []
    for each in (model, engine):
        torch.manual_seed(0 if each is model else engine.stage_id)
        texts.append(each.generate(inputs["input_ids"], max_new_tokens=5, do_sample=True).tolist())
    assert texts[0] == texts[1]


test_on_ranks = pytest.mark.slow(ranks.test())
