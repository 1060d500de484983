"""The GPU kernels of bitsandbytes, torchao and Liger at stage 3, against one plain process."""

from __future__ import annotations

import contextlib
import importlib.util
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from gpu_part import Context, Row, worst_of_ranks
from torch import nn

import shardwise
from shardwise_comm import connect

PACKAGES = ("transformers", "peft", "bitsandbytes", "torchao", "liger_kernel")
ADAMW: dict[str, Any] = {"lr": 0.02, "eps": 0.05, "weight_decay": 0.1}
VOCABULARY, STEPS = 128, 4
TOLERANCE = 0.02  # Of how far the plain run's loss falls.
CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 0,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0},
}


class Case(NamedTuple):
    load: Callable[..., nn.Module]
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW
    loads_sharded: bool = False


def ecosystem(context: Context) -> Iterator[Row]:
    if missing := [name for name in PACKAGES if importlib.util.find_spec(name) is None]:
        yield Row("the packages are installed", False, f"install {', '.join(missing)}")
        return
    with tempfile.TemporaryDirectory() as folder:
        yield from worst_of_ranks(context.ranks(_run_cases, Path(folder), context.gpu_backend, world=2))


def _cases(device: torch.device) -> dict[str, Case]:
    import bitsandbytes
    import peft
    import torchao.float8
    import torchao.optim
    import torchao.quantization
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers import BitsAndBytesConfig, LlamaForCausalLM, TorchAoConfig

    def load(path: Path, **options: Any) -> Any:
        return LlamaForCausalLM.from_pretrained(path, dtype=torch.float32, **options).train()

    def adapted(quantiser: Callable[[], object]) -> Callable[..., Any]:
        def load_adapted(path: Path, loading: Callable[[], Any] = contextlib.nullcontext) -> Any:
            with loading():
                base = load(path, quantization_config=quantiser())
            torch.manual_seed(1)
            return peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))

        return load_adapted

    def in_float8(path: Path) -> Any:
        recipe = torchao.float8.Float8LinearConfig(emulate=device.type == "cpu")
        return torchao.float8.convert_to_float8_training(load(path), config=recipe)

    def with_liger(path: Path) -> Any:
        apply_liger_kernel_to_llama(model=(model := load(path)))
        return model

    four_bit = adapted(
        lambda: BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    )
    cases = {
        "LoRA on bitsandbytes' 4 bits": Case(four_bit),
        "LoRA on bitsandbytes' 4 bits, loaded under zero.Init": Case(four_bit, loads_sharded=True),
        "LoRA on bitsandbytes' 8 bits": Case(adapted(lambda: BitsAndBytesConfig(load_in_8bit=True))),
        "LoRA on torchao's 8 bits": Case(adapted(lambda: TorchAoConfig(torchao.quantization.Int8WeightOnlyConfig()))),
        "torchao's float8 training": Case(in_float8),
        "bitsandbytes' AdamW8bit": Case(load, bitsandbytes.optim.AdamW8bit),
        "torchao's AdamW8bit": Case(load, torchao.optim.AdamW8bit),
    }
    if device.type == "cuda":  # Last, since Liger patches Transformers for the whole process.
        cases["Liger's kernels"] = Case(with_liger)
    return cases


def _run_cases(folder: Path, backend: str) -> list[Row]:
    import transformers

    shardwise.utils.logger.setLevel("ERROR")
    transformers.logging.disable_progress_bar()
    shardwise.init_distributed(backend)
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes)
    if connect().rank == 0:
        transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    torch.distributed.barrier()
    rows = []
    for number, (name, case) in enumerate(_cases(connect().device).items()):
        try:
            with torch.compiler.set_stance("force_eager"):  # torchao would compile its step for each size.
                rows.append(Row(name, *_compare(case, folder / "model", folder / str(number))))
        except Exception:
            rows.append(Row(name, False, traceback.format_exc()))
    return rows


def _compare(case: Case, path: Path, checkpoint: Path) -> tuple[bool, str]:
    """Half way, a new engine resumes from a checkpoint. Both ranks have the plain run's batch."""
    ids = torch.randint(VOCABULARY // 4, (2, 32), generator=torch.Generator().manual_seed(0)).to(connect().device)

    def optimizer_of(model: nn.Module) -> torch.optim.Optimizer:
        return case.optimizer([param for param in model.parameters() if param.requires_grad], **ADAMW)

    plain, expected, losses = case.load(path).to(ids.device), [], []
    optimizer = optimizer_of(plain)
    for _ in range(STEPS):
        (loss := plain(input_ids=ids, labels=ids).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    for resumes in (False, True):
        model = case.load(path, lambda: shardwise.zero.Init(config=CONFIG)) if case.loads_sharded else case.load(path)
        engine = shardwise.initialize(model=model, optimizer=optimizer_of(model), config=CONFIG)[0]
        if resumes:
            engine.load_checkpoint(checkpoint)
        for _ in range(STEPS // 2):
            engine.backward(loss := engine(input_ids=ids, labels=ids).loss)
            engine.step()
            losses.append(loss.item())
        engine.save_checkpoint(checkpoint)
        engine.destroy()
    fall = expected[0] - expected[-1]
    error = (torch.tensor(losses) - torch.tensor(expected)).abs().max().item()
    return error < TOLERANCE * fall, f"the loss falls by {fall:.3f}; error {error:.0e}"
