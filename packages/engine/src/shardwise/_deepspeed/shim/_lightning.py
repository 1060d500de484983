"""After each run Lightning moves the model to the host. A sharded model has to stay on its device."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

_STRATEGY_MODULES = ("lightning.pytorch.strategies.deepspeed", "pytorch_lightning.strategies.deepspeed")
_replacements: set[Callable[[Any], None]] = set()


def tear_down_all_but_the_model(strategy: Any) -> None:
    for part in (strategy.precision_plugin, strategy.accelerator, strategy.checkpoint_io, strategy.cluster_environment):
        if part is not None:
            part.teardown()


def adapt(engine_class: type) -> None:
    """Have Lightning's own DeepSpeed strategy, if it is imported, leave a model of ours where it is."""
    for name in _STRATEGY_MODULES:
        strategy = getattr(sys.modules.get(name), "DeepSpeedStrategy", None)
        if strategy is not None and strategy.teardown not in _replacements:
            strategy.teardown = _sparing(engine_class, strategy.teardown)
            _replacements.add(strategy.teardown)


def _sparing(engine_class: type, original: Callable[[Any], None]) -> Callable[[Any], None]:
    def teardown(strategy: Any) -> None:
        if isinstance(strategy.model, engine_class):
            tear_down_all_but_the_model(strategy)
        else:
            original(strategy)

    return teardown
