"""From a fresh clone to a training run or a full check, with nothing but Python.

    python3 bootstrap.py demo [ARGUMENTS OF shardwise demo]
    python3 bootstrap.py check [ARGUMENTS OF nox]

Both install into .venv, beside this file, and leave the Python that runs them as it is.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = str(VENV / "bin" / "python")
TORCH = "torch==2.13.0"


def main() -> None:
    command, arguments = sys.argv[1:2], sys.argv[2:]
    if command in (["-h"], ["--help"]):
        print(__doc__)
        return
    if command not in (["demo"], ["check"]):
        sys.exit(__doc__)
    if sys.version_info < (3, 10):  # noqa: UP036 (this file runs before any installer checks the version)
        sys.exit(f"Shardwise needs Python 3.10 or newer and this is {sys.version.split()[0]}: run it with a newer one.")
    make_environment()
    if command == ["demo"]:
        if not succeeds(PYTHON, "-c", "import importlib.metadata as m; m.version('torch')"):
            install("PyTorch", TORCH)
        install("Shardwise and compiling its kernels", "--editable", str(ROOT))
        os.execv(PYTHON, [PYTHON, "-m", "shardwise", "demo", *arguments])
    install("nox", "nox>=2025.2.9")
    os.execv(PYTHON, [PYTHON, "-m", "nox", "--noxfile", str(ROOT / "noxfile.py"), *arguments])


def make_environment() -> None:
    if succeeds(PYTHON, "-m", "pip", "--version"):
        return
    print(f"Creating {VENV}", flush=True)
    if succeeds(sys.executable, "-m", "venv", str(VENV)):
        return
    # Debian and Ubuntu ship venv without the part that adds pip, which the outer pip can stand in for.
    if succeeds(sys.executable, "-m", "venv", "--without-pip", str(VENV)) and succeeds(
        sys.executable, "-m", "pip", "--python", PYTHON, "install", "pip"
    ):
        return
    sys.exit(f"Could not create {VENV}: check that the folder is writable and that python3-venv is installed.")


def install(what: str, *arguments: str) -> None:
    print(f"Installing {what}", flush=True)
    # Only the download of torch is long enough to need pip's progress bars.
    quiet = [] if TORCH in arguments else ["--quiet"]
    if subprocess.call([PYTHON, "-m", "pip", "install", "--disable-pip-version-check", *quiet, *arguments]):
        sys.exit(f"Installing {what} failed: pip gives the reason above.")


def succeeds(*command: str) -> bool:
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True, check=False).returncode == 0


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
