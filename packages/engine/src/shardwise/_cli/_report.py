"""Show versions, devices, transports and which kernels are active."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import platform
import sys

import torch
import torch.distributed as dist

import shardwise_kernels
from shardwise._cli import _machine
from shardwise._cli._usage import count
from shardwise._version import __version__
from shardwise_offload import host_memory

Rows = list[tuple[str, str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The report has no flags."""


def run(options: argparse.Namespace) -> int:
    show()
    return 0


def show(with_kernels: bool = True) -> None:
    kernels = _machine.kernels()
    sections = {
        "Versions": _versions(),
        "Devices": _devices(),
        "Transports": _transports(),
        "Kernels": [("CPU", kernels.cpu), ("CUDA", kernels.cuda)] if with_kernels else [],
        "Environment": sorted((name, repr(value)) for name, value in os.environ.items() if _matters(name)),
    }
    for title, rows in sections.items():
        if rows:
            print(title)
        for name, value in rows:
            print(f"  {name:24}  {value}")


def _versions() -> Rows:
    rows = [("shardwise", __version__)]
    for name in (
        "checkpoint",
        "comm",
        "compile-passes",
        "kernels",
        "offload",
        "parallel",
        "precision",
        "zero-partition",
    ):
        try:
            version = importlib.metadata.version(f"shardwise-{name}")
        except importlib.metadata.PackageNotFoundError:
            version = "from the source tree"
        rows.append((f"shardwise-{name}", version))
    cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    return [
        *rows,
        ("torch", f"{torch.__version__} ({cuda})"),
        ("Python", f"{platform.python_version()} ({sys.executable})"),
        ("system", platform.platform()),
    ]


def _devices() -> Rows:
    memory = host_memory().total
    rows = [("CPU", f"{count(_machine.threads(), 'usable core')}, {memory / 2**30:.0f} GiB")]
    for index, name in enumerate(_machine.gpus()):
        gpu = torch.cuda.get_device_properties(index)
        rows.append((f"GPU {name}", f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, sm_{gpu.major}{gpu.minor}"))
    if len(rows) == 1:
        rows.append(("GPU", "none visible" if torch.version.cuda else "none: this torch has no CUDA support"))
    return rows


def _transports() -> Rows:
    return [
        ("NCCL", "available, for GPU ranks" if dist.is_nccl_available() else "not in this torch"),
        ("gloo", "available, for CPU ranks" if dist.is_gloo_available() else "not in this torch"),
        ("shared memory", _shared_memory()),
    ]


def _shared_memory() -> str:
    for name, value in (("SHARDWISE_TRANSPORT", "torch"), ("SHARDWISE_STREAMS", "deferred")):
        if os.environ.get(name, "").strip().lower() == value:
            return f"off: {name}={value} is set"
    if not shardwise_kernels.can_signal():
        return "off: it needs Linux and the native CPU kernels"
    return "available, and preferred among the CPU ranks of a host"


def _matters(variable: str) -> bool:
    return variable.startswith("SHARDWISE_") or variable in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")
