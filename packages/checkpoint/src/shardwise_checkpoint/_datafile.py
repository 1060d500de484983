"""Reading a data file, so that no byte is used before its checksum has been compared."""

from __future__ import annotations

import contextlib
import itertools
import mmap
import os
import re
import stat
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from ._folder import advise
from ._manifest import MANIFEST, Manifest, checksum, damaged
from ._types import CheckpointError, Progress

_OPEN_AT_ONCE = 64
_SPAN = 8 << 20  # Mapped pages count as resident memory, so no more than this is mapped at once.
_WORTH_MAPPING = 256 << 10
_HUGE_PAGE = 2 << 20
_MADV_POPULATE_READ = 22  # Linux 5.14 and later. Python has no name for it.


class DataFiles:
    """The files of one checkpoint, each known by the rank that wrote it. Positions count from the header's end."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._descriptors: dict[int, int] = {}
        self._folder, self._manifest, self._chunk = folder.absolute(), manifest, manifest.chunk_size
        self._checked = {rank: bytearray(len(file.checksums)) for rank, file in manifest.files.items()}
        self._present: dict[int, bool] = {}
        self._scratch = memoryview(bytearray(self._chunk))

    def path(self, rank: int) -> Path:
        return self._folder / self._manifest.files[rank].name

    def present(self, rank: int) -> bool:
        if rank not in self._present:
            self._present[rank] = self.path(rank).exists()
        return self._present[rank]

    def missing(self, rank: int) -> CheckpointError:
        cure = "Restore it from a copy, or load another tag."
        if self._manifest.node_local:
            cure = f"Rank {rank} wrote it to its node's own storage. Copy all nodes' files into one folder."
        return CheckpointError(f"{self.path(rank)} is missing. {cure}")

    def chunks(self, offset: int, size: int) -> range:
        return range(offset // self._chunk, -(-(offset + size) // self._chunk))

    def verify(self, rank: int, chunks: Iterable[int], progress: Progress | None) -> None:
        self._open(rank)
        run: list[int] = []  # Neighbours, which are fetched as one.
        for index in chunks:
            if not self._checked[rank][index]:
                if run and (index != run[-1] + 1 or len(run) * self._chunk >= _SPAN):
                    self._verify_run(rank, run, progress)
                    run = []
                run.append(index)
        if run:
            self._verify_run(rank, run, progress)

    def read(self, rank: int, offset: int, out: memoryview) -> None:
        header_size = self._manifest.files[rank].header_size
        for done in range(0, len(out), _SPAN):
            part, position = out[done : done + _SPAN], header_size + offset + done
            self.verify(rank, self.chunks(offset + done, len(part)), None)
            if (mapping := _mapped(self._open(rank), position, len(part))) is None:
                self._fill(rank, self._open(rank), position, part)
            else:
                with mapping, memoryview(mapping) as view:
                    part[:] = view[-len(part) :]

    def close(self, close: Callable[[int], None] = os.close) -> None:  # Bound now, as `os` may be gone at exit.
        while self._descriptors:
            close(self._descriptors.popitem()[1])

    __del__ = close

    def _verify_run(self, rank: int, run: list[int], progress: Progress | None) -> None:
        file, descriptor = self._manifest.files[rank], self._open(rank)
        bounds = [min(file.header_size + index * self._chunk, file.size) for index in (*run, run[-1] + 1)]
        mapping = _mapped(descriptor, bounds[0], bounds[-1] - bounds[0])
        with contextlib.nullcontext() if mapping is None else mapping:
            for index, (start, stop) in zip(run, itertools.pairwise(bounds), strict=True):
                if mapping is None:
                    self._fill(rank, descriptor, start, data := self._scratch[: stop - start])
                else:
                    data = memoryview(mapping)[start - bounds[-1] :][: stop - start]
                with data:
                    if checksum(data) != file.checksums[index]:
                        raise damaged(self.path(rank), f"bytes {start} to {stop} do not match their checksum")
                self._checked[rank][index] = True
        if progress:
            progress(bounds[-1] - bounds[0])

    def _fill(self, rank: int, descriptor: int, position: int, out: memoryview) -> None:
        while out:
            try:
                count = os.preadv(descriptor, [out], position)
            except OSError as error:
                raise CheckpointError(f"{self.path(rank)} cannot be read: {error.strerror}.") from error
            if not count:
                raise damaged(self.path(rank), "it is truncated")
            position, out = position + count, out[count:]

    def _open(self, rank: int) -> int:
        if rank in self._descriptors:
            return self._descriptors[rank]
        path = self.path(rank)
        # A download cache links every file of a folder, the manifest too, into one store. Other links are refused.
        homes = os.path.realpath(self._folder), os.path.dirname(os.path.realpath(self._folder / MANIFEST))
        if os.path.dirname(os.path.realpath(path)) not in homes:
            raise CheckpointError(f"{path} is a link that leaves the checkpoint's folder. Put the file itself there.")
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe in its place must not block.
        except FileNotFoundError as error:
            raise self.missing(rank) from error
        except OSError as error:
            raise CheckpointError(f"{path} cannot be read: {error.strerror}.") from error
        try:
            self._check_header(rank, descriptor)
        except BaseException:
            os.close(descriptor)
            raise
        if len(self._descriptors) >= _OPEN_AT_ONCE:
            os.close(self._descriptors.pop(next(iter(self._descriptors))))
        self._descriptors[rank] = descriptor
        return descriptor

    def _check_header(self, rank: int, descriptor: int) -> None:
        path, file, status = self.path(rank), self._manifest.files[rank], os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise damaged(path, "it is not a regular file")
        os.set_blocking(descriptor, True)
        advise(descriptor, 0, 0, "SEQUENTIAL")
        header = memoryview(bytearray(min(file.header_size, status.st_size)))
        self._fill(rank, descriptor, 0, header)
        owner = re.search(rb'"identity":"([0-9a-f]{24})"', header[:128])
        if owner and owner[1].decode() != self._manifest.identity:
            raise CheckpointError(f"{path} belongs to another save than its manifest. Copy a tag's folder as a whole.")
        if status.st_size != file.size:
            cause = "it is truncated to" if status.st_size < file.size else "it has grown to"
            raise damaged(path, f"{cause} {status.st_size} bytes from {file.size}")
        if checksum(header) != file.header_checksum:
            raise damaged(path, "its header does not match its checksum")


def _mapped(descriptor: int, position: int, size: int) -> mmap.mmap | None:
    """A mapping that ends with these bytes, which spares hashing a copy. None means that they should be read instead.

    Touching a page that cannot be read kills the process with SIGBUS. So all are fetched first, by a call that fails.
    """
    if size < _WORTH_MAPPING or sys.platform != "linux":
        return None
    before = position % _HUGE_PAGE
    try:
        mapping = mmap.mmap(descriptor, before + size, prot=mmap.PROT_READ, offset=position - before)
    except (OSError, ValueError):
        return None
    try:
        mapping.madvise(mmap.MADV_SEQUENTIAL)
        with contextlib.suppress(OSError, AttributeError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        mapping.madvise(_MADV_POPULATE_READ, before - before % mmap.PAGESIZE)
    except OSError:
        mapping.close()
        return None
    return mapping
