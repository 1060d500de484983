"""DeepSpeed's own checkpoints, seen under the names of ours. DeepSpeed is not needed, and no code in the files runs."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwise_checkpoint._deepspeed.archive import WINDOW, Archive, loaded
from shardwise_checkpoint._deepspeed.model import Model, is_universal, read_model
from shardwise_checkpoint._deepspeed.objects import loadable, loss_scale, model_objects, optimizer_object
from shardwise_checkpoint._deepspeed.pieces import Joined
from shardwise_checkpoint._deepspeed.unpickling import Foreign
from shardwise_checkpoint._deepspeed.unsharded import Names
from shardwise_checkpoint._types import Checkpoint, CheckpointError, Progress, Spec


def is_deepspeed(folder: Path) -> bool:
    return any(folder.glob("*mp_rank_*_states.pt"))


def open_deepspeed(folder: Path) -> Checkpoint:
    return DeepSpeedCheckpoint(folder)


class DeepSpeedCheckpoint(Checkpoint):
    def __init__(self, folder: Path) -> None:
        self.path = folder
        self._archives: dict[Path, Archive] = {}
        self._read(None)

    def expect_groups(self, groups: Names) -> None:
        """Stage 0 keeps optimizer state by position. These keys of the run's groups name it, if they fit it."""
        if self._models[0].files[0].content.get("optimizer"):
            self._read(groups)

    def verify(self, ranges: Iterable[tuple[str, int, int]] | None = None, progress: Progress | None = None) -> None:
        wanted = [(name, 0, spec.length) for name, spec in self.tensors.items()] if ranges is None else ranges
        for name, start, stop in wanted:
            tensor = self._find(name)
            width = 2 if tensor.dtype.is_complex else 1
            for stored, _, _ in tensor.within(start // width, -(-stop // width)):
                stored.archive.check(stored.record)
            if progress:
                progress((stop - start) * tensor.dtype.itemsize // width)
        if ranges is None:
            for archive in self._archives.values():
                archive.check_all()

    def read_into(self, out: Tensor, name: str, start: int = 0, order: tuple[int, ...] = ()) -> None:
        tensor = self._find(name)
        stop = start + out.numel()
        if start < 0 or stop > Spec(tensor.shape, tensor.dtype).length:
            raise CheckpointError(f"{name} in {self.path} has shape {tensor.shape}, so no elements {start} to {stop}.")
        with torch.no_grad():
            if tensor.dtype.is_complex or list(order) != sorted(order):
                whole = tensor.read(0, tensor.size).view(tensor.shape)
                whole = (whole.permute(order) if order else whole).flatten()
                out.copy_((torch.view_as_real(whole).flatten() if whole.is_complex() else whole)[start:stop])
                return
            for low in range(start, stop, WINDOW):
                out[low - start : low - start + WINDOW].copy_(tensor.read(low, min(low + WINDOW, stop)))

    def object(self, name: str, rank: int | None = None, *, allow_pickle: bool = False) -> Any:
        if name not in self.objects:
            raise CheckpointError(f"{self.path} has no object {name!r}. It has: {', '.join(self.objects)}.")
        files = self._models[0].files
        file = files[rank if rank and [rank] in self.objects[name] else 0]
        saved = (self._others | model_objects(file.content))[name]
        try:
            return self._optimizer() if name == "optimizer" else loaded(saved)
        except Foreign as error:
            problem = f"The {name} in {file.path} holds {error}, which only pickle can load."
        if name == "optimizer":
            raise CheckpointError(f"{problem} Leave out the optimizer's state.")
        if allow_pickle:
            return model_objects(file.trusted_content())[name]
        cure = "If you trust the file, load it with allow_pickle."
        if name != "client_state":
            raise CheckpointError(f"{problem} {cure}")
        kept = loadable(saved)
        warnings.warn(f"{problem} Left out: {', '.join(map(str, saved.keys() - kept))}. {cure}", stacklevel=2)
        return kept

    def _optimizer(self) -> dict[str, Any]:
        optimizers = [model.optimizer for model in self._models if model.optimizer]
        if any(optimizer.unnamed for optimizer in optimizers):
            raise CheckpointError(
                f"{self.path} is from stage 0, where DeepSpeed saves optimizer state without names, and its shapes fit "
                "more than one choice of parameters. Load it into an engine with the groups that it was trained with, "
                "or leave out the optimizer's state."
            )
        return optimizer_object(optimizers, self._names)

    def _find(self, name: str) -> Joined:
        if (tensor := self._tensors.get(self.aliases.get(name, name))) is None:
            raise CheckpointError(f"{self.path} has no tensor {name!r}.")
        return tensor

    def _load(self, path: Path) -> Archive:
        if path not in self._archives:
            self._archives[path] = Archive(path)
        return self._archives[path]

    def _read(self, hint: Names | None) -> None:
        try:
            first = read_model(self.path, 0, self._load, hint, {})
            saved = first.files[0].content
            positions = saved.get("mp_world_size", 1)
            others = range(1, 1 if is_universal(self.path) else positions)  # The conversion has merged them.
            self._models = [first, *(read_model(self.path, n, self._load, hint, first.aliases) for n in others)]
            self.world = saved["dp_world_size"] * positions
            self._name_tensors()
            self._name_objects(first)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise CheckpointError(
                f"{self.path} is not laid out as Shardwise expects of DeepSpeed ({type(error).__name__}: {error}). "
                "Check that its files come from one save, or load it and save it again with a recent DeepSpeed."
            ) from error

    def _name_tensors(self) -> None:
        self._names: list[dict[str, str]] = [{} for _ in self._models]
        self._tensors: dict[str, Joined] = {}
        for key in dict.fromkeys(key for model in self._models for key in model.weights):
            held = {n: model.tensors(key) for n, model in enumerate(self._models) if key in model.weights}
            for number, (position, tensors) in enumerate(held.items(), 1):
                self._names[position][key] = name = key if len(held) == 1 else f"{key}@{number}of{len(held)}"
                self._tensors |= {start + name: tensor for start, tensor in tensors.items()}
        self.tensors = {name: Spec(tensor.shape, tensor.dtype) for name, tensor in self._tensors.items()}
        self.aliases = {
            f"model/{alias}{names[key].removeprefix(key)}": f"model/{names[key]}"
            for model, names in zip(self._models, self._names, strict=True)
            for alias, key in model.aliases.items()
        }

    def _name_objects(self, first: Model) -> None:
        saved = first.files[0].content
        self._others: dict[str, Any] = {}
        if first.optimizer:
            self._others["optimizer"] = None  # Made when it is asked for, so that its faults do not stop the weights.
            if scale := loss_scale(first.optimizer.wrapper, saved.get("skipped_steps") or 0):
                self._others["loss_scale"] = scale
        if first.optimizer and first.optimizer.params:
            self._others["frozen"] = [
                names[key] for model, names in zip(self._models, self._names, strict=True) for key in model.frozen()
            ]
        objects = {name: [list(range(self.world))] for name in self._others | model_objects(saved)}
        if len(first.files) == self.world:
            objects["client_state"] = [[rank] for rank in range(self.world)]
        self.objects = objects
