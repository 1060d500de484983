"""The monorepo's build backend, or plain hatchling in an sdist. A backend has to lie inside its package's folder."""

import runpy
from pathlib import Path

from hatchling.build import *  # noqa: F403

_shared = Path(__file__).resolve().parent.parent.parent / "build_support" / "shardwise_backend.py"
if _shared.is_file():
    _hooks = runpy.run_path(str(_shared))
    globals().update({name: _hooks[name] for name in _hooks["__all__"]})
