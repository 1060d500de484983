"""Build Shardwise's native libraries with ninja.

Needs only the standard library, a C++17 compiler and ninja; the CUDA library also needs nvcc.
Reads CXX, NVCC, CUDA_HOME and SHARDWISE_BUILD_CUDA (0 or 1).
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

SOURCE = Path(__file__).resolve().parent
DEFAULT_OUTPUT = SOURCE.parent / "packages" / "kernels" / "src" / "shardwise_kernels" / "_lib"
LIBRARIES = {"cpu": "libshardwise_cpu.so", "cuda": "libshardwise_cuda.so"}
# Why a library is absent, for shardwise_kernels.status().
RECORD = "missing.json"

# Without contraction every instruction set, and the GPU, rounds at the same places.
CXX_FLAGS = (
    "-std=c++17 -O3 -fPIC -pthread -fvisibility=hidden -fno-exceptions -fno-rtti "
    "-fno-math-errno -ffp-contract=off -Wall -Wextra"
)
NVCC_FLAGS = (
    "-std=c++17 -O3 --fmad=false -shared -cudart static -Xcompiler -fPIC,-fvisibility=hidden "
    "-Xlinker --exclude-libs=ALL --threads 0"
)
# Compute capabilities, as in sm_75. The kernels use no instruction that is newer than PTX_LEVEL, so later GPUs are
# assembled from that one PTX, which saves compiling the source again for each.
OLDEST_GPU = 75
PTX_LEVEL = 80
# Uses what the sources need from a compiler, so that one that is too old counts as absent.
PROBE = """
#include <math.h>
#include <pthread.h>
typedef int Ints __attribute__((vector_size(16)));
typedef float Floats __attribute__((vector_size(16)));
Floats probe(Ints x) { if constexpr (true) return x > 0 ? __builtin_convertvector(x, Floats) : Floats{}; }
"""


class BuildError(RuntimeError):
    """A library that had to be built was not."""


class _Unavailable(Exception):
    """A library cannot be built here. The message is one line, with the cause and the cure."""


def build(output: Path, build_dir: Path | None = None, cuda: bool | None = None) -> list[Path]:
    """Build the libraries into `output` and return their paths.

    The reason for each one left out is printed, and written to `output / RECORD`, which belongs in a wheel too.
    `cuda` makes the CUDA library required (True) or unwanted (False); by default it is built if it can be.
    `build_dir` keeps the objects for an incremental build; by default they go to a temporary folder.
    """
    if build_dir is None:
        with tempfile.TemporaryDirectory(prefix="shardwise-build-") as temporary:
            return build(output, Path(temporary), cuda)
    if cuda is None:
        cuda = _cuda_from_environment()
    output, build_dir = Path(output).resolve(), Path(build_dir).resolve()
    output.mkdir(parents=True, exist_ok=True)
    build_dir.mkdir(parents=True, exist_ok=True)

    missing = _compile(build_dir, cuda)
    if cuda and "cuda" in missing:
        raise BuildError(f"the CUDA library was required but not built: {missing['cuda']}")
    built = []
    for kind, name in LIBRARIES.items():
        if kind in missing:
            (output / name).unlink(missing_ok=True)
            _say(f"{kind.upper()} kernels will use the torch fallback: {missing[kind]}")
        else:
            built.append(_install(build_dir / name, output / name))
    (output / RECORD).write_text(json.dumps(missing, indent=2) + "\n", encoding="utf-8")
    return built


def _compile(build_dir: Path, cuda: bool | None) -> dict[str, str]:
    """Build what can be built, and return the reasons for the rest."""
    try:
        compiler = _find_compiler(build_dir)
        ninja = _find_ninja()
    except _Unavailable as reason:
        return dict.fromkeys(LIBRARIES, str(reason))
    if not _run_ninja(ninja, build_dir, "cpu", _cpu_rules(compiler)):
        raise BuildError("the CPU library did not compile (see above); set CXX to another compiler")
    if cuda is False:
        return {"cuda": "CUDA was switched off at install time; reinstall with SHARDWISE_BUILD_CUDA=1"}
    try:
        nvcc = _find_nvcc()
    except _Unavailable as reason:
        return {"cuda": str(reason)}
    if not _run_ninja(ninja, build_dir, "cuda", _cuda_rules(nvcc, compiler)):
        return {"cuda": "nvcc failed at install time; reinstall with SHARDWISE_BUILD_CUDA=1 to see its errors"}
    return {}


def _cuda_from_environment() -> bool | None:
    choices = {"": None, "0": False, "1": True}
    value = os.environ.get("SHARDWISE_BUILD_CUDA", "")
    if value not in choices:
        raise BuildError(f"SHARDWISE_BUILD_CUDA must be 0 or 1, not {value!r}")
    return choices[value]


def _command(value: str) -> list[str]:
    """Read a tool's variable, which holds either a path (perhaps with spaces) or a command such as 'ccache g++'."""
    return [os.path.abspath(found)] if (found := shutil.which(value)) else shlex.split(value)


def _find_compiler(build_dir: Path) -> list[str]:
    chosen = os.environ.get("CXX", "").strip()
    (build_dir / "probe.cpp").write_text(PROBE, encoding="utf-8")
    for candidate in [chosen] if chosen else ["c++", "g++", "clang++"]:
        compiler = _command(candidate)
        probe = [*compiler, *CXX_FLAGS.split(), "-shared", "probe.cpp", "-o", "probe.so"]
        try:
            if subprocess.run(probe, cwd=build_dir, capture_output=True, check=False).returncode == 0:
                return compiler
        except OSError:
            continue
    detail = f" (CXX={chosen} does not work)" if chosen else ""
    raise _Unavailable(f"no C++ compiler at install time{detail}; install g++ 9+ or clang++ 10+ and reinstall")


def _find_ninja() -> str:
    found = shutil.which("ninja", path=str(Path(sys.executable).parent))
    if found is None:
        try:
            found = shutil.which("ninja", path=importlib.import_module("ninja").BIN_DIR)
        except (ImportError, AttributeError):
            found = None
    found = found or shutil.which("ninja")
    if found is None:
        raise _Unavailable("no ninja at install time; run `pip install ninja` and reinstall")
    return os.path.abspath(found)


def _find_nvcc() -> list[str]:
    if chosen := os.environ.get("NVCC", "").strip():
        command = _command(chosen)
        if shutil.which(command[0]):
            return command
        raise _Unavailable(f"no nvcc at install time (NVCC={chosen} does not exist); correct it and reinstall")
    home = os.environ.get("CUDA_HOME")
    for candidate in ([os.path.join(home, "bin", "nvcc")] if home else []) + ["nvcc", "/usr/local/cuda/bin/nvcc"]:
        if shutil.which(candidate):
            return _command(candidate)
    raise _Unavailable("no nvcc at install time; install the CUDA toolkit (11.8+), set CUDA_HOME and reinstall")


def _path(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def _shell(command: Sequence[str]) -> str:
    return shlex.join(command).replace("$", "$$")


def _headers() -> str:
    return " ".join(_path(path) for path in sorted([*SOURCE.glob("*/*.h"), *SOURCE.glob("*/*.cuh")]))


def _cpu_rules(compiler: list[str]) -> list[str]:
    # The compiler's target decides, not this machine's: they differ in a cross build.
    macros = subprocess.run(
        [*compiler, "-dM", "-E", "-x", "c++", os.devnull], capture_output=True, text=True, check=False
    ).stdout
    x86 = "__x86_64__" in macros
    objects = {
        "kernels.o": ("kernels.cpp", "-DSW_HAS_AVX2_VARIANT" if x86 else ""),
        "pool.o": ("pool.cpp", ""),
        "futex.o": ("futex.cpp", ""),
        "baseline.o": ("loops.cpp", "-DSW_VARIANT=baseline"),
    }
    if x86:
        objects["avx2.o"] = ("loops.cpp", "-DSW_VARIANT=avx2 -mavx2 -mf16c -mfma")
        objects["avx512.o"] = ("wide.cpp", "-mavx512bw -mavx512dq -mavx512vl")
    rules = [
        f"rule compile\n  command = {_shell(compiler)} {CXX_FLAGS} $flags -c $in -o $out",
        f"rule link\n  command = {_shell(compiler)} -shared -pthread $in -o $out",
        f"build {LIBRARIES['cpu']}: link {' '.join(objects)}",
    ]
    for name, (source, flags) in objects.items():
        rules.append(f"build {name}: compile {_path(SOURCE / 'cpu' / source)} | {_headers()}\n  flags = {flags}")
    return rules


def _cuda_rules(nvcc: list[str], compiler: list[str]) -> list[str]:
    # nvcc takes a single program as its host compiler, and otherwise knows best which one it supports.
    host = ["-ccbin", *compiler] if os.environ.get("CXX") and len(compiler) == 1 else []
    return [
        f"rule nvcc\n  command = {_shell([*nvcc, *host, *_target_flags(nvcc)])} {NVCC_FLAGS} $in -o $out",
        f"build {LIBRARIES['cuda']}: nvcc {_path(SOURCE / 'cuda' / 'kernels.cu')} | {_headers()}",
    ]


def _target_flags(nvcc: list[str]) -> list[str]:
    """Machine code for every generation that nvcc knows, and PTX, which the driver compiles for later ones."""
    targets = _cuda_targets(nvcc)
    flags = [f"-gencode=arch=compute_{min(target, PTX_LEVEL)},code=sm_{target}" for target in targets]
    flags.append(f"-gencode=arch=compute_{PTX_LEVEL},code=compute_{PTX_LEVEL}")
    # For shardwise_kernels.status(). nvcc would split the value at a comma.
    flags.append("-DSW_TARGETS=" + "+".join([*(f"sm_{target}" for target in targets), "PTX"]))
    return flags


def _cuda_targets(nvcc: list[str]) -> list[int]:
    """The first GPU of each generation. Its code also runs on the later ones of that generation: sm_100's on sm_103."""
    try:
        listing = subprocess.run([*nvcc, "--list-gpu-code"], capture_output=True, text=True, check=False).stdout
    except OSError:
        listing = ""  # The build itself will show what is wrong with this nvcc.
    known = {PTX_LEVEL, *map(int, re.findall(r"^sm_(\d+)$", listing, re.MULTILINE))}
    first: dict[int, int] = {}
    for target in sorted(known):
        if target >= OLDEST_GPU:
            first.setdefault(target // 10, target)
    return list(first.values())


def _run_ninja(ninja: str, build_dir: Path, kind: str, rules: list[str]) -> bool:
    (build_dir / f"{kind}.ninja").write_text("\n".join(rules) + "\n", encoding="utf-8")
    result = subprocess.run(
        [ninja, "-f", f"{kind}.ninja"],
        cwd=build_dir,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    if result.returncode != 0 or "warning" in result.stdout:
        _say(f"output of the {kind.upper()} build:\n{result.stdout}")
    return result.returncode == 0


def _install(source: Path, target: Path) -> Path:
    # Writing over a library in place would crash every process that has it loaded.
    staged = target.with_name(f".{os.getpid()}-{target.name}")
    shutil.copy(source, staged)
    os.replace(staged, target)
    return target


def _say(message: str) -> None:
    print(f"shardwise: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=DEFAULT_OUTPUT, metavar="DIR", help="where the libraries go")
    parser.add_argument("--build-dir", type=Path, metavar="DIR", help="keep objects here, for incremental builds")
    parser.add_argument(
        "--cuda", action=argparse.BooleanOptionalAction, help="require or skip the CUDA library (default: try it)"
    )
    arguments = parser.parse_args(argv)
    try:
        for library in build(arguments.output, arguments.build_dir, arguments.cuda):
            print(f"built {library}")
    except BuildError as error:
        _say(str(error))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
