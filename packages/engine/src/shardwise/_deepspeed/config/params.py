"""Checks the keyword arguments of an optimizer or a scheduler."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from shardwise._deepspeed.config.findings import Findings, join
from shardwise._deepspeed.config.values import Real


def arguments_of(constructor: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The constructor's arguments after the first, which the engine supplies."""
    return dict(list(inspect.signature(constructor).parameters.items())[1:])


def kind_of(argument: inspect.Parameter, value: Any) -> Any:
    """A type for an argument of torch's. Its annotations are too loose, but text where a number belongs is plain."""
    if isinstance(argument.default, bool):
        return bool
    is_number = isinstance(argument.default, (int, float))
    return Real if is_number and (isinstance(value, (str, bool)) or value != value) else Any


def checked(
    section: str, params: Mapping[str, Any], kinds: Mapping[str, Any], findings: Findings, spare: Collection[str] = ()
) -> dict[str, Any]:
    """The valid parameters among `params`. Those in `spare` are known but change nothing."""
    valid = {}
    for name, value in params.items():
        path = join(section, name)
        if name in spare:
            findings.tuning.append(path)
        elif name not in kinds:
            findings.unknown_key(section, name, kinds)
        else:
            try:
                valid[name] = TypeAdapter(kinds[name]).validate_python(value)
            except ValidationError as error:
                findings.invalid(path, error)
    return valid
