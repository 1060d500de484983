"""Train a small language model on real text with each form of optimizer state, and compare the validation losses.

The text is the documentation strings of this Python's standard library, cut into words, so that many rows of the
embedding are rare. All runs have the same first weights and batches. It fails if a form ends more than 1% above the
same weights' dtype with fp32 masters and moments.
"""

from __future__ import annotations

import argparse
import ast
import re
import sys
import sysconfig
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from launch import positive
from torch import Tensor, nn

import shardwise

VOCABULARY, WIDTH, TOKENS, BATCH = 2048, 128, 64, 8
LIMIT = 0.01
# Masters and moments. The first of each dtype is what the others are compared with.
FORMS = {
    torch.bfloat16: [("fp32", "fp32"), ("split", "fp32"), ("split", "bf16"), ("split", "8bit")]
    + [("none", state) for state in ("fp32", "bf16", "8bit")],
    torch.float32: [("fp32", "fp32"), ("fp32", "8bit")],
    torch.float16: [("fp32", "fp32"), ("none", "fp32")],
}


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.places = nn.Embedding(TOKENS, WIDTH)
        for table in (self.words, self.places):
            nn.init.normal_(table.weight, std=0.02)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True) for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.words(ids[:, :-1]) + self.places.weight
        mask = torch.ones(TOKENS, TOKENS, dtype=torch.bool, device=x.device).triu(1)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).float().flatten(0, 1), ids[:, 1:].flatten())


def samples() -> Tensor:
    """All of the text, as shuffled rows of word numbers. 0 stands for the words that are too rare."""
    words = []
    library = Path(sysconfig.get_path("stdlib"))
    for path in sorted([*library.glob("*.py"), *library.glob("*/*.py")]):
        if path.parent.name not in ("test", "site-packages"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                    words += re.findall(r"\w+|[^\w\s]", (ast.get_docstring(node) or "").lower())
    numbers = {word: number for number, (word, _) in enumerate(Counter(words).most_common(VOCABULARY - 1), 1)}
    rows = torch.tensor([numbers.get(word, 0) for word in words]).unfold(0, TOKENS + 1, TOKENS + 1)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def validation_loss(rows: Tensor, options: argparse.Namespace, **keywords: Any) -> float:
    """After training under `shard` with these keywords. The ranks share out each batch."""
    torch.manual_seed(options.seed)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, weight_decay=0.1)
    shardwise.shard(model, optimizer, max_norm=1.0, **keywords)
    steps = options.steps
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 25, 1 - 0.9 * step / steps))
    held_out, training = rows.to(model.places.weight.device).tensor_split([256])
    for step in range(steps):
        batch = training[torch.arange(step * BATCH, (step + 1) * BATCH) % len(training)]
        batch = batch.chunk(dist.get_world_size())[dist.get_rank()]
        shardwise.scale_loss(model, model(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        return torch.stack([model(batch) for batch in held_out.split(32)]).mean().item()


def training_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=positive, default=500)
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--seed", type=int, default=0, help="of the first weights")
    return parser


def main() -> None:
    parser = training_parser(__doc__)
    parser.add_argument(
        "--dtypes",
        nargs="+",
        choices=["bfloat16", "float32", "float16"],
        default=["bfloat16", "float32"],
        help="float16 is slow on most CPUs",
    )
    options = parser.parse_args()
    rows = samples()
    print(f"{rows.numel():,} words\n")
    print("| Weights | Masters | Moments | Validation loss | Above fp32 state |\n|---|---|---|---|---|")
    missed = False
    for name in options.dtypes:
        losses: list[float] = []
        for masters, state in FORMS[getattr(torch, name)]:
            form = {"dtype": getattr(torch, name), "master_weights": masters, "optimizer_state": state}
            losses.append(validation_loss(rows, options, stage=1, **form))
            excess = losses[-1] / losses[0] - 1
            missed |= not excess <= LIMIT
            print(f"| {name} | {masters} | {state} | {losses[-1]:.4f} | {excess:+.2%} |", flush=True)
    if missed:
        sys.exit(f"MISSED: a form ends more than {LIMIT:.0%} above fp32 state.")


if __name__ == "__main__":
    main()
