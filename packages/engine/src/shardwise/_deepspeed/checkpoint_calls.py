"""The engine's calls that save and load."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._core.checkpoint import loading, whole_model
from shardwise._core.checkpoint.saving import Contents
from shardwise._core.logging import logger
from shardwise_checkpoint import NoCheckpoint, Ranks, Saving, latest_tag, open_checkpoint, save
from shardwise_comm import Group, connect
from shardwise_offload import HostStore
from shardwise_zero_partition import gathered

if TYPE_CHECKING:
    from shardwise._deepspeed.engine import DeepSpeedEngine

Folder = str | os.PathLike[str]
# Transformers tells its users to run a script of this name in the checkpoint's folder.
_CONVERTER = '"""Merge this checkpoint: python zero_to_fp32.py . OUTPUT_FOLDER"""\n\n'
_CONVERTER += 'from shardwise.utils.zero_to_fp32 import main\n\nif __name__ == "__main__":\n    main()\n'


def _pinned_bytes(nbytes: int) -> Tensor:
    return HostStore(pin_memory=True).allocate(nbytes, torch.uint8)


class _Desk:
    """One for the process, so that all its engines' saves and loads keep one order."""

    def __init__(self, group: Group) -> None:
        # At this level torch numbers a group's calls, and takes rank 0's extra messages for a mismatch.
        detailed = dist.get_debug_level() == dist.DebugLevel.DETAIL  # type: ignore[attr-defined]
        shared = None if detailed else group.host_group
        self.ranks = Ranks(group=shared, failure=group.failure, allocate_pinned=_pinned_bytes)
        self.saving: Saving | None = None

    def wait(self) -> None:
        saving, self.saving = self.saving, None
        if saving is not None:
            saving.wait()


class CheckpointCalls:
    loaded_checkpoint_dp_world_size: int | None = None
    loaded_checkpoint_mp_world_size: int | None = None

    def save_checkpoint(
        self,
        save_dir: Folder,
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Save everything that a resume needs under `save_dir/tag`. Every rank must call it."""
        engine = cast("DeepSpeedEngine", self)
        _check_folder("save_dir", save_dir)
        if client_state is not None and not isinstance(client_state, Mapping):
            raise TypeError(f"client_state must be a dict, not a {type(client_state).__name__}.")
        desk, config = _meet(engine, "save_checkpoint"), engine._config
        contents = Contents(engine, desk.ranks, exclude_frozen_parameters)
        background = config.shardwise.async_save
        if background and any(desk.ranks.exchange(contents.is_on_disk)):
            engine._warn_once("async_save has no effect while state is on disk: its copy would not fit in memory.")
            background = False
        desk.saving = save(
            save_dir,
            f"global_step{engine.global_steps}" if tag is None else str(tag),
            contents.ranges,
            aliases=contents.aliases,
            objects={**contents.objects, "client_state": dict(client_state or {})},
            ranks=desk.ranks,
            latest=save_latest,
            keep_last=config.shardwise.keep_last_checkpoints or None,
            node_local=config.checkpoint.use_node_local_storage,
            background=background,
        )
        if engine.global_rank == 0:
            _leave_converter(Path(save_dir))
        return True

    def wait_for_checkpoint(self) -> None:
        """Wait until an asynchronous save is on disk, and raise its error if it failed. Every rank must call it."""
        _meet(cast("DeepSpeedEngine", self), "wait_for_checkpoint")

    def load_checkpoint(
        self,
        load_dir: Folder,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Callable[..., Any] | None = None,
        *,
        allow_pickle: bool | None = None,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """Resume from `load_dir/tag`, saved on any number of ranks. Every rank must call it.

        Gives the checkpoint's path and the client state, or (None, None) if no tag is given and there is none to load.
        """
        engine = cast("DeepSpeedEngine", self)
        _check_folder("load_dir", load_dir)
        engine._model.require_loaded("load_checkpoint")
        desk, config = _meet(engine, "load_checkpoint"), engine._config
        flags = {"load_module_strict": load_module_strict, "load_optimizer_states": load_optimizer_states}
        flags |= {"load_lr_scheduler_states": load_lr_scheduler_states, "load_module_only": load_module_only}
        flags["custom_load_fn"] = custom_load_fn is not None
        connect().agree("arguments to load_checkpoint", [f"{name}={bool(flag)}" for name, flag in flags.items()])
        if tag is None and config.checkpoint.load_universal:
            with contextlib.suppress(FileNotFoundError):
                tag = Path(load_dir, "latest_universal").read_text("utf-8-sig").strip()
        try:
            checkpoint = open_checkpoint(load_dir, None if tag is None else str(tag), ranks=desk.ranks)
        except NoCheckpoint as error:
            if any(desk.ranks.exchange(tag is not None or latest_tag(load_dir) is not None)):
                raise
            if engine.global_rank == 0:
                logger.warning("Nothing was loaded. %s", error)
            return None, None
        wanted = loading.Wanted(
            strict=load_module_strict,
            optimizer=load_optimizer_states and not load_module_only,
            scheduler=load_lr_scheduler_states and not load_module_only,
            progress=not load_module_only,
            allow_pickle=config.shardwise.allow_pickle if allow_pickle is None else allow_pickle,
            custom_load=custom_load_fn,
        )
        with checkpoint:
            return str(checkpoint.path), loading.load(engine, checkpoint, desk.ranks, wanted)

    def module_state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> dict[str, Any]:
        module = cast("DeepSpeedEngine", self).module
        state: dict[str, Any] = module.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        for name, param in module.named_parameters(remove_duplicate=False) if exclude_frozen_parameters else ():
            if not param.requires_grad:
                state.pop(prefix + name, None)
        return state

    def load_module_state_dict(
        self,
        checkpoint: Mapping[str, Any],
        strict: bool = True,
        custom_load_fn: Callable[..., Any] | None = None,
        fetch_z3_params: bool = False,
        z3_params_to_fetch: Iterable[Tensor] | None = None,
    ) -> None:
        """Load `checkpoint["module"]`, or a state dict itself. Every rank must call it, with the same values.

        With `fetch_z3_params` or `z3_params_to_fetch`, those parameters are whole meanwhile, and rank 0's values count.
        """
        module = cast("DeepSpeedEngine", self).module
        state = checkpoint["module"] if isinstance(checkpoint.get("module"), Mapping) else checkpoint
        fetched = module.parameters() if fetch_z3_params and z3_params_to_fetch is None else z3_params_to_fetch
        with gathered(fetched or (), source=0):
            if custom_load_fn is not None:
                custom_load_fn(src=state, dst=module)
            else:
                module.load_state_dict(state, strict=strict)
        cast("DeepSpeedEngine", self).join()

    def save_16bit_model(
        self, save_dir: Folder, save_filename: str = "pytorch_model.bin", exclude_frozen_parameters: bool = False
    ) -> bool:
        """Write the model's whole state dict, in the dtype in which it trains. Every rank must call it."""
        engine = cast("DeepSpeedEngine", self)
        _check_folder("save_dir", save_dir)
        if engine.zero_optimization_partition_weights() and not engine.zero_gather_16bit_weights_on_model_save():
            engine._warn_once(
                "save_16bit_model saved nothing. Set stage3_gather_16bit_weights_on_model_save in the config, or call "
                "save_checkpoint and then run `shardwise checkpoint export`."
            )
            return False
        desk = _meet(engine, "save_16bit_model")
        if any(desk.ranks.exchange(bool(engine._model.experts))) or engine.mp_world_size > 1:
            engine._warn_once("save_16bit_model holds only rank 0's experts and shards. save_checkpoint holds all.")
        state = self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)
        with desk.ranks.together():
            if state is not None:
                whole_model.write(state, Path(save_dir, save_filename))
        return True

    save_fp16_model = save_16bit_model

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        """The whole state dict on rank 0's host, and None elsewhere. Accelerate calls it by this name."""
        engine = cast("DeepSpeedEngine", self)
        return whole_model.consolidate(engine.module, engine._model, exclude_frozen_parameters, engine.global_rank == 0)

    _consolidated_16bit_state_dict = _zero3_consolidated_16bit_state_dict


def _meet(engine: DeepSpeedEngine, call: str) -> _Desk:
    """The sequencer's meeting tells a rank that calls alone, where a bare collective would wait."""
    everyone = connect()
    for group in dict.fromkeys([engine._model.group, everyone]):
        group.sequencer.meet(f"{call}()")
    desk = everyone.companion(_Desk)
    desk.wait()
    engine._model.settle()
    return desk


def _leave_converter(folder: Path) -> None:
    with contextlib.suppress(OSError):  # It is there already, or else the save will tell what is wrong.
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "zero_to_fp32.py").open("x") as script:
            script.write(_CONVERTER)


def _check_folder(name: str, folder: object) -> None:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ValueError(f"{name} must be the path of a folder, and is {folder!r}.")
