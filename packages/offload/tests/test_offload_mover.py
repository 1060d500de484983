"""Copies, walks and relocation, against the same work on plain tensors."""

import errno
import fcntl
import functools
import itertools
import os
import random
import tempfile
import weakref

import pytest
import torch

from shardwise_offload import FileStore, HostStore, Mover, OffloadError, Window, place_of, relocate

LARGE = 1_100_001  # Of four bytes each: enough to cover folios, which are written directly.


@pytest.fixture(params=["disk", "tmpfs"])
def files(request, tmp_path):
    if request.param == "disk":
        return FileStore(tmp_path)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        return FileStore(folder)


def places(files):
    return [files.allocate, HostStore().allocate, lambda numel, dtype: torch.zeros(numel, dtype=dtype)]


def add(reads, updates):
    for update in updates:
        update += reads[0]


@pytest.mark.parametrize("deferred", [False, True])
def test_copies_between_all_places_change_only_their_range(files, deferred):
    mover, choices = Mover("cpu", block_size=700_000, deferred=deferred), random.Random(1)
    size = 5000 if deferred else LARGE
    values = torch.arange(size, dtype=torch.int32)
    sources = [make(size, torch.int32).copy_(values) for make in places(files)]
    for make, source in itertools.product(places(files), sources):
        target, expected = make(size, torch.int32), torch.zeros_like(values)
        for length in (size, size - 3000, 1, 0):
            into, out_of = (choices.randint(0, size - length) for _ in range(2))
            transfer = mover.copy(target[into : into + length], source[out_of : out_of + length])
            transfer.wait()
            transfer.wait()
            expected[into : into + length] = values[out_of : out_of + length]
            assert torch.equal(target, expected)
    mover.close()


@pytest.mark.parametrize("seed", range(6))
def test_walks_and_the_mapping_stay_coherent(files, seed):
    choices = random.Random(seed)
    mover = Mover(
        "cpu",
        block_size=choices.choice([100_000, 1 << 20]),
        buffer_count=[3, 4, 1, 2, 3, 3][seed],
        pipeline_read=seed != 4,
        pipeline_write=seed != 5,
        deferred=seed % 2 == 1,
    )
    size = LARGE if seed == 0 else 9000
    read = files.allocate(size, torch.int16).copy_(torch.arange(size) % 101)
    tensors = [
        make(size, dtype) for make, dtype in zip(places(files), (torch.int32, torch.int64, torch.int16), strict=True)
    ]
    for turn, on in enumerate(("host", "device", "host"), 1):
        cuts = sorted([0, size, size // 30, size // 30 + 1, *(choices.randrange(size // 20) for _ in range(3))])
        mover.walk((Window([read[a:b]], [t[a:b] for t in tensors], add) for a, b in itertools.pairwise(cuts)), on)
        for tensor in tensors:
            assert torch.equal(tensor, (read * turn + turn - 1).to(tensor.dtype))
            tensor += 1


def test_the_mapping_may_be_written_beside_a_copy_in_flight(files):
    mover, tensor = Mover("cpu", block_size=1 << 16), files.allocate(LARGE, torch.int32)
    for turn in range(1, 6):
        transfer = mover.copy(tensor[3:-3], torch.full((LARGE - 6,), turn, dtype=torch.int32))
        for _ in range(50):
            tensor[:3] += 1
            tensor[-3:] += 1
        transfer.wait()
        assert (tensor[3:-3] == turn).all()
        assert tensor[:3].tolist() == tensor[-3:].tolist() == [50 * turn] * 3


@pytest.mark.parametrize("deferred", [False, True])
def test_a_window_sees_the_updates_of_earlier_ones(files, deferred):
    tensor = files.allocate(8, torch.float32)
    tensor[0] = 1
    Mover("cpu", deferred=deferred).walk(
        (Window([tensor[i : i + 1]], [tensor[i + 1 : i + 2]], add) for i in range(7)), "host"
    )
    assert tensor.tolist() == [1] * 8


@pytest.mark.parametrize(
    ("deferred", "on", "staged"), [(False, "device", [1, 0, 0]), (True, "host", [1, 0, 1]), (True, "device", [1, 1, 0])]
)
def test_only_tensors_that_are_elsewhere_are_staged(tmp_path, deferred, on, staged):
    tensors, seen = [make(5, torch.float32) for make in places(FileStore(tmp_path))], []
    Mover("cpu", deferred=deferred).walk([Window(tensors, [], lambda reads, _: seen.extend(reads))], on)
    assert [a is not b for a, b in zip(seen, tensors, strict=True)] == staged


@pytest.mark.parametrize(("buffer_count", "buffers"), [(1, 1), (2, 2), (9, 3)])
def test_staging_is_bounded_and_reused(tmp_path, buffer_count, buffers):
    mover, seen = Mover("cpu", buffer_count=buffer_count), []
    parts = FileStore(tmp_path).allocate(8 * 4096, torch.uint8).chunk(8)
    for _ in range(2):
        mover.walk((Window([], [part], lambda _, updates: seen.extend(updates)) for part in parts), "host")
    assert len({tensor.data_ptr() for tensor in seen}) == buffers


def test_reads_and_writes_are_in_flight_during_a_compute():
    parts, seen = torch.zeros(4, 4), []

    def look(reads, updates):
        seen.append((updates[0], bool(parts[0].isnan().all())))

    def windows():
        for part in parts:
            yield Window([], [part], look)
            started.append(len(seen))

    started = []
    Mover("cpu", deferred=True).walk(windows(), "host")
    assert started == [0, 1, 2, 3]  # A window is read before the one ahead of it computes.
    assert [writing for _, writing in seen] == [False, True, False, False]


def test_the_twin_exposes_a_missing_wait():
    mover, source, target = Mover("cpu", deferred=True), torch.ones(4), torch.zeros(4)
    transfer = mover.copy(target, source)
    assert target.isnan().all()
    source += 1
    with pytest.raises(RuntimeError, match="a wait is missing"):
        transfer.wait()


def test_a_failing_compute_leaves_earlier_windows_written(tmp_path):
    mover, tensor = Mover("cpu", deferred=True), FileStore(tmp_path).allocate(3, torch.float32)
    computes = (add, lambda *_: 1 / 0, add)
    with pytest.raises(ZeroDivisionError):
        mover.walk([Window([torch.ones(1)], [t], f) for t, f in zip(tensor.chunk(3), computes, strict=True)], "host")
    assert tensor.tolist() == [1, 0, 0]


@pytest.mark.parametrize("fault", ["none", "short", "no direct", "broken"])
def test_faults_of_the_disk(tmp_path, monkeypatch, fault):
    calls, direct = itertools.count(), set()

    def faulty(call, descriptor, buffers, offset):
        is_direct = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT
        if fault == "broken" or (fault == "no direct" and is_direct):
            raise OSError(errno.EIO if fault == "broken" else errno.EINVAL, "refused")
        if fault == "short" and next(calls) % 3 == 0:
            raise InterruptedError
        count = call(
            descriptor, [buffers[0][: 12_288 if is_direct else 99_999] if fault == "short" else buffers[0]], offset
        )
        direct.update([call] if is_direct else [])
        return count

    for name in ("preadv", "pwritev"):
        monkeypatch.setattr(os, name, functools.partial(faulty, getattr(os, name)))
    mover, tensor = Mover("cpu"), FileStore(tmp_path).allocate(LARGE, torch.int32)
    values, back = torch.arange(LARGE, dtype=torch.int32), torch.empty(LARGE, dtype=torch.int32)
    if fault == "broken":
        with pytest.raises(OffloadError, match=f"write .* bytes.*{tmp_path.name}.*refused"):
            mover.copy(tensor, values).wait()
        return
    mover.copy(tensor, values).wait()
    mover.copy(back, tensor).wait()
    assert torch.equal(back, values)
    assert torch.equal(tensor, values)
    assert len(direct) == (2 if fault != "no direct" and allows_direct(tmp_path) else 0)


def allows_direct(folder):
    try:
        os.close(os.open(folder / "probe", os.O_CREAT | os.O_RDWR | os.O_DIRECT))
    except OSError:
        return False
    return True


def test_bad_arguments_are_refused():
    mover, flat, freed = Mover("cpu"), torch.zeros(4), torch.zeros(4)
    freed.untyped_storage().resize_(0)
    for target, source, message in (
        (flat, torch.zeros(5), "same dtype and length"),
        (flat, flat.double(), "same dtype and length"),
        (flat, torch.zeros(8)[::2], "flat contiguous"),
        (flat, torch.zeros(4, device="meta"), "on meta"),
        (flat[1:], flat[:-1], "overlap"),
        (flat, freed, "freed"),
    ):
        with pytest.raises(ValueError, match=message):
            mover.copy(target, source)
    with pytest.raises(ValueError, match="'host' or 'device'"):
        mover.walk([], "cpu")
    with pytest.raises(ValueError, match="queue_depth is 0"):
        Mover("cpu", queue_depth=0)


@pytest.mark.parametrize(("deferred", "non_blocking"), [(False, False), (False, True), (True, True)])
def test_relocation_frees_the_old_memory_and_keeps_objects_and_aliases(tmp_path, deferred, non_blocking):
    mover, flat = Mover("cpu", deferred=deferred), torch.randn(100_000)
    tensors = [
        torch.nn.Parameter(flat[10:22].view(3, 4)),
        flat[10:16].view(2, 3).t(),
        torch.tensor(3),
        torch.ones(0, 2),
    ]
    expected = [tensor.detach().clone() for tensor in tensors]
    del flat
    for make in places(FileStore(tmp_path)):
        old = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
        relocate(tensors, functools.partial(make, dtype=torch.uint8), mover, non_blocking=non_blocking).wait()
        assert [reference() for reference in old] == [None] * 4
        assert {place_of(tensor) for tensor in tensors} == {place_of(make(1, torch.uint8))}
        assert all(map(torch.equal, tensors, expected))
        assert tensors[0].data_ptr() == tensors[1].data_ptr()
    tensors[0].square().sum().backward()
    assert torch.equal(tensors[0].grad, 2 * expected[0])
