"""A small state whose every value tells which save it came from, and faults for the calls that a save makes."""

import contextlib
import errno
import os
from pathlib import Path
from unittest import mock

import torch

from shardwise_checkpoint import Range, Spec, open_checkpoint, save

CALLS = ("open", "write", "fsync", "close", "replace", "unlink", "mkdir", "rmdir", "listdir", "scandir")


def whole(name, tensor):
    spec = Spec(tuple(tensor.shape), tensor.dtype)
    return Range(name, spec, 0, spec.length, tensor)


def save_version(root, tag, version, ranks=None, **options):
    rank, world = (ranks.rank, ranks.world) if ranks else (0, 1)
    shard = Range("sharded", Spec((4 * world,), torch.int64), 4 * rank, 4 * rank + 4, torch.full((4,), version))
    ranges = [shard, whole("same", torch.full((3,), float(version)))]
    return save(root, tag, ranges, objects={"version": version, "own": (rank, version)}, ranks=ranks, **options)


def version_of(root, tag=None, ranks=None):
    """Which save is there, having checked that all of this rank's part comes from it."""
    rank = ranks.rank if ranks else 0
    with open_checkpoint(root, tag, ranks=ranks) as checkpoint:
        if ranks is None:
            checkpoint.verify()
        version = checkpoint.object("version")
        checkpoint.read_into(shard := torch.empty(4), "sharded", 4 * rank)
        assert {*shard.tolist(), *checkpoint.tensor("same").tolist()} == {version}
        assert checkpoint.object("own", rank) == (rank, version)
        return version


def tree(root):
    return sorted(str(path.relative_to(root)) for path in Path(root).rglob("*"))


class Killed(BaseException):
    pass


@contextlib.contextmanager
def failing(number, kill=False, before=None):
    """Fail the file-system call with this number. After a kill no later call has any effect. Gives the calls' names."""
    calls = []

    def wrapped(name, real):
        def call(*arguments, **keywords):
            calls.append(name)
            if before:
                before(name, *arguments)
            if len(calls) - 1 == number or (kill and len(calls) > number):
                if name == "close":
                    real(*arguments)
                elif name == "write" and len(calls) - 1 == number:
                    real(arguments[0], arguments[1][: len(arguments[1]) // 2])
                raise Killed if kill else OSError(errno.ENOSPC, "No space left on device")
            return real(*arguments, **keywords)

        return call

    patches = {name: wrapped(name, getattr(os, name)) for name in CALLS}
    with mock.patch.multiple(os, **patches):
        yield calls
