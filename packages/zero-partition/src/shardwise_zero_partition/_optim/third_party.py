"""What we know of other people's optimizers. None of their packages is imported."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, optim

_KNOWN = ("bitsandbytes.optim.", "torchao.optim.", "schedulefree.")
_SMALLEST_IN_8_BITS = 4096  # The default of bitsandbytes.


def is_known(optimizer: optim.Optimizer) -> bool:
    """Whether its class does nothing later that a short trial would miss. A subclass may."""
    return type(optimizer).__module__.startswith(_KNOWN)


def is_bitsandbytes(optimizer: optim.Optimizer) -> bool:
    return any(kind.__module__.startswith("bitsandbytes.") for kind in type(optimizer).__mro__)


def may_clip_by_norm(optimizer: Any) -> bool:
    """As bitsandbytes' LAMB and LARS do. A trial's updates may be too small to show it."""
    if not is_bitsandbytes(optimizer):
        return False
    manager = optimizer.mng
    configs = [vars(optimizer.args), *manager.pid2config.values(), *manager.index2config.values()]
    configs += [config for _, _, config in manager.module_weight_config_triple]
    return any(config.get("max_unorm") or config.get("percentile_clipping", 100) < 100 for config in configs)


def isolate(twin: Any, param: Tensor, like: Tensor | None) -> None:
    """Give the only parameter of a twin the overrides of `like`. With None, it shows what any parameter could get."""
    if not is_bitsandbytes(twin):
        return
    config = {"optim_bits": 8, "min_8bit_size": _SMALLEST_IN_8_BITS}
    if like is not None:
        config = twin.mng.pid2config.get(id(like), {})
    twin.mng.initialize()  # It is the twin's own copy of the manager.
    twin.mng.pid2config[id(param)] = config
    twin.is_paged = False  # Paged memory is never freed.


@contextlib.contextmanager
def overrides_passed_on(optimizer: Any, originals: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Have bitsandbytes treat each stand-in as it was told to treat the original, which it knows by its id."""
    manager = optimizer.mng
    of_modules = {id(getattr(module, name)): config for module, name, config in manager.module_weight_config_triple}
    configs = {}
    for group_index, group in enumerate(optimizer.param_groups):
        for index, stand_in in enumerate(group["params"]):
            key = id(originals[stand_in])
            own = of_modules.get(key) or manager.pid2config.get(key, {})
            configs[id(stand_in)] = manager.index2config.get((group_index, index), {}) | own
    manager.pid2config.update(configs)
    try:
        yield
    finally:
        for key in configs:
            del manager.pid2config[key]
