"""Anonymous memory that the ranks of one host map together. It has no name, so it cannot outlive them."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

Vote = Callable[[Sequence[int]], list[int]]
NO_OFFER = (0, 0, 0)
_MFD_CLOEXEC = 1


@contextlib.contextmanager
def common_file(nbytes: int, rank: int, vote: Vote) -> Iterator[int | None]:
    """A descriptor of the same zeroed memory on every rank, or None on every rank if any cannot have it."""
    with contextlib.ExitStack() as files:
        descriptor = open_offer(vote(new_offer(nbytes, files) if rank == 0 else NO_OFFER), files)
        (failed,) = vote([int(descriptor is None)])
        yield None if failed else descriptor


def new_offer(nbytes: int, files: contextlib.ExitStack) -> Sequence[int]:
    """Make zeroed memory, and the numbers by which a process of this host can open it until `files` are closed."""
    if sys.platform != "linux":
        return NO_OFFER
    token = secrets.randbits(62)
    # A Python that was built for an old C library, as conda's is, has no `os.memfd_create`.
    descriptor = ctypes.CDLL(None).memfd_create(f"shardwise-{token}".encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        return NO_OFFER
    files.callback(os.close, descriptor)
    try:
        os.ftruncate(descriptor, nbytes)
    except OSError:
        return NO_OFFER
    return listed_pid(), descriptor, token


def open_offer(offer: Sequence[int], files: contextlib.ExitStack) -> int | None:
    """A descriptor of that memory, if this process can have it."""
    pid, number, token = offer
    path = Path(f"/proc/{pid}/fd/{number}")
    with contextlib.suppress(OSError):
        if f"shardwise-{token}" in str(path.readlink()):  # On another host, this is some other process.
            descriptor = os.open(path, os.O_RDWR)
            files.callback(os.close, descriptor)
            return descriptor
    return None


def page_aligned(nbytes: int) -> int:
    return -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE


def listed_pid() -> int:
    """This process's number in /proc. In a container that keeps the host's /proc, `os.getpid()` is another's there."""
    try:
        return int(Path("/proc/self").readlink().name)
    except OSError:
        return os.getpid()


def is_running(pid: int) -> bool:
    try:
        state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
    except (OSError, IndexError):
        return False
    return state not in (b"Z", b"X")  # A dead process stays listed until its parent collects it.
