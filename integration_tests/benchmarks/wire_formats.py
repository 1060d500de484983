"""Train optimizer_state.py's language model at stage 3, exactly and quantised, and compare the validation losses.

Run it under torchrun, on 2, 4 or 8 ranks. It fails if a quantised run ends more than 1% above the exact one.
"""

from __future__ import annotations

import sys

import torch.distributed as dist
from optimizer_state import BATCH, LIMIT, samples, training_parser, validation_loss

import shardwise
from shardwise.settings import Quantise

FORMS = {
    "Nothing": False,
    "Weights and gradients": True,
    "The same, with error feedback": Quantise(weights=True, gradients=True, error_feedback=0.8),
}


def main() -> None:
    options = training_parser(__doc__).parse_args()
    shardwise.init_distributed()
    if dist.get_world_size() == 1 or BATCH % dist.get_world_size():
        sys.exit("Run it under torchrun, on 2, 4 or 8 ranks.")
    say = print if dist.get_rank() == 0 else lambda *_, **__: None
    rows = samples()
    say("| Quantised | Validation loss | Above the exact run |\n|---|---|---|")
    losses: list[float] = []
    for name, quantise in FORMS.items():
        losses.append(validation_loss(rows, options, stage=3, min_shard_size=1000, quantise=quantise))
        say(f"| {name} | {losses[-1]:.4f} | {losses[-1] / losses[0] - 1:+.2%} |", flush=True)
    if not all(loss <= losses[0] * (1 + LIMIT) for loss in losses):
        sys.exit(f"MISSED: a quantised run ends more than {LIMIT:.0%} above the exact one.")


if __name__ == "__main__":
    main()
