"""Start this node's ranks through torchrun's Python API and say how they ended."""

from __future__ import annotations

import json
import logging
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from torch.distributed import DistError
from torch.distributed.elastic.multiprocessing.api import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from shardwise._cli import _machine
from shardwise._cli._placement import Placement
from shardwise._cli._usage import UsageError, say

_MULTI_NODE_PORT = 29500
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
) -> int:
    """Run `program arguments` once per rank, each on its own `cores` if given; return the job's exit code."""
    log_prefix = str(log_dir / time.strftime("%Y%m%d%H%M%S_rank")) if log_dir else None
    settings = {"environment": _environment(placement, cores), "cores": cores, "log_prefix": log_prefix}
    before = ["-I", "-S", str(Path(__file__).with_name("_rank.py")), json.dumps(settings), *program]
    local_rank = ["--local_rank=${local_rank}"] if pass_local_rank else []
    endpoint = _endpoint(placement, port)
    # torchrun's own account of a failure would bury the rank's traceback.
    logging.disable(logging.NOTSET if verbose else logging.ERROR)
    try:
        with tempfile.TemporaryDirectory(prefix="shardwise-") as scratch:
            config = LaunchConfig(
                min_nodes=placement.nodes,
                max_nodes=placement.nodes,
                nproc_per_node=placement.ranks,
                logs_specs=DefaultLogsSpecs(log_dir=scratch),
                run_id="shardwise",
                rdzv_backend="static",
                rdzv_endpoint=endpoint,
                rdzv_configs={"rank": placement.node_rank},
                max_restarts=0,
            )
            elastic_launch(config, sys.executable)(*_literal(before), *local_rank, *_literal(arguments))
    except ChildFailedError as error:
        return _report_failure({rank: failure.exitcode for rank, failure in error.failures.items()}, log_prefix)
    except SignalException as error:
        say(f"stopped by {error.sigval.name}")
        return 128 + error.sigval
    except DistError as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(
            f"the nodes did not meet at {endpoint} ({cause}): start each with the same --master_addr and --master_port"
        ) from None
    finally:
        logging.disable(logging.NOTSET)
    return 0


def threads_per_rank(placement: Placement, cores: Sequence[Sequence[int]] = ()) -> str:
    if cores:
        return str(len(cores[0]))
    return os.environ.get("OMP_NUM_THREADS") or str(max(1, _machine.threads() // placement.ranks))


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
