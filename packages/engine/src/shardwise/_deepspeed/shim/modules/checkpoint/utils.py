"""`deepspeed.checkpoint.utils`, which Accelerate uses to save a model below stage 3."""

from __future__ import annotations

import copy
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
