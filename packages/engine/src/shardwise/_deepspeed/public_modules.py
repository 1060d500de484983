"""Each public module is an attribute of its package, imported on first use, and explains the names that it lacks.

`import deepspeed` loads nearly all of DeepSpeed, so scripts write `deepspeed.runtime.zero.config.X` without importing
that module. Doing the same would cost every job the time. A new public module needs no entry here.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import FrameType, ModuleType
from typing import Any

from shardwise._deepspeed import missing

# It needs another library, whose absence must not break `hasattr`.
_ONLY_BY_IMPORT = "shardwise.lightning"


def install() -> None:
    """Equip the public modules that are imported already, and all that will be."""
    if not any(isinstance(finder, _Public) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Public())
        sys.meta_path.append(_Missing())
    for name, module in list(sys.modules.items()):
        if _is_public(name):
            _equip(module)


def explanation(path: str) -> str:
    """`path` is a full name, under "deepspeed" or "shardwise"."""
    return missing.explain("deepspeed" if missing.is_standing_in() else "shardwise", path.partition(".")[2])


def refuse(path: str) -> None:
    """Stop the import that the calling finder serves. A mere question, through importlib's `find_spec`, gets None."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_name in ("find_spec", "_find_spec"):  # Finders may wrap each other.
        if frame.f_code is importlib.util.find_spec.__code__:
            return
        frame = frame.f_back
    while frame is not None and frame.f_code.co_name.startswith(("_find_and_load", "_call_with_frames_removed")):
        frame = frame.f_back
    # By the `name`, callers such as `pydoc.locate` tell a missing module from a broken one. But with it,
    # `from package import x` would put a message of its own in place of this one.
    is_from_import = frame is not None and frame.f_code.co_name == "_handle_fromlist"
    raise ModuleNotFoundError(explanation(path), name=None if is_from_import else path)


def _is_public(name: str) -> bool:
    return name.partition(".")[0] == "shardwise" and "._" not in name


def _equip(module: ModuleType) -> None:
    own = vars(module).get("__getattr__")

    def find(name: str) -> Any:
        if name == "__path__":  # Only for a package does `from module import name` ask the finders, which explain.
            return []
        path = f"{module.__name__}.{name}"
        may_be_module = name.isidentifier() and _is_public(path) and path != _ONLY_BY_IMPORT
        if may_be_module and "__path__" in vars(module) and (path in sys.modules or importlib.util.find_spec(path)):
            return importlib.import_module(path)
        if own is not None:
            with contextlib.suppress(AttributeError):
                return own(name)
        raise AttributeError(explanation(path))

    vars(module)["__getattr__"] = find


class _EquippingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _equip(module)


class _Public(MetaPathFinder):
    def find_spec(self, fullname: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path) if path and _is_public(fullname) else None
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = _EquippingLoader(fullname, spec.loader.path)
        return spec


class _Missing(MetaPathFinder):
    """Asked last. `from deepspeed.utils import x` looks for `shardwise.utils.x`, so the error is raised for that."""

    def find_spec(self, fullname: str, path: Any = None, target: ModuleType | None = None) -> None:
        if fullname.startswith("shardwise.") and (missing.is_standing_in() or _is_public(fullname)):
            refuse(fullname)
