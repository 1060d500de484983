"""Build the CUDA kernels, test them, train on one GPU against plain PyTorch, and time the step. See docs/gpu.md."""

from __future__ import annotations

import argparse
import importlib
import os
import platform
import shlex
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from gpu_part import ROOT, Context, Row

# Name, module and function. A module is imported only when its part starts, so a broken one fails alone.
PARTS = [
    ("build", "gpu_kernels", "build"),
    ("kernels", "gpu_kernels", "kernels_are_native"),
    ("tests", "gpu_kernels", "package_tests"),
    ("two-ranks", "gpu_training", "two_ranks"),
    ("two-ranks-nccl", "gpu_training", "two_ranks_over_nccl"),
    ("one-rank", "gpu_training", "one_rank"),
    ("late-streams", "gpu_training", "late_streams"),
    ("optimizers", "gpu_optimizers", "optimizers"),
    ("graphs", "gpu_optimizers", "graphs"),
    ("offload", "gpu_offload", "offload"),
    ("compile", "gpu_compile", "compiled"),
    ("budgets", "gpu_compile", "budgets"),
    ("memory-budget", "gpu_savings", "memory_budget"),
    ("out-of-memory", "gpu_faults", "out_of_memory"),
    ("lost-rank", "gpu_faults", "lost_rank"),
    ("lightning", "gpu_libraries", "lightning_strategies"),
    ("step-time", "gpu_timing", "step_time"),
    ("update-time", "gpu_timing", "update_time"),
    ("ecosystem", "gpu_ecosystem", "ecosystem"),
]
ON_REQUEST = ("ecosystem",)  # It needs packages that few machines have.
TOTAL_SECONDS = 460
PART_SECONDS = 150  # So that a part that hangs leaves time for the others.
CARRIED = ("pydantic", "hjson", "psutil", "xxhash")  # What the engine needs beyond torch and NumPy.


def prepare_environment(deps: Path | None) -> None:
    """Make this checkout importable, here and in every process that is started from here."""
    folders = [*ROOT.glob("packages/*/src"), ROOT / "testing", ROOT / "integration_tests" / "benchmarks"]
    paths = [str(folder.resolve()) for folder in ([*folders, deps] if deps else folders)]
    sys.path[1:1] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
    # Ranks are forked from a server. Without this, an import there that looks for a GPU would start CUDA,
    # and CUDA does not survive a fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    os.environ["DEEPSPEED_TIMEOUT"] = "0.5"
    os.environ["USE_HUB_KERNELS"] = "0"  # Transformers would download machine code.


def missing_dependency(deps: Path | None) -> str | None:
    """One line with the cure, if anything cannot be imported."""
    for name in ("torch", "pytest", *CARRIED):
        try:
            importlib.import_module(name)
            if name == "pydantic":
                importlib.import_module("pydantic.type_adapter")  # It loads its compiled core only on first use.
        except ImportError as error:
            problem = f"{name} cannot be imported ({str(error).splitlines()[0]})"
            if name not in CARRIED:
                return f"{problem}; install it."
            folder, machine = shlex.quote(str(deps or "build/gpu-deps")), platform.machine()
            return (
                f"{problem}. On a connected machine run `python3 -m pip install --upgrade --target {folder} "
                f"--python-version {sys.version_info.major}.{sys.version_info.minor} --only-binary=:all: "
                f"--platform manylinux2014_{machine} --platform manylinux_2_28_{machine} {' '.join(CARRIED)}`, "
                f"bring that folder here, and pass --deps {folder}."
            )
    return None


def run_part(module: str, function: str, context: Context) -> list[Row]:
    rows: list[Row] = []
    try:
        context.seconds_left()
        for row in getattr(importlib.import_module(module), function)(context):
            rows.append(row)
            if not row.passed:
                print(f"{row.check}: {row.figures}", file=sys.stderr)
    except Exception as error:
        traceback.print_exc()
        rows.append(Row("runs to its end", False, f"{type(error).__name__}: {error}"))
    return rows or [Row("checks something", False, "it gave no result")]


def run_parts(parts: Sequence[tuple[str, str, str]], rehearse: bool) -> int:
    start, lines, failed = time.monotonic(), [], 0
    for name, module, function in parts:
        began = time.monotonic()
        rows = run_part(module, function, Context(rehearse, min(began + PART_SECONDS, start + TOTAL_SECONDS)))
        passed = sum(row.passed for row in rows)
        failed += len(rows) - passed
        print(f"{name}: {passed} of {len(rows)} passed in {time.monotonic() - began:.0f} s", file=sys.stderr)
        for row in rows:
            figures = row.figures.strip().rpartition("\n")[2][:200].replace("|", "/")
            lines.append(f"| {name} | {row.check} | {'pass' if row.passed else 'FAIL'} | {figures} |")
    print("\n| Part | Check | Result | Figures |", "|---|---|---|---|", *lines, sep="\n")
    print(f"\n{len(lines) - failed} passed, {failed} failed, in {time.monotonic() - start:.0f} s.")
    return int(failed > 0)


def main() -> int:
    names = [name for name, _, _ in PARTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deps", type=Path, metavar="DIR", help=f"a folder that holds {' and '.join(CARRIED)}")
    parser.add_argument("--rehearse", action="store_true", help="run the same code on the CPU, at tiny sizes")
    usual = [name for name in names if name not in ON_REQUEST]
    parser.add_argument("--only", nargs="+", choices=names, default=usual, metavar="PART", help=", ".join(names))
    options = parser.parse_args()
    prepare_environment(options.deps)
    # One GPU, so that two ranks share it on any machine.
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = "" if options.rehearse else first_gpu
    if problem := missing_dependency(options.deps):
        parser.exit(2, f"{problem}\n")
    import torch

    if not options.rehearse and not torch.cuda.is_available():
        parser.exit(2, f"torch {torch.__version__} sees no GPU. Pass --rehearse to try this check on the CPU.\n")
    device = (
        "A rehearsal on the CPU, which proves nothing about GPUs" if options.rehearse else torch.cuda.get_device_name()
    )
    print(f"{device}; torch {torch.__version__}, Python {platform.python_version()}", flush=True)
    return run_parts([part for part in PARTS if part[0] in options.only], options.rehearse)


if __name__ == "__main__":
    sys.exit(main())
