"""Run one benchmark script on fresh ranks of one thread each."""

from __future__ import annotations

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

_LINK = "BENCHMARK_LINK"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def move_behind_link(rate: str) -> None:
    """Start this script anew in a network of its own, whose loopback carries `rate` in all, both ways together."""
    if os.environ.get(_LINK) != rate:
        shape = 'ip link set lo up && tc qdisc add dev lo root tbf rate "$0" burst 1mb latency 200ms && exec "$@"'
        command = ["unshare", "--net", "--map-root-user", "sh", "-c", shape, rate, sys.executable, *sys.argv]
        os.execvpe(command[0], command, os.environ | {_LINK: rate})


def launch(
    script: str, arguments: Sequence[Sequence[str]], variables: Mapping[str, str], outputs: Sequence[Path]
) -> None:
    """One rank for each list of arguments. Exits with the end of their output unless they wrote all of `outputs`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "OMP_NUM_THREADS": "1",
        **variables,
    }
    environment |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(len(arguments)))
    # DeepSpeed compiles its optimizer with the environment's ninja, which may not be activated.
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    command, ranks = [sys.executable, str(Path(__file__).with_name(script))], []
    with tempfile.TemporaryFile() as log:
        try:
            for rank, own in enumerate(arguments):
                numbered = environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                ranks.append(subprocess.Popen([*command, *own], env=numbered, stdout=log, stderr=log))
            while None in (codes := [process.poll() for process in ranks]) and not any(codes):
                time.sleep(0.2)
        finally:
            for process in ranks:
                process.kill()
                process.wait()
        if not all(output.exists() for output in outputs):
            log.seek(0)
            sys.exit(f"{log.read().decode(errors='replace')[-4000:]}\n{script} did not finish: exit codes {codes}.")
