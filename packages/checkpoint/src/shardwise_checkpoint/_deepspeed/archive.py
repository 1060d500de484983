"""A file of torch.save, whose tensors stay on disk until a part of one is asked for.

torch.load checks no checksum, and with mmap it keeps every page that was touched in the process's resident size.
"""

from __future__ import annotations

import io
import math
import struct
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from shardwise_checkpoint._deepspeed.unpickling import Foreign, Unpickler, plain, trusting
from shardwise_checkpoint._types import CheckpointError

WINDOW = 2**21  # Elements that are held at once.
_STORAGES = MappingProxyType(
    {
        "torch.DoubleStorage": torch.float64,
        "torch.FloatStorage": torch.float32,
        "torch.HalfStorage": torch.float16,
        "torch.BFloat16Storage": torch.bfloat16,
        "torch.LongStorage": torch.int64,
        "torch.IntStorage": torch.int32,
        "torch.ShortStorage": torch.int16,
        "torch.CharStorage": torch.int8,
        "torch.ByteStorage": torch.uint8,
        "torch.BoolStorage": torch.bool,
        "torch.ComplexFloatStorage": torch.complex64,
        "torch.ComplexDoubleStorage": torch.complex128,
    }
)


@dataclass(frozen=True)
class Stored:
    """A tensor in an archive. Two are equal if they are the same memory seen in the same way."""

    archive: Archive
    record: str
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self, start: int, stop: int) -> Tensor:
        """These elements, in row-major order."""
        if start >= stop:
            return torch.empty(0, dtype=self.dtype, device="cpu")
        if torch.empty_strided(self.shape, self.stride, device="meta").is_contiguous():
            return self.archive.read(self.record, self.dtype, self.offset + start, stop - start)
        span = 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        whole = self.archive.read(self.record, self.dtype, self.offset, span)
        return whole.as_strided(self.shape, self.stride).flatten()[start:stop].contiguous()

    def whole(self) -> Tensor:
        return self.read(0, self.size).view(self.shape)


def loaded(value: Any) -> Any:
    """The value with its tensors read. Raises Foreign if that would take code from the file."""
    try:
        return plain(value, lambda leaf: leaf.whole() if isinstance(leaf, Stored) else leaf)
    except RecursionError:
        raise Foreign("a value that contains itself") from None


class Archive:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._checked: set[str] = set()
        try:
            with zipfile.ZipFile(path) as archive:
                self._records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
            if "byteorder" in self._records and self._bytes("byteorder") != b"little":
                raise CheckpointError(f"{path} comes from a big-endian machine. Convert it there.")
            builders: dict[str, Any] = {f"torch._utils._rebuild_tensor_v{n}": self._tensor for n in (2, 3)}
            self.content: Any = Unpickler(io.BytesIO(self._bytes("data.pkl")), builders).load()
        except CheckpointError:
            raise
        except FileNotFoundError:
            raise CheckpointError(f"{path} is missing. Copy the files of every rank into its folder.") from None
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error}.") from error
        except Exception as error:  # A bad pickle can raise nearly anything.
            raise self._damaged(f"{type(error).__name__}: {error}") from error

    def trusted_content(self) -> Any:
        """This runs whatever code the file names."""
        try:
            return torch.load(self.path, map_location="cpu", pickle_module=trusting(), weights_only=False, mmap=True)
        except (ImportError, AttributeError) as error:
            raise CheckpointError(
                f"{self.path} needs a class that is not here: {error}. Make it importable."
            ) from error

    def read(self, record: str, dtype: torch.dtype, start: int, count: int) -> Tensor:
        self.check(record)
        return torch.frombuffer(self._bytes_at(record, start * dtype.itemsize, count * dtype.itemsize), dtype=dtype)

    def check_all(self) -> None:
        for record in self._records:
            self.check(record)

    def check(self, record: str) -> None:
        """The format has one checksum for each storage, so a whole storage is read, once."""
        info = self._record(record)
        if record in self._checked or not info.CRC:  # torch can be told to leave checksums at zero.
            return
        found = 0
        for start in range(0, info.file_size, WINDOW):
            found = zlib.crc32(self._bytes_at(record, start, min(WINDOW, info.file_size - start)), found)
        if found != info.CRC:
            raise self._damaged(f"the checksum of {record} is wrong")
        self._checked.add(record)

    def _tensor(self, storage: Any, offset: int, shape: Any, stride: Any, *rest: Any) -> Stored:
        _, kind, key, *_ = storage
        dtype = rest[2] if len(rest) > 2 and isinstance(rest[2], torch.dtype) else _STORAGES[kind.named]
        return Stored(self, f"data/{key}", dtype, offset, tuple(shape), tuple(stride))

    def _record(self, record: str) -> zipfile.ZipInfo:
        if record not in self._records:
            raise self._damaged(f"it lacks {record}")
        return self._records[record]

    def _bytes(self, record: str) -> bytearray:
        self.check(record)
        return self._bytes_at(record, 0, self._record(record).file_size)

    def _bytes_at(self, record: str, start: int, count: int) -> bytearray:
        info = self._record(record)
        if start < 0 or start + count > info.compress_size or info.compress_type != zipfile.ZIP_STORED:
            raise self._damaged(f"{record} is too short, or compressed")
        try:
            # Opened each time, since a universal checkpoint has more files than a process may hold open.
            with self.path.open("rb") as file:
                file.seek(info.header_offset + 26)  # Here are the lengths of the two fields that precede the data.
                file.seek(sum(struct.unpack("<HH", file.read(4))) + start, io.SEEK_CUR)
                data = bytearray(count)
                if file.readinto(data) == count:
                    return data
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.path}: {error}.") from error
        except struct.error:
            pass
        raise self._damaged("it ends too soon")

    def _damaged(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.path} is damaged ({cause}). Copy it again, or use an earlier checkpoint.")
