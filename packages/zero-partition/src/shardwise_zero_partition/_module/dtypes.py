"""Which tensors do not take the dtype that the rest of the model is cast to."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._storage.parts import is_bitsandbytes, is_wrapper

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# The lists in which a Transformers model names what must be fp32, for each dtype that it is too fine for.
_LISTS = {
    torch.bfloat16: ("_keep_in_fp32_modules_strict",),
    torch.float16: ("_keep_in_fp32_modules_strict", "_keep_in_fp32_modules"),
}


def kept_in_fp32(model: nn.Module, dtype: torch.dtype | None, patterns: Sequence[str] | None) -> list[Tensor]:
    """The parameters and buffers that are fp32 in a model which is cast to `dtype`.

    Args:
        model: The names are those inside it.
        dtype: Only a 16-bit one leaves any out.
        patterns: Each may match anywhere in a name, and `*` stands for any text. None takes the model's own lists.
    """
    owners = model.modules() if patterns is None else [model]
    places = [place for owner in owners for place in _matching(_pattern(owner, dtype, patterns), owner)]
    return [getattr(*place) for place in places]


def unmatched(model: nn.Module, dtype: torch.dtype | None, patterns: Sequence[str] | None) -> list[str]:
    """The patterns that would keep something in fp32 if it had such a name."""
    return [each for each in patterns or () if dtype in _LISTS and not kept_in_fp32(model, dtype, [each])]


class Fp32Tensors:
    """The same for a model that is being built. A name is known only once its module has been given to another."""

    def __init__(self, dtype: torch.dtype | None, patterns: Sequence[str] | None) -> None:
        self._dtype = dtype
        self._patterns = patterns
        self._owners: dict[nn.Module, None] = {}
        self._places: set[tuple[nn.Module | None, str]] = set()  # They outlast a tensor that a loader replaces.
        self._tensors: dict[int, Tensor] = {}

    def has(self, module: nn.Module | None, name: str, tensor: Tensor) -> bool:
        return id(tensor) in self._tensors or (module, name.rpartition(".")[2]) in self._places

    def note_model(self, model: nn.Module) -> None:
        self._tensors |= {id(tensor): tensor for tensor in kept_in_fp32(model, self._dtype, self._patterns)}

    def note_owner(self, owner: nn.Module, name: str = "", child: nn.Module | None = None) -> None:
        """`owner` is getting a parameter, or this child."""
        if pattern := _pattern(owner, self._dtype, self._patterns):
            self._owners[owner] = None
            if child is not None:
                self._places.update(_matching(pattern, child, name))

    def cast(self) -> None:
        """Make all fp32 that were named too late to be made so."""
        for owner in self._owners:
            self.note_model(owner)
        for tensor in self._tensors.values():
            if tensor.dtype != torch.float32:
                tensor.data = tensor.data.float()


def _pattern(owner: nn.Module, dtype: torch.dtype | None, patterns: Sequence[str] | None) -> re.Pattern[str] | None:
    """For the names inside this module."""
    if dtype not in _LISTS:
        return None
    if patterns is None:
        # Not by getattr, with which wrappers such as PEFT's lend the attributes of the model inside.
        lists = (vars(owner).get(key, getattr(type(owner), key, None)) for key in _LISTS[dtype])
        patterns = [name for names in lists for name in names or ()]
        if getattr(vars(owner).get("config"), "router_dtype", None) == "float32":
            patterns.append("router.classifier")  # Switch and NLLB would cast it back in every forward pass.
    try:
        return re.compile("|".join(name.replace("*", ".*") for name in patterns)) if patterns else None
    except re.error as error:
        raise ValueError(f"The names to keep in fp32, {list(patterns)}, are no valid patterns: {error}.") from None


def _matching(pattern: re.Pattern[str] | None, root: nn.Module, prefix: str = "") -> Iterator[tuple[nn.Module, str]]:
    """Each tensor's module, and its name there."""
    if pattern is None:
        return
    for path, module in root.named_modules(prefix=prefix, remove_duplicate=False):
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if pattern.search(f"{path}.{name}".lstrip(".")) and is_castable(tensor):
                yield module, name


def is_castable(tensor: Tensor) -> bool:
    return tensor.dtype in _CASTABLE and not is_wrapper(tensor) and not is_bitsandbytes(tensor)


def cast_buffers(model: nn.Module, kept: Sequence[Tensor]) -> None:
    """Make those of its buffers fp32 that are among these."""
    ids = set(map(id, kept))
    for buffer in model.buffers():
        if id(buffer) in ids:
            buffer.data = buffer.data.float()


def keeps_precision(module: nn.Module) -> bool:
    """A norm's fp32 statistics cannot be combined with 16-bit weights, but both in fp32 accept 16-bit input."""
    is_norm = _torch_private.is_norm_with_statistics(module)
    return is_norm and getattr(module.running_mean, "dtype", None) == torch.float32


def needed_by(module: nn.Module, param: Tensor) -> torch.dtype | None:
    """The dtype that one of the module's own parameters must have, if the module is particular about it."""
    if keeps_precision(module):
        return param.dtype
    # A 4-bit layer of bitsandbytes would cast its bias in place, in its first forward.
    own = dict(module.named_parameters(recurse=False))
    if own.get("bias") is param and "weight" in own and is_bitsandbytes(own["weight"]):
        return getattr(module, "compute_dtype", None)
    return None
