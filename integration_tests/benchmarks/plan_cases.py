"""Models for the planner, and their peak of tensor memory on real ranks, as torch's allocator reports it."""

from __future__ import annotations

import gc
import logging
import types
from typing import Any
from unittest import mock

import torch
from torch import nn

import shardwise
import shardwise_comm._memory
from shardwise._planner.workload import turn_on_recomputation
from shardwise.planning import plan

LLAMA_70B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


class Encoder(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(1000, width), nn.Linear(width, 1000)
        make = nn.TransformerEncoderLayer
        self.layers = nn.ModuleList(make(width, 4, 4 * width, 0.0, batch_first=True) for _ in range(layers))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        hidden = self.embed(ids)
        for layer in self.layers:
            hidden = layer(hidden)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), ids.flatten())


def build(name: str, width: int, layers: int, tokens: int) -> tuple[nn.Module, Any]:
    """A model and the keywords of one micro-batch."""
    ids = torch.randint(1, 1000, (2, tokens // 2))
    if name == "encoder":
        return Encoder(width, layers), {"ids": ids}
    if name == "convolutions":
        blocks = [(nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(4, width), nn.ReLU()) for _ in range(layers)]
        model = nn.Sequential(nn.Conv2d(3, width, 1), *(nn.Sequential(*block) for block in blocks))
        return model, {"input": torch.randn(2, 3, 16, tokens // 16)}
    import transformers

    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": 4, "vocab_size": 1000}
    if name != "gpt2":
        sizes |= {"intermediate_size": 3 * width, "num_key_value_heads": 2}
    sizes |= {"num_local_experts": 4} if name == "mixtral" else {}
    config = transformers.AutoConfig.for_model(name, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config), {"input_ids": ids, "labels": ids}


def compare_all(cases: list[Any]) -> list[Any]:
    return [compare(*case) for case in cases]


def compare(name: str, sizes: tuple[int, int, int], settings: dict[str, Any], recompute: bool = False) -> list[Any]:
    """On each real rank: for each stage, (predicted, measured) bytes of memory and (predicted, counted) bytes sent."""
    logging.getLogger("shardwise").setLevel(logging.WARNING)
    group = shardwise_comm.connect()
    config = {"train_micro_batch_size_per_gpu": 2, "optimizer": {"type": "AdamW", "params": {}}, **settings}
    zero = {"offload_optimizer": {"device": "none"}, "offload_param": {"device": "none"}}
    zero |= {"stage3_max_reuse_distance": 0, **config.get("zero_optimization", {})}
    model, inputs = build(name, *sizes)
    if recompute:
        turn_on_recomputation(model)
    given = {**config, "zero_optimization": zero}
    rows = plan(model, inputs=inputs, ranks=group.world_size, memory="1TB", config=given, device="cpu").rows
    results = []
    gc.freeze()  # Makes the collections below quick.
    for row in (row for row in rows if row.recompute == recompute):
        peak, sent = measure(name, sizes, {**config, "zero_optimization": {**zero, "stage": row.stage}}, recompute)
        results.append(((row.device_bytes, peak), (row.sent_bytes, sent)))
    gc.unfreeze()
    return results


def measure(name: str, sizes: tuple[int, int, int], config: dict[str, Any], recompute: bool) -> tuple[int, int]:
    group = shardwise_comm.connect()
    gc.collect()  # An earlier engine must not free its memory during this one's profile.
    group.pool.clear()
    # Off Linux, large buffers come from torch's allocator too instead of from mmap, so that the profiler sees them.
    elsewhere = mock.patch.object(shardwise_comm._memory, "sys", types.SimpleNamespace(platform="other"))
    with elsewhere, torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        model, inputs = build(name, *sizes)
        if recompute:
            turn_on_recomputation(model)
        engine = shardwise.initialize(model=model, config=config)[0]
        dtype = next(model.parameters()).dtype
        inputs = {key: value.to(dtype) if value.is_floating_point() else value for key, value in inputs.items()}
        for _ in range(3):
            before = group.transport.traffic.copy()
            for _ in range(engine.gradient_accumulation_steps()):
                engine.backward(_loss(engine(**inputs)))
                engine.step()
    engine.destroy()
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    traffic = group.transport.traffic - before
    whole = traffic["gather bytes"] + traffic["reduce bytes"] + 2 * traffic["average bytes"]
    peak = torch.tensor([nbytes for _, nbytes in events]).cumsum(0).max()
    return int(peak), whole * (group.world_size - 1) // group.world_size


def _loss(output: Any) -> torch.Tensor:
    return output.sum() if isinstance(output, torch.Tensor) else output.loss
