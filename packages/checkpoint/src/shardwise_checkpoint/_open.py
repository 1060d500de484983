"""Finding the checkpoint to open, alone or with all ranks."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from ._folder import LATEST, Location, clean_tag, latest_tag, our_files
from ._manifest import MANIFEST, Manifest, load
from ._ranks import Ranks
from ._reader import Stored
from ._types import Checkpoint, CheckpointError, NoCheckpoint

_Request = tuple[str | None, str | None]  # The tag that was passed, or else the one in `latest`.
_Key = tuple[int, str, str]  # When a save was made, its identity and its tag.


def open_checkpoint(root: Location, tag: str | None = None, *, ranks: Ranks | None = None) -> Checkpoint:
    """Open `root/tag`, which `save` or DeepSpeed wrote.

    Args:
        root: The folder of all tags.
        tag: By default the one that `root/latest` names. Without that file, `root` is a tag's own folder.
        ranks: If given, all of them call this, and open the same save or all raise. If a crash left their nodes with
            different saves, that is the newest that every node has.

    Returns:
        The checkpoint. Close it, or use it in a `with`.

    Raises:
        NoCheckpoint: Nothing has been saved there.
        CheckpointError: The checkpoint is damaged, or the ranks find none in common.
    """
    root = Path(root)
    found: dict[_Key, Manifest | None] = {}
    coordinator = (ranks or Ranks(alone=True)).coordinator

    def look(tags: list[str]) -> list[_Key]:
        for candidate in tags:
            found.update(_saves(root, candidate, superseded=coordinator.world_size > 1))
        return list(found)

    def offer() -> tuple[_Request, list[_Key]]:
        coordinator.finish_background_save()
        request = _request(root, tag)
        return request, look(_agree_on_tags([request]))

    def decide(offers: list[tuple[_Request, list[_Key]]]) -> list[tuple[list[str], _Key | None]]:
        requests = [request for request, _ in offers]
        tags = _agree_on_tags(requests)
        key = _choose(root, tag, tags, [keys for _, keys in offers]) if len(set(requests)) == 1 else None
        return [(tags, key)] * coordinator.world_size

    def choose(offers: list[list[_Key]]) -> list[_Key]:
        return [_choose(root, tag, tags, offers)] * coordinator.world_size

    tags, key = coordinator.consult("open", offer, decide)
    if key is None:
        key = coordinator.consult("choose", lambda: look(tags), choose)
    manifest = next(manifest for other, manifest in found.items() if other[1:] == key[1:])
    if manifest is not None:
        return Stored(root / key[2], manifest)
    from ._deepspeed import open_deepspeed

    with coordinator.together():
        return open_deepspeed(root / key[2])


def _request(root: Path, tag: str | None) -> _Request:
    return (None, latest_tag(root)) if tag is None else (clean_tag(tag), None)


def _agree_on_tags(requests: list[_Request]) -> list[str]:
    """The tags to consider. After a crash, `latest` may differ between nodes."""
    given = requests[0][0]
    for rank, (other, _) in enumerate(requests):
        if other != given:
            raise CheckpointError(
                f"Rank 0 opens the tag {given!r} and rank {rank} {other!r}. Pass the same tag on every rank."
            )
    return [given] if given else sorted({latest for _, latest in requests if latest}) or ["."]


def _saves(root: Path, tag: str, superseded: bool) -> dict[_Key, Manifest | None]:
    """What the tag's folder holds. None stands for a checkpoint of DeepSpeed's."""
    folder = root / tag
    if not os.path.lexists(folder / MANIFEST):
        from ._deepspeed import is_deepspeed

        return {(0, "", tag): None} if folder.is_dir() and is_deepspeed(folder) else {}
    if not (folder / MANIFEST).is_file():
        raise CheckpointError(f"{folder / MANIFEST} is not a file. Restore it from a copy, or load another tag.")
    manifests = [load(folder / MANIFEST)]
    if superseded:
        for path in our_files(folder, lambda _, kind: kind == ".json"):
            with contextlib.suppress(CheckpointError):
                manifests.append(load(path))
    # The committed one counts as the newest even if a clock was set back.
    return {(m.created if m is manifests[0] else 0, m.identity, tag): m for m in reversed(manifests)}


def _choose(root: Path, given: str | None, tags: list[str], offers: list[list[_Key]]) -> _Key:
    common = set.intersection(*({key[1:] for key in offer} for offer in offers))
    if common:
        return max(key for offer in offers for key in offer if key[1:] in common)
    folder = root / tags[0]
    if not any(offers):
        if given is None and tags != ["."]:  # Not NoCheckpoint, on which a script would start again from nothing.
            raise CheckpointError(
                f"{root / LATEST} names {tags[0]!r}, but {folder / MANIFEST} is missing. Restore it, or pass a tag."
            )
        lacking = f"neither `{LATEST}` nor {MANIFEST}" if given is None else f"no {MANIFEST}"
        raise NoCheckpoint(f"There is no checkpoint in {folder}: it has {lacking}.")
    if not all(offers):
        raise CheckpointError(
            f"Rank {offers.index([])} finds no {folder / MANIFEST}, but other ranks do. Put the checkpoint on a shared "
            'file system or copy it to every node, or save with "checkpoint": {"use_node_local_storage": true}.'
        )
    raise CheckpointError(f"The ranks find different saves in {folder}. Copy one to every node, or load another tag.")
