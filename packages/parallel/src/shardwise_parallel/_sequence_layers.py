"""A decoder layer that works on this rank's tokens. Around its attention, ranks trade tokens for heads (Ulysses)."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shardwise_parallel._collectives import exchange, gather_for_each, own_slice, sizes_of
from shardwise_parallel._dropout import OWN_HEADS, own_random_numbers
from shardwise_parallel._layout import Axis
from shardwise_parallel._whole_calls import require_whole

# It carries a `Sequence` to a layer, and a `_RunningLayer` on to its attention. Whatever is recomputed gets it again.
KEYWORD = "shardwise_sequence"
_TOKEN_DIMS = {"position_ids": -1, "cache_position": -1, "position_embeddings": -2}
_OF_ALL_TOKENS = ("attention_mask", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")
LABELS = ("labels", "shift_labels")  # Transformers hands them down to every layer, and none reads them.


@dataclass
class Sequence:
    """One forward pass."""

    axis: Axis
    rows: int
    length: int  # Of the whole sequence.
    as_tuple: bool = False  # How the caller wants the output.
    layers_entered: int = 0

    @property
    def sizes(self) -> list[int]:
        return sizes_of(self.length, self.axis.size)


@dataclass
class _RunningLayer:
    name: str
    sequence: Sequence
    positions: Tensor | None  # Of all tokens.
    has_attended: bool = False


def refuse(name: str, problem: str) -> NoReturn:
    raise ValueError(f"{name} cannot be split by sequence: {problem}. Train this model without sequence parallelism.")


@dataclass(eq=False)
class LayerHooks:
    name: str
    gathers: bool  # Whether its output is to have all tokens. Some decoders count on that after their last layer.

    def before(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (sequence := kwargs.get(KEYWORD)) is None:
            return None
        sequence.layers_entered += 1
        names = list(inspect.signature(layer.forward).parameters)
        given = dict(zip(names, args, strict=False)) | {key: kwargs[key] for key in kwargs if key != KEYWORD}
        own = {key: self._own(key, value, sequence, is_input=key == names[0]) for key, value in given.items()}
        own[KEYWORD] = _RunningLayer(self.name, sequence, given.get("position_ids"))
        return tuple(own.pop(key) for key in names[: len(args)]), own

    def after(self, layer: nn.Module, args: object, kwargs: dict[str, Any], output: Any) -> Any:
        if (running := kwargs.get(KEYWORD)) is None:
            return None
        if not running.has_attended:
            refuse(self.name, "it does not mix its tokens through Transformers' attention interface")
        if not self.gathers:
            return None
        hidden, *others = output if isinstance(output, tuple) else [output]
        whole = gather_for_each(hidden, 1, running.sequence.length, running.sequence.axis)
        return (whole, *others) if isinstance(output, tuple) else whole

    def _own(self, key: str, value: Any, sequence: Sequence, *, is_input: bool) -> Any:
        if isinstance(value, tuple | list) and key in _TOKEN_DIMS:
            return tuple(self._own(key, each, sequence, is_input=False) for each in value)
        if not isinstance(value, Tensor) or not value.ndim or key in (*_OF_ALL_TOKENS, *LABELS):
            return value
        dim = 1 if is_input else _TOKEN_DIMS.get(key)
        if dim is not None and value.ndim > (dim if dim >= 0 else -dim - 1):
            if value.shape[dim] == sequence.length:
                return own_slice(value, dim, sequence.axis)
            if is_input and value.shape[dim] == sequence.sizes[sequence.axis.rank]:
                return value
        return refuse(self.name, f"it takes a tensor {key}, of which we do not know how it goes with the tokens")


def has_attention_interface() -> bool:
    return hasattr(_interface(), "get_interface")


def _interface() -> Any:
    return getattr(sys.modules.get("transformers.modeling_utils"), "AttentionInterface", None)


@functools.cache
def intercept_attention() -> None:
    """Transformers' models ask this method for their attention function in every call."""
    if not has_attention_interface():
        raise ValueError("Sequence parallelism needs Transformers' AttentionInterface.get_interface. Upgrade it.")
    original = _interface().get_interface

    @functools.wraps(original)
    def get_interface(*args: Any, **kwargs: Any) -> Any:
        return functools.partial(_dispatch, original(*args, **kwargs))

    _interface().get_interface = get_interface


def _dispatch(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    running = kwargs.pop(KEYWORD, None)
    if kwargs.get("dropout") and len(args) > 1 and (axis := getattr(args[0], OWN_HEADS, None)) is not None:
        function = own_random_numbers(axis, args[1].device)(function)
    if running is None:
        require_whole(args, kwargs.get("position_ids"))
        return function(*args, **kwargs)
    if isinstance(running, Sequence):
        refuse(type(args[0]).__name__, "it is in none of the layers that the decoder had when it was split")
    return _attend(running, function, *args, **kwargs)


def _attend(
    running: _RunningLayer,
    function: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """The inputs are (batch, heads, tokens, width), and the output is (batch, tokens, heads, width)."""
    running.has_attended = True
    sequence = running.sequence
    axis = sequence.axis
    heads = query.shape[1]
    theirs = sequence.sizes
    mine = [theirs[axis.rank]] * axis.size
    if heads % axis.size:
        raise ValueError(
            f"{running.name} cannot be split by sequence: a rank has {heads} head(s). "
            "Choose a sequence-parallel size that divides that."
        )
    if any(each.shape[2] != mine[0] for each in (query, key, value)):
        refuse(running.name, "its attention has other keys than the tokens' own")
    if isinstance(attention_mask, Tensor) and attention_mask.ndim == 4:
        if attention_mask.shape[-1] != sequence.length:
            refuse(running.name, "it makes a mask of its own")
        if attention_mask.shape[1] > 1:
            attention_mask = own_slice(attention_mask, 1, axis)
    options = {name: _for_own_heads(running, name, option) for name, option in kwargs.items()}

    def with_all_tokens(x: Tensor) -> Tensor:
        by_rank = torch.unflatten(x, 1, (axis.size, -1)).permute(1, 3, 0, 2, 4).flatten(0, 1)
        return exchange(by_rank, mine, theirs, axis).permute(1, 2, 0, 3)

    copies = axis.size // math.gcd(axis.size, key.shape[1])  # Every rank needs a whole head of keys.
    if copies > 1:
        key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
    seen = _WithOwnHeads(module, heads // key.shape[1], options.get("s_aux"))
    output = function(seen, *map(with_all_tokens, (query, key, value)), attention_mask, **options)[0]
    if output.shape[2] != heads // axis.size:
        refuse(running.name, "its attention function counts on all heads")
    by_rank = torch.unflatten(exchange(output.transpose(0, 1), theirs, mine, axis), 0, (axis.size, -1))
    return by_rank.permute(2, 1, 0, 3, 4).flatten(2, 3), None


class _WithOwnHeads:
    """An attention module, as its function is to see it."""

    def __init__(self, module: nn.Module, groups: int, sinks: Tensor | None) -> None:
        self._module = module
        self.num_key_value_groups = groups
        if sinks is not None:
            self.sinks = sinks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _for_own_heads(running: _RunningLayer, name: str, option: Any) -> Any:
    if not isinstance(option, Tensor) or not option.ndim or name in (*_OF_ALL_TOKENS, *LABELS):
        return option
    if name == "position_ids":
        return running.positions
    if name == "s_aux":  # One sink for each head.
        return own_slice(option, 0, running.sequence.axis)
    return refuse(running.name, f"its attention takes a tensor {name}")
