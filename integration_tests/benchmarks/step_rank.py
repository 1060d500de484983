"""One rank of one system, started by step.py as `step_rank.py LIBRARY OPTIONS_AS_JSON RESULT_FILE`."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from systems import Recipe, learnable_tokens, make_step, time_steps
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM


class Adapted(nn.Module):
    """LoRA."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down, self.up = (
            nn.Linear(base.in_features, rank, bias=False),
            nn.Linear(rank, base.out_features, bias=False),
        )

    def forward(self, x: Tensor) -> Any:
        return self.base(x) + self.up(self.down(x))


class Llama(nn.Module):
    """Or a model of another family of Transformers, with the same sizes."""

    def __init__(
        self, layers: int, hidden: int, vocabulary: int | None = None, lora: int | None = None, family: str = "llama"
    ) -> None:
        super().__init__()
        config = AutoConfig.for_model(
            family,
            vocab_size=vocabulary or 16 * hidden,
            hidden_size=hidden,
            intermediate_size=hidden * 11 // 4,
            num_hidden_layers=layers,
            num_attention_heads=8,
            num_key_value_heads=8,
            head_dim=hidden // 8,
            pad_token_id=None,
            use_cache=False,
        )
        self.llama = AutoModelForCausalLM.from_config(config).requires_grad_(not lora)
        for layer in self.llama.model.layers if lora else ():
            for name in ("q_proj", "v_proj"):
                setattr(layer.self_attn, name, Adapted(getattr(layer.self_attn, name), lora))

    def forward(self, tokens: Tensor) -> Any:
        return self.llama(input_ids=tokens, labels=tokens).loss


class PeakMemory:
    """In bytes. On the host: resident memory above what the process held when this object was made."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._imports = _proc_bytes("status", "VmRSS")

    def restart(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        else:
            Path("/proc/self/clear_refs").write_text("5")  # The kernel's code for resetting VmHWM.

    def read(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        # A shared page is resident in every rank that maps it, so each is charged its proportional share instead.
        others_share = _proc_bytes("status", "RssShmem") - _proc_bytes("smaps_rollup", "Pss_Shmem")
        return _proc_bytes("status", "VmHWM") - others_share - self._imports


def _loopback_bytes() -> int:
    (count,) = re.findall(r"^\s*lo:\s*(\d+)", Path("/proc/net/dev").read_text(), re.MULTILINE)
    return int(count)


def _proc_bytes(file: str, field: str) -> int:
    (kibibytes,) = re.findall(rf"^{field}:\s+(\d+) kB", Path("/proc/self", file).read_text(), re.MULTILINE)
    return 1024 * int(kibibytes)


def measure(library: str, options: argparse.Namespace) -> dict[str, Any]:
    torch.set_num_threads(1)
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if options.gpu else torch.device("cpu")
    if options.gpu:
        torch.cuda.set_device(device)
    package = "shardwise" if library in ("shard", "compiled") else library
    if package in ("shardwise", "deepspeed"):
        importlib.import_module(package)  # Before the baseline: no system is charged for its code.
    memory = PeakMemory(device)
    dist.init_process_group("nccl" if options.gpu else "gloo")
    torch.manual_seed(0)
    with device:
        model = Llama(options.layers, options.hidden, options.vocabulary, options.lora, options.family)
    result: dict[str, Any] = {"parameters": sum(p.numel() for p in model.parameters()), "detail": ""}
    choices = {name: getattr(options, name) for name in ("limits", "bucket", "budget", "quantised")}
    recipe = Recipe(options.stage, options.bf16, options.accumulation, width=options.hidden, **choices)
    layers = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    step = make_step(library, model, list(layers), recipe, device)
    shape = (options.warmup + options.steps, options.accumulation, 1, options.tokens)
    data = learnable_tokens(model.llama.config.vocab_size, shape, device)

    time_steps(step, data[: options.warmup])
    memory.restart()
    sent = _loopback_bytes()
    result["seconds"], result["loss"] = time_steps(step, data[options.warmup :])
    result["bytes"] = memory.read()
    result["sent"] = (_loopback_bytes() - sent) / options.steps
    dist.barrier()  # A rank that left early would hand its share of the shared pages to the others.
    if package == "shardwise":
        result["detail"] = _shardwise_path(device)
    return result


def _shardwise_path(device: torch.device) -> str:
    """What really ran: both the transport and the kernels can fall back."""
    import shardwise_comm
    import shardwise_kernels

    native = getattr(shardwise_kernels.status(), device.type).startswith("native")
    return f"{shardwise_comm.connect().transport.name}, {'native' if native else 'fallback'} kernels"


if __name__ == "__main__":
    name, settings, output = sys.argv[1:]
    Path(output).write_text(json.dumps(measure(name, argparse.Namespace(**json.loads(settings)))))
    dist.destroy_process_group()
