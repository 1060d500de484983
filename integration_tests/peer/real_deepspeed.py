"""Run a script on two ranks with real DeepSpeed, which the other tests must not find."""

from __future__ import annotations

import fcntl
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

DEEPSPEED = "deepspeed==0.20.3"
LAUNCH = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2"]


def peer_python(tmp_path_factory) -> Path:
    """A Python with this one's packages and DeepSpeed. All of a run's workers share it."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "peer"
    python = folder / "bin" / "python"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "ready").exists():
            venv.create(folder, symlinks=True)
            ours = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
            (next(folder.glob("lib/*/site-packages")) / "tests.pth").write_text(ours)
            subprocess.run([python, "-m", "pip", "install", "--no-compile", DEEPSPEED], check=True, timeout=600)
            (folder / "ready").touch()
    return python


def run_with_deepspeed(tmp_path_factory, script: Path, *arguments: object) -> None:
    """`SHARDWISE_PEER` may name a folder that DeepSpeed is installed in, which saves installing it."""
    # DeepSpeed compiles its operators with the ninja that it finds on PATH.
    variables = {"DS_ACCELERATOR": "cpu", "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    if installed := os.environ.get("SHARDWISE_PEER"):
        variables["PYTHONPATH"] = installed
    python = sys.executable if installed else peer_python(tmp_path_factory)
    command = [python, *LAUNCH, script, *map(str, arguments)]
    subprocess.run(command, env=os.environ | variables, check=True, timeout=900)
