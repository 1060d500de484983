"""`shardwise run` as a function, and its reading of hostfiles, for programs that launch their own ranks."""

from __future__ import annotations

import contextlib
import os
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from shardwise import _cli
from shardwise._cli import _placement, _run
from shardwise._cli._usage import Parser, UsageError
from shardwise._core.logging import logger

DEEPSPEED_ENVIRONMENT_NAME = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
DLTS_HOSTFILE = str(_run.DEFAULT_HOSTFILE)
# `main` sends the variables that begin so to other hosts, beside the usual ones. Programs extend or replace the list.
EXPORT_ENVS = ["MLFLOW", "PYTHON", "MV2", "UCX"]


def main(args: Sequence[str] | None = None) -> None:
    """Launch a job and wait for it.

    Args:
        args: The arguments of `shardwise run`. By default they are this process's.

    Raises:
        ValueError: They are not valid.
        SystemExit: The job failed. It has the exit code.
    """
    parser = Parser(prog="shardwise run", description=_run.__doc__, allow_abbrev=False)
    _run.add_arguments(parser)
    parser.set_defaults(exported=tuple(EXPORT_ENVS), default_hostfile=Path(DLTS_HOSTFILE))
    with _as_value_error():
        code = _run.run(parser.parse(list(sys.argv[1:] if args is None else args)))
    if code:
        sys.exit(code)


def fetch_hostfile(hostfile_path: str | os.PathLike[str]) -> OrderedDict[str, int | None] | None:
    """Each host with its number of slots, or None if there is no such file.

    Raises:
        ValueError: The file is not valid.
    """
    if not os.path.isfile(hostfile_path):
        logger.warning("There is no hostfile at %s, so only this machine is known.", hostfile_path)
        return None
    with _as_value_error():
        return OrderedDict(_placement.read_hostfile(Path(hostfile_path)))


def parse_inclusion_exclusion(
    resource_pool: Mapping[str, int], inclusion: str, exclusion: str
) -> OrderedDict[str, list[int]]:
    """`parse_resource_filter` for the result of `fetch_hostfile`."""
    slots = {host: list(range(count)) for host, count in resource_pool.items()}
    return parse_resource_filter(slots, inclusion, exclusion)


def parse_resource_filter(
    host_info: Mapping[str, Sequence[int]], include_str: str = "", exclude_str: str = ""
) -> OrderedDict[str, list[int]]:
    """The slots that --include or --exclude leave on each host, in the given order. A host with none is left out.

    Raises:
        ValueError: Both are given, or one names a host or slot that is not there.
    """
    if include_str and exclude_str:
        raise ValueError("--include and --exclude contradict each other: give one of them")
    flag = "--include" if include_str else "--exclude"
    with _as_value_error():
        named = _placement.parse_filter(flag, include_str or exclude_str or "", host_info)
    left = OrderedDict()
    for host, slots in host_info.items():
        chosen = ({int(slot) for slot in named[host]} or set(slots)) if host in named else set()
        if unknown := chosen - set(slots):
            raise ValueError(f"{flag} names slot {min(unknown)} of {host}: choose from {list(slots)}")
        if kept := [slot for slot in slots if (slot in chosen) == bool(include_str)]:
            left[host] = kept
    return left


@contextlib.contextmanager
def _as_value_error() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise ValueError(str(error)) from None


if __name__ == "__main__":  # Another way to write the `deepspeed` command.
    sys.exit(_cli.main(["run", *sys.argv[1:]]))
