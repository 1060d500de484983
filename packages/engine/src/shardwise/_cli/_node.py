"""Run a command on the far side of ssh, for no longer than the launcher lives.

The launcher sends this source and the job on stdin, so that no argument or variable passes through a shell. Each later
line is the name of a signal, and the end of stdin means that the launcher is gone. Only the standard library is
imported: the job's PYTHONPATH may be needed to find anything else.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 35  # torchrun gives the ranks 30.
_IDLE_SECONDS = 3


def main(arguments: list[str], environment: dict[str, str]) -> None:
    node = subprocess.Popen(
        [sys.executable, *arguments],
        env=os.environ | environment,
        stdin=subprocess.DEVNULL,
        preexec_fn=_die_with_parent,  # noqa: PLW1509 (there is no other thread yet)
    )
    threading.Thread(target=_relay_signals, args=(node,), daemon=True).start()
    code = node.wait()
    os._exit(code if code >= 0 else 128 - code)  # An orderly exit would wait for the thread's hold on stdin.


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _kill_after_grace(node: "subprocess.Popen[bytes]") -> None:
    # Once its ranks have finished, torchrun waits for the other nodes in a call that no signal interrupts.
    deadline = time.monotonic() + _GRACE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), open(f"/proc/{node.pid}/task/{node.pid}/children") as ranks:
            if not ranks.read():
                deadline = min(deadline, time.monotonic() + _IDLE_SECONDS)
        time.sleep(0.1)
    node.kill()


def _relay_signals(node: "subprocess.Popen[bytes]") -> None:
    name = "SIGTERM"
    with contextlib.suppress(OSError):
        name = sys.stdin.readline().strip() or name
    node.send_signal(signal.Signals[name])
    threading.Thread(target=_kill_after_grace, args=(node,), daemon=True).start()
    if sys.stdin.readline():  # The user has asked twice.
        node.kill()
