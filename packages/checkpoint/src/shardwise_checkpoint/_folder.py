"""Tags, `latest`, and changes to a folder that survive a crash."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from ._manifest import OURS
from ._types import CheckpointError

LATEST = "latest"
Location = str | os.PathLike[str]


def clean_tag(tag: object) -> str:
    """The tag as a relative path in one spelling."""
    text = str(tag)
    path = PurePosixPath(text)
    if path.is_absolute() or ".." in path.parts:
        raise CheckpointError(f"The tag {text!r} leaves the checkpoint folder. Use a name inside it, such as 'step10'.")
    if str(path) != str(path).strip() or not text.isprintable():
        raise CheckpointError(f"The tag {text!r} has a control character or a space at one end. Use a plain name.")
    return str(path)


def latest_tag(root: Location) -> str | None:
    """Read the text file `root/latest`.

    Args:
        root: The folder of all tags.

    Returns:
        The tag that it names, or None if there is no such file.

    Raises:
        CheckpointError: The file cannot be read, or holds no valid tag.
    """
    path = Path(root, LATEST)
    try:
        if not path.is_file():
            return None
        text = path.read_text(encoding="utf-8-sig").strip()
        if not text:
            raise ValueError("It is empty.")
        return clean_tag(text)
    except (OSError, ValueError, CheckpointError) as error:
        raise CheckpointError(f"{path} names no tag: {error} Write a tag into it, or pass one.") from error


@contextlib.contextmanager
def creating(path: Path) -> Iterator[int]:
    """A new file, which is on the disk once the block ends."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            yield descriptor
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


def write_all(descriptor: int, data: bytes | memoryview) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(descriptor, view) :]


def write_new(path: Path, data: bytes) -> None:
    with creating(path) as descriptor:
        write_all(descriptor, data)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # Some network file systems cannot.
            error.filename = str(folder)
            raise
    finally:
        os.close(descriptor)


def advise(descriptor: int, offset: int, size: int, advice: str) -> None:
    """A hint to the kernel, where it takes any."""
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):
            os.posix_fadvise(descriptor, offset, size, getattr(os, f"POSIX_FADV_{advice}"))


def our_files(folder: Path, chosen: Callable[[str, str], bool]) -> list[Path]:
    """The files of saves for which `chosen(identity, the name's ending)` holds."""
    matches = map(OURS.fullmatch, sorted(os.listdir(folder)))
    return [folder / match[0] for match in matches if match and chosen(match["identity"], match["kind"])]


def remove(paths: list[Path]) -> None:
    # Manifests go first, so that none is left without its data.
    for path in sorted(paths, key=lambda path: path.suffix != ".json"):
        path.unlink(missing_ok=True)


def remove_empty(folders: list[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


@contextlib.contextmanager
def locked(folder: Path, patience: float) -> Iterator[bool]:
    """Keep other saves out of the folder, where the file system can. Gives False if one stays in it for too long."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        deadline = time.monotonic() + patience
        while not (held := _try_lock(descriptor)) and time.monotonic() < deadline:
            time.sleep(0.01)
        yield held
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough: a forked worker may hold a copy.
        with contextlib.suppress(OSError):
            os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
