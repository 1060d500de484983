"""Raw memory, and the system calls that Python lacks.

Python's own mmap keeps a descriptor for each mapping, and cannot map beyond the end of a file that will grow.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import weakref

PAGE = max(mmap.PAGESIZE, 4096)  # Also a multiple of any disk's block.
_PUNCH_HOLE_AND_KEEP_SIZE = 3


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Memory(ctypes.Array[ctypes.c_char]):
    """Bytes from an address onwards. One length serves all, because ctypes makes a class for each length."""

    _type_ = ctypes.c_char
    _length_ = sys.maxsize // 2
    owner: object


def memory(address: int, nbytes: int) -> memoryview:
    return memoryview(Memory.from_address(address)).cast("B")[:nbytes]


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    address = ctypes.c_void_p
    size = ctypes.c_size_t
    number = ctypes.c_int
    offset = ctypes.c_int64
    libc.mmap.argtypes = [address, size, number, number, number, offset]
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes = [address, size]
    libc.madvise.argtypes = [address, size, number]
    if hasattr(libc, "fallocate"):
        libc.fallocate.argtypes = [number, number, offset, offset]
    return libc


class Mapping:
    """A file's first `nbytes`, shared, for as long as this object lives."""

    def __init__(self, descriptor: int, nbytes: int) -> None:
        self.nbytes = nbytes
        self.address: int = _libc().mmap(None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
        if self.address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, _libc().munmap, self.address, nbytes).atexit = False

    def drop_pages(self, offset: int, nbytes: int) -> None:
        _libc().madvise(self.address + offset, nbytes, mmap.MADV_DONTNEED)


def punch_hole(descriptor: int, offset: int, nbytes: int) -> bool:
    """Give a range back to the file system, after which it reads as zeros. False where that is not supported."""
    libc = _libc()
    return hasattr(libc, "fallocate") and libc.fallocate(descriptor, _PUNCH_HOLE_AND_KEEP_SIZE, offset, nbytes) == 0
