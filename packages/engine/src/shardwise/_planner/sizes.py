"""Numbers of bytes, as people write them."""

from __future__ import annotations

import math
import re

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


def show_size(size: float) -> str:
    """In the decimal units that `parse_size` reads."""
    for power in (4, 3, 2, 1):
        if size >= 1000**power:
            return f"{size / 1000**power:.1f} {_PREFIXES[power - 1].upper()}B"
    return f"{size:.0f} B"
