"""Compile with a pass of your own. Run it with: shardwise run --num_gpus 2 own_pass.py"""

import torch
from torch import nn

import shardwise
from shardwise.compile import compile_pass


@compile_pass(needs=["gathers", "profile"])
def keep_first_block(plan):
    """Keep the weights that forward needs first, if they fit: no computation comes before them to hide a gather."""
    first = next(op for op in plan.ops if op.kind == "gather")
    changed = plan.replace(kept_weights=plan.kept_weights | set(first.items))
    return changed if changed.peak() <= plan.budget else plan


config = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_accumulation_steps": 2,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
    "zero_optimization": {"stage": 3},
    "compile": {"deepcompile": True},
}
model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.GELU()) for _ in range(4)))
engine, *_ = shardwise.initialize(model=model, model_parameters=model.parameters(), config=config)
engine.compile("eager", schedule=[(0, ["zero3_compile"]), (2, ["zero3_compile", keep_first_block, "prefetch"])])
for _ in range(8):
    x = torch.randn(8, 512, device=engine.device)
    engine.backward((engine(x) - x).square().mean())
    engine.step()
if engine.global_rank == 0:
    print(*engine.get_compile_plan().lines(), sep="\n")
