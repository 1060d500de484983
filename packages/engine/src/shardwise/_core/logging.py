"""The one logger that all packages write to."""

import logging
import sys


class _Console(logging.Handler):
    """Writes to standard error, unless the program has set up logging of its own, which then gets the lines."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
            sys.stderr.write(f"[shardwise] {level}{self.format(record)}\n")


logger = logging.getLogger("shardwise")
logger.addHandler(_Console())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
