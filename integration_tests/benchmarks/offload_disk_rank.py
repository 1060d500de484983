"""One rank, started by offload_disk.py as `offload_disk_rank.py OPTIONS_AS_JSON RESULT_FILE`."""

from __future__ import annotations

import argparse
import collections
import concurrent.futures
import contextlib
import fcntl
import functools
import json
import mmap
import os
import re
import stat
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import shardwise

STATE_BYTES_PER_PARAMETER = 12  # A float32 master and two moments.


class Layer(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(hidden),
            nn.Linear(hidden, 4 * hidden),
            nn.Linear(4 * hidden, hidden),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class SequentialDisk:
    """Plain direct I/O from the start of a file to its end, with several large requests in flight."""

    BLOCK, DEPTH = 4 << 20, 8

    def __init__(self, folder: str, nbytes: int) -> None:
        self._descriptor, path = tempfile.mkstemp(dir=folder)
        Path(path).unlink()
        try:
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_DIRECT)
        except OSError:
            sys.exit(
                f"{folder} does not allow direct I/O, so its disk's rate cannot be measured. Pass another --folder."
            )
        self._nbytes = nbytes - nbytes % mmap.PAGESIZE
        os.posix_fallocate(self._descriptor, 0, self._nbytes)
        self._buffers = [mmap.mmap(-1, self.BLOCK) for _ in range(self.DEPTH)]
        for buffer in self._buffers:
            buffer.write(os.urandom(self.BLOCK))
        self.sweep(os.pwritev)  # Blocks that were never written are read without the disk.

    def sweep(self, call: Callable[..., int]) -> None:
        offsets = iter(range(0, self._nbytes, self.BLOCK))

        def work(buffer: mmap.mmap) -> None:
            for offset in offsets:
                call(self._descriptor, [memoryview(buffer)[: self._nbytes - offset]], offset)

        with concurrent.futures.ThreadPoolExecutor(self.DEPTH) as pool:
            list(pool.map(work, self._buffers))


def seconds_on_all_ranks(work: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - start


def counter(file: str, field: str) -> int:
    (value,) = re.findall(rf"^{field}:\s+(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)
    return int(value)


def disk_bytes(folder: str) -> int:
    """The blocks of this process's nameless files in the folder."""
    files = {}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            status = link.stat()
            if (
                stat.S_ISREG(status.st_mode)
                and not status.st_nlink
                and link.readlink().parent == Path(folder).resolve()
            ):
                files[status.st_ino] = 512 * status.st_blocks
    return sum(files.values())


def start(options: argparse.Namespace) -> Any:
    place = {"device": "nvme", "nvme_path": options.folder}
    zero = {"stage": 3, "offload_optimizer": place} | ({"offload_param": place} if options.what == "memory" else {})
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 2e-5}},
        "zero_optimization": zero,
    }
    torch.manual_seed(0)
    with shardwise.zero.Init(config_dict_or_path=config):
        model = nn.Sequential(*(Layer(options.hidden) for _ in range(options.layers)))
    return shardwise.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def measure(options: argparse.Namespace) -> dict[str, Any]:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    engine = start(options)
    parameters = sum(parameter.ds_numel for parameter in engine.module.parameters())
    result: dict[str, Any] = collections.defaultdict(list, parameters=parameters)
    result["state_bytes"] = STATE_BYTES_PER_PARAMETER * parameters // options.ranks
    result["built_bytes"] = 1024 * counter("status", "VmHWM")
    disk = SequentialDisk(options.folder, result["state_bytes"]) if options.what == "step" else None
    torch.manual_seed(dist.get_rank())
    inputs = torch.randn(1, options.hidden, dtype=torch.bfloat16)
    for step in range(1 + options.steps):
        loss = engine(inputs).float().square().mean()
        engine.backward(loss)
        result["losses"].append(loss.item())
        result["disk_bytes"] = max(result["disk_bytes"] or 0, disk_bytes(options.folder))
        before = {name: counter("io", name) for name in ("read_bytes", "write_bytes")}
        times = {"step_seconds": seconds_on_all_ranks(engine.step)}
        result.update({name: counter("io", name) - value for name, value in before.items()})
        if disk is not None:
            times["read_seconds"] = seconds_on_all_ranks(functools.partial(disk.sweep, os.preadv))
            times["write_seconds"] = seconds_on_all_ranks(functools.partial(disk.sweep, os.pwritev))
        for name, value in times.items() if step else ():
            result[name].append(value)
    result["peak_bytes"] = 1024 * counter("status", "VmHWM")
    return result


if __name__ == "__main__":
    settings, output = sys.argv[1:]
    Path(output).write_text(json.dumps(measure(argparse.Namespace(**json.loads(settings)))))
    dist.destroy_process_group()
