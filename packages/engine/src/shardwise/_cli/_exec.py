"""Run any command, such as torchrun or accelerate launch, with `import deepspeed` giving Shardwise."""

from __future__ import annotations

import argparse
import os
import signal
import sys

from shardwise._cli._usage import UsageError
from shardwise._deepspeed.shim import environment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -- COMMAND [ARGUMENTS]"
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command or not command[0]:
        raise UsageError("no command to run: name one, as in `shardwise exec -- torchrun train.py`")
    sys.stdout.flush()
    # Python ignores these, and the command would inherit that.
    ignored = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        # The command takes this process's place, so signals and the exit code need no forwarding.
        os.execvpe(command[0], command, environment(os.environ))
    except OSError as error:
        for number, handler in ignored.items():
            signal.signal(number, handler)
        cure = "launch a script with `shardwise run`" if command[0].endswith(".py") else "check its name and PATH"
        raise UsageError(f"cannot execute {command[0]} ({error.strerror}): {cure}") from None
