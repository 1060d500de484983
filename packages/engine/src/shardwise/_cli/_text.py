"""The text that the demo learns, and the text that it shows."""

from __future__ import annotations

import codecs
import locale
import sysconfig
import unicodedata
from pathlib import Path

from shardwise._cli._usage import UsageError

SMALLEST = 1024
# The demo samples a small part of this much, so more would only cost memory.
LARGEST = 32 * 2**20


def library_source() -> tuple[bytes, str]:
    """The top-level modules of Python's own library, and a name for them."""
    text = b"\n".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    if len(text) < SMALLEST:
        raise UsageError("this Python comes without its library's source: give some text with --text FILE")
    return text, "Python's library source"


def read_text(path: Path) -> tuple[bytes, str]:
    """A file's text as UTF-8, and a name for it that says how it was read."""
    try:
        with path.open("rb") as file:
            raw = file.read(LARGEST)
    except OSError as error:
        raise UsageError(f"cannot read {path} ({error.strerror}): give --text the path of a text file") from None
    encoding = _encoding(raw)
    text = raw.decode(encoding, errors="replace").replace("\r\n", "\n")
    if not text.strip():
        raise UsageError(f"{path} is empty: give --text a file with at least {SMALLEST} bytes of text")
    start = text[:4096]
    if sum(char < " " and char not in "\t\n\r\f\x1b" for char in start) > len(start) // 20:
        raise UsageError(f"{path} is not plain text: unpack it or export its text first")
    if len(data := text.encode()) < SMALLEST:
        raise UsageError(f"{path} has only {len(data)} bytes of text: give --text a file with at least {SMALLEST}")
    name = f"the start of {path}" if len(raw) == LARGEST else str(path)
    return data, name if encoding == "utf-8-sig" else f"{name} (read as {encoding})"


def printable(text: str, encoding: str | None) -> str:
    """Text that is safe to send to a terminal with this encoding. A model can write any byte, escapes included."""
    unsafe = ("Cc", "Cf", "Cs")
    shown = "".join(char if char in "\n\t" or unicodedata.category(char) not in unsafe else "\ufffd" for char in text)
    return shown.encode(encoding or "utf-8", errors="replace").decode(encoding or "utf-8")


def _encoding(raw: bytes) -> str:
    # UTF-32 comes first because its little-endian mark begins with UTF-16's.
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Without a mark, UTF-16 shows by the zero bytes of its spaces and line ends, which all fall on one side.
    even = raw[0:4096:2].count(0)
    odd = raw[1:4096:2].count(0)
    if max(even, odd) > 8 * (min(even, odd) + 1):
        return "utf-16-le" if odd > even else "utf-16-be"
    for encoding in ("utf-8-sig", locale.getpreferredencoding(False)):
        text = raw.decode(encoding, errors="replace")
        # A few damaged characters do not change a file's encoding.
        if text.count("\ufffd") <= (len(text) - len(text.encode("ascii", errors="ignore"))) // 10:
            return encoding
    return "cp1252"
