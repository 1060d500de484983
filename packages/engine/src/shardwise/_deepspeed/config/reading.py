"""Turns a file or a mapping into plain data, within limits of size and depth."""

from __future__ import annotations

import base64
import enum
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import hjson
import torch

from shardwise._deepspeed.config.findings import ConfigError, Findings, join, show

MAX_BYTES = 2**20
MAX_DEPTH = 32

# Python's own words are here because json.dump writes Infinity, and people paste dicts from scripts.
_WORDS: Mapping[str, Any] = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_NUMBER = r"[-+]?(?:(?:(?:0|[1-9][0-9]{0,99})(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|Infinity)|NaN"
_LITERAL = re.compile(rf"({'|'.join(_WORDS)}|{_NUMBER})[ \t]*(?=[,\]}}#\r\n]|//|/\*|\Z)")
_REST_OF_LINE = re.compile(r"[^\r\n]*")
_JSON_PUNCTUATION = re.compile(r"""[,{}\[\]";“”]|^:""")
# A bare key alone on its line, and below it a deeper key or a list item. Hjson would take that line for a string.
_YAML_SECTION = re.compile(r"^( *)(\w+): *(?:#.*)?\n(?: *(?:#.*)?\n)*\1(?: +\w+:\s| *- )", re.MULTILINE)


class _Pairs(list[tuple[str, Any]]):
    """An object as it was written, so that a duplicate key can be reported with its whole path."""


class FetchedOnce(os.PathLike[str]):
    """A config's path, for a caller that reads it several times. A pipe gives its content only once."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.fsdecode(path)
        self.fetched = _fetch(self._path)

    def __fspath__(self) -> str:
        return self._path


def read(source: object, findings: Findings) -> tuple[dict[str, Any], str]:
    """A private copy of the config, and what to call it in messages."""
    if isinstance(source, Mapping):
        origin = "the config"
        parsed = source
    elif isinstance(source, (str, os.PathLike)):
        origin, content = source.fetched if isinstance(source, FetchedOnce) else _fetch(os.fsdecode(source))
        parsed = _parse(_decode(content, origin), origin)
    else:
        raise ConfigError(f"the config must be a dict or the path of a JSON file, not {type(source).__name__}")
    data = _Copier(findings, origin).copy(parsed, "", 1)
    if not isinstance(data, dict):
        raise ConfigError(f"{origin} must hold one JSON object, {{...}}, but holds {show(data)}")
    return data, origin


def _too_large(origin: str) -> ConfigError:
    return ConfigError(f"{origin} is larger than 1 MB; a config holds only settings, so check that it is the right one")


def _too_deep(origin: str) -> ConfigError:
    return ConfigError(f"{origin} is nested more than {MAX_DEPTH} levels deep; no setting needs that, so flatten it")


def _fetch(name: str) -> tuple[str, bytes]:
    try:
        with open(name, "rb") as file:
            content = file.read(MAX_BYTES + 1)
        origin = name
    except (OSError, ValueError) as error:
        # DeepSpeed's launcher can pass the config itself, in base64, where a path is expected.
        origin = "the base64 config"
        try:
            content = base64.b64decode(name, altchars="-_", validate=True)
        except ValueError:
            content = b""
        if not (content.strip().startswith(b"{") and content.strip().endswith(b"}")):
            reason = getattr(error, "strerror", None) or error
            raise ConfigError(
                f"cannot read the config file {show(name)}: {reason}; pass the path of a JSON file, or a dict"
            ) from None
    if len(content) > MAX_BYTES:
        raise _too_large(origin)
    return origin, content


def _decode(content: bytes, origin: str) -> str:
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{origin}, line {line}: not {error.encoding.upper()} text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _scan_unquoted(_decoder: object, text: str, start: int) -> tuple[Any, int]:
    """Hjson takes the rest of the line for a string, which would swallow a typo and the keys that follow it."""
    if literal := _LITERAL.match(text, start):
        word = literal[1]
        if word in _WORDS:
            return _WORDS[word], literal.end()
        return (int(word) if word.lstrip("+-").isdigit() else float(word)), literal.end()
    line = _REST_OF_LINE.match(text, start)
    assert line is not None  # The pattern matches the empty string.
    value = line[0].strip()
    if not value or _JSON_PUNCTUATION.search(value):
        problem = f"cannot read the value {show(value)}; put text in straight double quotes and a comma after a value"
        raise hjson.HjsonDecodeError(problem, text, start)
    return value, line.end()


def _parse(text: str, origin: str) -> Any:
    if not text.strip():
        raise ConfigError(f'{origin} is empty; the smallest config is {{"train_micro_batch_size_per_gpu": 1}}')
    if section := _YAML_SECTION.search(text):
        line = text.count("\n", 0, section.start()) + 1
        raise ConfigError(
            f"{origin}, line {line}: {show(section[2])} is an indented section of YAML, but a config file is JSON; "
            "put braces around each section, or pass the dict that yaml.safe_load gives"
        )
    decoder = hjson.HjsonDecoder(object_pairs_hook=_Pairs)
    decoder.parse_tfnns = _scan_unquoted
    decoder.scan_once, decoder.scan_object_once = hjson.decoder.make_scanner(decoder)
    try:
        return decoder.decode(text)
    except hjson.HjsonDecodeError as error:
        line = error.lineno
        problem = error.msg.replace("%r", repr(text[error.pos : error.pos + 1]))
        if "(eof)" in problem:
            problem = "the file ends too early; close every '{' with '}'"
        elif problem == "Extra data":
            problem = "there is text outside the outermost {...}; remove it, or the '}' that closes the config early"
    except IndexError:  # Hjson runs off the end of the text.
        line = text.count("\n") + 1
        problem = "the file ends too early; close every comment, string and bracket"
    except RecursionError:
        raise _too_deep(origin) from None
    raise ConfigError(f"{origin}, line {line}: broken JSON: {problem}")


class _Copier:
    """Copies nested containers. The limits also stop a mapping that contains itself."""

    def __init__(self, findings: Findings, origin: str) -> None:
        self._findings = findings
        self._origin = origin
        self._bytes_left = MAX_BYTES

    def copy(self, value: Any, path: str, depth: int) -> Any:
        self._spend(1 + len(value) if isinstance(value, (str, bytes)) else 1)
        if isinstance(value, enum.Enum):
            value = value.value
        elif hasattr(value, "shape") and hasattr(value, "tolist"):  # From NumPy or torch.
            self._spend(math.prod(value.shape))
            value = value.tolist()
        if isinstance(value, (str, bytes)) or not isinstance(value, (Mapping, Sequence)):
            return _scalar(value)
        if depth > MAX_DEPTH:
            raise _too_deep(self._origin)
        if not isinstance(value, (Mapping, _Pairs)):
            return [self.copy(item, path, depth + 1) for item in value]
        section: dict[str, Any] = {}
        pairs = value.items() if isinstance(value, Mapping) else value
        for name, item in pairs:
            key = str(name)
            self._spend(len(key))
            if key in section:
                self._findings.error(join(path, key), "duplicate key; keep only one of them")
            section[key] = self.copy(item, join(path, key), depth + 1)
        return section

    def _spend(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise _too_large(self._origin)


def _scalar(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, torch.dtype):
        return str(value)
    return value  # A function stays one: LambdaLR takes it as a parameter.
