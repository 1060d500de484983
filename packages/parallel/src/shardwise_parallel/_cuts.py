"""The slice that a rank keeps of a parameter.

Modules hold the record of it, since a deep copy of a parameter loses its attributes.
"""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwise_parallel._collectives import all_gather, all_reduce, sizes_of
from shardwise_parallel._layout import Axis

_ATTRIBUTE = "_shardwise_cuts"
_log = logging.getLogger("shardwise")


@dataclass(frozen=True)
class Cut:
    """Each rank of `axis` has one slice, along `dim`, of a tensor of this whole `shape`.

    A slice is stored with `dim` outermost. It is therefore one range of the whole tensor, flattened in `order`.
    """

    shape: tuple[int, ...]
    dim: int
    axis: Axis
    is_expert: bool = False

    @property
    def start(self) -> int:
        """Of this rank's slice, along `dim`."""
        return sum(sizes_of(self.shape[self.dim], self.axis.size)[: self.axis.rank])

    @property
    def length(self) -> int:
        """Likewise."""
        return sizes_of(self.shape[self.dim], self.axis.size)[self.axis.rank]

    @property
    def order(self) -> tuple[int, ...]:
        """The dimensions, outermost first. Empty for row-major."""
        return (self.dim, *(dim for dim in range(len(self.shape)) if dim != self.dim)) if self.dim else ()

    @property
    def offset(self) -> int:
        """Where this rank's range begins."""
        return self.start * math.prod(self.shape) // self.shape[self.dim]

    def slice_of(self, whole: Tensor) -> Tensor:
        """A copy of this rank's slice."""
        outermost = whole.detach().narrow(self.dim, self.start, self.length).movedim(self.dim, 0)
        return outermost.clone(memory_format=torch.contiguous_format).movedim(0, self.dim)

    def join(self, own: Tensor) -> Tensor:
        """The whole tensor, from each rank's slice on its device. Every rank of `axis` must call it."""
        return all_gather(own, self.dim, self.shape[self.dim], self.axis)

    def sum(self, values: Tensor) -> Tensor:
        """The sum of the ranks' values, such as their slices' sums of squares. Every rank of `axis` must call it."""
        return all_reduce(values, self.axis)


def cuts_of(model: nn.Module) -> dict[Tensor, Cut]:
    """The parameters of which this rank has only a slice. It is empty for a model that is not split."""
    return {
        param: cuts[name]
        for module in model.modules()
        if (cuts := vars(module).get(_ATTRIBUTE))
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False)
        if name in cuts
    }


def record(model: nn.Module, cuts: dict[Tensor, Cut]) -> None:
    """Note the cuts on the modules, and have their state dicts know of them."""
    notice = PartNotice()
    for module in model.modules():
        own = module.named_parameters(recurse=False, remove_duplicate=False)
        if found := {name: cuts[param] for name, param in own if param in cuts}:
            vars(module)[_ATTRIBUTE] = found
            module.register_load_state_dict_pre_hook(_take_slices)
            module.register_state_dict_pre_hook(notice)


def _take_slices(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """So the state dict of the whole model loads. torch has made a copy of the dict."""
    for name, cut in _slices_now(module).items():
        if isinstance(value := state.get(prefix + name), Tensor) and value.shape == cut.shape:
            state[prefix + name] = cut.slice_of(value)


def _slices_now(module: nn.Module) -> dict[str, Cut]:
    """Without those that are held whole for a while."""
    own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    cuts: dict[str, Cut] = vars(module)[_ATTRIBUTE]
    return {name: cut for name, cut in cuts.items() if name not in own or own[name].shape != cut.shape}


class PartNotice:
    """A state dict cannot be made whole, because one rank may ask for it alone."""

    def __init__(self) -> None:
        self._is_given = False

    def __call__(self, module: nn.Module, prefix: str, keep_vars: bool) -> None:
        is_whole = _ATTRIBUTE in vars(module) and not _slices_now(module)
        if keep_vars or self._is_given or torch.distributed.get_rank() or is_whole:
            return
        self._is_given = True
        _log.warning(
            "The model is split over ranks, so its state_dict() has only this rank's part of it, and a file of "
            "that would not be the model. engine.save_16bit_model(), save_checkpoint() and shardwise.save "
            "write the whole."
        )
