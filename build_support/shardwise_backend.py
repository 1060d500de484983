"""hatchling, taught where this monorepo's packages find each other.

Each pyproject.toml names its siblings by version range, as a published wheel would. None is on an index, so an
installer must never go looking for them there:

- From a folder, the installer is told that each sibling is the neighbouring folder. The wheel keeps the ranges,
  since a path in a wheel would be dead on any other machine.
- From a git URL, each sibling is the same commit of the same repository, in the wheel too: pip caches the wheel
  of a pinned commit and next time reads that without asking this backend.
- An editable install requires no siblings and puts their source folders on the path beside its own.
"""

from __future__ import annotations

import copy
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ROOT / "packages"


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: Any = None) -> str:
    origin = _git_origin()
    builder = _from_git(origin) if origin else _builder(lambda name: f"shardwise-{name} @ {(PACKAGES / name).as_uri()}")
    return _write_metadata(builder, metadata_directory)


def build_wheel(wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None) -> str:
    origin = _git_origin()
    # A token in the URL must not be stored in the wheel.
    builder = _from_git(re.sub(r"^(https?://)[^/]*@", r"\1", origin)) if origin else WheelBuilder(str(_package()))
    return _build(builder, wheel_directory, "standard")


def build_sdist(sdist_directory: str, config_settings: Any = None) -> str:
    return _build(SdistBuilder(str(_package())), sdist_directory, "standard")


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return ["editables", "ninja"]


def prepare_metadata_for_build_editable(metadata_directory: str, config_settings: Any = None) -> str:
    return _write_metadata(_editable(), metadata_directory)


def build_editable(wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None) -> str:
    if PACKAGES / "kernels" in _with_siblings(_package()):
        with tempfile.TemporaryDirectory() as unused:  # Wanted for its hook, which compiles csrc/ in place.
            _build(WheelBuilder(str(PACKAGES / "kernels")), unused, "editable")
    return _build(_editable(), wheel_directory, "editable")


def _package() -> Path:
    here = Path.cwd().resolve()
    return PACKAGES / "engine" if here == ROOT else here


def _config(package: Path) -> dict[str, Any]:
    return copy.deepcopy(WheelBuilder(str(package)).raw_config)


def _sibling(requirement: str) -> str | None:
    """The folder under packages/ that a requirement names, if it names one."""
    match = re.match(r"shardwise-([a-z-]+)", requirement)
    return match[1] if match else None


def _with_siblings(package: Path) -> set[Path]:
    names = filter(None, map(_sibling, _config(package)["project"]["dependencies"]))
    return {package}.union(*(_with_siblings(PACKAGES / name) for name in names))


def _builder(locate: Callable[[str], str]) -> WheelBuilder:
    """A builder whose requirement for each sibling is `locate(folder name)`."""
    config = _config(_package())
    project = config["project"]
    project["dependencies"] = [locate(name) if (name := _sibling(need)) else need for need in project["dependencies"]]
    config["tool"]["hatch"]["metadata"] = {"allow-direct-references": True}
    return WheelBuilder(str(_package()), config=config)


def _from_git(origin: str) -> WheelBuilder:
    commit = _git("rev-parse", "HEAD")
    return _builder(lambda name: f"shardwise-{name} @ git+{origin}@{commit}#subdirectory=packages/{name}")


def _editable() -> WheelBuilder:
    config, packages = _config(_package()), sorted(_with_siblings(_package()))
    needs = {need for package in packages for need in _config(package)["project"]["dependencies"]}
    config["project"]["dependencies"] = sorted(need for need in needs if not _sibling(need))
    config["tool"]["hatch"]["build"]["dev-mode-dirs"] = [str(package / "src") for package in packages]
    return WheelBuilder(str(_package()), config=config)


def _git_origin() -> str | None:
    """The repository's URL, if this tree is pip's throwaway clone of it."""
    temporary = re.compile(r"pip-(req-build|install|wheel|download|lock)-\w{8}")
    if not (ROOT / ".git").exists() or not any(temporary.fullmatch(path.name) for path in (ROOT, ROOT.parent)):
        return None
    origin = _git("config", "remote.origin.url")
    # An older pip, such as 23.2, rejects a requirement whose git URL has no host.
    return origin.replace("file:///", "file://localhost/") if "://" in origin else None


def _git(*arguments: str) -> str:
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, capture_output=True, text=True).stdout.strip()


def _write_metadata(builder: WheelBuilder, directory: str) -> str:
    folder = Path(directory) / f"{builder.artifact_project_id}.dist-info"
    folder.mkdir(exist_ok=True)
    (folder / "METADATA").write_text(builder.config.core_metadata_constructor(builder.metadata), encoding="utf-8")
    return folder.name


def _build(builder: SdistBuilder | WheelBuilder, directory: str, version: str) -> str:
    return os.path.basename(next(builder.build(directory=directory, versions=[version])))
