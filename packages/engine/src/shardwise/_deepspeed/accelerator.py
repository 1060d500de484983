"""`get_accelerator()`: one set of device calls for scripts that run on a GPU and on the CPU."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import psutil
import torch
from torch import Tensor

from shardwise._core import _torch_private
from shardwise._core.telemetry.memory import memory_in_use, peak_memory
from shardwise._deepspeed import missing
from shardwise._deepspeed.comm import get_local_rank
from shardwise_offload import host_memory

_Index = int | str | torch.device | None
_CPU_STREAM = torch.cpu.current_stream()


def get_accelerator() -> _Cpu | _Cuda:
    """CUDA if a GPU is visible, as the engine chooses, or else the CPU."""
    return _Cuda() if torch.cuda.is_available() else _Cpu()


class _Common:
    _type: str

    if not TYPE_CHECKING:  # With it, any misspelt name would pass the type check.

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(missing.explain("get_accelerator()", name))

    def is_synchronized_device(self) -> bool:
        """Whether work is done when its call returns."""
        return self._type == "cpu"

    def is_pinned(self, tensor: Tensor) -> bool:
        return tensor.is_pinned()

    def random(self) -> ModuleType:
        return torch.random

    def is_available(self) -> bool:
        return True

    def on_accelerator(self, tensor: Tensor) -> bool:
        return tensor.device.type == self._type

    def is_fp16_supported(self) -> bool:
        return True

    def is_bf16_supported(self) -> bool:
        return True

    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16, *([torch.bfloat16] if self.is_bf16_supported() else [])]


def _gpu_tensor(dtype: torch.dtype) -> Any:
    def make(data: Any, **options: Any) -> Tensor:
        """As in DeepSpeed, it takes values and never sizes."""
        return torch.tensor(data, **{"dtype": dtype, "device": "cuda", **options})

    return staticmethod(make)


class _Cuda(_Common):
    _type = "cuda"
    BFloat16Tensor = _gpu_tensor(torch.bfloat16)
    ByteTensor = _gpu_tensor(torch.uint8)
    DoubleTensor = _gpu_tensor(torch.float64)
    FloatTensor = _gpu_tensor(torch.float32)
    HalfTensor = _gpu_tensor(torch.float16)
    IntTensor = _gpu_tensor(torch.int32)
    LongTensor = _gpu_tensor(torch.int64)
    Stream = torch.cuda.Stream
    Event = torch.cuda.Event

    def device_name(self, device_index: int | None = None) -> str:
        return "cuda" if device_index is None else f"cuda:{device_index}"

    def device(self, device_index: int | None = None) -> torch.device:
        return torch.device(self.device_name(device_index))

    def current_device(self) -> int:
        return torch.cuda.current_device()

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def set_device(self, device_index: _Index) -> None:
        torch.cuda.set_device(device_index)

    def device_count(self) -> int:
        return torch.cuda.device_count()

    def communication_backend_name(self) -> str:
        return "nccl"

    def is_bf16_supported(self) -> bool:
        return bool(torch.cuda.is_bf16_supported())

    def synchronize(self, device_index: _Index = None) -> None:
        torch.cuda.synchronize(device_index)

    def stream(self, stream: Any) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.stream(stream)

    def current_stream(self, device_index: _Index = None) -> Any:
        return torch.cuda.current_stream(device_index)

    def default_stream(self, device_index: _Index = None) -> Any:
        return torch.cuda.default_stream(device_index)

    def lazy_call(self, callback: Callable[[], object]) -> None:
        """Call it now if CUDA has started, and otherwise when it does."""
        _torch_private.when_cuda_starts(callback)

    def default_generator(self, device_index: int) -> torch.Generator:
        torch.cuda.init()  # Until then torch lists none.
        return torch.cuda.default_generators[device_index]

    def manual_seed(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        torch.cuda.manual_seed_all(seed)

    def initial_seed(self) -> int:
        return torch.cuda.initial_seed()

    def get_rng_state(self, device_index: _Index = None) -> Tensor:
        return torch.cuda.get_rng_state("cuda" if device_index is None else device_index)

    def set_rng_state(self, new_state: Tensor, device_index: _Index = None) -> None:
        torch.cuda.set_rng_state(new_state, "cuda" if device_index is None else device_index)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def memory_allocated(self, device_index: _Index = None) -> int:
        return torch.cuda.memory_allocated(device_index)

    def max_memory_allocated(self, device_index: _Index = None) -> int:
        return torch.cuda.max_memory_allocated(device_index)

    def memory_reserved(self, device_index: _Index = None) -> int:
        return torch.cuda.memory_reserved(device_index)

    def max_memory_reserved(self, device_index: _Index = None) -> int:
        return torch.cuda.max_memory_reserved(device_index)

    def memory_stats(self, device_index: _Index = None) -> dict[str, Any]:
        return torch.cuda.memory_stats(device_index)

    def reset_peak_memory_stats(self, device_index: _Index = None) -> None:
        torch.cuda.reset_peak_memory_stats(device_index)

    def total_memory(self, device_index: _Index = None) -> int:
        return torch.cuda.mem_get_info(device_index)[1]

    def available_memory(self, device_index: _Index = None) -> int:
        return torch.cuda.mem_get_info(device_index)[0]

    def pin_memory(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory()

    def range_push(self, msg: str) -> None:
        torch.cuda.nvtx.range_push(msg)

    def range_pop(self) -> None:
        torch.cuda.nvtx.range_pop()

    memory_cached = memory_reserved
    max_memory_cached = max_memory_reserved
    reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats


class _Cpu(_Common):
    """Work on the CPU is done when its call returns, and memory is that of the whole process."""

    _type = "cpu"
    BFloat16Tensor = torch.BFloat16Tensor
    ByteTensor = torch.ByteTensor
    DoubleTensor = torch.DoubleTensor
    FloatTensor = torch.FloatTensor
    HalfTensor = torch.HalfTensor
    IntTensor = torch.IntTensor
    LongTensor = torch.LongTensor
    Stream = torch.cpu.Stream
    Event = torch.cpu.Event

    def device_name(self, device_index: int | None = None) -> str:
        return "cpu"

    def device(self, device_index: int | None = None) -> torch.device:
        return torch.device("cpu")

    def current_device(self) -> int:
        return get_local_rank()

    def current_device_name(self) -> str:
        return "cpu"

    def set_device(self, device_index: _Index) -> None:
        """All ranks share the one CPU."""

    def device_count(self) -> int:
        """The ranks on this machine, so that `rank % device_count()` is the local rank, as with GPUs."""
        return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))

    def communication_backend_name(self) -> str:
        return "gloo"

    def synchronize(self, device_index: _Index = None) -> None:
        """There is nothing to wait for."""

    def stream(self, stream: Any) -> contextlib.AbstractContextManager[Any]:
        return torch.cpu.stream(stream)

    def current_stream(self, device_index: _Index = None) -> Any:
        return torch.cpu.current_stream()

    def default_stream(self, device_index: _Index = None) -> Any:
        return _CPU_STREAM

    def lazy_call(self, callback: Callable[[], object]) -> None:
        callback()

    def default_generator(self, device_index: int) -> torch.Generator:
        return torch.default_generator

    def manual_seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def initial_seed(self) -> int:
        return torch.initial_seed()

    def get_rng_state(self, device_index: _Index = None) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, new_state: Tensor, device_index: _Index = None) -> None:
        torch.set_rng_state(new_state)

    def empty_cache(self) -> None:
        """torch caches no memory on the CPU."""

    def memory_allocated(self, device_index: _Index = None) -> int:
        return memory_in_use(self.device())

    def max_memory_allocated(self, device_index: _Index = None) -> int:
        return peak_memory(self.device())

    def memory_stats(self, device_index: _Index = None) -> dict[str, Any]:
        return {
            "allocated_bytes.all.current": self.memory_allocated(),
            "allocated_bytes.all.peak": self.max_memory_allocated(),
        }

    def reset_peak_memory_stats(self, device_index: _Index = None) -> None:
        try:
            Path("/proc/self/clear_refs").write_text("5")  # Linux's code for "reset the peak resident size".
        except OSError:
            warnings.warn("This system cannot reset the peak memory, which stays that of the whole run.", stacklevel=2)

    def total_memory(self, device_index: _Index = None) -> int:
        return host_memory().total

    def available_memory(self, device_index: _Index = None) -> int:
        return min(host_memory().available, int(psutil.virtual_memory().available))  # Off Linux, only psutil knows.

    def pin_memory(self, tensor: Tensor) -> Tensor:
        return tensor

    def range_push(self, msg: str) -> None:
        """NVTX ranges exist only with CUDA."""

    def range_pop(self) -> None:
        """NVTX ranges exist only with CUDA."""

    manual_seed_all = manual_seed
    memory_reserved = memory_cached = memory_allocated
    max_memory_reserved = max_memory_cached = max_memory_allocated
    reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats
