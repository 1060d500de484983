"""One rank of the demo. It trains with only what a script written for DeepSpeed would."""

from __future__ import annotations

import json
import signal
import sys
import textwrap
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

import shardwise
import shardwise_kernels
from shardwise._cli._demo_model import CONTEXT, ByteGPT
from shardwise._cli._text import printable
from shardwise._core.telemetry.memory import peak_memory

_BATCH = 16
_LEARNING_RATE = 4e-3
_SAMPLE_BYTES = 240


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C should not print a traceback per rank.
    settings = json.loads(sys.argv[1])
    text = torch.frombuffer(bytearray(Path(settings["text"]).read_bytes()), dtype=torch.uint8)
    idle_memory = peak_memory(torch.device("cpu"))
    torch.manual_seed(0)
    model = ByteGPT()
    config = _config(settings["steps"], settings["stage"], settings["precision"])
    engine: Any = shardwise.initialize(model=model, model_parameters=model.parameters(), config=config)[0]

    start = time.perf_counter()
    losses = _train(engine, text, settings["steps"])
    seconds = time.perf_counter() - start
    on_gpu = engine.device.type == "cuda"
    memory = torch.tensor(float(peak_memory(engine.device))).to(engine.device)
    dist.all_reduce(memory, op=dist.ReduceOp.MAX)
    sample = _sample(engine, bytes(text[:CONTEXT].tolist()))

    if dist.get_rank() == 0:
        tokens = len(losses) * dist.get_world_size() * _BATCH * CONTEXT
        last = losses[-max(1, len(losses) // 20) :]
        overhead = "on the GPU" if on_gpu else f"({idle_memory / 2**20:,.0f} MiB of it is Python and torch)"
        print(f"\nloss     {losses[0]:.2f} -> {sum(last) / len(last):.2f}")
        print(f"speed    {tokens / seconds:,.0f} tokens per second")
        print(f"memory   {memory.item() / 2**20:,.0f} MiB per rank at peak {overhead}")
        print(f"kernels  {_kernels(on_gpu)}")
        print("sample\n" + textwrap.indent(printable(sample, sys.stdout.encoding), "  | ", lambda _: True))
    dist.barrier()
    dist.destroy_process_group()


def _config(steps: int, stage: int, precision: str) -> dict[str, Any]:
    warmup = max(2, steps // 15)
    schedule = {"warmup_max_lr": _LEARNING_RATE, "warmup_num_steps": warmup, "warmup_type": "linear"}
    return {
        "train_micro_batch_size_per_gpu": _BATCH,
        "optimizer": {"type": "AdamW", "params": {"lr": _LEARNING_RATE, "betas": [0.9, 0.95], "weight_decay": 0.01}},
        "scheduler": {"type": "WarmupDecayLR", "params": {**schedule, "total_num_steps": max(steps, warmup + 1)}},
        "gradient_clipping": 1.0,
        # With the default threshold, every weight of so small a model would stay whole at stage 3.
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 1000},
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16"},
    }


def _train(engine: Any, text: Tensor, steps: int) -> list[float]:
    """Return each step's loss, averaged over the ranks."""
    rank = dist.get_rank()
    generator = torch.Generator().manual_seed(rank)
    losses = torch.zeros(steps, device=engine.device)
    # A log file gets a line now and then, not a redrawn bar.
    interval = 0.2 if sys.stderr.isatty() else 10
    with tqdm(range(steps), desc="training", unit="step", disable=rank > 0, mininterval=interval) as bar:
        for step in bar:
            starts = torch.randint(len(text) - CONTEXT, (_BATCH, 1), generator=generator)
            window = text[starts + torch.arange(CONTEXT + 1)].to(engine.device, torch.long)
            logits = engine(window[:, :-1])
            loss = functional.cross_entropy(logits.flatten(0, 1).float(), window[:, 1:].flatten())
            losses[step] = loss.detach()
            engine.backward(loss)
            engine.step()
            if step % 5 == 0:  # Reading the loss makes the host wait for the GPU.
                bar.set_postfix_str(f"loss {losses[step].item():.2f}", refresh=False)
    dist.all_reduce(losses)
    return (losses / dist.get_world_size()).tolist()


def _sample(engine: Any, prompt: bytes) -> str:
    """Continue the prompt. Every rank takes part, because at stage 3 each holds only a part of the weights."""
    engine.eval()
    generator = torch.Generator().manual_seed(0)
    written = list(prompt)
    with torch.no_grad():
        for _ in range(_SAMPLE_BYTES):
            logits = engine(torch.tensor([written[-CONTEXT:]], device=engine.device))[0, -1].float().cpu()
            written.append(int(torch.multinomial((logits / 0.7).softmax(0), 1, generator=generator)))
    return bytes(written[len(prompt) :]).decode(errors="replace")


def _kernels(on_gpu: bool) -> str:
    status = shardwise_kernels.status()
    return f"CUDA: {status.cuda}" if on_gpu else f"CPU: {status.cpu}"
