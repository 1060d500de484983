"""Let `state_dict()` communicate nothing, so that one rank may call it alone.

It detaches each parameter, which would gather a sharded one. So a hook announces those calls just before they come.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor, nn

from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._params.classes import Sharded
from shardwise_zero_partition._params.hook import Hook
from shardwise_zero_partition._storage.unit import Segment

_announced: Counter[int] = Counter()  # By the id of a parameter of the module that is being saved.
# The entries of each parameter, and the prefixes under which the latest was given out. A prefix that comes again
# belongs to another state dict.
_entries: weakref.WeakKeyDictionary[Segment, tuple[list[weakref.ref[Tensor]], set[str]]] = weakref.WeakKeyDictionary()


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


def entry_for(segment: Segment, make: Callable[[], Tensor]) -> Tensor:
    """Within one state dict the names of a tied parameter get one object, so that files and copies keep the tie."""
    entry = latest_entry(segment)
    if entry is None or _Announce.prefix in _entries[segment][1]:
        entry = make()
        _entries[segment] = ([weakref.ref(each) for each in (*entries_of(segment), entry)], set())
    if not _announced[id(segment.param)]:  # Otherwise this very module has another name for it.
        _entries[segment][1].add(_Announce.prefix)
    return entry


def latest_entry(segment: Segment) -> Tensor | None:
    entry = _entries[segment][0][-1]() if segment in _entries else None
    return entry if isinstance(entry, Sharded) else None


def entries_of(segment: Segment) -> list[Tensor]:
    """Those of all state dicts that are alive."""
    found = (reference() for reference in _entries[segment][0]) if segment in _entries else ()
    return [entry for entry in found if entry is not None and isinstance(entry, Sharded)]


class _Announce:
    prefix = ""  # Of the module that is being saved.

    def __call__(self, module: nn.Module, prefix: str, keep_vars: bool) -> None:
        _Announce.prefix = prefix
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
