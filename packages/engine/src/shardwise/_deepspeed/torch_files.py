"""DeepSpeed's helpers for the files of `torch.save`."""

from __future__ import annotations

import copy
import os
from typing import Any

import torch


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Give each tensor a storage of its own, since `torch.save` writes the whole buffer behind a view.

    Tied weights stay tied, so that they are still saved once.
    """
    clones: dict[object, torch.Tensor] = {}

    def clone(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            tensor = value.detach()
            plain = tensor.layout == torch.strided and tensor.numel()
            key = (
                (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) if plain else id(value)
            )
            if key not in clones:
                clones[key] = tensor.to(device, copy=True)
            return clones[key]
        if isinstance(value, dict):
            result = copy.copy(value)  # It keeps the class, and a state dict's `_metadata`.
            result.update({key: clone(entry) for key, entry in value.items()})
            return result
        return type(value)(map(clone, value)) if type(value) in (list, tuple) else value

    return clone(item)


class TorchCheckpointEngine:
    """Writes and reads single files with torch. An engine's checkpoints have another format, and do not go through it.

    Args:
        config_params: A `DeepSpeedConfig`. Files are in torch's zip format whatever it says.
        mmap: Whether loaded tensors stay in their file.
    """

    name = "TorchCheckpointEngine"

    def __init__(self, config_params: Any = None, mmap: bool = False) -> None:
        self.mmap = mmap

    def create(self, info: object) -> None:
        """Begin a checkpoint. Its files need nothing prepared."""

    def makedirs(self, path: str | os.PathLike[str], exist_ok: bool = False) -> None:
        os.makedirs(path, exist_ok=exist_ok)

    def save(self, state_dict: object, path: str | os.PathLike[str]) -> None:
        torch.save(state_dict, path)

    def load(self, path: str | os.PathLike[str], map_location: Any = None) -> Any:
        """As in DeepSpeed it unpickles, which can run any code. Use it only on trusted files."""
        return torch.load(path, map_location=map_location, weights_only=False, mmap=self.mmap or None)

    def commit(self, info: object) -> bool:
        """Whether the checkpoint is complete, as each file is once `save` returns."""
        return True

    def is_data_parallel_writer(self, dp_rank: int) -> bool:
        return dp_rank == 0

    def is_decoupled(self) -> bool:
        return False

    def preserves_storage_sharing(self) -> bool:
        return True


_OWN_METHODS = dict(vars(TorchCheckpointEngine))


def is_replaced(checkpoint_engine: object, method: str) -> bool:
    """Whether a program has put a method of its own there, by a patch or with another object."""
    return getattr(getattr(checkpoint_engine, method, None), "__func__", None) is not _OWN_METHODS[method]
