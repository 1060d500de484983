"""DeepSpeed's methods of a parameter. They sit on the classes that sharding gives it, so no copy of it has them."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shardwise._deepspeed import held, tensor_access
from shardwise._deepspeed.model import EngineModel
from shardwise_comm import Work
from shardwise_zero_partition import Segment, Sharding, segment_of


@dataclass
class FragmentAddress:
    numel: int
    start: int


class Fragment:
    """This rank's part of one parameter, as flat tensors: "lp" is the weight's, and "hp" the master's."""

    def __init__(self, segment: Segment, model: EngineModel) -> None:
        self._segment = segment
        self._model = model

    @property
    def param_group_index(self) -> int:
        return self._place()[0]

    @property
    def lp_fragment(self) -> Tensor:
        return self._segment.current_part()

    @property
    def lp_fragment_address(self) -> FragmentAddress:
        """Within the flat parameter."""
        start, stop = self._segment.span
        return FragmentAddress(stop - start, start)

    @property
    def hp_fragment(self) -> Tensor:
        return self._model.masters.fragment(self._segment, self._place()[1])

    @property
    def hp_fragment_address(self) -> FragmentAddress:
        """Within its group's fp32 partition."""
        group = self._place()[1]
        start = sum(other.stop - other.start for other in group[: group.index(self._segment)])
        return FragmentAddress(self._segment.stop - self._segment.start, start)

    @property
    def optim_fragment(self) -> dict[str, Tensor]:
        return tensor_access.state_parts(self._segment)

    def get_hp_fragment_address(self) -> FragmentAddress:
        return self.hp_fragment_address

    def get_hp_fragment(self, optim_state_key: str | None = None) -> Tensor:
        return self.hp_fragment if optim_state_key is None else self.get_optim_state_fragment(optim_state_key)

    def get_optim_state_keys(self) -> list[str]:
        return list(self.optim_fragment)

    def get_optim_state_fragment(self, key: str) -> Tensor:
        """Raises ValueError if the optimizer has no such state for each element."""
        parts = self.optim_fragment
        if key not in parts:
            raise ValueError(f"{self._segment.name} has no optimizer state '{key}'. It has {list(parts)} by now.")
        return parts[key]

    def update_hp(self) -> None:
        self._segment.set_part(self.lp_fragment.clone())
        self._model.masters.fragment(self._segment, self._place()[1], keeps_edits=False)

    def update_lp(self) -> None:
        """On this rank alone. The others follow at `optimizer.update_lp_params()`, or at the step."""
        self.lp_fragment.copy_(self.hp_fragment)

    def _place(self) -> tuple[int, tuple[Segment, ...]]:
        return next(
            (index, group) for index, group in enumerate(self._model.masters.groups()) if self._segment in group
        )


def get_full_hp_param(param: Tensor, optim_state_key: str | None = None) -> Tensor | None:
    """The whole fp32 weight, or one of the optimizer's states. Every rank must call it."""
    if optim_state_key is None:
        return tensor_access.safe_get_full_fp32_param(param)
    return tensor_access.safe_get_full_optimizer_state(param, optim_state_key)


def set_full_hp_param(param: Tensor, value: Tensor, optim_state_key: str | None = None) -> None:
    """Set the weight with its master, or one of the optimizer's states. Every rank must call it."""
    if optim_state_key is None:
        tensor_access.safe_set_full_fp32_param(param, _shaped_like(param, value))
    else:
        tensor_access.safe_set_full_optimizer_state(param, _shaped_like(param, value), optim_state_key)


def get_full_hp_grad(param: Tensor) -> Tensor:
    """The mean gradient in fp32, which is zeros if there is none. Every rank must call it."""
    gradient = tensor_access.safe_get_full_grad(param)
    return tensor_access.precise_copy(param.detach()).zero_() if gradient is None else gradient


def set_full_hp_grad(param: Tensor, value: Tensor) -> None:
    """Replace the gradient, between backward and the step. Every rank must call it."""
    tensor_access.safe_set_full_grad(param, _shaped_like(param, value))


def all_gather(
    param: Tensor, param_list: Iterable[Tensor] | None = None, async_op: bool = False, hierarchy: int = 0
) -> list[Work] | None:
    """Hold it, or those listed, whole until `partition` or the next update. Every rank must call it.

    With `async_op` it gives a handle for each, which is finished. `hierarchy` indents DeepSpeed's debug lines.
    """
    params = [param] if param_list is None else list(param_list)
    held.hold(params)
    return [Work() for _ in params] if async_op else None


def partition(
    param: Tensor,
    param_list: Iterable[Tensor] | None = None,
    hierarchy: int = 0,
    has_been_updated: bool = False,
    free_data: bool = True,
) -> None:
    """Undo `all_gather`, unless `free_data` is false. Every rank must call it. Edits count with either flag."""
    if free_data:
        held.release([param] if param_list is None else param_list)


def ds_summary(param: Any, use_debug_name: bool = False) -> dict[str, Any]:
    """With `use_debug_name`, the id has the parameter's name too."""
    segment = _segment(param)
    return {
        "id": f"name={segment.name} id={param.ds_id}" if use_debug_name else param.ds_id,
        "status": param.ds_status.name,
        "numel": 0 if segment.is_sharded else param.ds_numel,
        "ds_numel": param.ds_numel,
        "shape": (0,) if segment.is_sharded else tuple(param.ds_shape),
        "ds_shape": tuple(param.ds_shape),
        "requires_grad": param.requires_grad,
        "grad_shape": None,
        "persist": param.ds_persist,
        "active_sub_modules": param.ds_active_sub_modules,
        "ds_tensor.shape": param.ds_tensor.shape,
    }


def add_to_classes(params: Iterable[Tensor]) -> None:
    """For parameters of the user's own classes, of which sharding makes a subclass."""
    for kind in {type(param) for param in params}:
        if "original_class" in vars(kind):
            _add_to(kind)


class _Member:
    """An attribute that only some parameters have. One that a script assigns hides it."""

    def __init__(self, name: str, applies: Callable[[Segment], bool], get: Callable[[Tensor], object]) -> None:
        self.name = name
        self._applies = applies
        self._get = get

    def __get__(self, param: Tensor | None, kind: type) -> Any:
        if param is None:
            return self
        segment = segment_of(param)
        if segment is None or not self._applies(segment):
            raise AttributeError(f"A parameter has no {self.name} at this stage, as in DeepSpeed.")
        return self._get(param)


def _method(function: Callable[..., Any], applies: Callable[[Segment], bool]) -> _Member:
    return _Member(function.__name__, applies, lambda param: types.MethodType(function, param))


def _is_at_stage_3(segment: Segment) -> bool:
    return "ds_id" in vars(segment.param)


def _has_fragments(segment: Segment) -> bool:
    """Whether it is trained at stage 1 or 2."""
    model = segment.unit.owner
    if not isinstance(model, EngineModel) or not model.policy.gathers_after_update:
        return False
    updater = model.updater
    is_trained = updater is not None and not updater.is_closed and segment in updater.update.segments()
    return is_trained and segment.param.requires_grad


def _fragment(param: Tensor) -> Fragment | None:
    segment = _segment(param)
    return Fragment(segment, segment.unit.owner) if segment.stop > segment.start else None


def _segment(param: Tensor) -> Segment:
    segment = segment_of(param)
    assert segment is not None
    return segment


def _shaped_like(param: Tensor, value: Tensor) -> Tensor:
    """These calls also take a flat value."""
    return value.reshape(param.shape) if value.shape == (param.shape.numel(),) else value


_MEMBERS = (
    *(
        _method(each, _has_fragments)
        for each in (get_full_hp_param, set_full_hp_param, get_full_hp_grad, set_full_hp_grad)
    ),
    _Member("_hp_mapping", _has_fragments, _fragment),
    *(_method(each, _is_at_stage_3) for each in (all_gather, partition, ds_summary)),
    _Member("ds_persist", _is_at_stage_3, lambda param: not _segment(param).unit.policy.shards_parameters),
)


def _add_to(kind: type) -> None:
    for member in _MEMBERS:
        if not hasattr(kind, member.name):
            setattr(kind, member.name, member)


_classes = Sharding.parameter_classes
for _kind in (_classes.resident, _classes.unsharded, _classes.sharded):
    _add_to(_kind)
