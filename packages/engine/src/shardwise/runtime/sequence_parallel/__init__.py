"""Sequence parallelism in which the script cuts each batch."""
