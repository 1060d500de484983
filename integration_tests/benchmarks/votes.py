"""What the ranks' agreement costs: on 2 to 32 real processes over gloo, and in a simulation of up to 1,024 ranks.

Real processes that share a few cores take turns, so their times follow the number of messages, not the depth. The
simulation charges for the depth.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "testing"))

import plan_cases
import torch
import torch.distributed as dist
from systems import Recipe, make_step
from torch import Tensor, nn

from multirank import run_ranks
from shardwise._deepspeed.config import load_config
from shardwise._deepspeed.planning import to_search_space
from shardwise._planner.candidates import Candidate
from shardwise._planner.simulation import MeteredTrainer, Simulator
from shardwise._planner.sources import find_workload
from shardwise_comm import connect
from shardwise_comm._collectives.butterfly import Butterfly

MOST_VOTES = 3
MOST_GROWTH = 1.25  # Of a rank's own bookkeeping, from the smallest simulated group to the largest, for noise.
SIMULATED = (8, 64, 256, 1024)


class Stack(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(*(nn.Linear(320, 320) for _ in range(3)))

    def forward(self, x: Tensor) -> Tensor:
        return torch.square(super().forward(x)).mean()


def median_ms(call: Callable[[], object], repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - began)
    return 1000 * statistics.median(seconds)


def on_a_rank(repeats: int) -> tuple[float, float, int, int]:
    """The times of a vote and of gloo's all-reduce, the longest chain of messages in a vote, and a step's votes."""
    group = connect()
    ballot = torch.zeros(8, dtype=torch.int64)
    ours = median_ms(lambda: group.transport.vote([0] * len(ballot)), repeats)
    ring = median_ms(lambda: dist.all_reduce(ballot, dist.ReduceOp.MAX), repeats)
    butterfly = Butterfly(group.host_group, group._process.watchdog)
    hops = butterfly.all_reduce(torch.zeros(1), lambda mine, theirs: torch.maximum(mine, theirs) + 1)

    model = Stack()
    step = make_step("shardwise", model, list(model), Recipe(3, bf16=False), group.device)
    batches = torch.ones(1, 1, 320)
    for _ in range(4):
        step(batches)
    votes: list[object] = []
    group.events.subscribe(votes.append, ["vote"], timed=False)
    step(batches)
    return ours, ring, int(hops), len(votes)


def real(sizes: list[int], repeats: int) -> bool:
    print("| Processes | Hops of a vote | A vote (ms) | gloo's ring (ms) | Votes in a step |\n|--:|--:|--:|--:|--:|")
    is_met = True
    for size in sizes:
        results = run_ranks(on_a_rank, repeats, world=size, mode="torch", seconds=900)
        ours, ring, hops, votes = map(max, zip(*results, strict=True))
        print(f"| {size} | {hops} | {ours:.2f} | {ring:.2f} | {votes} |", flush=True)
        is_met &= votes <= MOST_VOTES and hops <= size.bit_length()
    return is_met


def simulate(folder: str, ranks: int) -> tuple[float, float, int, int]:
    """The seconds of this rank's own start-up and steady step, and the hops that it waits out in each."""
    workload = find_workload(folder, None, 1, None)
    base = load_config({"train_micro_batch_size_per_gpu": 1, **plan_cases.BF16}, world_size=None)
    settings = to_search_space(base, ranks, torch.device("cuda")).settings(Candidate(3))
    simulator = Simulator(workload, ranks, on_host=False, replays=False)
    with simulator.running():
        began = time.process_time()
        trainer = MeteredTrainer(simulator, settings, recompute=False)
        start_up = time.process_time() - began
        first_hops = trainer._group.hops
        for _ in range(3):
            trainer.step()
        earlier_hops = trainer._group.hops
        began = time.process_time()
        trainer.step()
        step = time.process_time() - began
        hops = trainer._group.hops - earlier_hops
        trainer.close()
    return start_up, step, first_hops, hops


def simulated(hop: float, rounds: int) -> bool:
    print(f"A 70B Llama at stage 3, without its arithmetic and its transfers. A hop takes {hop} ms.")
    print("| Ranks | Own start-up (s) | Its hops | Own step (s) | Its hops | They take (ms) |\n" + "|--:" * 6 + "|")
    own = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(plan_cases.LLAMA_70B))
        for ranks in SIMULATED:
            runs = [simulate(folder, ranks) for _ in range(rounds)]
            start_up, step, first_hops, hops = map(min, zip(*runs, strict=True))
            print(f"| {ranks} | {start_up:.2f} | {first_hops} | {step:.2f} | {hops} | {hops * hop:.1f} |", flush=True)
            own.append((start_up, step))
    growth = max(many / few for few, many in zip(own[0], own[-1], strict=True))
    print(f"A rank's own work grows {growth:.2f} times; {MOST_GROWTH} is allowed.")
    return growth <= MOST_GROWTH


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--only", choices=("real", "simulated"))
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8, 16, 32], help="real processes")
    parser.add_argument("--repeats", type=int, default=100, help="of a real vote")
    parser.add_argument("--hop", type=float, default=0.1, help="the milliseconds of a simulated hop")
    parser.add_argument("--rounds", type=int, default=3, help="of each simulation; the best counts")
    parser.add_argument("--check", action="store_true", help="fail if a target is missed")
    options = parser.parse_args()
    parts = {
        "real": lambda: real(options.ranks, options.repeats),
        "simulated": lambda: simulated(options.hop, options.rounds),
    }
    missed = [name for name, part in parts.items() if options.only in (None, name) and not part()]
    if missed:
        print(f"Missed: {', '.join(missed)}")
    return int(options.check and bool(missed))


if __name__ == "__main__":
    sys.exit(main())
