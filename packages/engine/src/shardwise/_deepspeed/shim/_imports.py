"""Answer `import deepspeed.x` with `shardwise.x`, or with an error that names what is missing."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

from shardwise._deepspeed.public_modules import explanation, refuse


def install() -> None:
    if not any(isinstance(finder, _Aliases) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Aliases())


def attribute(package: ModuleType, name: str) -> Any:
    """`deepspeed.NAME`, where `package` is `shardwise`."""
    if name.startswith("_"):
        raise AttributeError(explanation(f"deepspeed.{name}"))
    return getattr(package, name)


class _Aliases(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, rest = fullname.partition(".")
        if package != "deepspeed" or not rest:
            return None
        if "._" in fullname or importlib.util.find_spec(f"shardwise.{rest}") is None:
            refuse(fullname)
            return None
        ours = importlib.import_module(f"shardwise.{rest}")
        return ModuleSpec(fullname, self, origin=ours.__file__, loader_state=ours)

    def get_code(self, fullname: str) -> CodeType | None:
        """For `python -m deepspeed.x`."""
        spec = self.find_spec(fullname)
        assert spec is not None
        code: CodeType | None = spec.loader_state.__loader__.get_code(spec.loader_state.__name__)
        return code

    def exec_module(self, module: ModuleType) -> None:
        # Python returns whatever is in sys.modules afterwards. Handing it ours earlier would overwrite its __spec__.
        assert module.__spec__ is not None
        sys.modules[module.__name__] = module.__spec__.loader_state
