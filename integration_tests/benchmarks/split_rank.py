"""One rank of one system, started by split.py as `split_rank.py LIBRARY OPTIONS_AS_JSON RESULT_FILE`."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from step_rank import PeakMemory
from systems import Recipe, Step, engine_config, time_steps
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

SECTIONS: dict[str, dict[str, Any]] = {
    "tensor": {"tensor_parallel": {"autotp_size": 2}},
    "sequence": {"sequence_parallel_size": 2},
    "experts": {"expert_parallel": {"enabled": True, "autoep_size": 2, "use_grouped_mm": False}},
    "pipeline": {"pipeline": {"stages": 2}},
}


class Block(nn.Module):
    """A decoder's layer, with one input and one output."""

    def __init__(self, layer: nn.Module, rotary: nn.Module) -> None:
        super().__init__()
        self.layer = layer
        self.rotary = rotary

    def forward(self, hidden: Tensor) -> Any:
        positions = torch.arange(hidden.shape[1], device=hidden.device)[None]
        return self.layer(hidden, position_embeddings=self.rotary(hidden, positions))


def next_token_loss(logits: Tensor, ids: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), shifted(ids).flatten())


def shifted(ids: Tensor) -> Tensor:
    return F.pad(ids[:, 1:], (0, 1), value=-100)


def build(options: argparse.Namespace) -> Any:
    hidden = options.hidden // 2 if options.axis == "experts" else options.hidden
    sizes = {"hidden_size": hidden, "intermediate_size": hidden * 11 // 4, "num_hidden_layers": options.layers}
    sizes |= {"vocab_size": 16 * options.hidden, "num_attention_heads": 8, "num_key_value_heads": 8, "use_cache": False}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model("mixtral" if options.axis == "experts" else "llama", **sizes)
    )


def make_step(library: Any, options: argparse.Namespace) -> Step:
    sequences, tokens, accumulation = options.shape
    config = engine_config(Recipe(options.stage, False, accumulation, sequences)) | SECTIONS[options.axis]
    model, mpu = build(options), None
    is_listed = options.axis == "pipeline" and options.by_calls
    if is_listed:
        base = model.model
        layers = [base.embed_tokens, *(Block(each, base.rotary_emb) for each in base.layers), base.norm, model.lm_head]
        model = library.pipe.PipelineModule(layers, num_stages=2, loss_fn=next_token_loss)
    elif options.axis == "sequence" and options.by_calls:
        ulysses = importlib.import_module(f"{library.__name__}.runtime.sequence_parallel.ulysses_sp")
        mpu = ulysses.UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", 2, sequences, seq_length=tokens)
    elif options.axis == "experts":
        config["expert_parallel"]["preset_model"] = "mixtral"
    engine = library.initialize(model=model, model_parameters=model.parameters(), config=config, mpu=mpu)[0]

    def loss_of(ids: Tensor) -> Any:
        if mpu is None:
            return engine(input_ids=ids, labels=ids).loss
        positions = torch.arange(tokens, device=ids.device).expand_as(ids)
        own, positions, labels = (x.chunk(2, 1)[dist.get_rank()].contiguous() for x in (ids, positions, shifted(ids)))
        logits = engine(input_ids=own, position_ids=positions).logits
        # A rank's share, as the engine sums the gradients. Its value is doubled, as the ranks' are averaged to show.
        share = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / (ids.numel() - sequences)
        return share + share.detach()

    def step(batches: Tensor) -> Any:
        if options.axis == "pipeline":
            return engine.train_batch((ids, ids) if is_listed else {"input_ids": ids, "labels": ids} for ids in batches)
        for ids in batches:
            loss = loss_of(ids)
            engine.backward(loss)
            engine.step()
        return loss

    return step


def measure(name: str, options: argparse.Namespace) -> dict[str, Any]:
    torch.set_num_threads(1)
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if options.gpu else torch.device("cpu")
    library = importlib.import_module(name)  # Before the baseline: no system is charged for its code.
    memory = PeakMemory(device)
    library.init_distributed("nccl" if options.gpu else "gloo")
    step = make_step(library, options)
    sequences, tokens, accumulation = options.shape
    generator = torch.Generator().manual_seed(dist.get_rank() if options.axis == "experts" else 0)
    shape = (options.warmup + options.steps, accumulation, sequences, tokens)
    data = torch.randint(options.hidden // 4, shape, generator=generator).to(device)
    time_steps(step, data[: options.warmup])
    memory.restart()
    seconds, loss = time_steps(step, data[options.warmup :])
    result = {"seconds": seconds, "loss": loss, "bytes": memory.read()}
    dist.barrier()
    return result


if __name__ == "__main__":
    library_name, settings, output = sys.argv[1:]
    Path(output).write_text(json.dumps(measure(library_name, argparse.Namespace(**json.loads(settings)))))
    dist.destroy_process_group()
