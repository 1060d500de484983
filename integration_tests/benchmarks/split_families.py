"""Train a tiny model of every causal family in Transformers on two ranks, along each axis that it has a plan for.

Each must reach plain PyTorch's weights, or be refused by an error of ours before its first step. It fails if one does
neither. A family whose tiny model does not even run in plain PyTorch is listed, and counts as not tried.
"""

from __future__ import annotations

import argparse
import collections
import copy
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "testing"))

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import multirank
import shardwise
from multirank import RankError, run_ranks

AXES = {  # The config, and the plan that a family must have.
    "tensor": ({"tensor_parallel": {"autotp_size": 2}}, "tp"),
    "sequence": ({"sequence_parallel_size": 2}, None),
    "experts": ({"expert_parallel": {"enabled": True, "autoep_size": 2}}, "ep"),
    "pipeline": ({"pipeline": {"stages": 2}}, "pp"),
}
SIZES = {
    "vocab_size vocab_size_per_layer_input": 64,
    "hidden_size": 64,
    "intermediate_size moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size": 32,
    "intermediate_size_mlp ffn_hidden_size expert_ffn_hidden_size dense_intermediate_size": 32,
    "num_hidden_layers num_layers": 4,
    "num_attention_heads linear_num_value_heads linear_num_key_heads index_n_heads index_num_heads": 4,
    "num_key_value_heads num_global_key_value_heads": 2,
    "head_dim global_head_dim v_head_dim kv_lora_rank q_lora_rank linear_key_head_dim linear_value_head_dim": 16,
    "hidden_size_per_layer_input index_head_dim": 16,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim": 8,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_topk moe_k top_k_experts": 2,
    "n_group topk_group first_k_dense_replace n_shared_experts": 1,
    "num_kv_shared_layers pad_token_id bos_token_id eos_token_id": 0,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "use_cache": False,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.5,
}
# One step: in some tiny models a second would grow fp32's rounding past the tolerance.
STEPS, RATE, TOLERANCE, MOST_PARAMETERS = 1, 0.1, 1e-3, 30_000_000


def tiny(family: str) -> torch.nn.Module:
    default = transformers.AutoConfig.for_model(family).get_text_config(decoder=True)
    known = {*default.to_dict(), *default.attribute_map}
    sizes = {name: size for names, size in SIZES.items() for name in names.split() if name in known}
    if "kv_lora_rank" in sizes:  # Latent attention has one key for each head.
        sizes |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in sizes else {})
    settable = {name: size for name, size in sizes.items() if not isinstance(getattr(type(default), name, 0), property)}
    config = type(default)(**settable)
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters() > MOST_PARAMETERS:
            raise ValueError("its sizes have other names")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()  # So without dropout.


def loss_of(model: Any, step: int, share: int) -> torch.Tensor:
    ids = torch.randint(1, 64, (2, 13), generator=torch.Generator().manual_seed(10 * step + share))
    return model(input_ids=ids, labels=ids).loss


def verdict_of(family: str, axis: str) -> tuple[str, str]:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    shardwise.logger.setLevel("ERROR")
    shardwise.init_distributed()
    shares = 2 if axis == "experts" else 1
    try:
        model = tiny(family)
        plain = copy.deepcopy(model)
        first = copy.deepcopy(plain.state_dict())
        optimizer = torch.optim.SGD(plain.parameters(), lr=RATE)
        for step in range(STEPS):
            (sum(loss_of(plain, step, share) for share in range(shares)) / shares).backward()
            optimizer.step()
            optimizer.zero_grad()
    except Exception as error:
        return "not tried", repr(error)
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0, **AXES[axis][0]}
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    try:
        engine = shardwise.initialize(model=model, optimizer=optimizer, config=config)[0]
    except ValueError as error:
        return "refused", str(error)
    for step in range(STEPS):
        try:
            engine.backward(loss_of(engine, step, engine.global_rank % shares))
        except Exception as error:
            if axis == "pipeline":  # The other stage may be waiting for this one.
                raise
            return verdict_on(repr(error))
        engine.step()
    for name, weight in (engine._consolidated_16bit_state_dict() or {}).items():
        wanted = plain.state_dict()[name].double()
        if not torch.dist(weight.double(), wanted) <= TOLERANCE * torch.dist(first[name].double(), wanted) + 1e-5:
            return "WRONG", name
    return "matches", ""


def verdict_on(error: str) -> tuple[str, str]:
    """Of the first pass."""
    raised = [line for line in error.splitlines() if not line.startswith(" ")]  # And not the source of a traceback.
    ours = [line for line in raised if "cannot be split" in line or "tp_plan" in line]
    return ("refused", ours[-1]) if ours else ("FAILED", error.strip().splitlines()[-1])


def verdicts_of(families: list[str], axis: str) -> list[tuple[str, str]]:
    return [verdict_of(family, axis) for family in families]


def launch(families: list[str], axis: str, together: int = 16) -> Iterator[tuple[str, str]]:
    """Families share their ranks. If those fail, each gets its own."""
    for start in range(0, len(families), together):
        some = families[start : start + together]
        try:
            yield from run_ranks(verdicts_of, some, axis, seconds=120 + 10 * len(some))[0]
        except RankError as error:
            yield from launch(some, axis, 1) if together > 1 else [verdict_on(str(error))]


def has_plan(family: str, axis: str) -> bool:
    if (plan := AXES[axis][1]) is None:
        return True
    kind = transformers.CONFIG_MAPPING[family]
    kinds = [kind, kind.sub_configs.get("text_config")]
    return any(getattr(each, f"base_model_{plan}_plan", None) for each in kinds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="model types, such as llama; by default all")
    parser.add_argument("--axes", nargs="+", choices=list(AXES), default=list(AXES))
    options = parser.parse_args()
    multirank.PRELOAD += ["transformers.modeling_utils", "transformers.models.llama.modeling_llama"]
    failures = 0
    for axis in options.axes:
        counts: collections.Counter[str] = collections.Counter()
        families = [each for each in options.families or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if has_plan(each, axis)]
        for family, (verdict, detail) in zip(families, launch(families, axis), strict=True):
            counts[verdict] += 1
            failures += verdict.isupper()
            print(f"{axis:10}{family:28}{verdict:10}{detail[:200]}", flush=True)
        print(f"Transformers {transformers.__version__}, {axis}: {dict(counts)}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
