"""Lose a rank while NCCL's kernels wait for it, and run out of memory."""

from __future__ import annotations

import gc
import itertools
import os
import signal
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
from gpu_model import Size, seeded_gpt
from gpu_part import Context, Row

import shardwise
from memory_advice import following, named_change
from shardwise_comm import RankError, connect

TIMEOUT = 10  # Seconds. Only a rank that hangs may keep the other waiting for so long.
GIB = 1 << 30
# The model, the memory that it gets, and the stage at which that is too little.
SHORTAGES = {
    "activations": (Size(32768, 1024, 12, 8, 2048), 6 * GIB, 2),
    "optimizer state": (Size(8192, 2048, 8, 1, 256), 4 * GIB, 1),
}


def lost_rank(context: Context) -> Iterator[Row]:
    """In backward the other rank comes to wait for a vote, and in the step for the device."""
    for fault, place in itertools.product(("dies", "hangs"), ("backward", "the step")):
        outcome, _ = context.ranks(_train_beside, fault, place, context.gpu_backend, world=2, may_die=True)
        seconds, message = outcome or (0, "rank 0 died too")
        state, least = ("is busy or stuck", TIMEOUT) if fault == "hangs" else ("does not answer", 0)
        passed = f"rank 1 {state}" in message and least <= seconds < least + TIMEOUT
        yield Row(f"a rank {fault} in {place}", passed, f"after {seconds:.1f} s: {message}")


def out_of_memory(context: Context) -> Iterator[Row]:
    if context.rehearse:
        yield Row("the advice fits", True, "needs a GPU")
        return
    for name, shortage in SHORTAGES.items():
        yield Row(f"the advice fits, when short of memory for {name}", *context.ranks(_follow_advice, *shortage)[0])


def _start(size: Size, config: dict[str, Any]) -> Any:
    shardwise.utils.logger.setLevel("ERROR")
    common = {"train_micro_batch_size_per_gpu": size.sequences, "optimizer": {"type": "AdamW"}}
    return shardwise.initialize(model=seeded_gpt(size, torch.device("cpu")), config=common | config)[0]


def _train(engine: Any, size: Size, steps: int) -> None:
    for _ in range(steps):
        engine.backward(engine(torch.randint(size.vocabulary, (size.sequences, size.tokens), device=engine.device)))
        engine.step()


def _train_beside(fault: str, place: str, backend: str) -> tuple[float, str]:
    """On rank 0, the seconds that it took for the step to fail and the device to become idle, and the message."""
    shardwise.init_distributed(backend, timeout=timedelta(seconds=TIMEOUT))
    size = Size(256, 64, 4, 2, 16)
    engine = _start(size, {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}})
    _train(engine, size, 3)

    def fail(*_: object) -> None:
        time.sleep(2 * TIMEOUT if fault == "hangs" else 0)
        os.kill(os.getpid(), signal.SIGKILL)

    if connect().rank == 1 and place == "backward":
        engine.module.layers[2].register_full_backward_hook(fail)
    elif connect().rank == 1:
        mock.patch.object(connect().transport, "all_reduce_sum", fail).start()
    began = time.monotonic()
    try:
        _train(engine, size, 1)
    except RankError as error:
        torch.get_device_module(engine.device).synchronize()
        return time.monotonic() - began, str(error) if engine.global_steps == 3 else "the broken step was counted"
    return time.monotonic() - began, "the step did not fail"


def _follow_advice(size: Size, limit: int, stage: int) -> tuple[bool, str]:
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    config: dict[str, Any] = {"bf16": {"enabled": True}, "zero_optimization": {"stage": stage}}
    try:
        _train(_start(size, config), size, 2)
        return False, "it did not run out"
    except torch.OutOfMemoryError as error:
        notes = "\n".join(map(str, getattr(error, "__notes__", ())))
    while gc.collect():
        pass
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    print(notes)
    _train(_start(size, following(notes, config)), size, 3)
    return True, f"{named_change(notes)}: peak {torch.cuda.max_memory_allocated() / limit:.2f} of the memory"
