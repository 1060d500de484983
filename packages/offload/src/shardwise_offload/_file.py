"""One nameless file, and whole reads and writes of it."""

from __future__ import annotations

import contextlib
import errno
import os
import tempfile
import weakref

from ._errors import OffloadError
from ._system import memory

_CURES = {
    errno.ENOENT: "Create the folder, or choose one that exists.",
    errno.ENOTDIR: "Choose a folder, not a file.",
    errno.EACCES: "Choose a folder that this user may write to.",
    errno.EPERM: "Choose a folder that this user may write to.",
    errno.EROFS: "Choose a folder that this user may write to.",
    errno.ENOSPC: "Free some space, choose a larger disk, or offload less.",
    errno.EDQUOT: "Free some space, raise the quota, or offload less.",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or choose another disk.",
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
}


class File:
    """Having no name, it is shared with no other run and goes when its process does, however that ends."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._direct: int | None = None
        try:
            with contextlib.ExitStack() as closing:
                self.descriptor, path = _create(folder, closing)
                weakref.finalize(self, os.close, self.descriptor).atexit = False
                with contextlib.suppress(OSError, AttributeError):  # No direct I/O on this file system, or this system.
                    self._direct = os.open(path, os.O_RDWR | os.O_DIRECT)
                    weakref.finalize(self, os.close, self._direct).atexit = False
        except OSError as error:
            raise self.explain("create a file", error) from error
        self.direct = self._direct is not None

    def explain(self, action: str, error: OSError) -> OffloadError:
        cure = _CURES.get(error.errno or 0, "Check the disk, or choose another folder.")
        return OffloadError(f"Cannot {action} in the offload folder {self.folder!r}: {error.strerror}. {cure}")

    def claim(self, offset: int, nbytes: int) -> None:
        """Have the file system set blocks aside, since a mapping can report a full disk only with SIGBUS."""
        disk = os.fstatvfs(self.descriptor)
        free = disk.f_bavail * disk.f_frsize
        try:
            if disk.f_blocks and nbytes > free:  # Asked first, because a failing claim fills the disk for everyone.
                raise OSError(errno.ENOSPC, f"only {free:,} bytes are free")
            os.posix_fallocate(self.descriptor, offset, nbytes)
        except OSError as error:
            raise self.explain(f"reserve {nbytes:,} bytes", error) from error

    def move(self, offset: int, address: int, nbytes: int, *, write: bool, direct: bool) -> None:
        """Read or write the whole range. `direct` promises that all three numbers are aligned."""
        call, verb = (os.pwritev, "write") if write else (os.preadv, "read")
        rest = memory(address, nbytes)
        while rest:
            descriptor = self._direct if direct and self.direct and self._direct is not None else self.descriptor
            try:
                count = call(descriptor, [rest], offset)
                if count == 0:
                    raise OSError(errno.EIO, "the file ended early")
            except InterruptedError:
                continue
            except OSError as error:
                if descriptor == self.descriptor or error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise self.explain(f"{verb} {nbytes:,} bytes", error) from error
                self.direct = False  # Some file systems refuse direct I/O only when it is used.
                continue
            rest = rest[count:]
            offset = offset + count
            direct = False  # What a short transfer leaves may not be aligned.


def _create(folder: str, closing: contextlib.ExitStack) -> tuple[int, str]:
    """A descriptor, and a path that opens the same file until `closing` closes."""
    with contextlib.suppress(OSError, AttributeError):
        descriptor = os.open(folder, os.O_RDWR | os.O_TMPFILE, 0o600)
        return descriptor, f"/proc/self/fd/{descriptor}"
    descriptor, path = tempfile.mkstemp(prefix="shardwise-offload-", dir=folder)
    closing.callback(os.unlink, path)
    return descriptor, path
