"""Saving and opening on three real processes. A folder of its own stands for a node's file system."""

import contextlib
import itertools
import os
import shutil
import signal
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from checkpoint_helpers import failing, save_version, tree, version_of, whole

from multirank import run_ranks
from shardwise_checkpoint import CheckpointError, NoCheckpoint, Ranks, _plan, _save, open_checkpoint, save
from together import Together


def node(root, ranks):
    return root / ("b" if ranks.rank else "a")


def what_several_hold_is_written_once_and_shared_out(root, ranks):
    _plan.SPLIT = 1000
    tensors = {"large": torch.arange(30000.0), **{str(i): torch.full((200,), float(i)) for i in range(30)}}
    ranges = [*(whole(name, tensor) for name, tensor in tensors.items()), whole(f"own{ranks.rank}", torch.ones(1))]
    objects = {"same": {"a", "b", "c"}, "parity": ranks.rank % 2} | ({"late": ranks.rank} if ranks.rank else {})
    written = []
    save(root, "tag", ranges, objects=objects, ranks=ranks, progress=written.append)
    assert all(47500 < size < 48500 for size in ranks.exchange(sum(written)))
    with open_checkpoint(root) as checkpoint:
        assert checkpoint.world == 3 and {"own0", "own1", "own2"} < set(checkpoint.tensors)
        assert all(torch.equal(checkpoint.tensor(name), tensor) for name, tensor in tensors.items())
        assert checkpoint.objects == {"same": [[0, 1, 2]], "parity": [[0, 2], [1]], "late": [[1], [2]]}
        assert [checkpoint.object("late", rank) for rank in (None, 0, 2, 9)] == [1, 1, 2, 1]


def disagreements_raise_on_every_rank(root, ranks):
    with pytest.raises(NoCheckpoint):
        open_checkpoint(root, ranks=ranks)
    with pytest.raises(CheckpointError, match="tag 'step0' and rank 1 with 'step1'"):
        save_version(root, f"step{ranks.rank}", 1, ranks)
    with pytest.raises(CheckpointError, match="same tag"):
        open_checkpoint(root, f"step{ranks.rank}", ranks=ranks)
    with pytest.raises(CheckpointError, match=r"'x' is .* on rank 1"):
        save(root, "tag", [whole("x", torch.ones(1 + ranks.rank))], ranks=ranks)
    with pytest.raises(CheckpointError, match="same calls"):
        ranks.exchange(1) if ranks.rank else save_version(root, "tag", 1, ranks)
    with pytest.raises(CheckpointError, match="rank 2: ZeroDivisionError"), ranks.together():
        1 / (ranks.rank - 2)
        save_version(root, "tag", 1, ranks)
    assert not root.exists()
    assert ranks.exchange("x" * 1000 * ranks.rank) == ["", "x" * 1000, "x" * 2000]


def a_failed_call_on_any_rank_reaches_all(root, ranks, node_local=False):
    root, outcomes = node(root, ranks) if node_local else root, set()
    for victim in (0, 1):
        for number in itertools.count():
            save_version(root, "tag", 1, ranks, node_local=node_local)
            error = None
            try:
                with failing(number if ranks.rank == victim else -1) as calls:
                    save_version(root, "tag", 2, ranks, node_local=node_local, background=number % 2 == 1).wait()
            except CheckpointError as raised:
                error = str(raised)
            everyone = ranks.exchange((version_of(root, ranks=ranks), error is None))
            assert len(set(everyone)) == 1 and everyone[0] != (1, True)
            assert error is None or f"On rank {victim}" in error
            outcomes.add(everyone[0])
            if number >= ranks.exchange(len(calls))[victim]:
                break
    assert outcomes == {(1, False), (2, False), (2, True)}
    assert len(tree(root / "tag")) == (3 if node_local and ranks.rank else 2 if node_local else 4)


def a_failed_call_on_any_node_reaches_all(root, ranks):
    a_failed_call_on_any_rank_reaches_all(root, ranks, node_local=True)


def separate_file_systems_are_told_so(root, ranks):
    _save._PROBE_SECONDS = 0.1
    with pytest.MonkeyPatch.context() as patch:
        if ranks.rank:
            patch.setattr(os, "listdir", _without_probes)
        with pytest.raises(CheckpointError, match=r'"checkpoint": \{"use_node_local_storage": true\}'):
            save_version(root, "tag", 1, ranks)
    assert not tree(root)


def _without_probes(folder, listdir=os.listdir):
    return [name for name in listdir(folder) if not name.endswith(".probe")]


def a_folder_for_each_rank_holds_parts_that_merge(root, ranks):
    for version, background in ((1, False), (2, True), (3, True)):
        own = root / f"rank{ranks.rank}"
        written = []
        save_version(own, "tag", version, ranks, background=background, progress=written.append).wait()
        once = []
        save_version(root / "together", "tag", version, ranks, progress=once.append)
        assert sum(written) == sum(once)
        merged = root / f"merged{version}-{ranks.rank}"
        for rank in range(3):
            shutil.copytree(root / f"rank{rank}", merged, dirs_exist_ok=True)
        assert version_of(merged, ranks=ranks) == version
    with pytest.raises(CheckpointError, match=r"missing.*into one folder"):
        version_of(own)


def each_node_holds_what_its_ranks_hold(root, ranks):
    for version in (1, 2):
        save_version(node(root, ranks), f"step{version}", version, ranks, node_local=True, keep_last=1)
    assert version_of(node(root, ranks), ranks=ranks) == 2
    assert sorted(os.listdir(node(root, ranks))) == ["latest", "step2"]
    with pytest.raises(CheckpointError, match=r"missing.*node's own storage"):
        version_of(node(root, ranks))
    merged = root / f"merged{ranks.rank}"
    for name in "ab":
        shutil.copytree(root / name, merged, dirs_exist_ok=True)
    assert version_of(merged) == 2


def nodes_that_died_at_different_moments_agree(root, ranks):
    """The renames of the second node never happen, twice over; then only its `latest` stays behind."""
    mine, replace = node(root, ranks), os.replace
    save_version(mine, "tag", 1, ranks, node_local=True)
    for version, tag, stuck, expected in (
        (2, "tag", "manifest.json", 1),
        (3, "tag", "manifest.json", 1),
        (4, "new", "latest", 4),
    ):

        def rename(source, target, stuck=stuck):
            if ranks.rank == 1 and str(target).endswith(stuck):
                raise OSError("stuck")
            replace(source, target)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(CheckpointError, match="stuck"):
            patch.setattr(os, "replace", rename)
            save_version(mine, tag, version, ranks, node_local=True)
        assert len(set(ranks.exchange(open_checkpoint(mine).identity))) == 2
        assert version_of(mine, ranks=ranks) == expected


def a_checkpoint_that_only_some_ranks_see_is_an_error(root, ranks):
    if ranks.rank == 0:
        save_version(node(root, ranks), "tag", 1, Ranks(alone=True))
    with pytest.raises(CheckpointError, match="Rank 1 finds no") as raised:
        open_checkpoint(node(root, ranks), ranks=ranks)
    assert not isinstance(raised.value, NoCheckpoint)


CASES = (
    what_several_hold_is_written_once_and_shared_out,
    disagreements_raise_on_every_rank,
    a_failed_call_on_any_rank_reaches_all,
    a_failed_call_on_any_node_reaches_all,
    separate_file_systems_are_told_so,
    a_folder_for_each_rank_holds_parts_that_merge,
    each_node_holds_what_its_ranks_hold,
    nodes_that_died_at_different_moments_agree,
    a_checkpoint_that_only_some_ranks_see_is_an_error,
)
three = Together([("torch", 3)])


@three.case(case=CASES)
def in_a_new_folder(case):
    os.fsync = lambda descriptor: None
    ranks = Ranks()
    with tempfile.TemporaryDirectory() as own:
        case(Path(ranks.exchange(own)[0]) / "root", ranks)
        dist.barrier()  # Until now the others may be reading rank 0's folder.


test_on_three_ranks = three.test()


def save_and_destroy_the_group(root):
    dist.init_process_group("gloo")
    go = threading.Event()
    saving = save_version(root, "tag", 1, Ranks(), background=True, progress=lambda _: go.wait(60))
    dist.barrier()
    dist.destroy_process_group()
    go.set()
    saving.wait()
    return version_of(root)


def test_a_background_save_outlives_the_process_group(tmp_path):
    assert run_ranks(save_and_destroy_the_group, tmp_path, world=3) == [1] * 3


def die_while_overwriting(root, victim):
    dist.init_process_group("gloo")
    ranks = Ranks()
    save_version(root, "tag", 1, ranks)
    began = time.monotonic()
    with contextlib.suppress(CheckpointError):
        save_version(
            root, "tag", 2, ranks, progress=lambda _: ranks.rank == victim and os.kill(os.getpid(), signal.SIGKILL)
        )
    with pytest.raises(CheckpointError) as raised:
        ranks.exchange(None)
    return str(raised.value), time.monotonic() - began


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_rank_is_named_long_before_the_time_limit(tmp_path, victim):
    results = run_ranks(die_while_overwriting, tmp_path, victim, world=3, may_die=True)
    assert results.pop(victim) is None
    assert all(f"Rank {victim} died" in text and seconds < 60 for text, seconds in results)
    assert version_of(tmp_path) == 1
