"""The shape of a row in the table of keys, and the ways to write one."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


class Support(enum.Enum):
    HONOURED = enum.auto()  # A field of `Config`.
    TUNING = enum.auto()  # No effect and nothing lost: such keys share one note.
    NO_EFFECT = enum.auto()  # Asks for something that is missing: a note of its own.
    REFUSED = enum.auto()  # Training without it would be wrong: an error.


@dataclass(frozen=True)
class Rule:
    """What happens to one key, or to one whole section."""

    path: str
    support: Support
    why: str
    kind: Any = Any  # The pydantic type of a key that is not honoured; `dict` for a section.
    off: tuple[Any, ...] = ()  # Values of the key, or of the section's switch, that ask for nothing.
    switch: str | None = None  # The member that turns a section on. With none, any member that is on does.
    members: Mapping[str, Any] = field(default_factory=dict)  # Name -> type. With none, the content is not checked.
    auto: bool = False  # Whether an honoured key takes "auto" to mean its default.
    text: bool = False  # Whether an honoured key is a name, which may well be "auto".

    def asks(self, value: Any) -> bool:
        """Whether a validated value asks for the feature."""
        if self.kind is dict:
            if self.switch is None:
                return _wants_something(value)
            value = value.get(self.switch)
        return value is not None and value not in self.off


def _wants_something(value: Any) -> bool:
    """Whether anything in a section without a switch of its own is turned on."""
    if not isinstance(value, dict):
        return bool(value)
    for switch in ("enabled", "deepcompile"):
        if switch in value:
            return bool(value[switch])
    if "disable" in value:
        return not value["disable"]
    if "shared_parameters" in value:  # Each compression method keeps its switch there.
        return _wants_something(value["shared_parameters"])
    return any(_wants_something(item) for item in value.values())


def honoured(path: str, meaning: str, *, auto: bool = False, text: bool = False) -> Rule:
    return Rule(path, Support.HONOURED, meaning, auto=auto, text=text)


def key(path: str, support: Support, why: str, kind: Any = bool, off: tuple[Any, ...] = (False,)) -> Rule:
    return Rule(path, support, why, kind, off)


def section(
    path: str,
    support: Support,
    why: str,
    others: str = "",
    *,
    switch: str | None = "enabled",
    off: tuple[Any, ...] = (False,),
    **typed: Any,
) -> Rule:
    """`typed` gives members with their types; `others` names those that take any value."""
    members = {**dict.fromkeys(others.split(), Any), **typed}
    if members and switch:
        members.setdefault(switch, bool)
    return Rule(path, support, why, dict, off, switch, members)
