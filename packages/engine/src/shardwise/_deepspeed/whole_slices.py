"""Hold the parameters of a split model whole for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise._core.logging import WarnOnce
from shardwise._core.model import ShardedModel, cut_of
from shardwise._deepspeed.labels import ZeroParamStatus
from shardwise._deepspeed.zero import Reusable
from shardwise_comm import connect
from shardwise_parallel import Cut, all_gather, cuts_of, explained
from shardwise_zero_partition import gathered, segment_of, showing

_warn = WarnOnce(enabled=True)


class GatherReplacedLayerParams(Reusable):
    """Hold parameters whole inside the block, whether they are split, sharded or both. Every rank must enter it.

    An edit of a split parameter on any rank of a tensor group counts for all of that group. The model cannot run or be
    saved by the engine meanwhile.

    Args:
        params: One tensor or several, in the same order on every rank.
        module: The model or engine that has them.
        enabled: If not, the block does nothing.
    """

    def __init__(self, params: Tensor | Iterable[Tensor], module: nn.Module | None, enabled: bool = True) -> None:
        super().__init__(enabled)
        self.enabled = enabled
        self.module = module
        if not enabled:
            params = []
        elif isinstance(params, Tensor):
            params = [params]
        self.params = [param for param in params if isinstance(param, Tensor)]

    @contextlib.contextmanager
    def _context(self) -> Iterator[None]:
        with gathered(self.params), contextlib.ExitStack() as stack:
            cuts = self._cuts()
            for param, cut in cuts.items():
                stack.enter_context(_whole(param, cut))

            def refuse_to_run(module: nn.Module, args: object) -> None:
                if any(param in cuts for param in module.parameters(recurse=False)):
                    raise RuntimeError(
                        "A split model cannot run inside GatherReplacedLayerParams, as its layers count on their "
                        "slices. Call it after that block."
                    )

            if cuts:
                stack.enter_context(nn.modules.module.register_module_forward_pre_hook(refuse_to_run))
            yield

    def _cuts(self) -> dict[Tensor, Cut]:
        """Of those that no outer block has made whole. Once its engine has ended, only the model knows them."""
        cuts = {param: cut_of(segment) for param in self.params if (segment := segment_of(param)) is not None}
        if len(cuts) < len(self.params) and isinstance(self.module, nn.Module):
            cuts |= cuts_of(self.module)
        return {param: cut for param in self.params if (cut := cuts.get(param)) and param.shape != cut.shape}


@contextlib.contextmanager
def _whole(param: Tensor, cut: Cut) -> Iterator[None]:
    own = param.detach()

    def joined() -> Tensor:
        return cut.join(own.to(connect().device)).to(own.device).contiguous()

    with showing(param, joined()), _labelled_whole(param), _counted_whole(param):
        yield
        now = param.detach()
    # An edit through `.data` leaves no trace, and gathering again needs no second copy of all parameters.
    if (edited := _edit_of_any_rank(now, joined(), cut)) is not None:
        param.data.copy_(cut.slice_of(edited))


@contextlib.contextmanager
def _labelled_whole(param: Tensor) -> Iterator[None]:
    labels = {}
    if "ds_id" in vars(param):
        labels = {"ds_shape": param.shape, "ds_numel": param.numel(), "ds_status": ZeroParamStatus.AVAILABLE}
    before = {name: vars(param)[name] for name in labels if name in vars(param)}
    vars(param).update(labels)
    try:
        yield
    finally:
        for name in labels:
            del vars(param)[name]
        vars(param).update(before)


@contextlib.contextmanager
def _counted_whole(param: Tensor) -> Iterator[None]:
    """So its engine refuses to step and to save."""
    segment = segment_of(param)
    model = segment and segment.unit.owner
    if not isinstance(model, ShardedModel):
        yield
        return
    model.whole_slices += 1
    try:
        yield
    finally:
        model.whole_slices -= 1


def _edit_of_any_rank(now: Tensor, before: Tensor, cut: Cut) -> Tensor | None:
    axis = cut.axis
    device = connect().device

    if now.shape != before.shape:
        raise ValueError(f"A split parameter of the shape {cut.shape} cannot become {tuple(now.shape)}. Keep that.")
    is_edited = not _is_same(now.to(before), before)
    flags = all_gather(torch.tensor([int(is_edited)], device=device), 0, axis.size, axis).tolist()
    if not any(flags):
        return None
    editor = axis.ranks[flags.index(1)]
    first = now.to(device, before.dtype, memory_format=torch.contiguous_format, copy=True)
    with explained(axis.ranks):
        dist.broadcast(first.view(-1).view(torch.uint8), editor, group=axis.process_group)
    if is_edited and not _is_same(now.to(first), first):
        _warn(
            "The ranks of a group have edited a split parameter differently inside GatherReplacedLayerParams. "
            f"The edit of rank {editor} counts."
        )
    return first


def _is_same(one: Tensor, other: Tensor) -> bool:
    """By their bits, so that NaN is no edit."""
    return torch.equal(one.reshape(-1).view(torch.uint8), other.reshape(-1).view(torch.uint8))
