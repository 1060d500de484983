"""What makes `import deepspeed` give Shardwise. The folder `site` does nothing until it is put on a path."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Mapping
from pathlib import Path

SITE = Path(__file__).resolve().parent / "site"
# Each of these decides, as it is imported, whether DeepSpeed is installed.
_DECIDE_ON_IMPORT = (
    "trl",
    "peft",
    "transformers.trainer",
    "transformers.integrations.deepspeed",
    "accelerate",
    "lightning.fabric",
    "lightning_fabric",
)


def environment(env: Mapping[str, str]) -> dict[str, str]:
    """A copy of `env` with the shim first on PYTHONPATH and PATH. Applying it twice changes nothing more."""
    return {
        **env,
        "PYTHONPATH": _first(SITE, env.get("PYTHONPATH", "")),
        "PATH": _first(SITE / "bin", env.get("PATH", os.defpath)),
        "SHARDWISE_PYTHON": sys.executable,  # For the `deepspeed` command, which no installer gives a #! line.
    }


def replace_deepspeed() -> None:
    """Make `import deepspeed` give Shardwise, here and in child processes. Call it before importing what uses it."""
    if not _is_active():
        late = [name.partition(".")[0] for name in ("deepspeed", *_DECIDE_ON_IMPORT) if sys.modules.get(name)]
        if late:
            why = "is the real one" if late[0] == "deepspeed" else "has looked for DeepSpeed already"
            raise RuntimeError(
                f"shardwise.replace_deepspeed() came too late: {late[0]} was imported before it, and {why}. "
                f"Move the call above the first import of {', '.join(dict.fromkeys(late))}, and restart the kernel. "
                "A script needs no call if you start it with `shardwise run`."
            )
        sys.path.insert(0, str(SITE))
        importlib.invalidate_caches()
    os.environ.update(environment(os.environ))


def _is_active() -> bool:
    spec = importlib.util.find_spec("deepspeed")
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve().parent == SITE


def _first(folder: Path, search_path: str) -> str:
    # An empty entry means the working directory, so an empty variable must not leave one.
    others = [entry for entry in search_path.split(os.pathsep) if entry != str(folder)] if search_path else []
    return os.pathsep.join([str(folder), *others])
