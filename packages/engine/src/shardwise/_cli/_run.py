"""Launch a training script on several ranks, with DeepSpeed's launcher flags."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

from shardwise._cli import _machine
from shardwise._cli._launch import launch, threads_per_rank
from shardwise._cli._placement import Hosts, NeedsRemoteLaunch, place, read_hostfile
from shardwise._cli._usage import UsageError, count, say, whole_number

# DeepSpeed reads this file unasked. Passing over it would train on one node of many without a word.
_DEFAULT_HOSTFILE = Path("/job/hostfile")
_REMOTE_FLAGS = ("launcher", "launcher_args", "ssh_port", "venv_script")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [FLAGS] SCRIPT [ARGUMENTS OF THE SCRIPT]"
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    number = whole_number(-1)  # DeepSpeed's way to leave a number unset is -1.

    add = parser.add_argument_group("where to run").add_argument
    ranks = "ranks on this node (default: one per GPU, or 2 on the CPU)"
    add("--num_gpus", "--num_accelerators", type=number, default=-1, metavar="N", help=ranks)
    add("-i", "--include", default="", metavar="SLOTS", help="use only these GPUs, as in localhost:0,2")
    add("-e", "--exclude", default="", metavar="SLOTS", help="use all but these GPUs")
    add("--bind_cores_to_rank", action="store_true", help="give each rank its own CPU cores")
    add("--bind_core_list", metavar="CORES", help="the cores to share out, as in 0-7,16-23 (default: all)")

    add = parser.add_argument_group("several nodes (run the command on each)").add_argument
    add("--num_nodes", type=number, default=-1, metavar="N", help="nodes in the job")
    add("--node_rank", type=number, default=-1, metavar="N", help="this node's number, from 0")
    add("--no_ssh", action="store_true", help="start only this node's ranks (implied by --node_rank)")
    add("--master_addr", metavar="HOST", help="address of node 0")
    add("--master_port", type=whole_number(1, 65535), metavar="PORT", help="default: 29500, or a free one on one node")
    add("-H", "--hostfile", type=Path, metavar="FILE", help="lines of `NAME slots=COUNT`, one per node")

    add = parser.add_argument_group("the script and its output").add_argument
    add("--module", action="store_true", help="SCRIPT is a module, as for python -m")
    add("--no_python", action="store_true", help="SCRIPT is an executable")
    add("--no_local_rank", action="store_true", help="do not pass --local_rank=N to the script")
    add("--enable_each_rank_log", metavar="DIR", help="write each rank's output to its own file in DIR")
    levels = ("debug", "info", "warning", "error", "critical")
    add("--log_level", choices=levels, default="info", help="how much the launcher says")
    add("-q", "--quiet", action="store_true", help="the same as --log_level error")

    # The rest of DeepSpeed's flags are known only so that each can be answered.
    for name in (*_REMOTE_FLAGS, "autotuning"):
        parser.add_argument(f"--{name}", help=argparse.SUPPRESS)
    for name in ("no_ssh_check", "force_multi", "save_pid"):
        parser.add_argument(f"--{name}", action="store_true", help=argparse.SUPPRESS)


def run(options: argparse.Namespace) -> int:
    if options.autotuning:
        raise UsageError("--autotuning is not supported: drop it, and set the stage and batch size in the config")
    if options.num_gpus == 0 or options.num_nodes == 0:
        raise UsageError("--num_gpus and --num_nodes must be at least 1; for CPU ranks, set CUDA_VISIBLE_DEVICES=''")
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise UsageError("no script to run: name one, as in `shardwise run train.py`")
    program = _program(command[0], options)
    try:
        placement = place(options, _hosts(options), _machine.gpus())
    except NeedsRemoteLaunch as job:
        raise UsageError(
            f"starting ranks on other nodes is not supported; on each node, with N from 0 to {job.nodes - 1}, run: "
            + _per_node_command(options, job, command)
        ) from None
    cores = _cores_by_rank(options.bind_core_list, placement.ranks) if options.bind_cores_to_rank else []
    log_dir = _log_dir(options.enable_each_rank_log)

    level = "error" if options.quiet else options.log_level
    # These are shown at every level: no flag may be passed over in silence.
    for warning in _unused_flags(options, placement.nodes):
        say(f"warning: {warning}")
    if level in ("debug", "info"):
        where = f"GPU {','.join(placement.gpus)}" if placement.gpus else "the CPU"
        node = f", as node {placement.node_rank} of {placement.nodes} at {placement.master_addr}"
        say(
            f"starting {count(placement.ranks, 'rank')} on {where} "
            f"with OMP_NUM_THREADS={threads_per_rank(placement, cores)}"
            + (node if placement.nodes > 1 else "")
            + (f"; output goes to {log_dir}" if log_dir else "")
        )
    return launch(
        program,
        command[1:],
        placement,
        pass_local_rank=not options.no_local_rank,
        port=options.master_port,
        cores=cores,
        log_dir=log_dir,
        verbose=level == "debug",
    )


def _program(script: str, options: argparse.Namespace) -> list[str]:
    if options.module and options.no_python:
        raise UsageError("--module and --no_python contradict each other: give one of them")
    if options.module:
        return [sys.executable, "-u", "-m", script]
    if options.no_python:
        if not shutil.which(script):
            raise UsageError(f"{script} is not an executable: give its path, as in ./train.sh, and chmod +x it")
        return [script]
    if not os.path.exists(script):
        raise UsageError(f"the script {script} does not exist: check the path, or add --module if it is a module")
    return [sys.executable, "-u", script]


def _hosts(options: argparse.Namespace) -> Hosts | None:
    path = options.hostfile or _DEFAULT_HOSTFILE
    return read_hostfile(path) if _has_hostfile(path) else None


def _has_hostfile(path: Path) -> bool:
    # Launch scripts for DeepSpeed switch the hostfile off with `--hostfile None` or `--hostfile /dev/null`.
    return os.path.exists(path) and str(path) != os.devnull


def _per_node_command(options: argparse.Namespace, job: NeedsRemoteLaunch, command: list[str]) -> str:
    words = ["shardwise", "run", "--no_ssh", f"--num_nodes={job.nodes}", "--node_rank=N"]
    words.append(f"--master_addr={job.first_host or 'ADDRESS_OF_NODE_0'}")
    for name in ("master_port", "hostfile", "num_gpus", "include", "exclude", "bind_core_list", "enable_each_rank_log"):
        if (value := getattr(options, name)) not in (None, "", -1):
            words.append(f"--{name}={value}")
    switches = ("bind_cores_to_rank", "module", "no_python", "no_local_rank")
    return shlex.join([*words, *(f"--{name}" for name in switches if getattr(options, name)), *command])


def _unused_flags(options: argparse.Namespace, nodes: int) -> list[str]:
    warnings = [
        f"--{name} has no effect, because only this node's ranks are started: drop it"
        for name in (*_REMOTE_FLAGS, "no_ssh_check")
        if getattr(options, name)
    ]
    if options.save_pid:
        warnings.append(f"--save_pid writes no file: the launcher is this one process, {os.getpid()}, so signal that")
    if options.hostfile and not _has_hostfile(options.hostfile):
        warnings.append(f"there is no hostfile at {options.hostfile}, so none is used: correct or drop --hostfile")
    if options.bind_core_list and not options.bind_cores_to_rank:
        warnings.append("--bind_core_list has no effect alone: add --bind_cores_to_rank")
    if nodes == 1 and options.master_addr not in (None, "", "localhost", "127.0.0.1"):
        warnings.append("--master_addr has no effect on one node, which uses 127.0.0.1: drop it, or add --num_nodes")
    return warnings


def _cores_by_rank(listed: str | None, ranks: int) -> list[list[int]]:
    if sys.platform != "linux":
        raise UsageError("--bind_cores_to_rank needs Linux: drop it")
    allowed = _machine.cores()
    cores = [] if listed else allowed
    for part in listed.split(",") if listed else ():
        match = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", part.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise UsageError(f"cannot read --bind_core_list {listed!r}: write it like 0-3,8")
        if not all(core in allowed for core in span):
            raise UsageError(f"--bind_core_list names {part}: choose from {','.join(map(str, allowed))}")
        cores += [core for core in span if core not in cores]
    share = len(cores) // ranks
    if not share:
        raise UsageError(f"cannot bind {ranks} ranks to {count(len(cores), 'core')}: use fewer ranks or more cores")
    return [cores[rank * share : (rank + 1) * share] for rank in range(ranks)]


def _log_dir(name: str | None) -> Path | None:
    if name is None or name == "None":  # The string is DeepSpeed's default.
        return None
    try:
        os.makedirs(name, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot keep logs in {name} ({error.strerror}): name a folder that can be written") from None
    if not os.access(name, os.W_OK):
        raise UsageError(f"cannot keep logs in {name} (it is read-only): name a folder that can be written")
    return Path(name).absolute()
