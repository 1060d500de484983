"""What makes `import deepspeed` give Shardwise. The folder `site` does nothing until it is put on a path."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

SITE = Path(__file__).resolve().parent / "site"


def environment(env: Mapping[str, str]) -> dict[str, str]:
    """A copy of `env` with the shim first on PYTHONPATH and PATH. Applying it twice changes nothing more."""
    return {
        **env,
        "PYTHONPATH": _first(SITE, env.get("PYTHONPATH", "")),
        "PATH": _first(SITE / "bin", env.get("PATH", os.defpath)),
    }


def _first(folder: Path, search_path: str) -> str:
    # An empty entry means the working directory, so an empty variable must not leave one.
    others = [entry for entry in search_path.split(os.pathsep) if entry != str(folder)] if search_path else []
    return os.pathsep.join([str(folder), *others])
