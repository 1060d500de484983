"""Room in the stores: where it comes from, when it goes back, and what happens when there is none."""

import errno
import gc
import os
import random
import resource
import signal
from pathlib import Path

import pytest
import torch

from shardwise_offload import FileStore, HostStore, Mover, OffloadError, _extents, evict, place_of

MIB = 1 << 20


def descriptors(folder):
    return [path for path in Path("/proc/self/fd").iterdir() if path.exists() and str(folder) in os.readlink(path)]


def file_status(folder):
    return descriptors(folder)[0].stat()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


@pytest.mark.parametrize("numel", [0, 1, 5000])
def test_tensors_are_zeros_that_know_their_place(tmp_path, numel):
    for store in (HostStore(pin_memory=True), FileStore(tmp_path)):
        with torch.inference_mode(), torch.device("meta"):
            tensor = store.allocate(numel, torch.bfloat16)
        assert torch.equal(tensor.add_(1), torch.ones(numel, dtype=torch.bfloat16))
        view = torch.nn.Parameter(tensor[1:]).detach().view(torch.uint8)
        del tensor
        assert (place_of(view), place_of(view.clone())) == (store.name, None)
    assert place_of(torch.eye(2).to_sparse()) is None


def test_a_tensor_that_was_given_other_memory_has_left_its_store(tmp_path):
    tensor, target = FileStore(tmp_path).allocate(5000, torch.float32).share_memory_().fill_(2), torch.empty(5000)
    Mover("cpu").copy(target, tensor).wait()
    assert place_of(tensor) is None
    assert (target == 2).all()


@pytest.mark.parametrize("nameless", [True, False])
def test_files_have_no_name_and_close_with_their_last_tensor(tmp_path, monkeypatch, nameless):
    if not nameless:
        monkeypatch.delattr(os, "O_TMPFILE")
    first, second = (FileStore(tmp_path).allocate(9, torch.int32) for _ in range(2))
    assert not first.add_(1).eq(second).any()
    assert descriptors(tmp_path)
    assert not list(tmp_path.iterdir())
    del first, second
    assert not descriptors(tmp_path)


@pytest.mark.parametrize("holes", [True, False])
def test_random_allocations_never_overlap_and_freed_room_is_reused(tmp_path, monkeypatch, holes):
    if not holes:
        monkeypatch.setattr(_extents, "punch_hole", lambda *_: False)
    store, live, choices = FileStore(tmp_path), {}, random.Random(0)
    for number in range(1, 300):
        live[number] = store.allocate(choices.choice([1, 1024, 1025, 30_000]) if number % 99 else MIB, torch.int32)
        assert not live[number].any()
        live[number].fill_(number)
        if len(live) > 8:
            gone = choices.choice(list(live))
            assert (live.pop(gone) == gone).all()
        if number == 50:
            store.reserve(100_000)
    size = file_status(tmp_path).st_size
    live.clear()
    assert not holes or file_status(tmp_path).st_blocks * 512 < 64_000
    assert not store.allocate(size - 2 * MIB, torch.uint8).any()
    assert file_status(tmp_path).st_size == size <= 12 * MIB


def test_thousands_of_allocations_share_descriptors_and_mappings(tmp_path):
    store = FileStore(tmp_path)
    tensors = [store.allocate(3, torch.float32) for _ in range(1100)]
    assert len(descriptors(tmp_path)) <= 2
    assert Path("/proc/self/maps").read_text().count(str(tmp_path)) < 16 < len(tensors)


def test_reserved_room_is_claimed_and_then_used(tmp_path):
    store = FileStore(tmp_path)
    store.reserve(MIB)
    store.reserve(2 * MIB)
    assert file_status(tmp_path).st_blocks * 512 >= 3 * MIB
    tensors = [store.allocate(MIB, torch.uint8) for _ in range(3)]
    assert file_status(tmp_path).st_size == sum(map(len, tensors))


def test_evict_frees_memory_and_keeps_values(tmp_path):
    tensor = FileStore(tmp_path).allocate(16 * MIB, torch.uint8).fill_(7)
    before = resident_bytes()
    evict(tensor[5:])
    assert before - resident_bytes() > 12 * MIB
    plain = torch.ones(MIB)
    evict(plain)
    assert (tensor.min(), plain.min()) == (7, 1)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_leaves_its_parents_tensors_alone(tmp_path):
    store, mover = FileStore(tmp_path), Mover("cpu")
    tensor, copy = store.allocate(2000, torch.float32), torch.zeros(2000)
    mover.copy(tensor, torch.ones(2000)).wait()
    if (child := os.fork()) == 0:
        code = 1
        try:
            signal.alarm(20)
            mover.copy(copy, tensor).wait()
            del tensor
            gc.collect(0)
            with pytest.raises(OffloadError, match="parent process"):
                store.allocate(1, torch.float32)
            code = 0 if copy.sum() == 2000 else 2
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0
    assert tensor.sum() == 2000


def test_an_unusable_folder_is_named_with_its_cure(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(OffloadError, match=r"missing.*Create the folder"):
        FileStore(tmp_path / "missing")
    with pytest.raises(OffloadError, match=r"/file.*Choose a folder, not a file"):
        FileStore(tmp_path / "file")

    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    with monkeypatch.context() as patch, pytest.raises(OffloadError, match="may write to"):
        patch.setattr(os, "open", refuse)  # Permissions would not stop root.
        FileStore(tmp_path)


def test_no_room_is_an_error_after_which_the_store_still_works(tmp_path):
    store = FileStore(tmp_path)
    with pytest.raises(OffloadError, match=f"{1 << 60:,} bytes.*{tmp_path.name}.*Free some space"):
        store.reserve(1 << 60)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, limits[1]))
    try:
        with pytest.raises(OffloadError, match=r"2,097,152 bytes.*ulimit -f"):
            store.allocate(2 * MIB, torch.uint8)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert store.allocate(10, torch.uint8).add_(1).sum() == 10
    assert file_status(tmp_path).st_size < MIB
    with pytest.raises(OffloadError, match="host memory"):
        HostStore().reserve(1 << 60)
    with pytest.raises(ValueError, match="at least 0"):
        store.allocate(-1, torch.uint8)
