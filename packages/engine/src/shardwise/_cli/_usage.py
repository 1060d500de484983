"""How the command line talks about bad input: one line, with the cause and the cure."""

from __future__ import annotations

import argparse
import difflib
import re
import sys
from collections.abc import Callable
from typing import NoReturn


class UsageError(Exception):
    """Something that the user can put right. It is shown without a traceback."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")

    def parse(self, arguments: list[str]) -> argparse.Namespace:
        options, unknown = self.parse_known_args(arguments)
        if unknown:
            name = unknown[0].partition("=")[0]
            close = difflib.get_close_matches(name, re.findall(r"--\w+", self.format_help()), n=1, cutoff=0.75)
            self.error(f"unknown argument {name}" + (f" (did you mean {close[0]}?)" if close else ""))
        return options


def whole_number(lowest: int, highest: int | None = None) -> Callable[[str], int]:
    """An argparse type for an integer in a range."""

    def convert(text: str) -> int:
        if re.fullmatch(r"-?[0-9]+", text) and lowest <= int(text) and (highest is None or int(text) <= highest):
            return int(text)
        wanted = f"of at least {lowest}" if highest is None else f"from {lowest} to {highest}"
        raise argparse.ArgumentTypeError(f"expected a whole number {wanted}, not {text!r}")

    return convert


def say(message: str) -> None:
    """Write a message of the launcher's own, on stderr so that stdout stays the script's."""
    print(f"shardwise: {message}", file=sys.stderr, flush=True)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
