"""Let `state_dict()` communicate nothing, so that one rank may call it alone.

It detaches each parameter, which would gather a sharded one. So a hook announces those calls just before they come.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, NoReturn

from torch import Tensor, nn

from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._params.classes import Sharded
from shardwise_zero_partition._params.hook import Hook
from shardwise_zero_partition._storage.unit import Segment

_announced: Counter[int] = Counter()  # By the id of a parameter of the module that is being saved.


def watch(module: nn.Module) -> None:
    """Have this module's own sharded parameters appear in state dicts as entries that gather when they are read."""
    if not any(isinstance(hook, _Announce) for hook in _torch_private.state_dict_pre_hooks(module)):
        module.register_state_dict_pre_hook(_Announce())


def takes_entry(param: Tensor) -> bool:
    """Whether this call of `detach` is one that was announced."""
    if not _announced[id(param)]:
        return False
    _announced[id(param)] -= 1
    return True


class _Announce:
    def __call__(self, module: nn.Module, prefix: str, keep_vars: bool) -> None:
        _announced.clear()
        if not keep_vars:
            _announced.update(
                id(param) for param in _torch_private.own_parameters(module) if isinstance(param, Sharded)
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> _Announce:
        return self  # A copy that is made while the model is being built is sharded too.

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


def refuse_torch_checkpoint(segment: Segment) -> NoReturn:
    """It would gather on one rank while the others wait in a collective of its own."""
    raise RuntimeError(
        f"torch.distributed.checkpoint cannot take the sharded tensors of {segment.name}. "
        "Use shardwise.save and shardwise.load, or give it a copy.deepcopy of the state dict."
    )
