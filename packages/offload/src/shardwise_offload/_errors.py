"""The package's one error."""


class OffloadError(RuntimeError):
    """A store has no room, or its disk cannot be used."""
