"""Time the host's AdamW step, with clipping and the write-back of bfloat16 weights, against its peers and the memory.

Every system takes the norm of float32 gradients, clips, updates float32 masters and moments, and writes the weights.
They take turns within each round, so that a machine's slow spell falls on all of them.
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from launch import positive
from torch import Tensor

import shardwise_kernels as kernels

LR, BETAS, EPS, DECAY, MAX_NORM = 1e-2, (0.9, 0.999), 1e-8, 0.01, 1.0
SPEED_TARGET, BANDWIDTH_TARGET = 1.3, 0.8
# The norm reads the gradient. The update reads it again, and reads and writes the weight, the master and two moments.
BYTES_PER_ELEMENT = 4 + 4 + 2 * (2 + 4 + 4 + 4)
Step = Callable[[], object]


def clip_factor(norm: float) -> float:
    return min(1.0, MAX_NORM / (norm + 1e-6))


def shardwise_step(weights: Tensor, grad: Tensor) -> Step:
    master, steps = weights.float(), itertools.count(1)
    state = [torch.zeros_like(master) for _ in range(2)]

    def step() -> None:
        squares = torch.zeros(1, dtype=torch.float64)
        kernels.sum_of_squares(grad, squares)
        row = kernels.AdamRow(0, len(grad), next(steps), LR, *BETAS, EPS, DECAY, decoupled=True, bias_correction=True)
        kernels.update(weights, grad, state, [row], master=master, grad_scale=clip_factor(squares.item() ** 0.5))

    return step


def torch_step(weights: Tensor, grad: Tensor) -> Step:
    master = weights.float()
    master.grad = grad
    optimizer = torch.optim.AdamW([master], LR, BETAS, EPS, DECAY, fused=True)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_([master], MAX_NORM)
        optimizer.step()
        weights.copy_(master)

    return step


def tuned_torch_step(weights: Tensor, grad: Tensor) -> Step:
    master = weights.float()
    master.grad = grad
    optimizer = torch.optim.AdamW([master], LR, BETAS, EPS, DECAY, fused=True)

    def step() -> None:
        # The fused kernel divides by this, which spares it a pass. The dot product is torch's quickest norm.
        optimizer.grad_scale = torch.tensor(1 / clip_factor(grad.dot(grad).item() ** 0.5))
        optimizer.step()
        weights.copy_(master)

    return step


def deepspeed_step(weights: Tensor, grad: Tensor) -> Step:
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    # DeepSpeed compiles its optimizer with the environment's ninja, which may not be activated.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    master = weights.float()
    master.grad = grad
    optimizer = DeepSpeedCPUAdam([master], lr=LR, betas=BETAS, eps=EPS, weight_decay=DECAY)

    def step() -> None:
        grad.mul_(clip_factor(grad.dot(grad).item() ** 0.5))
        optimizer.step()
        weights.copy_(master)

    return step


def memory_loops(size: int) -> dict[str, tuple[Step, int]]:
    """Plain loops and the bytes that each moves. The fastest stands for the memory's bandwidth."""
    a, b, c = (torch.ones(size) for _ in range(3))
    return {
        "copy": (lambda: a.copy_(b), 8 * size),
        "scale in place": (lambda: a.mul_(1.5), 8 * size),
        "add in place": (lambda: a.add_(b), 12 * size),
        "multiply and add in place": (lambda: a.addcmul_(b, c), 16 * size),
    }


def seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--peers", action="store_true", help="run DeepSpeed's CPU Adam too")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    parser.add_argument("--millions", type=positive, default=48, metavar="N", help="of parameters")
    parser.add_argument(
        "--threads", type=positive, default=torch.get_num_threads(), metavar="N", help="for each system"
    )
    parser.add_argument("--rounds", type=positive, default=15, metavar="N", help="steps of each system")
    options = parser.parse_args(argv)
    if options.peers and importlib.util.find_spec("deepspeed") is None:
        parser.error("deepspeed is not installed; install it, or leave out --peers")
    return options


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    size = options.millions * 10**6
    makers = {"Shardwise": shardwise_step, "torch's fused AdamW": torch_step}
    makers |= {"torch's fused AdamW, clipping in its kernel": tuned_torch_step}
    makers |= {"DeepSpeed's CPU Adam": deepspeed_step} if options.peers else {}
    initial, gradient, grad = torch.randn(size).bfloat16(), torch.randn(size), torch.empty(size)
    weights = {name: initial.clone() for name in makers}
    loops = memory_loops(size)
    steps = {name: make(weights[name], grad) for name, make in makers.items()}
    steps |= {name: loop for name, (loop, _) in loops.items()}
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(1 + options.rounds):
        for name, step in steps.items():
            if name in makers:
                grad.copy_(gradient)  # The peers clip in place.
            times[name].append(seconds(step))
    median = {name: statistics.median(values[1:]) for name, values in times.items()}

    print(
        f"AdamW on {options.millions}M parameters with {options.threads} threads; kernels: {kernels.status().cpu}, "
        f"torch {torch.__version__}. Medians of {options.rounds} steps.\n\n| System | Step |\n|---|---|"
    )
    print(*(f"| {name} | {1000 * median[name]:.1f} ms |" for name in makers), sep="\n")
    ours, peers = median["Shardwise"], list(makers)[1:]
    differing = max((weights[name] != weights["Shardwise"]).float().mean().item() for name in peers)
    agree = differing < 0.01
    print(f"\nWeights {'agree' if agree else 'DISAGREE'}: {differing:.3%} round differently, and 1% may.\n\nTargets:\n")
    bandwidth, loop = max((nbytes / median[name], name) for name, (_, nbytes) in loops.items())
    rate = BYTES_PER_ELEMENT * size / ours
    ratios = [(median[name] / ours, SPEED_TARGET, f"the speed of {name}") for name in peers]
    ratios.append((rate / bandwidth, BANDWIDTH_TARGET, f"the memory's {bandwidth / 1e9:.1f} GB/s ({loop})"))
    for ratio, target, what in ratios:
        print(f"- {'met' if ratio >= target else 'MISSED'}: {ratio:.2f}x {what}; the target is {target}x")
    return int(not agree or (options.check and any(ratio < target for ratio, target, _ in ratios)))


if __name__ == "__main__":
    sys.exit(main())
