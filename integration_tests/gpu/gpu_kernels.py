"""Build the kernels, prove that they are what runs, and run their packages' tests."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import torch
from gpu_part import ROOT, Context, Row

import shardwise_kernels as kernels
from shardwise_kernels import _native, _ops, _quantised

_STATES = {"fp32": torch.Tensor.float, "bf16": torch.Tensor.bfloat16, "8-bit": kernels.pack_state}
_SMALLER_FORMS = (("fp32", True), ("8-bit", True), ("bf16", False))


def build(context: Context) -> Iterator[Row]:
    flags = [] if context.rehearse else ["--cuda"]
    run = context.python("csrc/build.py", "--build-dir", ROOT / "build" / "gpu-check", *flags)
    yield Row("csrc/build.py", run.returncode == 0, run.stdout.replace(f"{ROOT}/", ""))


def kernels_are_native(context: Context) -> Iterator[Row]:
    yield from context.ranks(_run_without_fallback, context.device)[0]


def package_tests(context: Context) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        arguments = ["packages/kernels/tests", "packages/precision/tests", "-q", "--tb=short", "--maxfail=10"]
        arguments += ["--ignore=packages/kernels/tests/test_kernels_build.py", f"--junitxml={report}"]
        arguments += ["--override-ini=addopts=", "-m", "not slow"]  # The project's options name a plugin.
        # A machine's own plugins have no bearing on these tests, and can take long to import.
        run = context.python("-m", "pytest", *arguments, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
        yield Row("kernels and precision", run.returncode == 0, run.stdout)
        cases = ElementTree.parse(report).iter("testcase")
        on_device = [case for case in cases if context.device in case.attrib["name"].partition("[")[2]]
    skipped = sum(case.find("skipped") is not None for case in on_device)
    yield Row(f"cases on {context.device}", bool(on_device) and not skipped, f"{len(on_device)}, {skipped} skipped")


def _run_without_fallback(device: str) -> list[Row]:
    """With the fallback replaced by something that does nothing, only a native kernel can give these values."""
    size = 100_003
    weights, master, gradient, first, second = (torch.zeros(size, device=device) for _ in range(5))
    total, ones = torch.zeros(1, dtype=torch.float64, device=device), torch.ones(size, device=device)
    with mock.patch.object(_ops, "_fallback"):
        kernels.reduce(gradient, [ones, ones])
        kernels.sum_of_squares(ones, total)
        kernels.refresh_master(master, ones.bfloat16())
        kernels.adam(weights, ones, first, second, [kernels.AdamRow(0, size, 1, 0.5, 0.9, 0.99, 0.0, 0.0, True, True)])
    status = getattr(kernels.status(), device)
    rows = [Row("status", status.startswith("native"), status)]
    outcomes = {"reduce": (gradient, 2), "sum_of_squares": (total, size), "refresh_master": (master, 1)}
    for name, (values, expected) in {**outcomes, "adam": (weights, -0.5)}.items():
        error = (values - expected).abs().max().item()
        rows.append(Row(f"{name} without its fallback", error < 1e-5, f"error {error:.1e}"))
    rows += [_wire_format(device, bits) for bits in (8, 4)]
    return [*rows, *(_smaller_form(device, state, has_master) for state, has_master in _SMALLER_FORMS)]


def _smaller_form(device: str, state: str, has_master: bool) -> Row:
    """Three steps of Adam on bf16 weights, beside the torch operators on the CPU, which draw the same noise."""
    size = 100_003
    start, *gradients = torch.randn(4, size, generator=torch.Generator().manual_seed(0))

    def train(place: str) -> torch.Tensor:
        weights = start.bfloat16().to(place)
        master = kernels.split_master(start).to(place) if has_master else None
        moments = [_STATES[state](torch.zeros(size)).to(place) for _ in range(2)]
        for step, gradient in enumerate(gradients, 1):
            row = kernels.AdamRow(0, size, step, 0.01, 0.9, 0.99, 1e-8, 0.1, True, True)
            kernels.update(weights, gradient.to(place), moments, [row], master=master, keys=[7])
        return (weights.float() if master is None else kernels.join_master(weights, master)).cpu() - start

    with mock.patch.object(_ops, "_fallback"):
        moved = train(device)
    with mock.patch.object(_native, "library_for", return_value=None):
        expected = train("cpu")
    error = (torch.dist(moved, expected) / expected.norm()).item()
    name = f"{state} moments and {'remainders' if has_master else 'no masters'}"
    return Row(name, error < 0.01, f"error {error:.1e}")


def _wire_format(device: str, bits: int) -> Row:
    """Two sources with error feedback, and their sum, beside the torch operators on the CPU."""
    size = 101 * kernels.QUANTISED_BLOCK
    sources = torch.randn(2, size, generator=torch.Generator().manual_seed(0)).bfloat16()

    def send(place: str) -> torch.Tensor:
        packed = torch.zeros(2, kernels.quantised_size(size, bits), dtype=torch.uint8, device=place)
        error = packed.new_zeros(kernels.quantised_size(size, 8))
        for row, values in zip(packed, sources.to(place), strict=True):
            kernels.quantise(row, values, bits, error=error, beta=0.8)
        kernels.dequantise(total := torch.zeros(size, device=place), packed, bits)
        return total.cpu()

    with mock.patch.object(_quantised, "_windows", return_value=()):
        total = send(device)
    with mock.patch.object(_native, "library_for", return_value=None):
        different = int(total.ne(send("cpu")).sum())
    return Row(f"{bits}-bit wire format", not different, f"{different} of {size} values differ")
