"""Anonymous memory that the ranks of one host map together. It has no name, so it cannot outlive them."""

from __future__ import annotations

import contextlib
import mmap
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

Vote = Callable[[Sequence[int]], list[int]]


@contextlib.contextmanager
def common_file(nbytes: int, rank: int, vote: Vote) -> Iterator[int | None]:
    """A descriptor of the same zeroed memory on every rank, or None on every rank if any cannot have it."""
    descriptor = None
    offer = [0, 0, 0]
    try:
        if rank == 0:
            with contextlib.suppress(OSError):
                token = secrets.randbits(62)
                descriptor = os.memfd_create(f"shardwise-{token}")
                os.ftruncate(descriptor, nbytes)
                offer = [os.getpid(), descriptor, token]
        pid, number, token = vote(offer)
        if rank != 0:
            path = Path(f"/proc/{pid}/fd/{number}")
            with contextlib.suppress(OSError):
                if f"shardwise-{token}" in str(path.readlink()):  # On another host, this is some other process.
                    descriptor = os.open(path, os.O_RDWR)
        (failed,) = vote([int(descriptor is None or not pid)])
        yield None if failed else descriptor
    finally:
        if descriptor is not None:
            os.close(descriptor)


def page_aligned(nbytes: int) -> int:
    return -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE


def is_running(pid: int) -> bool:
    try:
        state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
    except (OSError, IndexError):
        return False
    return state not in (b"Z", b"X")  # A dead process stays listed until its parent collects it.
