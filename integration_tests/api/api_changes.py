"""Tells changes that break a user's code from those that only add. A description is {name: what it is}."""

import ast
import re
from inspect import Parameter
from typing import NamedTuple

# What a description may become, since all that worked before still does.
_WIDER = {
    "property": ("attribute",),
    "refused": ("accepted", "honoured"),
    "accepted": ("honoured",),
}


class Changes(NamedTuple):
    """Each entry is a line for people, which begins with the name."""

    breaks: list[str]
    additions: list[str]


def compare(old, new):
    breaks, additions = [], []
    for name in sorted(old.keys() | new.keys()):
        if old.get(name) == "refused" and name not in new and any(key.startswith(f"{name}.") for key in new):
            additions.append(f"{name} now has keys of its own")
        elif name not in new:
            breaks.append(f"{name} is gone; it was: {old[name]}")
        elif name not in old:
            command = name.rpartition(" ")[0]
            if new[name].endswith(", required") and command in old:
                breaks.append(f"{name} is new and required")
            else:
                additions.append(f"{name} is new: {new[name]}")
        elif old[name] != new[name]:
            change = f"{name} changed from {old[name]} to {new[name]}"
            now = new[name]
            if now.startswith("is ") and not old[name].startswith("is "):  # It is now a twin: judge it by the other.
                now = new.get(now.removeprefix("is "), now)
            if now != old[name] and (reason := _why_incompatible(old[name], now)):
                breaks.append(f"{change}: {reason}")
            else:
                additions.append(change)
    return Changes(breaks, additions)


def _why_incompatible(old, new):
    calls = [re.fullmatch(r"(\w+)(\(.*\))", fact) for fact in (old, new)]
    if all(calls) and calls[0][1] == calls[1][1]:
        return _why_calls_break(_arguments(calls[0][2]), _arguments(calls[1][2]))
    if new.startswith(_WIDER.get(old, ())):
        return None
    if old.endswith(", required") and new.startswith(old.removesuffix(", required")):
        return None
    return "it no longer means the same"


class _Argument(NamedTuple):
    name: str
    kind: int
    position: int | None
    default: str | None


def _arguments(signature):
    node = ast.parse(f"def function{signature}: ...").body[0].args
    positional = [*node.posonlyargs, *node.args]
    defaults = [None] * (len(positional) - len(node.defaults)) + node.defaults
    found = []
    for position, (argument, default) in enumerate(zip(positional, defaults, strict=True)):
        kind = Parameter.POSITIONAL_ONLY if argument in node.posonlyargs else Parameter.POSITIONAL_OR_KEYWORD
        found.append(_Argument(argument.arg, kind, position, default and ast.unparse(default)))
    for argument, default in zip(node.kwonlyargs, node.kw_defaults, strict=True):
        found.append(_Argument(argument.arg, Parameter.KEYWORD_ONLY, None, default and ast.unparse(default)))
    if node.vararg:
        found.append(_Argument("*", Parameter.VAR_POSITIONAL, len(positional), "()"))
    if node.kwarg:
        found.append(_Argument("**", Parameter.VAR_KEYWORD, None, "{}"))
    return found


def _why_calls_break(old, new):
    """Why some call that fits the old arguments would fail, or mean something else, with the new ones."""
    unmatched = list(new)
    for before in old:
        after = next((argument for argument in new if _is_counterpart(before, argument)), None)
        if after is None:
            return f"`{before.name}` is no longer taken"
        if before.position is not None and after.position != before.position:
            return f"`{before.name}` is no longer taken at position {before.position}"
        if before.default is not None and after.default != before.default:
            return f"the default of `{before.name}` changed"
        unmatched.remove(after)
    return next((f"`{argument.name}` is new and required" for argument in unmatched if argument.default is None), None)


def _is_counterpart(before, after):
    if before.kind == Parameter.POSITIONAL_ONLY:  # Callers never saw its name.
        return after.position == before.position and after.kind != Parameter.VAR_POSITIONAL
    return after.name == before.name and after.kind != Parameter.POSITIONAL_ONLY
