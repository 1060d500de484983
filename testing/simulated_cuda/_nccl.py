"""An "nccl" backend. gloo moves the bytes, and streams order the work as in torch's ProcessGroupNCCL.

A collective blocks at its launch until every rank has launched it. So ranks that use two groups in different orders
hang here, as NCCL may. So do two that each send before they receive, unless they do both in one batch.
"""

from __future__ import annotations

import functools
import os
import threading
import types
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from ._library import gpu

_DEFAULT_TIMEOUT = timedelta(minutes=10)
_REDUCTIONS = {
    dist.ReduceOp.SUM: torch.add,
    dist.ReduceOp.AVG: torch.add,
    dist.ReduceOp.PRODUCT: torch.mul,
    dist.ReduceOp.MAX: torch.maximum,
    dist.ReduceOp.MIN: torch.minimum,
}
_backends: list[Backend] = []  # torch holds only their C++ side.
_streams: dict[str, torch.cuda.Stream] = {}  # By the group's name.
_batches: list[list[Callable[[], object]]] = []  # What ends each transfer of the batch that is being launched.
_TRANSFER_TAG = 0x2CC1  # NCCL has no tags, and matches transfers by their order alone.


class Backend(dist.ProcessGroupGloo):
    supports_splitting = True

    class Options(types.SimpleNamespace):
        _timeout = _DEFAULT_TIMEOUT
        split_from = None

    def __init__(self, store: Any, rank: int, size: int, options: Options) -> None:
        super().__init__(store, rank, size, options._timeout)
        self._options = options
        self.aborted = threading.Event()  # No work is ever pending here, so a test waits on this in its place.
        _backends.append(self)

    def abort(self) -> None:
        self.aborted.set()

    def _group_start(self) -> None:
        """ncclGroupStart, which only batches calls."""

    def _group_end(self) -> None:
        """ncclGroupEnd."""

    def perform_nocolor_split(self, device: torch.device, color: int = -1) -> int:
        """ncclCommSplit: a blocking collective of this whole group. Returns how many ranks gave this color."""
        colors = [torch.zeros(1, dtype=torch.int64, device="cpu") for _ in range(self.size())]
        self.allgather([colors], [torch.tensor([color], device="cpu")]).wait()
        return sum(int(other) == color for other in colors)

    def eager_connect_single_device(self, device: torch.device) -> None:
        gpu.open_context(device.index)
        parent = self._options.split_from
        if parent is not None and parent.perform_nocolor_split(device, self._options.split_color) != self.size():
            raise dist.DistBackendError("ncclCommSplit: the ranks that gave this color are not the group's members")


class Work(dist.Work):
    """Holds its tensors until it is waited on. If it never is, they are safe until the collective is done."""

    def __init__(self, stream: torch.cuda.Stream, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._stream, self._done, self._tensors = stream, stream.record_event(), tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        torch.cuda.current_stream(self._stream.device).wait_event(self._done)
        self._tensors = ()
        return True

    def is_completed(self) -> bool:
        return self._done.query()

    def __del__(self) -> None:
        for tensor in self._tensors:
            tensor.record_stream(self._stream)


class _Collective:
    """One call on device tensors. Each public method is named as in ProcessGroup."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, options: Any) -> None:
        self._backend, self._device, self._options = group._get_backend(device), device, options
        if isinstance(self._backend, Backend) and self._backend.aborted.is_set():
            raise dist.DistBackendError("NCCL communicator was aborted")
        self._rank, self._size = group.rank(), group.size()
        self.stream = torch.cuda.current_stream(device)
        if options.asyncOp:
            if group.group_name not in _streams:
                _streams[group.group_name] = torch.cuda.Stream(device)
            _streams[group.group_name].wait_stream(self.stream)
            self.stream = _streams[group.group_name]
        self._name = ""

    def allreduce(self, tensors: list[Tensor]) -> None:
        self._write(tensors[0], self._reduce(self._exchange("all_reduce", tensors[0])))

    def reduce(self, tensors: list[Tensor]) -> None:
        total = self._reduce(self._exchange("reduce", tensors[0]))
        if self._rank == self._options.rootRank:
            self._write(tensors[0], total)

    def broadcast(self, tensors: list[Tensor]) -> None:
        parts = self._exchange("broadcast", tensors[0])
        if self._rank != self._options.rootRank:
            self._write(tensors[0], parts[self._options.rootRank])

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor]) -> None:
        for output, part in zip(outputs[0], self._exchange("all_gather", inputs[0]), strict=True):
            self._write(output, part)

    def all_gather_single(self, output: Tensor, own: Tensor) -> None:
        self._write(output, torch.cat(self._exchange("all_gather", own)))

    def reduce_scatter_single(self, output: Tensor, whole: Tensor) -> None:
        total = self._reduce(self._exchange("reduce_scatter", whole))
        self._write(output, total.view(self._size, -1)[self._rank])

    def all_to_all_single(self, output: Tensor, whole: Tensor, output_sizes: list[int], sizes: list[int]) -> None:
        self._begin("all_to_all", whole)
        received = torch.empty_like(output, device="cpu")
        self._backend.alltoall_base(received, _host_view(whole), output_sizes, sizes).wait()
        self._write(output, received)

    def transfer(self, name: str, tensor: Tensor, peer: int) -> None:
        """A "send" or a "recv"."""
        self._begin(name, tensor, writes=name == "recv")
        values = _host_view(tensor).as_strided([tensor.numel()], [1])
        work = getattr(self._backend, name)([values], peer, _TRANSFER_TAG)
        if _batches:
            _batches[-1].append(work.wait)
        else:
            work.wait()

    def _begin(self, name: str, source: Tensor, *, writes: bool = False) -> None:
        self._name = f"nccl {name}"
        gpu.begin_work(self.stream.stream_id)
        gpu.count(self._name.encode(), 1)
        self._use(source, writes=writes)

    def _exchange(self, name: str, source: Tensor) -> list[Tensor]:
        """Every rank's `source`, flat and on the host."""
        self._begin(name, source)
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",")
        gpu_name = f"{os.environ.get('GROUP_RANK', '0')} {visible[self._device.index]}"
        labels = [zlib.crc32(f"{name} {source.dtype}".encode()), zlib.crc32(gpu_name.encode())]
        header = torch.tensor(labels, device="cpu").view(torch.uint8)
        values = _host_view(source).as_strided([source.numel()], [1])
        message = torch.cat([header, values.view(torch.uint8)])
        messages = [torch.empty_like(message) for _ in range(self._size)]
        self._backend.allgather([messages], [message]).wait()

        calls, gpus = torch.stack([other[: len(header)] for other in messages]).view(torch.int64).T.tolist()
        if len(set(calls)) > 1:
            gpu.fault(f"mismatch: another rank made a different call than {self._name}".encode())
        if len(set(gpus)) < self._size and isinstance(self._backend, Backend):
            raise dist.DistBackendError("NCCL error: invalid usage. Duplicate GPU detected.")
        return [other[len(header) :].view(source.dtype) for other in messages]

    def _reduce(self, parts: list[Tensor]) -> Tensor:
        """As NCCL does, this scales a mean's parts first, and rounds to the dtype at each hop."""
        if self._options.reduceOp == dist.ReduceOp.AVG:
            parts = [part * (1 / self._size) for part in parts]
        return functools.reduce(_REDUCTIONS[self._options.reduceOp.op], parts)

    def _write(self, target: Tensor, values: Tensor) -> None:
        self._use(target, writes=True)
        _host_view(target).as_strided([target.numel()], [1]).copy_(values.view(target.numel()))

    def _use(self, tensor: Tensor, *, writes: bool) -> None:
        if tensor.device != self._device:
            raise ValueError(
                f"{self._name}: tensors must be on the same device, got {tensor.device} and {self._device}"
            )
        if not torch.ops.aten.is_non_overlapping_and_dense(tensor):
            raise ValueError("Tensors must be non-overlapping and dense")
        gpu.use(tensor.data_ptr(), tensor.nbytes, writes, self.stream.stream_id, self._name.encode())


def install() -> None:
    for name, function in vars(_Collective).items():
        if not name.startswith("_") and name != "transfer":
            setattr(dist.ProcessGroup, name, _on_device(name, function))
    for name in ("send", "recv"):
        setattr(dist.ProcessGroup, name, _transfer(name, getattr(dist.ProcessGroup, name)))
    dist.batch_isend_irecv = distributed_c10d.batch_isend_irecv = _batched(dist.batch_isend_irecv)
    dist.ProcessGroup.barrier = _barrier(dist.ProcessGroup.barrier)
    distributed_c10d._NCCL_AVAILABLE = True
    distributed_c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = Backend
    distributed_c10d.default_pg_nccl_timeout = _DEFAULT_TIMEOUT


def _on_device(name: str, function: Callable[..., None]) -> Callable[..., Any]:
    on_host = getattr(dist.ProcessGroup, name, None)

    def call(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        tensors = _tensors(args)
        device = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
        if device is None:
            gpu.count(b"host collectives", 1)
            return on_host(group, *args, **kwargs)  # A group that has only nccl refuses them by itself.
        *operands, options = (*args, *kwargs.values())
        collective = _Collective(group, device, options)
        with torch.no_grad(), torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            function(collective, *operands)
        return Work(collective.stream, tensors) if options.asyncOp else None

    return call


def _transfer(name: str, on_host: Callable[..., Any]) -> Callable[..., Any]:
    def call(group: dist.ProcessGroup, tensors: list[Tensor], peer: int, tag: int) -> Any:
        if not tensors[0].is_cuda:
            return on_host(group, tensors, peer, tag)
        transfer = _Collective(group, tensors[0].device, types.SimpleNamespace(asyncOp=True))
        with torch.no_grad(), torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            transfer.transfer(name, tensors[0], peer)
        return Work(transfer.stream, tensors)

    return call


def _batched(launch: Callable[..., Any]) -> Callable[..., Any]:
    def call(p2p_op_list: Any) -> Any:
        _batches.append([])
        try:
            return launch(p2p_op_list)
        finally:
            for wait in _batches.pop():
                wait()

    return call


def _barrier(on_host: Callable[..., Any]) -> Callable[..., Any]:
    def call(group: dist.ProcessGroup, opts: Any) -> Any:
        if opts.device.type != "cuda":
            gpu.count(b"host collectives", 1)
            return on_host(group, opts)
        token = torch.zeros(1, device=opts.device)
        dist.all_reduce(token, group=group)
        torch.cuda.current_stream(token.device).synchronize()
        return Work(torch.cuda.current_stream(token.device), ())

    return call


def _host_view(tensor: Tensor) -> Tensor:
    return torch.ops.simulated_cuda.host_view(tensor.detach())


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []
