"""Removing older checkpoints."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ._folder import latest_tag, locked, our_files, remove, remove_empty, sync_folder
from ._manifest import MANIFEST, load
from ._types import CheckpointError


def keep_newest(root: Path, tag: str, count: int, storage: int) -> None:
    """Keep the checkpoint just saved as `tag` and the `count - 1` newest others, and the one that `latest` names."""
    saved = (root / tag).resolve()
    latest = (root / (latest_tag(root) or tag)).resolve()
    complete = []
    for folder in list(_folders(root, len(PurePosixPath(tag).parts))):
        if folder.resolve() == saved:
            continue
        if not os.path.lexists(folder / MANIFEST):
            if folder.resolve() != latest and our_files(folder, lambda *_: True):
                _remove(root, folder, had_manifest=False)  # What a killed save left.
        elif (created := _created(root, folder, storage)) is not None:
            complete.append((created, folder))
    for _, folder in sorted(complete, reverse=True)[count - 1 :]:
        if folder.resolve() != latest:
            _remove(root, folder, had_manifest=True)


def _folders(parent: Path, depth: int) -> Iterator[Path]:
    """The root may hold a data set too, so the search goes no deeper than the new tag. It follows no link."""
    if depth:
        with os.scandir(parent) as entries:
            found = [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False)]
        for folder in found:
            if os.access(folder, os.R_OK | os.X_OK):
                yield folder
                yield from _folders(folder, depth - 1)


def _created(root: Path, folder: Path, storage: int) -> int | None:
    """When a complete checkpoint was saved here. One that was copied or renamed to here is the user's to keep."""
    try:
        manifest = load(folder / MANIFEST)
        here = [file for file in manifest.files.values() if not manifest.node_local or file.storage == storage]
        whole = all((folder / file.name).stat().st_size == file.size for file in here)
    except (CheckpointError, OSError):
        return None
    return manifest.created if whole and root / manifest.tag == folder else None


def _remove(root: Path, folder: Path, had_manifest: bool) -> None:
    with locked(folder, patience=0) as held:
        if not held or os.path.lexists(folder / MANIFEST) != had_manifest:
            return  # Another save is at work there.
        if had_manifest:
            (folder / MANIFEST).unlink()
            sync_folder(folder)
        remove(our_files(folder, lambda *_: True))
    remove_empty([folder, *(parent for parent in folder.parents if root in parent.parents)])
