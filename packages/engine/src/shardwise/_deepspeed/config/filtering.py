"""Keeps the honoured keys of a config, and reports the others."""

from __future__ import annotations

import re
from typing import Any

from pydantic import TypeAdapter, ValidationError

from shardwise._deepspeed.config.findings import Findings, join, show
from shardwise._deepspeed.config.keys import RULES
from shardwise._deepspeed.config.rules import Rule, Support
from shardwise._deepspeed.config.spellings import FLAGS, RENAMED
from shardwise._deepspeed.config.values import is_auto

_COMMENT = re.compile(r"_*comment|//|#|\$schema", re.IGNORECASE)
_SECTIONS = frozenset(path.rpartition(".")[0] for path in RULES) - {""}
_KNOWN = frozenset(
    {*RULES, *_SECTIONS, *RENAMED, *FLAGS, *(join(rule.path, name) for rule in RULES.values() for name in rule.members)}
)
_PLACES = tuple(path.rpartition(".") for path in sorted(_KNOWN))
_UNFILLED = (
    '"auto" is a placeholder that Hugging Face Trainer or Accelerate fills in before it starts the engine, '
    "and nothing has filled it; write the value itself"
)


def is_comment(name: str) -> bool:
    return _COMMENT.match(name) is not None


class KeyFilter:
    def __init__(self, findings: Findings, *, early: bool) -> None:
        """`early` is for a config whose owner has yet to fill in its "auto" values."""
        self._findings = findings
        self._early = early

    def honoured(self, data: dict[str, Any], section: str = "") -> dict[str, Any]:
        """The keys of `data` that `Config` takes. All others end up in the findings."""
        kept: dict[str, Any] = {}
        dotted = []
        for name, value in data.items():
            path = join(section, name)
            rule = RULES.get(path)
            if "." in name and path in _KNOWN:
                dotted.append(path)  # trl adds these. DeepSpeed ignores them, so honouring them would change the run.
            elif "." in name or path not in _KNOWN:
                self._unknown(section, name)
            elif value is None and path != "gradient_clipping":
                continue  # Null clipping could mean "off" or "the default", so it goes on to fail validation.
            elif rule is None:
                if self._is_section(path, value):
                    kept[name] = self.honoured(value, path)
            elif rule.support is not Support.HONOURED:
                self._report(rule, value)
            elif rule.text or self._is_filled(path, value, optional=rule.auto):
                kept[name] = self._filled_params(path, value) if isinstance(value, dict) else value
        if dotted:
            self._findings.notes.append(f"dotted keys are not nested keys, so without effect: {', '.join(dotted)}")
        return kept

    def _filled_params(self, section: str, params: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value
            for name, value in params.items()
            if not is_comment(name) and self._is_filled(join(section, name), value, optional=False)
        }

    def _is_filled(self, path: str, value: Any, *, optional: bool) -> bool:
        if not (is_auto(value) or (isinstance(value, list) and any(map(is_auto, value)))):
            return True
        if self._early and not optional:
            self._findings.unfilled.append(self._findings.written(path))
        elif not optional:
            self._findings.error(path, _UNFILLED)
        return False

    def _is_section(self, path: str, value: Any) -> bool:
        if isinstance(value, dict):
            return True
        if value is not False and self._is_filled(path, value, optional=False):
            first = next((known for known in RULES if known.startswith(path + ".")), None)
            member = first.rpartition(".")[2] if first else RULES[path].switch
            example = f' such as {{"{member}": ...}}' if member else ""
            self._findings.error(path, f"should be a section{example}, but is {show(value)}")
        return False

    def _report(self, rule: Rule, value: Any) -> None:
        findings = self._findings
        name = rule.path
        if rule.kind is not dict:
            value = self._validated(rule.path, rule.kind, value, rule)
        elif (is_auto(value) and rule.support is not Support.REFUSED) or not self._is_section(rule.path, value):
            return
        else:
            value = self._members(rule, value)
            name = findings.spellings.get(join(rule.path, rule.switch or ""), name)
        if rule.support is Support.TUNING:
            if value is not None and value != {}:
                findings.tuning.append(findings.written(name).removeprefix("zero_optimization."))
        elif rule.asks(value):
            if rule.support is Support.REFUSED:
                findings.error(name, rule.why)
            else:
                findings.note(name, f"has no effect: {rule.why}")

    def _members(self, rule: Rule, section: dict[str, Any]) -> dict[str, Any]:
        members = {}
        for name, value in section.items():
            path = join(rule.path, name)
            if path in RULES:
                self._report(RULES[path], value)
            elif is_comment(name) or (rule.members and name not in rule.members):
                self._unknown(rule.path, name)
            else:
                kind = rule.members.get(name, bool if name == "enabled" else Any)
                members[name] = self._validated(path, kind, value, rule)
        return members

    def _validated(self, path: str, kind: Any, value: Any, rule: Rule) -> Any:
        """The value as `kind`, or None if it is unset or wrong."""
        # Whether a refused feature is on cannot be guessed. Any other value here changes nothing, filled or not.
        decisive = rule.support is Support.REFUSED and (path == rule.path or path.endswith(".enabled"))
        if value is None or not self._is_filled(path, value, optional=not decisive):
            return None
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            self._findings.invalid(path, error)
            return None

    def _unknown(self, section: str, name: str) -> None:
        if is_comment(name):
            return
        siblings = [key for parent, _, key in _PLACES if parent == section]
        elsewhere = [join(parent, key) for parent, _, key in _PLACES if key == name]
        # A name that many sections share, such as "enabled", says nothing about where it belongs.
        self._findings.unknown_key(section, name, siblings, elsewhere[0] if len(elsewhere) == 1 else None)
