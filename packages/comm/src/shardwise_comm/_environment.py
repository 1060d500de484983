"""This package's environment variables."""

from __future__ import annotations

import os


def streams_are_deferred() -> bool:
    """Whether `SHARDWISE_STREAMS` asks that transfers show their results only when they are waited on.

    Raises:
        ValueError: The variable is neither "auto" nor "deferred".
    """
    return _choice("SHARDWISE_STREAMS", "auto", "deferred") == "deferred"


def torch_transport_is_forced() -> bool:
    deferred = streams_are_deferred()
    return _choice("SHARDWISE_TRANSPORT", "auto", "torch") == "torch" or deferred


def _choice(variable: str, *choices: str) -> str:
    value = os.environ.get(variable, "").strip().lower() or choices[0]
    if value not in choices:
        raise ValueError(f"{variable} is '{value}'. Set it to {' or '.join(choices)}, or unset it.")
    return value
