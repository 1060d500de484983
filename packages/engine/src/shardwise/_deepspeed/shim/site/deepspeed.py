"""Shardwise, under the name that libraries import. `deepspeed.x` is the very module `shardwise.x`."""

from __future__ import annotations

import functools as _functools
import sys as _sys
import typing as _typing

try:
    import shardwise as _shardwise
except ModuleNotFoundError as _error:
    _error.msg += f". `import deepspeed` is redirected to Shardwise, so install that for {_sys.executable}."
    raise

from shardwise import git_version_info as _release
from shardwise._deepspeed.shim import _imports, _trl

__version__ = version = _release.version
__version_major__, __version_minor__, __version_patch__ = map(int, version.split("."))
__git_hash__ = git_hash = _release.git_hash
__git_branch__ = git_branch = _release.git_branch
__all__ = [name for name in _shardwise.__all__ if name != "__version__"]
__path__: list[str] = []  # A package, whose modules all come from the finder.

_imports.install()


@_functools.wraps(_shardwise.initialize)
def initialize(*args: _typing.Any, **kwargs: _typing.Any) -> _typing.Any:
    result = _shardwise.initialize(*args, **kwargs)
    _trl.adapt()
    if result[0].global_rank == 0:
        _announce()
    return result


@_functools.cache
def _announce() -> None:
    # Not on import, which Accelerate does in jobs that use no engine, nor through the logger, which Trainer silences.
    line = f"[shardwise] The engine is Shardwise {_shardwise.__version__}, standing in for DeepSpeed {__version__}."
    print(line, file=_sys.stderr, flush=True)


def __getattr__(name: str) -> _typing.Any:
    return _imports.attribute(_shardwise, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
