"""Sequence parallelism for a model that wraps its own attention."""
