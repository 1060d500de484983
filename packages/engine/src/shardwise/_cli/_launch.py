"""Start this node's ranks through torchrun's Python API and say how they ended."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch.distributed import DistError
from torch.distributed.elastic.multiprocessing.api import DefaultLogsSpecs, LogsDest, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from shardwise._cli import _machine
from shardwise._cli._placement import Placement
from shardwise._cli._usage import UsageError, say
from shardwise._deepspeed import shim
from shardwise._scheduler import mpi

# What is passed on to the ranks. Schedulers send the last two ahead of a time limit.
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_MULTI_NODE_PORT = 29500
MEETING_SECONDS = 900
_LOG_TAIL_LINES = 30


def launch(
    program: Sequence[str],
    arguments: Sequence[str],
    placement: Placement,
    *,
    pass_local_rank: bool = False,
    port: int | None = None,
    cores: Sequence[Sequence[int]] = (),
    log_dir: Path | None = None,
    verbose: bool = False,
    max_restarts: int = 0,
) -> int:
    """Run `program arguments` once per rank, each on its own `cores` if given; return the job's exit code."""
    log_prefix = str(log_dir / time.strftime("%Y%m%d%H%M%S_rank")) if log_dir else None
    environment = _environment(placement, cores)
    settings = {"environment": environment, "cores": cores, "log_prefix": log_prefix}
    before = ["-I", "-S", str(Path(__file__).with_name("_rank.py")), json.dumps(settings), *program]
    local_rank = [f"--local_rank={environment.get('LOCAL_RANK', '${local_rank}')}"]
    endpoint = _endpoint(placement, port)
    try:
        with _as_agent(verbose, max_restarts > 0), tempfile.TemporaryDirectory(prefix="shardwise-") as scratch:
            config = LaunchConfig(
                min_nodes=placement.nodes,
                max_nodes=placement.nodes,
                nproc_per_node=placement.ranks,
                logs_specs=_AnnounceRestarts(log_dir=scratch),
                run_id="shardwise",
                rdzv_endpoint=endpoint,
                max_restarts=max_restarts,
                signals_to_handle=",".join(n.name for n in SIGNALS if signal.getsignal(n) != signal.SIG_IGN),
                **_rendezvous(placement, max_restarts > 0),
            )
            words = [*_literal(before), *(local_rank if pass_local_rank else []), *_literal(arguments)]
            elastic_launch(config, sys.executable)(*words)
    except ChildFailedError as error:
        return _report_failure({rank: failure.exitcode for rank, failure in error.failures.items()}, log_prefix)
    except SignalException as error:
        say(f"stopped by {error.sigval.name}")
        return 128 + error.sigval
    except (DistError, RendezvousError) as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise UsageError(
            f"the nodes did not meet at {endpoint}, or lost each other ({cause}): "
            "look for an error on the others, and start each with the same --master_addr and --master_port"
        ) from None
    return 0


class _AnnounceRestarts(DefaultLogsSpecs):
    """torchrun calls `reify` each time that it starts the ranks, and has no other hook there."""

    _starts = 0

    def reify(self, envs: dict[int, dict[str, str]]) -> LogsDest:
        if self._starts:
            say(f"warning: a rank failed, so this node's ranks start again (restart {self._starts})")
        for env in envs.values():  # torchrun counts only a node's own failures, so nodes would disagree.
            env["TORCHELASTIC_RESTART_COUNT"] = str(self._starts)
        self._starts += 1
        return super().reify(envs)


@contextlib.contextmanager
def _as_agent(verbose: bool, restarts: bool) -> Iterator[None]:
    """The process-wide settings that torchrun needs."""
    environment = dict(os.environ)
    handlers = {number: signal.getsignal(number) for number in SIGNALS}
    # torchrun's own account of a failure would bury the rank's traceback.
    logging.disable(logging.NOTSET if verbose else logging.ERROR)
    if handlers[signal.SIGINT] != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler cannot run during the wait for other nodes.
    if restarts:
        # In a store that outlives the ranks, new ranks would read the addresses of dead ones.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
        for name in ("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "TORCHELASTIC_SIGNALS_TO_HANDLE"):
            if name not in environment:
                os.environ.pop(name, None)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _rendezvous(placement: Placement, restarts: bool) -> dict[str, Any]:
    if not restarts:
        return {"rdzv_backend": "static", "rdzv_configs": {"rank": placement.node_rank, "timeout": MEETING_SECONDS}}
    # Only this backend tells healthy nodes to restart. It numbers the nodes in the order of their addresses, and
    # connects to none but the first, so a suffix on the others keeps the order that the user gave.
    first = placement.node_rank == 0
    return {
        "rdzv_backend": "c10d",
        "rdzv_configs": {"is_host": first, "read_timeout": MEETING_SECONDS, "join_timeout": MEETING_SECONDS},
        "local_addr": placement.master_addr.strip("[]") + ("" if first else f"-node{placement.node_rank:06}"),
    }


def threads_per_rank(placement: Placement, cores: Sequence[Sequence[int]] = ()) -> str:
    if cores:
        return str(len(cores[0]))
    threads = _machine.threads()
    if task := placement.task:
        # mpirun may have bound this task to its share already.
        unbound = _machine.threads(allowed=mpi.node_cores(os.environ))
        share = min(threads, task.threads or unbound // task.local_size)
    else:
        share = threads // placement.ranks
    return os.environ.get("OMP_NUM_THREADS") or str(max(1, share))


def _literal(arguments: Sequence[str]) -> list[str]:
    """torchrun reads each argument as a template."""
    return [argument.replace("$", "$$") for argument in arguments]


def _environment(placement: Placement, cores: Sequence[Sequence[int]]) -> dict[str, str]:
    environment = {
        "OMP_NUM_THREADS": threads_per_rank(placement, cores),
        # A rank that crashes in native code then says where it was.
        "PYTHONFAULTHANDLER": os.environ.get("PYTHONFAULTHANDLER", "1"),
        # Scripts written for DeepSpeed's launcher may read these.
        "LOCAL_SIZE": str(placement.ranks),
        "CROSS_RANK": str(placement.node_rank),
        "CROSS_SIZE": str(placement.nodes),
    }
    # Only what the shim changes: these settings go on a command line, which anyone on the machine can read.
    environment |= {name: value for name, value in shim.environment(os.environ).items() if os.getenv(name) != value}
    if task := placement.task:
        environment |= task.variables(len(placement.gpus))
    if placement.gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(placement.gpus)
    return environment


def _endpoint(placement: Placement, port: int | None) -> str:
    if port is None:
        port = _MULTI_NODE_PORT if placement.nodes > 1 else 0
    if placement.node_rank == 0:
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # A job that just ended does not count.
            try:
                probe.bind(("", port))
            except OSError as error:
                raise UsageError(f"cannot use port {port} ({error.strerror}): choose another --master_port") from None
            port = probe.getsockname()[1]
    address = placement.master_addr.strip("[]")
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def _report_failure(codes: dict[int, int], log_prefix: str | None) -> int:
    # One failure sets off others: a peer that loses its connection exits with 1, and torchrun terminates the rest.
    # So any other code is likelier to be the cause, and among equals the one that was seen first.
    rank = min(codes, key=lambda rank: (codes[rank] == -signal.SIGTERM, codes[rank] == 1))
    code = codes[rank]
    ending = f"exited with code {code}" if code > 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"
    if code == -signal.SIGKILL:
        ending += ", which often means that the machine ran out of memory"
    if alike := [str(other) for other in codes if other != rank and codes[other] == code > 0]:
        ending += f", as did rank {', '.join(alike)}"
    if log_prefix and (log := Path(f"{log_prefix}{rank}.log")).exists():
        print(_tail(log), file=sys.stderr)
        ending += f"; its full output is in {log}"
    say(f"error: rank {rank} {ending}")
    return code if code > 0 else 128 - code


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 2**16))
        return "\n".join(file.read().decode(errors="replace").splitlines()[-_LOG_TAIL_LINES:])
