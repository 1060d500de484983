"""From stage 1 on, gradients are not kept in `.grad`. Code that uses it anyway must not go wrong in silence."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from . import _torch_private
from ._torch_private import get_grad, set_grad
from ._unit import find_segment


class Managed:
    """What all of our parameter classes have in common."""

    @property
    def grad(self: Any) -> Tensor | None:
        segment = find_segment(self)
        if segment is not None and segment.unit.owner is not None and _torch_private.called_by_clipping(1):
            segment.unit.owner._warn_of_clipping()
        with _torch_private.unintercepted():
            return get_grad(self)

    @grad.setter
    def grad(self: Any, value: Tensor | None) -> None:
        with _torch_private.unintercepted():
            set_grad(self, value)
        segment = find_segment(self)
        if value is None and segment is not None and segment.unit.owner is not None:
            segment.unit.owner.discard_gradients([segment])

    @grad.deleter
    def grad(self: Any) -> None:
        self.grad = None

    @property
    def ds_tensor(self: Any) -> Tensor:
        """A copy of this rank's flat part, for scripts that were written for DeepSpeed."""
        if (segment := find_segment(self)) is None or segment.unit.stage < 3:
            raise AttributeError("Only a parameter that is sharded at stage 3 has a ds_tensor.")
        return segment.precise_part().to(segment.unit.dtype)

    def detach(self: Any) -> Tensor:
        values = Tensor.detach(self)
        if _torch_private.called_by_parameter_constructor(1):
            # nn.Parameter(self) insists on getting this class back. It then sets `_is_param`, which sheds it.
            values = nn.Parameter(values if isinstance(self, Resident) else values.clone(), requires_grad=False)
            values.__class__ = type(self)
        return values

    @property
    def _is_param(self) -> bool:
        return False

    @_is_param.setter
    def _is_param(self: Any, _: bool) -> None:
        if find_segment(self) is None:
            self.__class__ = nn.Parameter


class Resident(Managed, nn.Parameter):
    """A whole parameter whose gradient is sharded. Its copies are ordinary parameters."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        memo[id(self)] = nn.Parameter(self.detach().clone(), self.requires_grad)
        return memo[id(self)]
