"""Reading a data file, and comparing each chunk's checksum the first time."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Iterable
from pathlib import Path

from ._folder import advise
from ._manifest import MANIFEST, Manifest, checksum, damaged
from ._types import CheckpointError, Progress

_OPEN_AT_ONCE = 64


class DataFiles:
    """The files of one checkpoint, each known by the rank that wrote it. Positions count from the header's end."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._descriptors: dict[int, int] = {}
        self._folder = folder.absolute()
        self._manifest = manifest
        self._chunk = manifest.chunk_size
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
        for index in chunks:
            if not self._checked[rank][index]:
                # The scratch buffer stays in the processor's cache, and the kernel reads ahead meanwhile.
                self._read_chunk(rank, index, data := self._scratch[: self._length(rank, index)])
                if progress:
                    progress(len(data))

    def read(self, rank: int, offset: int, out: memoryview) -> None:
        header_size = self._manifest.files[rank].header_size
        checked = self._checked[rank]
        while out:
            index, inside = divmod(offset, self._chunk)
            if checked[index]:
                unchecked = checked.find(0, index, (offset + len(out)) // self._chunk + 1)
                part = out if unchecked < 0 else out[: unchecked * self._chunk - offset]
                self._fill(rank, self._open(rank), header_size + offset, part)
            else:
                length = self._length(rank, index)
                part = out[: length - inside]
                if len(part) == length:
                    self._read_chunk(rank, index, part)
                else:
                    self._read_chunk(rank, index, self._scratch[:length])
                    part[:] = self._scratch[inside : inside + len(part)]
            offset = offset + len(part)
            out = out[len(part) :]

    def close(self, close: Callable[[int], None] = os.close) -> None:  # Bound now, as `os` may be gone at exit.
        while self._descriptors:
            close(self._descriptors.popitem()[1])

    __del__ = close

    def _length(self, rank: int, index: int) -> int:
        file = self._manifest.files[rank]
        return min(self._chunk, file.size - file.header_size - index * self._chunk)

    def _read_chunk(self, rank: int, index: int, out: memoryview) -> None:
        file = self._manifest.files[rank]
        position = file.header_size + index * self._chunk
        self._fill(rank, self._open(rank), position, out)
        if checksum(out) != file.checksums[index]:
            raise damaged(self.path(rank), f"bytes {position} to {position + len(out)} do not match their checksum")
        self._checked[rank][index] = True

    def _fill(self, rank: int, descriptor: int, position: int, out: memoryview) -> None:
        # Not through a mapping: that is slower from a cold cache, and a failing disk would be a SIGBUS.
        while out:
            try:
                count = os.preadv(descriptor, [out], position)
            except OSError as error:
                raise CheckpointError(f"{self.path(rank)} cannot be read: {error.strerror}.") from error
            if not count:
                raise damaged(self.path(rank), "it is truncated")
            position = position + count
            out = out[count:]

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
        path = self.path(rank)
        file = self._manifest.files[rank]
        status = os.fstat(descriptor)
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
