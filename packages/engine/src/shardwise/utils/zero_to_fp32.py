"""Get a model's fp32 weights out of a checkpoint of Shardwise or DeepSpeed, at any stage and in one process."""

from __future__ import annotations

import io
import os
import sys
import warnings
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from shardwise._cli._checkpoint import byte_size, opened, plain_messages, progress_bar
from shardwise._cli._usage import Parser, UsageError, say
from shardwise_checkpoint import export_weights, model_weights

__all__ = [
    "convert_zero_checkpoint_to_fp32_state_dict",
    "get_fp32_state_dict_from_zero_checkpoint",
    "load_state_dict_from_zero_checkpoint",
]

_Model = TypeVar("_Model", bound=nn.Module)


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: str | os.PathLike[str],
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, Any]:
    """The state dict, on the host. With `lazy_mode`, each value is read only when its `contiguous()` is called."""
    checkpoint = opened(checkpoint_dir, tag)
    if lazy_mode:
        return OrderedDict(model_weights(checkpoint, torch.float32, exclude_frozen=exclude_frozen_parameters))
    with checkpoint:
        weights = model_weights(checkpoint, torch.float32, exclude_frozen=exclude_frozen_parameters)
        tensors = {weight: weight.contiguous() for weight in dict.fromkeys(weights.values())}
    return OrderedDict((key, tensors[weight]) for key, weight in weights.items())


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Write pytorch_model.bin or model.safetensors, or shards of them with an index."""
    limit = sys.maxsize if max_shard_size is None else byte_size(str(max_shard_size))
    with opened(checkpoint_dir, tag) as checkpoint, progress_bar("export") as bar:
        export_weights(
            checkpoint,
            output_dir,
            dtype=torch.float32,
            safetensors=safe_serialization,
            max_shard_bytes=limit,
            every_tied_name=True,
            exclude_frozen=exclude_frozen_parameters,
            overwrite="warn",
            progress=bar,
        )


def load_state_dict_from_zero_checkpoint(
    model: _Model, checkpoint_dir: str | os.PathLike[str], tag: str | None = None
) -> _Model:
    """Move a model that has no engine to the host, and give it the weights. As in DeepSpeed, names need not match."""
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    missing, unexpected = model.cpu().load_state_dict(state, strict=False)
    if missing or unexpected:
        warnings.warn(f"Not in the checkpoint: {missing}. Not in the model: {unexpected}.", stacklevel=2)
    return model


def get_optim_files(checkpoint_dir: str | os.PathLike[str]) -> list[io.BytesIO]:
    """For Lightning's converter, which loads the first only to find a stage for `get_model_state_file`."""
    return [_as_file({"optimizer_state_dict": {"zero_stage": None}})]


def get_model_state_file(checkpoint_dir: str | os.PathLike[str], zero_stage: int | None = None) -> io.BytesIO:
    """For Lightning's converter: the client state in a tag's folder, for `torch.load`. Use it only on trusted files."""
    folder = Path(checkpoint_dir)
    with opened(folder.parent, folder.name) as checkpoint:
        return _as_file(checkpoint.object("client_state", 0, allow_pickle=True))


def _as_file(value: object) -> io.BytesIO:
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return file


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="python -m shardwise.utils.zero_to_fp32", description=__doc__)
    parser.add_argument("checkpoint_dir", help="the folder that was given to save_checkpoint")
    parser.add_argument("output_dir", help="a folder for the weights")
    parser.add_argument("--max_shard_size", default="5GB", help="the largest file (default: 5GB)")
    parser.add_argument("--safe_serialization", action="store_true", help="write safetensors")
    parser.add_argument("-t", "--tag", help="the checkpoint's tag (default: the latest)")
    parser.add_argument("--exclude_frozen_parameters", action="store_true", help="leave out frozen weights")
    parser.add_argument("-d", "--debug", action="store_true", help="show the traceback of an error")
    debug = False
    try:
        options = vars(parser.parse(list(sys.argv[1:] if argv is None else argv)))
        debug = options.pop("debug")
        with plain_messages():
            convert_zero_checkpoint_to_fp32_state_dict(**options)
    except UsageError as error:
        if debug:
            raise
        say(f"error: {error}")
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
