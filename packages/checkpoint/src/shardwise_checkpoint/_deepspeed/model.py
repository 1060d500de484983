"""All that the ranks of one model-parallel position saved."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shardwise_checkpoint._deepspeed.archive import Archive, Stored
from shardwise_checkpoint._deepspeed.pieces import Joined, Optimizer, entire, striped
from shardwise_checkpoint._deepspeed.sharded import read_partitions, read_universal
from shardwise_checkpoint._deepspeed.unsharded import Names, read_unsharded
from shardwise_checkpoint._types import CheckpointError

Load = Callable[[Path], Archive]


@dataclass
class Model:
    files: list[Archive]  # The model's: one for each rank at stage 3, or else one.
    weights: dict[str, Joined] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    optimizer: Optimizer | None = None

    def tensors(self, key: str) -> dict[str, Joined]:
        """What there is of one key, by the start of its name."""
        found = {"model/": self.weights[key]}
        if self.optimizer and (trained := self.optimizer.params.get(key)):
            if trained.master and self.weights[key].dtype.itemsize < trained.master.dtype.itemsize:
                found["master/"] = trained.master
            found |= {f"optimizer/{name}/": tensor for name, tensor in trained.tensors.items()}
        return found

    def frozen(self) -> list[str]:
        others = {*(self.optimizer.params if self.optimizer else ()), *self.files[0].content["buffer_names"]}
        return [key for key in self.weights if key not in others]


def is_universal(folder: Path) -> bool:
    return (folder / "zero").is_dir()


def read_model(folder: Path, position: int, load: Load, hint: Names | None, ties: dict[str, str]) -> Model:
    """`ties` are those of the first position, since at stage 3 only rank 0 records them."""
    ending = f"mp_rank_{position:02d}_model_states.pt"
    stage3 = any(folder.glob("zero_pp_rank_*_model_states.pt"))
    first = load(folder / (f"zero_pp_rank_0_{ending}" if stage3 else ending))
    saved = first.content
    _refuse_unknown_layouts(folder, saved)
    model = Model([first])
    module = {key: value for key, value in saved["module"].items() if isinstance(value, Stored)}
    buffers = set(saved.get("buffer_names") or ())
    if stage3:
        model.aliases = {key: name for key, name in dict(saved.get("shared_params") or ties).items() if key in module}
    else:
        owners: dict[Stored, str] = {}
        model.aliases = {k: owners[v] for k, v in module.items() if v.size and owners.setdefault(v, k) != k}
    module = {key: value for key, value in module.items() if key not in model.aliases}

    ranks = saved["dp_world_size"]
    if is_universal(folder):
        model.optimizer = read_universal(folder / "zero", saved["param_shapes"], load)
    elif saved.get("param_shapes"):
        wrappers = _wrappers(folder, position, load)
        model.optimizer = read_partitions(wrappers, saved["param_shapes"])
        ranks = len(wrappers)
    elif saved.get("optimizer"):
        parameters = {key: value for key, value in module.items() if key not in buffers}
        model.optimizer = read_unsharded(saved["optimizer"], parameters, hint)
    if stage3:
        model.files += [load(folder / f"zero_pp_rank_{rank}_{ending}") for rank in range(1, ranks)]
    for file in model.files:
        if file.content["global_steps"] != saved["global_steps"]:
            raise CheckpointError(f"{file.path} is from another step than {first.path.name}. Use one save's files.")
    _add_weights(model, module, from_masters=stage3 or is_universal(folder), stage3=stage3)
    return model


def _add_weights(model: Model, module: dict[str, Stored], from_masters: bool, stage3: bool) -> None:
    """At stage 3 the module's own parameters are empty, and tell only their dtype."""
    trained = model.optimizer.params if model.optimizer else {}
    frozen = model.files[0].content.get("frozen_param_shapes") or {}
    if strangers := trained.keys() - module.keys():
        raise CheckpointError(
            f"{model.files[0].path} trains {min(strangers)}, which its model's state dict lacks or renames. "
            "Convert this checkpoint with DeepSpeed's own zero_to_fp32.py."
        )
    for key, stored in module.items():
        if from_masters and key in trained and (master := trained[key].master):
            model.weights[key] = replace(master, dtype=stored.dtype)
        elif stage3 and key in frozen:
            parts = [file.content["frozen_param_fragments"][key] for file in model.files]
            whole = parts[0].shape == tuple(frozen[key]) and stored.size > 0
            model.weights[key] = entire(parts[0]) if whole else striped(parts, 0, frozen[key])
        else:
            model.weights[key] = entire(stored)


def _wrappers(folder: Path, position: int, load: Load) -> list[dict[str, Any]]:
    prefix = "bf16_" if any(folder.glob("bf16_zero_pp_rank_*")) else ""

    def of(rank: int) -> dict[str, Any]:
        path = folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_{position:02d}_optim_states.pt"
        return dict(load(path).content["optimizer_state_dict"])

    counts = of(0)["partition_count"]
    return [of(rank) for rank in range(max(counts) if isinstance(counts, list) else counts)]


def _refuse_unknown_layouts(folder: Path, saved: dict[str, Any]) -> None:
    if saved.get("num_experts") or any(folder.glob("*expert_*_model_states.pt")):
        kind = "the experts of DeepSpeed's MoE layers"
    elif saved["module"] is None:
        kind = "the layers of a PipelineModule"
    elif (folder / "offloaded_tensors").exists():
        kind = "optimizer state in NVMe swap files"
    else:
        return
    raise CheckpointError(
        f"{folder} holds {kind}, which Shardwise does not read. Load it with DeepSpeed, and save the model's weights."
    )
