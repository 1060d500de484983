"""The keywords of `shard` that split a model."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._core.settings import Settings
from shardwise._core.splitting import meshes_of_experts, split_model
from shardwise._core.trainer import Trainer, trained_parameters
from shardwise._native.keywords import WORDING, checked
from shardwise_comm import Mesh, connect
from shardwise_parallel import Layout, SequenceSplit

_AXES = {
    "tensor_parallel": "tensor",
    "sequence_parallel": "sequence",
    "expert_parallel": "experts",
    "pipeline_stages": "pipeline",
}
_OWN_LAYOUT = "The sizes decide which ranks hold what. Leave one of the two out."
_CONFLICTS = {
    "mesh": _OWN_LAYOUT,
    "experts": _OWN_LAYOUT,
    "uncounted": _OWN_LAYOUT,
    "compile": "A split model cannot be compiled. Leave one of the two out.",
    'stage="auto"': "Choose a stage from 0 to 3.",
}


def checked_sizes(given: Collection[str], **sizes: int) -> dict[str, int]:
    """Those above 1, as the keywords of `Layout`. `given` names the call's other keywords."""
    sizes = {name: checked(name, size, int) for name, size in sizes.items()}
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"{name} is {size}, and must be at least 1.")
        for other, cure in _CONFLICTS.items():
            if size > 1 and other in given:
                raise ValueError(f"{name} cannot go with {other}. {cure}")
    return {_AXES[name]: size for name, size in sizes.items() if size > 1}


@dataclasses.dataclass
class Splitting:
    """Every rank must make one, and call `split` before it makes the trainer, and `finish` afterwards."""

    layout: Layout
    experts: dict[Tensor, Mesh] = dataclasses.field(default_factory=dict)
    uncounted: Collection[Tensor] = ()
    _sequences: SequenceSplit | None = None

    def __post_init__(self) -> None:
        self.mesh = Mesh.over(connect().parts([self.layout.data.ranks])[0])

    def split(self, model: nn.Module, optimizer: Optimizer | None, settings: Settings, **options: Any) -> None:
        """`options` go to `split_model`."""
        layout = self.layout
        if layout.sequence.size > 1:
            self._sequences = SequenceSplit(model, layout.sequence)
        cuts = split_model(model, optimizer, layout, settings, self.mesh.data, wording=WORDING, **options)
        self.experts = meshes_of_experts(cuts, layout, self.mesh)
        if layout.tensor.rank > 0:
            params = [*model.parameters(), *(() if optimizer is None else trained_parameters(optimizer))]
            self.uncounted = [param for param in params if param not in cuts]

    def finish(self, trainer: Trainer) -> None:
        layout = self.layout
        model = trainer.model
        if self._sequences is not None:
            self._sequences.apply()
            model.has_untried_split = True
        axes = [axis for axis in (layout.tensor, layout.experts, layout.pipeline) if axis.size > 1]
        if axes:
            groups = dict(zip(axes, connect().parts([axis.ranks for axis in axes]), strict=True))
            slices = {param: groups[cut.axis] for param, cut in model.cuts.items()}
            model.take_norms_across(slices, groups.get(layout.pipeline))
