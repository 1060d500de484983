"""Runs that real DeepSpeed saved on two ranks continue here on three. It needs a package index."""

from __future__ import annotations

import json
from pathlib import Path

import pytest
from peer_model import CASES, CLIENT_STATE, STEPS, UNIVERSAL, start, train
from real_deepspeed import run_with_deepspeed

from multirank import run_ranks

RUNS = (*CASES, *(f"universal_{case}" for case in UNIVERSAL))


def continue_runs(root: Path) -> dict[str, object]:
    import torch.distributed as dist

    import shardwise
    from shardwise_checkpoint import CheckpointError

    found: dict[str, object] = {}
    for case in RUNS:
        engine = start(shardwise, case, 3)
        try:
            _, client_state = engine.load_checkpoint(root / case, "universal" if "universal" in case else None)
        except CheckpointError as error:
            found[case] = str(error)
            continue
        found[case] = engine.global_steps, client_state["epoch"], train(engine, dist.get_rank(), 3)
    return found


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("deepspeed")
    run_with_deepspeed(tmp_path_factory, Path(__file__).with_name("make_checkpoints.py"), root)
    return root, run_ranks(continue_runs, root, world=3)[0]


@pytest.mark.parametrize("case", RUNS)
def test_the_loss_curve_continues(runs, case):
    root, found = runs
    expected = json.loads((root / case.removeprefix("universal_") / "expected.json").read_text())["losses"]
    tolerance = 2e-3 if "16" in case else 1e-5
    assert found[case] == (STEPS, CLIENT_STATE["epoch"], pytest.approx(expected, rel=tolerance))
