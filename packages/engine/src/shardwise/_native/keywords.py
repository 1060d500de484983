"""Check the keywords of `shard`, and turn them into the core's settings."""

from __future__ import annotations

import dataclasses
import difflib
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import pydantic
import torch

from shardwise._core.settings import Compile, LossScale, MemoryBudget, Offload, Offloading, Telemetry
from shardwise._core.wording import Wording
from shardwise._planner.sizes import parse_budget, parse_size
from shardwise._profile.recording import check_request
from shardwise_zero_partition import Options, Quantise

T = TypeVar("T")

WORDING = Wording(
    save="shardwise.save",
    load="shardwise.load",
    wait_for_save="shardwise.wait_for_save",
    loading_other_files="For the files of a checkpoint, call shardwise.load.",
    compile_options="compile_options",
    closed=(
        "This optimizer's model is no longer trained here, because a later shard() has taken over its parameters. "
        "For two optimizers on one model, call shard() once with one of them, and step the other as it is."
    ),
)
# The fields of `Options` that are keywords under their own names.
TUNING = (
    "gather_bucket",
    "max_live",
    "max_reuse_distance",
    "overlap",
    "predivide",
    "prefetch",
    "reduce_bucket",
    "reduce_late",
    "resident_total",
    "secondary_size",
    "sparse_embeddings",
)
_REUSE_DISTANCE = 1_000_000_000
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def checked(name: str, value: object, kind: type[T]) -> T:
    """The value, if it is of this type and has no negative number in it."""
    if dataclasses.is_dataclass(kind):
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be a shardwise.settings.{kind.__name__}, and is {value!r}.")
        value = dataclasses.asdict(value)
    elif isinstance(value, bool) and kind is not bool:
        raise TypeError(f"{name} must be a number, and is {value!r}.")
    try:
        result = pydantic.TypeAdapter(kind).validate_python(value)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, (name, *first["loc"])))
        raise ValueError(f"{place} is {first['input']!r}. {first['msg']}.") from None
    numbers = {f"{name}.{key}": each for key, each in value.items()} if isinstance(value, dict) else {name: result}
    for place, number in numbers.items():
        if isinstance(number, int | float) and not number >= 0:
            raise ValueError(f"{place} is {number!r}, and must not be negative.")
    return result


def chosen(name: str, value: T, choices: tuple[str, ...]) -> T:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}. Choose from {', '.join(map(repr, choices))}.")
    return value


def check_switches(**switches: object) -> None:
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, and is {value!r}.")


def check_members(params: Iterable[object], **tensors: Iterable[object]) -> None:
    known = set(map(id, params))
    for name, some in tensors.items():
        for each in some:
            if id(each) not in known:
                what = f"a tensor of shape {tuple(each.shape)}" if isinstance(each, torch.Tensor) else repr(each)
                raise ValueError(f"{name} has {what}, which is no parameter of the model. Give the objects themselves.")


def checked_dtype(name: str, value: object) -> torch.dtype | None:
    if value is None or (isinstance(value, torch.dtype) and value in _DTYPES):
        return value
    raise ValueError(f"{name} is {value!r}. Choose one of {', '.join(map(str, _DTYPES))}, or None.")


def to_size(name: str, value: int | str | None) -> int | None:
    try:
        return None if value is None else parse_size(value)
    except ValueError as error:
        raise ValueError(f"{name} is {value!r}, and {error}.") from None


def to_telemetry(given: Telemetry | None) -> Telemetry:
    telemetry = checked("telemetry", given or Telemetry(), Telemetry)
    if telemetry.profile is not None:
        check_request(telemetry.profile, telemetry.profile_steps)
    elif (telemetry.profile_after, telemetry.profile_steps) != (0, Telemetry.profile_steps):
        raise ValueError("profile_after and profile_steps have no effect without a file. Give Telemetry a profile.")
    return telemetry


def to_budget(value: int | str | None) -> MemoryBudget | None:
    try:
        return None if value is None else parse_budget(value)
    except ValueError as error:
        raise ValueError(f"memory_budget is {value!r}, and {error}.") from None


def tuned(options: Options, tuning: Mapping[str, Any], offloading: Offloading) -> Options:
    """`options` with the keywords of `TUNING`."""
    values = {}
    for name, value in tuning.items():
        if name not in TUNING:
            guesses = difflib.get_close_matches(name, [*TUNING, "min_shard_size", "offload_params", "dtype"], n=1)
            advice = f"Did you mean {guesses[0]}?" if guesses else "docs/shard.md lists them."
            raise TypeError(f"shard() has no keyword {name}. {advice}")
        values[name] = checked(name, value, type(getattr(options, name)))
    for name in ("predivide", "reduce_bucket"):
        if values.get(name) == 0:
            raise ValueError(f"{name} must be more than 0.")
    # That distance keeps a billion weights in memory, which whoever sends them to disk does not have.
    if offloading.parameters is None or offloading.parameters.device != "nvme":
        values.setdefault("max_reuse_distance", _REUSE_DISTANCE)
    return dataclasses.replace(options, **values)


def to_offloading(
    optimizer: str | None, params: str | None, path: str | os.PathLike[str] | None, detailed: Offloading | None
) -> Offloading:
    if detailed is None:
        folder = None if path is None else os.fspath(path)
        detailed = Offloading(
            optimizer=_place("offload_optimizer", optimizer, folder),
            parameters=_place("offload_params", params, folder),
            pin_buffers=bool(optimizer or params),
        )
    elif optimizer or params or path:
        raise ValueError("Give offloading, or else offload_optimizer, offload_params and offload_path. Not both.")
    detailed = checked("offloading", detailed, Offloading)
    for place in (detailed.optimizer, detailed.parameters):
        if place is not None and place.device == "nvme" and not place.path:
            raise ValueError('Offloading to "nvme" needs a folder. Pass offload_path, or Offload(path=...).')
    if detailed.optimizer_ratio > 1:
        raise ValueError(f"offloading.optimizer_ratio is {detailed.optimizer_ratio}, and must be at most 1.")
    return detailed


def to_loss_scale(given: float | LossScale | None, dtypes: tuple[torch.dtype | None, ...]) -> LossScale | None:
    """fp16 among `dtypes` makes a dynamic scale the default."""
    if given is None:
        return LossScale() if torch.float16 in dtypes else None
    if not isinstance(given, LossScale):
        given = LossScale(initial=checked("loss_scale", given, float), dynamic=False)
    if not given.initial > 0:
        raise ValueError(f"loss_scale is {given.initial}, and must be more than 0. With 1 the loss is not scaled.")
    return checked("loss_scale", given, LossScale)


def to_compile(given: bool | Compile) -> Compile:
    if isinstance(given, bool):
        return Compile()
    given = checked("compile", given, Compile)
    if not given.schedule_communication and given != Compile(schedule_communication=False):
        raise ValueError("The other fields of Compile set up the passes, which schedule_communication=False turns off.")
    return given


def to_quantise(given: bool | Quantise) -> Quantise:
    if isinstance(given, bool):
        return Quantise(weights=given, gradients=given)
    given = checked("quantise", given, Quantise)
    if given.error_feedback is not None and not given.gradients:
        raise ValueError("error_feedback is for quantised gradients. Give Quantise gradients=True too.")
    if given.error_feedback is None and given.feedback_steps != Quantise.feedback_steps:
        raise ValueError("feedback_steps has no effect without error_feedback. Give that too, such as 0.8.")
    return given


def _place(name: str, device: str | None, folder: str | None) -> Offload | None:
    if device is None:
        return None
    if device == "cpu":
        return Offload(device="cpu", pin_memory=True)
    if device == "nvme":
        return Offload(device="nvme", path=folder)
    raise ValueError(f'{name} is {device!r}. Choose "cpu", "nvme" or None.')
