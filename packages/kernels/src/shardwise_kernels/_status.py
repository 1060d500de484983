"""Says which kernels are in use, and why."""

from dataclasses import dataclass

import torch

from shardwise_kernels import _library, _native


@dataclass(frozen=True)
class Status:
    """`cpu` and `cuda` are one line each for people to read; the flags are for programs."""

    cpu: str
    cuda: str
    cpu_native: bool
    cuda_built: bool


def status() -> Status:
    """Report on both libraries, without initialising CUDA."""
    library = _library.load("cpu")
    cpu = f"torch fallback: {library}" if isinstance(library, str) else f"native ({library.sw_variant().decode()})"
    return Status(cpu, _cuda_line(), not isinstance(library, str), _library.path("cuda").exists())


def _cuda_line() -> str:
    library = _library.load("cuda")
    if isinstance(library, str):
        return f"torch fallback: {library}"
    if torch.version.cuda is None:
        return "built (sm_80, sm_90, PTX), but unused: this torch has no CUDA support"
    # Only a device that already holds this process's tensors can be tried without creating a context on it.
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 0:
        library = _native.cuda_library_or_reason(torch.cuda.current_device())
        return f"torch fallback: {library}" if isinstance(library, str) else "native (sm_80, sm_90, PTX)"
    return "built (sm_80, sm_90, PTX); checked against the driver at first use"
