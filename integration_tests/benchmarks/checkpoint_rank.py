"""One rank of one system, started by checkpoint.py as `checkpoint_rank.py LIBRARY OPTIONS_AS_JSON`."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import re
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

BLOCK = 8 << 20


class Engine:
    """Shardwise or DeepSpeed."""

    def __init__(self, library: str, model: nn.Module, batch: torch.Tensor, background: bool = False) -> None:
        config: dict[str, Any] = {"train_micro_batch_size_per_gpu": len(batch), "zero_optimization": {"stage": 3}}
        config["optimizer"] = {"type": "AdamW", "params": {"lr": 1e-4, "torch_adam": library == "deepspeed"}}
        if background:
            config["shardwise"] = {"async_save": True}
        initialize = importlib.import_module(library).initialize
        self._engine = initialize(model=model, model_parameters=model.parameters(), config=config)[0]
        self._engine.backward(self._engine(batch).square().mean())
        self._engine.step()
        self._syncs = library == "shardwise"

    def save(self, folder: Path) -> None:
        self._engine.save_checkpoint(str(folder))
        if not self._syncs:
            for_my_share(folder, os.fsync)

    def load(self, folder: Path) -> None:
        assert self._engine.load_checkpoint(str(folder))[0]

    def begin(self, folder: Path) -> Callable[[], object]:
        self._engine.save_checkpoint(str(folder))
        return self._engine.wait_for_checkpoint


class Dcp:
    """torch.distributed.checkpoint on FSDP2."""

    def __init__(self, model: nn.Sequential, batch: torch.Tensor) -> None:
        from torch.distributed import checkpoint, fsdp
        from torch.distributed.checkpoint import state_dict

        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model, model):
            fsdp.fully_shard(module, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        model(batch).square().mean().backward()
        optimizer.step()
        self._dcp, self._dicts, self._pair = checkpoint, state_dict, (model, optimizer)

    def _state(self) -> dict[str, Any]:
        return dict(zip(("model_state_dict", "optim_state_dict"), self._dicts.get_state_dict(*self._pair), strict=True))

    def save(self, folder: Path) -> None:
        self._dcp.save(self._state(), checkpoint_id=folder)

    def load(self, folder: Path) -> None:
        self._dcp.load(state := self._state(), checkpoint_id=folder)
        self._dicts.set_state_dict(*self._pair, **state)

    def begin(self, folder: Path) -> Callable[[], object]:
        return self._dcp.async_save(self._state(), checkpoint_id=folder).result


class Plain:
    """This rank's share of the bytes, in one buffer whose pages are already resident."""

    def __init__(self, size: int) -> None:
        self._source, self._target = torch.rand(size // 4), torch.ones(size // 4)

    def write(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        with (folder / str(dist.get_rank())).open("wb") as file:
            for block in self._source.split(BLOCK // 4):
                file.write(block.numpy())
            file.flush()
            os.fsync(file.fileno())

    def read(self, folder: Path) -> None:
        with (folder / str(dist.get_rank())).open("rb") as file:
            for block in self._target.split(BLOCK // 4):
                assert file.readinto(block.numpy()) == block.nbytes

    def copy(self) -> None:
        self._target.copy_(self._source)


def for_my_share(folder: Path, action: Callable[[int], object]) -> None:
    dist.barrier()
    for path in sorted(path for path in folder.rglob("*") if path.is_file())[dist.get_rank() :: dist.get_world_size()]:
        with path.open("rb") as file:
            action(file.fileno())


def uncache(folder: Path) -> None:
    for_my_share(folder, lambda descriptor: os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED))


def remove(folder: Path) -> None:
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder)
        descriptor = os.open(folder.parent, os.O_RDONLY)
        os.fsync(descriptor)  # So that the next measurement does not pay for freeing the blocks.
        os.close(descriptor)


def status(field: str) -> int:
    return 1024 * int(re.findall(rf"^{field}:\s+(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE)[0])


def measure(library: str, options: argparse.Namespace) -> dict[str, Any]:
    figures: dict[str, Any] = defaultdict(list)

    def timed(name: str, work: Callable[..., Any], *arguments: Any) -> Any:
        Path("/proc/self/clear_refs").write_text("5")  # The kernel's code for resetting VmHWM.
        before = status("VmRSS") - status("RssShmem")  # Weights in shared memory become resident when first touched.
        dist.barrier()
        began = time.perf_counter()
        result = work(*arguments)
        figures[name].append(time.perf_counter() - began)
        figures[f"{name} memory"].append(max(0, status("VmHWM") - status("RssShmem") - before))
        return result

    def make(**keywords: bool) -> Any:
        model = nn.Sequential(*(nn.Linear(options.hidden, options.hidden) for _ in range(options.layers)))
        batch = torch.randn(1, options.hidden)
        return Dcp(model, batch) if library == "dcp" else Engine(library, model, batch, **keywords)

    size = 12 * options.layers * options.hidden * (options.hidden + 1)
    system, plain = make(), Plain(size // dist.get_world_size())
    folder = Path(options.folder, "data")
    for _ in range(1 + options.rounds):
        for write, read, names in (
            (system.save, system.load, ("save", "load")),
            (plain.write, plain.read, ("write", "read")),
        ):
            timed(names[0], write, folder)
            uncache(folder)
            timed(names[1], read, folder)
            timed(f"cached {names[1]}", read, folder)
            remove(folder)
    if library != "deepspeed":  # Its default checkpoint engine has no background save.
        system = make(background=True) if library == "shardwise" else system
        for _ in range(1 + options.rounds):
            timed("stall", system.begin, folder)()
            timed("copy", plain.copy)
            remove(folder)
    slowest = torch.tensor(list(figures.values()), dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    # The first round warms everything up, but the memory that it takes does count.
    rows = zip(figures, slowest.tolist(), strict=True)
    return {name: row if name.endswith("memory") else row[1:] for name, row in rows} | {"bytes": size}


if __name__ == "__main__":
    settings = argparse.Namespace(**json.loads(sys.argv[2]))
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    outcome = measure(sys.argv[1], settings)
    if dist.get_rank() == 0:
        Path(settings.folder, "result.json").write_text(json.dumps(outcome))
    dist.barrier()
    dist.destroy_process_group()
