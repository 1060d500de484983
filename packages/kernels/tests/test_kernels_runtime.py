"""Loading, instruction sets, threads, fork, and the counters shared between processes."""

import ctypes
import mmap
import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardwise_kernels as kernels
from shardwise_kernels import _library

native = pytest.mark.skipif(not kernels.can_signal(), reason="needs Linux and the native library")

# Prints the variant, then one digest of every kernel's results for each thread count.
DIGESTS = """
    import ctypes, hashlib, itertools, torch, shardwise_kernels as k
    print(k.status().cpu)
    torch.manual_seed(0)
    size, dtypes = 530_003, (torch.float32, torch.bfloat16, torch.float16)
    # Wide enough to reach float16's subnormals.
    noise = torch.randn(3, size) * 10.0 ** torch.randint(-8, 3, (3, size))
    every = torch.arange(-2**15, 2**15).to(torch.int16).view(torch.float16)
    for threads in (1, 4):
        digest = hashlib.sha256()
        for a, b in itertools.product(dtypes, dtypes):
            torch.set_num_threads(1)
            out, grad, sums = noise[0].to(a, copy=True), noise[1].to(b), torch.zeros(2, dtype=torch.float64)
            weights, m, v = noise[2].to(a, copy=True), noise[0].clone(), noise[1].abs()
            master = None if a is torch.float32 else noise[2] * 1.001
            torch.set_num_threads(threads)
            k.reduce(out, [grad, grad], scale=0.3, accumulate=True, sumsq=sums[0])
            k.sum_of_squares(grad, sums[1])
            k.adam(weights, grad, m, v, [k.AdamRow(3, size, 2, 0.1, 0.9, 0.99, 1e-8, 0.1, a is b, True)], master=master)
            lamb = [k.LambRow(3, size, 2, 0.1, 0.9, 0.99, 1e-8, 0.1)]
            k.lamb_moments(weights, grad, [m, v], lamb, master=master, norms=(norms := torch.zeros_like(sums)))
            k.update(weights, grad, [m, v], lamb, master=master, norms=norms)
            torch.set_num_threads(1)
            edge = torch.empty_like(every, dtype=a)
            k.reduce(edge, [every], scale=1.5)
            for tensor in (out, sums, norms, weights, m, v, edge.nan_to_num(1.0, 2.0, 3.0)):
                digest.update(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
        print(digest.hexdigest())
"""


def python(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=200, check=False
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@native
def test_results_are_identical_across_variants_and_thread_counts():
    _, *best = python(DIGESTS, SHARDWISE_KERNELS="native")
    variant, *baseline = python(DIGESTS, SHARDWISE_KERNELS="baseline")
    assert variant == "native (baseline)"
    assert best + baseline == [best[0]] * 4


@native
def test_threads_start_on_demand_and_again_after_fork_and_ctrl_c_ends_a_wait():
    code = """
        import os, signal, threading, torch
        torch.set_num_threads(1)
        values = torch.ones(1 << 20)
        torch.set_num_threads(3)
        threads = lambda: len(os.listdir("/proc/self/task"))

        def threads_started_by_a_kernel():
            before, out = threads(), torch.zeros(1, dtype=torch.float64)
            k.sum_of_squares(values, out)
            assert out.item() == 1 << 20
            return threads() - before

        before = threads()
        import shardwise_kernels as k
        k.status()
        assert threads() == before and not torch.cuda.is_initialized()
        assert [threads_started_by_a_kernel() for _ in range(2)] == [2, 0]
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(threads_started_by_a_kernel())
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2

        counter = torch.zeros(1, dtype=torch.int32)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            # Raised on the timer's thread, so the system does not interrupt this one's sleep.
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            k.wait(counter.data_ptr(), 1, float("inf"))
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert python(code) == ["interrupted"]


def test_callers_on_several_threads_get_their_own_results():
    def sum_often(value):
        values, out = torch.full((1 << 19,), float(value)), torch.zeros(1, dtype=torch.float64)
        for _ in range(30):
            kernels.sum_of_squares(values, out)
        return out.item()

    with ThreadPoolExecutor(3) as callers:
        assert list(callers.map(sum_often, [1, 2, 3])) == [30 * n * n << 19 for n in (1, 2, 3)]


@pytest.fixture
def reload(monkeypatch):
    """Lets a test change how the libraries are found."""
    monkeypatch.delenv("SHARDWISE_KERNELS", raising=False)
    _library.load.cache_clear()
    yield monkeypatch
    _library.load.cache_clear()


def assert_falls_back(*words):
    report = kernels.status()
    assert not report.cpu_native and not kernels.can_signal()
    assert report.cpu.startswith("torch fallback: ") and all(word in report.cpu for word in words)
    out = torch.ones(3)
    kernels.reduce(out, [out, out])
    assert out.tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="unavailable"):
        kernels.signal(out.data_ptr(), 1)


def test_the_fallback_can_be_forced(reload):
    reload.setenv("SHARDWISE_KERNELS", "torch")
    assert_falls_back("SHARDWISE_KERNELS=torch")


def test_a_misspelt_choice_is_refused(reload):
    reload.setenv("SHARDWISE_KERNELS", "troch")
    with pytest.raises(ValueError, match="native, baseline or torch"):
        kernels.status()


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, ["not built", "csrc/build.py"]),
        ({"missing.json": '{"cpu": "what the build recorded"}'}, ["what the build recorded"]),
        ({"libshardwise_cpu.so": "not a library"}, ["does not load", "reinstall"]),
    ],
)
def test_status_says_why_there_is_no_library(reload, tmp_path, files, words):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    reload.setattr(_library, "FOLDER", tmp_path)
    assert_falls_back(*words)
    assert not kernels.status().cuda_built


@native
def test_a_library_of_another_abi_is_not_called(reload):
    reload.setattr(_library, "ABI", _library.ABI + 1)
    assert_falls_back("ABI", "reinstall")


@pytest.mark.skipif(not kernels.status().cuda_built, reason="needs the CUDA library")
def test_the_cuda_library_reports_a_device_it_cannot_use(reload):
    # In a process of its own and with every GPU hidden, so that the outcome is the same on any machine.
    code = (
        "import runpy\n"
        f"library = runpy.run_path({_library.__file__!r})\n"
        "print(library['load']('cuda').sw_probe(library['LAUNCH'].pack(0, 0, 0, 0)).decode())"
    )
    assert "CUDA" in python(code, CUDA_VISIBLE_DEVICES="")[0]


@pytest.fixture
def address():
    memory = mmap.mmap(-1, 64)
    yield ctypes.addressof(ctypes.c_char.from_buffer(memory))
    memory.close()


@native
@pytest.mark.parametrize(
    ("counter", "awaited", "reached"),
    [(5, 5, True), (6, 5, True), (4, 5, False), (2**32 + 1, 2**32 - 1, True), (2**32 - 1, 2**32 + 1, False)],
)
def test_wait_compares_counters_across_the_wrap(address, counter, awaited, reached):
    kernels.signal(address, counter)
    assert kernels.wait(address, awaited, 0.0) is reached
    assert kernels.wait(address, awaited, 0.01) is reached


@native
def test_a_misaligned_counter_is_refused(address):
    with pytest.raises(ValueError, match="multiple of 4"):
        kernels.wait(address + 1, 1, 0.0)


@native
def test_a_waiter_is_released_by_another_thread(address):
    timer = threading.Timer(0.12, kernels.signal, [address, 1])
    timer.start()
    assert kernels.wait(address, 1, 60.0)
    timer.join()


@native
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_two_processes_take_turns_and_see_each_others_writes(address):
    payload = ctypes.c_int64.from_address(address + 8)

    def play(first):
        for turn in range(first, 400, 2):
            if not kernels.wait(address, turn, 30.0) or payload.value != turn:
                return False
            payload.value += 1
            kernels.signal(address, turn + 1)
        return True

    if (child := os.fork()) == 0:
        try:
            os._exit(0 if play(1) else 1)
        finally:
            os._exit(2)
    played = play(0)
    assert (played, os.waitpid(child, 0)[1], payload.value) == (True, 0, 400)
