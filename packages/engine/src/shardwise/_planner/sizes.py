"""Numbers of bytes, as people write them."""

from __future__ import annotations

import math
import re

from shardwise._core.settings import MemoryBudget

_PREFIXES = "kmgtp"
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]+)?) *(?:([kmgtp])(i?))?b?", re.IGNORECASE)


def parse_size(value: object) -> int:
    """A number of bytes, or text: K, M, G, T and P are powers of 1000, and Ki, Mi and so on of 1024."""
    size = 0.0
    if isinstance(value, int | float) and not isinstance(value, bool):
        size = value
    elif isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        number, prefix, binary = match.groups()
        base = 1024 if binary else 1000
        power = _PREFIXES.index(prefix.lower()) + 1 if prefix else 0
        size = float(number) * base**power
    if not 1024 <= size < math.inf:  # A bare 80 is surely not meant as bytes.
        raise ValueError("should be a size of at least 1KiB, such as 80GB, 80GiB or 512M")
    return round(size)


def parse_budget(value: object) -> MemoryBudget:
    word = value.strip().lower() if isinstance(value, str) else None
    if word == "min":
        return "min"
    if word == "auto":
        return "auto"
    try:
        return parse_size(value)
    except ValueError as error:
        raise ValueError(f'{error}, or "min" or "auto"') from None


def write_budget(budget: MemoryBudget | None) -> int | str | None:
    """For a config: in the largest unit that gives it exactly."""
    for unit in ("GB", "GiB", "MB", "MiB"):
        if isinstance(budget, int) and budget % (size := parse_size(f"1{unit}")) == 0:
            return f"{budget // size}{unit}"
    return budget


def parse_bandwidth(value: object) -> float:
    """Bytes per second, or text: a size such as 50GB/s, or bits such as 400Gbit/s. The "/s" may be left out."""
    bits = 1
    if isinstance(value, str):
        text = re.sub(r"(/s|ps)$", "", value.strip(), flags=re.IGNORECASE)
        if re.fullmatch(r"[0-9. ]+[kmgtp]i?", text, re.IGNORECASE):  # A link of "400G" is one of bits.
            raise ValueError(f"could be bytes or bits. Write {text}B/s or {text}bit/s")
        value, found = re.subn(r"(bits?|(?-i:b))$", "", text, flags=re.IGNORECASE)
        bits = 8 if found else 1
    try:
        return parse_size(value) / bits
    except ValueError:
        raise ValueError("should be a bandwidth such as 300GB/s or 100Gbit/s") from None


def show_seconds(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 0.1 else f"{1000 * seconds:.3g} ms"


def show_size(size: float, *, round_up: bool = False) -> str:
    """In the decimal units that `parse_size` reads."""
    for power in (4, 3, 2, 1):
        if size >= 1000**power:
            number = size / 1000**power
            return f"{math.ceil(10 * number) / 10 if round_up else number:.1f} {_PREFIXES[power - 1].upper()}B"
    return f"{size:.0f} B"
