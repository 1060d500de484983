"""Tiny Transformers decoders whose tokens are split over ranks, against one plain process."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import transformers as hf

import shardwise
from scenario import common_folder
from shardwise.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF, UlyssesSPDataLoaderAdapter
from shardwise.utils import groups
from shardwise_comm import RankError, connect
from together import Together

two = Together((("deferred", 2), ("cuda", 2)))
four = Together((("shared", 4),))
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"initializer_range": 0.2, "eos_token_id": None}
ROUTED = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
MODELS = {
    "llama": (hf.LlamaForCausalLM, {"num_key_value_heads": 1, "attn_implementation": "eager"}),
    "window": (hf.MistralForCausalLM, {"num_key_value_heads": 2, "sliding_window": 3, "use_cache": False}),
    "mixtral": (hf.MixtralForCausalLM, {"num_key_value_heads": 2, "experts_implementation": "eager", **ROUTED}),
}
ADAM = {"lr": 0.02, "eps": 0.01}


def build(name, recompute=False):
    kind, settings = MODELS[name]
    torch.manual_seed(0)
    model = kind(kind.config_class(**SIZES, **settings))
    if recompute:
        model.activation_checkpointing_enable({"use_reentrant": recompute == "reentrant"})
    return model


def batch(name, index, device="cpu"):
    """Of changing lengths. For the window they are packed, and for the others padded."""
    length = 7 + index % 4
    ids = torch.randint(32, (2, length), generator=torch.Generator().manual_seed(index))
    inputs = {"input_ids": ids, "labels": ids.clone()}
    if name == "window":
        inputs["position_ids"] = torch.arange(length).repeat(2, 1) % 5
    else:
        inputs["attention_mask"] = torch.ones_like(ids)
        inputs["attention_mask"][0, -2:] = 0
        inputs["labels"][0, -2:] = inputs["labels"][:, :4] = -100
    return {key: value.to(device) for key, value in inputs.items()}


def start(model, stage, mpu=None, **sizes):
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0.5, **sizes}
    config |= {"optimizer": {"type": "AdamW", "params": ADAM | {"weight_decay": 0}}}
    config |= {"zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 20}}
    return shardwise.initialize(model=model, config=config, mpu=mpu)[0]


@functools.cache
def plain(name, steps, shares):
    model = build(name)
    optimizer = torch.optim.Adam(model.parameters(), **ADAM)
    for step in range(steps):
        (sum(model(**batch(name, step * shares + share)).loss for share in range(shares)) / shares).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return model


def train(engine, name, steps):
    share = engine.mpu.get_data_parallel_rank() if engine.mpu else dist.get_rank()
    for step in steps:
        engine.backward(engine(**batch(name, step * engine.dp_world_size + share, engine.device)).loss)
        engine.step()
    return engine


def assert_follows_plain(engine, name):
    expected = plain(name, engine.global_steps, engine.dp_world_size).state_dict()
    if whole := engine._consolidated_16bit_state_dict():
        torch.testing.assert_close(dict(whole), dict(expected), atol=3e-5, rtol=0)


@two.case(case=("llama-0-", "window-3-reentrant", "mixtral-2-plain"))
def by_the_config(case):
    name, stage, recompute = case.split("-")
    model, seen = build(name, recompute), []
    model.model.layers[1].mlp.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    assert_follows_plain(train(start(model, int(stage), sequence_parallel_size=2), name, range(3)), name)
    assert set(seen) == ({3, 4}, {4, 5})[dist.get_rank()]


@two.case()
def by_the_keyword_of_shard_with_a_loss_function():
    model, seen = build("llama"), []
    model.model.layers[1].mlp.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    optimizer = torch.optim.Adam(model.parameters(), **ADAM)
    shardwise.shard(model, optimizer, stage=1, sequence_parallel=2)
    assert shardwise.data_share(model) == (0, 1)
    pairs = [(inputs, inputs.pop("labels")) for inputs in (batch("llama", 0), batch("llama", 1))]
    shardwise.forward_backward(model, pairs, loss_fn=lambda out, labels: model.loss_function(out.logits, labels, 32))
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    expected = plain("llama", 1, 2).state_dict()
    torch.testing.assert_close(dict(model.state_dict()), dict(expected), atol=3e-5, rtol=0, check_device=False)
    assert sorted(seen) in ([3, 4], [4, 4])


@two.case(name=("window", "mixtral"))
def by_ulysses_calls(name):
    model = build(name)
    mpu = UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", 2, 2)
    engine = start(model, 3, mpu, expert_parallel={"enabled": name == "mixtral", "autoep_size": 2})
    group = groups._get_sequence_parallel_group()
    loader = [batch(name, index) for index in range(3)][dist.get_rank() :: 2]  # The second rank's ends first.
    for inputs in UlyssesSPDataLoaderAdapter(loader, groups._get_sequence_parallel_rank(), group, 2, engine.device):
        inputs = {key: value.to(engine.device) for key, value in inputs.items()}
        dist.all_reduce(count := (inputs["shift_labels"] != -100).sum(), group=group)
        output = engine(**inputs, labels=inputs["shift_labels"], num_items_in_batch=count)
        engine.backward(output.loss - (0.25 * output.aux_loss if name == "mixtral" else 0))  # Each has half of that.
        engine.step()
    assert engine.global_steps == 3
    assert_follows_plain(engine, name)
    whole = engine.eval()(**batch(name, dist.get_rank(), engine.device)).loss
    assert whole.item() == pytest.approx(plain(name, 3, 1)(**batch(name, dist.get_rank())).loss.item(), rel=1e-4)


@two.case()
def outputs_are_whole_and_a_later_engine_splits_nothing():
    model, reference = build("llama").eval(), build("llama").eval()
    engine = start(model, 1, sequence_parallel_size=2)
    ids = batch("llama", 0)["input_ids"]
    options = {"output_hidden_states": True, "use_cache": False, "return_dict": False}
    for each in (engine, copy.deepcopy(model)):
        output = each(ids.to(engine.device), **options)
        torch.testing.assert_close(output, reference(ids, **options), check_device=False)
    own = ids[dist.get_rank()][None]
    assert (
        model.generate(own.to(engine.device), max_new_tokens=3).tolist()
        == reference.generate(own, max_new_tokens=3).tolist()
    )
    with pytest.raises(RankError, match="differ in the input input_ids"):
        engine(own.to(engine.device))
    with pytest.raises(NotImplementedError, match="cannot be compiled"):
        engine.compile()
    assert_follows_plain(train(start(model.train(), 1), "llama", range(1)), "llama")


@two.case()
def other_ways_to_mix_tokens_are_refused():
    with pytest.raises(ValueError, match="no decoder-only model"):
        start(torch.nn.Linear(2, 2), 1, sequence_parallel_size=2)
    model = build("llama")
    model.model.layers[1].shift = torch.nn.Conv1d(2, 2, 2)
    with pytest.raises(ValueError, match=r"layers.1.shift cannot be split"):
        start(model, 1, sequence_parallel_size=2)
    model = build("llama")
    model.model.layers[1].self_attn.forward = lambda hidden_states, **_: (hidden_states.cumsum(1), None)
    with pytest.raises(ValueError, match=r"layers.1 cannot be split .* attention interface"):
        train(start(model, 1, sequence_parallel_size=2), "llama", range(1))


@two.case()
def embeddings_that_are_given_get_their_whole_gradient():
    engine, labels = start(build("llama"), 1, sequence_parallel_size=2), batch("llama", 0)["labels"]
    plain_input = torch.randn(2, 7, 16, requires_grad=True)
    given = plain_input.detach().to(engine.device).requires_grad_()
    build("llama")(inputs_embeds=plain_input, labels=labels).loss.backward()
    engine.backward(engine(inputs_embeds=given, labels=labels.to(engine.device)).loss)
    torch.testing.assert_close(given.grad.cpu(), plain_input.grad)


@two.case()
def ulysses_calls_tell_whole_batches_from_parts():
    model, other = build("llama").eval(), build("llama").eval()
    mpu = UlyssesSPAttentionHF.register_with_transformers(model, "eager", 2, 2)
    engine, rank = start(model, 1, mpu), dist.get_rank()
    other.to(engine.device)
    ids = batch("llama", 4 * rank, engine.device)["input_ids"]
    options = {"max_new_tokens": 3, "use_cache": False}
    assert model.generate(ids, **options).tolist() == other.generate(ids, **options).tolist()
    whole = {"attention_mask": torch.ones_like(ids), "position_ids": torch.arange(7, device=engine.device)[None]}
    with torch.no_grad():
        torch.testing.assert_close(engine(ids, **whole).logits, other(ids, **whole).logits)
        padded = copy.deepcopy(whole)
        padded["attention_mask"][:, 0] = 0
        padded["position_ids"] = (padded["attention_mask"].cumsum(1) - 1).masked_fill(padded["attention_mask"] == 0, 1)
        torch.testing.assert_close(engine(ids, **padded).logits, other(ids, **padded).logits)
        packed = batch("window", 3)  # Every part starts at 0.
        (part, *_) = UlyssesSPDataLoaderAdapter([packed], rank, mpu.get_sequence_parallel_group(), 2, None)
        logits = engine(**{key: part[key].to(engine.device) for key in ("input_ids", "position_ids")}).logits
        expected = other(**{key: value.to(engine.device) for key, value in packed.items()}).logits
        torch.testing.assert_close(logits, expected.chunk(2, 1)[rank])
    with pytest.raises(ValueError, match="only a later part"):
        other(ids, position_ids=whole["position_ids"] + 7)
    for teacher in (other, engine):
        with pytest.raises(ValueError, match="one rank's part of a batch"):
            teacher(part["input_ids"].to(engine.device))
    with pytest.raises(ValueError, match="needs shift_labels"):
        engine.train()(ids, labels=ids)
    with pytest.raises(ValueError, match="needs labels"):
        next(UlyssesSPDataLoaderAdapter([{"input_ids": ids}], rank, mpu.get_sequence_parallel_group(), 2, None))
    with pytest.raises(ValueError, match="does not predict the next token"):
        start(hf.LlamaForSequenceClassification(model.config), 1, mpu)
    with pytest.raises(ValueError, match="layerdrop"):
        start(hf.OPTForCausalLM(hf.OPTConfig(**SIZES, ffn_dim=8, layerdrop=0.1)), 1, mpu)


@two.case()
def attention_dropout_differs_in_a_tensor_group_and_is_repeated():
    def begin(recompute):
        model = build("llama", recompute)
        for layer in model.model.layers:
            layer.self_attn.attention_dropout = 0.5
        return start(model, 1, tensor_parallel={"autotp_size": 2})

    def gradient_norm(engine):
        return train(engine, "llama", [engine.global_steps]).get_global_grad_norm()

    engine, masks = begin(False), []
    for layer in engine.module.model.layers:
        layer.self_attn.register_forward_hook(lambda *call: masks.append(str((call[2][1] == 0).tolist())))
    first = gradient_norm(engine)
    assert len({mask for theirs in connect().all_gather_object(masks) for mask in theirs}) == 4
    with common_folder() as folder:
        engine.save_checkpoint(folder)
        second = gradient_norm(engine)
        for recompute in ("reentrant", "plain"):
            engine = begin(recompute)
            assert gradient_norm(engine) == pytest.approx(first)
        torch.manual_seed(5)
        engine.load_checkpoint(folder)
    assert gradient_norm(engine) == pytest.approx(second)


test_on_two_ranks = two.test()


@four.case()
def three_axes_at_once_and_a_resume_on_one():
    three = {"tensor_parallel": {"autotp_size": 2}, "expert_parallel": {"enabled": True, "autoep_size": 4}}
    with common_folder() as folder:
        train(start(build("mixtral"), 3, sequence_parallel_size=2, **three), "mixtral", range(2)).save_checkpoint(
            folder
        )
        engine = start(build("mixtral"), 1, sequence_parallel_size=4)
        engine.load_checkpoint(folder)
    assert_follows_plain(train(engine, "mixtral", range(2, 4)), "mixtral")


@four.case()
def beside_data_parallelism():
    engine = train(start(build("window"), 2, sequence_parallel_size=2), "window", range(2))
    assert engine.train_batch_size() == 4
    assert_follows_plain(engine, "window")


test_on_four_ranks = four.test()
