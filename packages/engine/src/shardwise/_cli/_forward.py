"""Choose the variables that go with a job to other hosts."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

from shardwise._cli._placement import read_lines
from shardwise._cli._usage import UsageError, say
from shardwise._deepspeed.shim import SITE

_PREFIXES = (
    *("NCCL_", "GLOO_", "UCX_", "FI_", "MV2_", "CUBLAS_", "OMP_NUM_THREADS", "LD_LIBRARY_PATH"),
    *("PYTHON", "PYTORCH_", "TORCH_", "TORCHINDUCTOR_", "TRITON_", "SHARDWISE_", "DEEPSPEED_", "DS_"),
    *("HF_", "HUGGING", "TRANSFORMERS_", "TOKENIZERS_", "ACCELERATE_", "WANDB_", "MLFLOW_"),
)


def forwarded(env: Mapping[str, str], more_prefixes: tuple[str, ...] = ()) -> dict[str, str]:
    """The usual variables of `env`, then those in the home folder's .deepspeed_env, then the working folder's."""
    chosen = {name: value for name, value in env.items() if name.startswith(_PREFIXES + more_prefixes)}
    # Scripts written for DeepSpeed's launcher may import from the working folder.
    chosen["PYTHONPATH"] = os.pathsep.join(filter(None, (os.getcwd(), env.get("PYTHONPATH"))))
    name = env.get("DS_ENV_FILE") or ".deepspeed_env"
    files = [path for path in dict.fromkeys((Path.home() / name, Path.cwd() / name)) if os.path.isfile(path)]
    if env.get("DS_ENV_FILE") and not files:
        say(f"warning: DS_ENV_FILE names {name}, which does not exist: correct or unset it")
    for path in files:
        chosen |= _read(path)
    # Each host puts its own install's shim on these.
    for variable, shim in (("PYTHONPATH", SITE), ("PATH", SITE / "bin")):
        if variable in chosen:
            chosen[variable] = os.pathsep.join(part for part in chosen[variable].split(os.pathsep) if part != str(shim))
    return chosen


def _read(path: Path) -> dict[str, str]:
    variables = {}
    for number, line in enumerate(read_lines(path), 1):
        if (line := line.strip()) and not line.startswith("#"):
            match = re.fullmatch(r"""(?:export\s+)?([^\s=\0]+)\s*=\s*(["']?)([^\0]*)\2""", line)
            if not match:  # The line is not shown, since it may hold a secret.
                raise UsageError(f"{path}, line {number}: write each variable as `NAME=VALUE`")
            variables[match[1]] = match[3]
            if re.search(r"\$[{(A-Za-z_]", match[3]):
                say(f"warning: {path}, line {number}: the $ in {match[1]} is not expanded: write the value in full")
    return variables
