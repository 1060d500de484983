"""Where `.grad` shows less than it would in one plain process, the user is told so, once."""

from __future__ import annotations

import logging

from shardwise_zero_partition._storage.unit import Segment

HIDDEN = (
    "The .grad of {name} was read as None, but it has a gradient, which the engine keeps apart. So code that clips, "
    "scales or logs p.grad does nothing, and a tensor that it then assigns is added. Set "
    '"gradient_clipping" in the config and read get_global_grad_norm(), or use safe_get_full_grad and '
    "safe_set_full_grad. After shardwise.shard, p.grad works as in PyTorch."
)
IN_BACKWARD = (
    "The .grad of {name} was read as None inside backward, where only its own hooks see its gradient. "
    "Register a hook on that parameter, or read the gradient after backward."
)
EDITED_TOO_LATE = (
    "The .grad of {name} was edited after backward had added it to the sum that the step uses, so the edit does "
    'nothing. Set "gradient_clipping" in the config, or use safe_get_full_grad and safe_set_full_grad.'
)
ASSIGNED_IS_AVERAGED = (
    "The tensor that was assigned to the .grad of {name} is averaged over the ranks that share a sample, where "
    "backward sums. If it is the gradient of this rank's part of the sequence, multiply it by their number."
)
HOOK_SEES_ONE_PASS = (
    "A post-accumulate hook of {name} sees in p.grad only the gradient of this pass, and not its sum with earlier "
    "ones. A mask gives the same result. Code that needs the sum belongs after the last backward pass."
)


class Notices:
    def __init__(self) -> None:
        self._given: set[str] = set()

    def warn(self, message: str, segment: Segment | None = None) -> None:
        """`message` may name the segment's parameter as `{name}`. It is given once, whichever that is."""
        if message not in self._given:
            self._given.add(message)
            logging.getLogger("shardwise").warning("%s", message.format(name=segment and segment.name))
