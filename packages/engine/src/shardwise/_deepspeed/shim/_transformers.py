"""Let a subclass of Transformers' Trainer save a stage 3 model on its first rank alone."""

from __future__ import annotations

import functools
import sys
from typing import Any


def adapt() -> None:
    if trainer_class := getattr(sys.modules.get("transformers.trainer"), "Trainer", None):
        _serve_while_saving(trainer_class)


@functools.cache
def _serve_while_saving(trainer_class: Any) -> None:
    """sentence-transformers ignores the gathered state dict, and reads the model when other ranks may have exited."""
    save = trainer_class.save_model

    @functools.wraps(save)
    def save_and_join(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        result = save(trainer, *args, **kwargs)
        engine: Any = getattr(trainer, "deepspeed", None)
        # At stage 3 every rank must make this call anyway.
        if hasattr(engine, "join") and engine.zero_optimization_stage() == 3:
            engine.join()
        return result

    trainer_class.save_model = save_and_join
