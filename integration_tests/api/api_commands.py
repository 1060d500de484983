"""The commands with their flags, from the parsers that they really build."""

import argparse
import contextlib
from unittest import mock

from api_python import expression

import shardwise
from shardwise import _cli
from shardwise._deepspeed import shim
from shardwise.utils import zero_to_fp32

_VALUES = {None: "a value", 0: "no value", "?": "a value or none", "+": "values", "*": "any values", "...": "the rest"}


def describe_commands():
    """{"$ command --flag": what it takes}"""
    facts = {f"$ {path.name}": "command" for path in (shim.SITE / "bin").iterdir()}
    for name in _cli._COMMANDS:
        facts |= _describe_parser(f"$ shardwise {name}", _parser_of(_cli.main, [name]))
    facts |= _describe_parser("$ python -m shardwise.utils.zero_to_fp32", _parser_of(zero_to_fp32.main, []))
    facts |= _describe_parser("$ add_config_arguments", shardwise.add_config_arguments(argparse.ArgumentParser()))
    with contextlib.redirect_stdout(None):
        if _cli.main(["--version"]) == 0:
            facts["$ shardwise --version"] = "takes no value"
    return facts


class _Built(BaseException):
    pass


def _parser_of(main, arguments):
    def stop(parser, *_):
        raise _Built(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
            main(arguments)
    except _Built as built:
        return built.args[0]
    raise AssertionError(f"{arguments} ran without parsing its arguments")


def _describe_parser(command, parser):
    facts = {command: "command"}
    position = 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                facts |= _describe_parser(f"{command} {name}", subparser)
        elif not isinstance(action, argparse._HelpAction):
            if not action.option_strings:
                position += 1
            for flag in action.option_strings or [f"<{position}>"]:
                facts[f"{command} {flag}"] = _describe_action(action)
                facts |= {f"{command} {flag}={choice}": "choice" for choice in action.choices or ()}
    return facts


def _describe_action(action):
    words = "takes a choice" if action.choices else f"takes {_VALUES.get(action.nargs, action.nargs)}"
    if action.default is not None:
        words += f", default {expression(action.default)}"
    # What argparse calls required differs between versions for a positional argument.
    is_required = action.required if action.option_strings else action.nargs in (None, "+")
    return f"{words}, required" if is_required else words
