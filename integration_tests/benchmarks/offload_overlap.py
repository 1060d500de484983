"""Time backward and `step()` with offloaded state, with and without the host's update during backward.

It runs as one rank, or under a launcher, on a GPU if there is one. On CPU ranks the update needs an idle core to gain.
"""

from __future__ import annotations

import argparse
import statistics
import time

import torch
from launch import positive
from torch import nn

import shardwise


def measure(options: argparse.Namespace, *, early: bool) -> tuple[float, float]:
    """The median seconds of backward and of the step."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(options.width, options.width) for _ in range(options.layers)))
    where = {"device": "cpu", "pin_memory": True, "super_offload": early}
    config = {
        "train_micro_batch_size_per_gpu": options.rows,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": not options.fp32},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
        "zero_optimization": {"stage": 3, "offload_optimizer": where},
    }
    engine = shardwise.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    x = torch.randn(options.rows, options.width, device=engine.device, dtype=next(model.parameters()).dtype)

    def now() -> float:
        if engine.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return time.perf_counter()

    backward, step = [], []
    for _ in range(2 + options.steps):
        loss = engine(x).float().square().mean()
        start = now()
        engine.backward(loss)
        backward.append((middle := now()) - start)
        engine.step()
        step.append(now() - middle)
    engine.destroy()
    return statistics.median(backward[2:]), statistics.median(step[2:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--layers", type=positive, default=12, metavar="N", help="linear ones")
    parser.add_argument("--width", type=positive, default=2048, metavar="N", help="of each")
    parser.add_argument("--rows", type=positive, default=256, metavar="N", help="in a batch, which set backward's time")
    parser.add_argument("--steps", type=positive, default=10, metavar="N", help="that are timed")
    parser.add_argument("--fp32", action="store_true", help="in place of bf16")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    options = parser.parse_args()
    shardwise.utils.logger.setLevel("WARNING")
    rows = {"in the step": measure(options, early=False), "during backward": measure(options, early=True)}
    if shardwise.comm.get_rank() == 0:
        print("| Update | Backward | `step()` | Both |\n|---|---|---|---|")
        for name, (backward, step) in rows.items():
            print(f"| {name} | {backward * 1e3:.1f} ms | {step * 1e3:.1f} ms | {(backward + step) * 1e3:.1f} ms |")


if __name__ == "__main__":
    main()
