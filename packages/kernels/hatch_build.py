"""Compile csrc/ into the wheel, and carry its sources in the sdist."""

from __future__ import annotations

import importlib.util
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root).resolve()
        # An sdist has csrc/ beside this file; the monorepo has it at the top.
        csrc = root / "csrc" if (root / "csrc").is_dir() else root.parent.parent / "csrc"
        if self.target_name == "sdist":
            build_data["force_include"][str(csrc)] = "csrc"
        elif version == "editable":
            # The objects are kept, so that installing again compiles only what changed.
            _compile(csrc, root / "src" / "shardwise_kernels" / "_lib", csrc.parent / "build" / "editable")
        else:
            self._scratch = tempfile.TemporaryDirectory(prefix="shardwise-kernels-")
            output = Path(self._scratch.name) / "_lib"
            _compile(csrc, output, Path(self._scratch.name) / "objects")
            build_data["force_include"][str(output)] = "shardwise_kernels/_lib"
            build_data["pure_python"] = False
            # The libraries have a C ABI and are loaded by ctypes, so one wheel serves every Python and torch.
            build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self.target_name == "wheel" and version != "editable":
            self._scratch.cleanup()


def _compile(csrc: Path, output: Path, objects: Path) -> None:
    spec = importlib.util.spec_from_file_location("shardwise_csrc_build", csrc / "build.py")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # Dataclasses look their module up while it is being run.
    spec.loader.exec_module(module)
    module.build(output, objects)
