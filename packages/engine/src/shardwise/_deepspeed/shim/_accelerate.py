"""Let Accelerate see CPU ranks. Nothing of it is patched, and on GPUs nothing here has any effect."""

from __future__ import annotations

import sys

import torch.distributed as dist


def note_backend() -> None:
    """Name the running backend to a `PartialState` that is being built for DeepSpeed and has found none.

    Accelerate knows no backend for DeepSpeed on CPUs. It starts the ranks through `deepspeed.comm` all the same, but
    then counts one process, so that every rank would read the same data and write the same files.
    """
    partial_state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    state = getattr(partial_state, "_shared_state", None)
    if isinstance(state, dict) and state.get("backend", "") is None and "num_processes" not in state:
        state["backend"] = str(dist.get_backend())
