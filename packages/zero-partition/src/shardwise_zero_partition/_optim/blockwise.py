"""State that is kept in blocks, as that of low-bit optimizers: codes, a scale for each block of them, and a code book.

If shards cut a parameter only between blocks, each rank can step its part, and the result is that of the whole. But
such optimizers choose the form of the state by the size of the tensor, so a part must not make its own: a parameter's
first step is taken in its whole size, and the state is cut afterwards.
"""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn, optim

from shardwise_zero_partition._optim import third_party
from shardwise_zero_partition._optim.leaves import from_leaves, to_leaves

# For each leaf of the state, how many elements of the parameter one of its own stands for. 0 if it is not laid out
# along the parameter at all. Leaves that are not listed have 1, if they have the parameter's size.
Blocks = Mapping[str, int]
Span = tuple[int, int]


def alignment_of(blocks: Blocks) -> int:
    return math.lcm(*filter(None, blocks.values()))


def in_blocks(span: Span, block: int) -> Span:
    """The last block may be short."""
    return span[0] // block, -(-span[1] // block)


def cut(leaves: Mapping[str, Any], blocks: Blocks, numel: int, span: Span) -> dict[str, Any]:
    """Copy the state of these elements out of that of a whole parameter.

    Raises:
        ValueError: The state has blocks of another size.
    """
    parts = dict(leaves)
    for name, value in leaves.items():
        block = blocks.get(name, 1)
        if not isinstance(value, Tensor) or not block or name == "step":
            continue
        if value.numel() == in_blocks((0, numel), block)[1]:
            parts[name] = value.reshape(-1)[slice(*in_blocks(span, block))].clone()
        elif name in blocks:
            raise ValueError(
                f"The optimizer's {name} has {value.numel()} values for {numel} elements, and not one for every "
                f"{block}. Build the optimizer with the block size that this state was made with."
            )
    return parts


def twin_for(
    param: Tensor, optimizer: optim.Optimizer, group: Mapping[str, Any], like: Tensor | None = None
) -> optim.Optimizer:
    """A copy of the optimizer with no state and no hooks, which steps only `param`, as it would `like` in `group`."""
    twin = object.__new__(type(optimizer))
    settings = {key: value for key, value in vars(optimizer).items() if not callable(value) and key != "state"}
    vars(twin).update({key: {} if "hooks" in key else copy.copy(value) for key, value in settings.items()})
    own = {key: value.clone() if isinstance(value, Tensor) else value for key, value in group.items()}
    twin.param_groups = [{**own, "params": [param]}]
    twin.state = defaultdict(dict)
    third_party.isolate(twin, param, like)
    return twin


def first_step(
    optimizer: optim.Optimizer, group: Mapping[str, Any], part: Tensor, blocks: Blocks, numel: int, start: int
) -> None:
    """Step the part that begins at `start` within a tensor of `numel` zeros, and give it its share of the state.

    Its gradient is used up, so that the optimizer's own step passes it by.
    """
    assert part.grad is not None
    span = (start, start + len(part))
    whole = nn.Parameter(part.new_zeros(numel))
    vars(whole).update(vars(part))
    whole.grad = torch.zeros_like(whole)
    with torch.no_grad():
        whole[slice(*span)] = part
        whole.grad[slice(*span)] = part.grad
    twin = twin_for(whole, optimizer, group, like=part)
    twin.step()
    with torch.no_grad():
        part.copy_(whole[slice(*span)])
    part.grad = None
    optimizer.state[part] = from_leaves(cut(to_leaves(twin.state[whole]), blocks, numel, span), part.shape)
