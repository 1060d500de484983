"""Files of weights as Transformers lays them out: one file, or several and an index."""

from __future__ import annotations

import json
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType

import torch

from shardwise_checkpoint._export.weights import Weight
from shardwise_checkpoint._types import CheckpointError, Progress

Weights = dict[str, Weight]
_CODES = MappingProxyType(
    {
        torch.float64: "F64",
        torch.float32: "F32",
        torch.float16: "F16",
        torch.bfloat16: "BF16",
        torch.float8_e4m3fn: "F8_E4M3",
        torch.float8_e5m2: "F8_E5M2",
        torch.complex64: "C64",
        torch.int64: "I64",
        torch.int32: "I32",
        torch.int16: "I16",
        torch.int8: "I8",
        torch.uint64: "U64",
        torch.uint32: "U32",
        torch.uint16: "U16",
        torch.uint8: "U8",
        torch.bool: "BOOL",
    }
)


def tied_once(weights: Weights) -> Weights:
    """Transformers ties an output head to the embedding, so it is the embedding that it looks for."""
    kept: dict[Weight, str] = {}
    for key in sorted(weights, key=lambda key: bool(re.search(r"(^|\.)(lm_head|embed_out|proj_out)\.weight$", key))):
        kept.setdefault(weights[key], key)
    return {key: weight for key, weight in weights.items() if kept[weight] == key}


def total_bytes(weights: Weights, safe: bool) -> int:
    """safetensors stores a tied weight under each of its names, and a pickle stores it once."""
    stored = list(weights.values()) if safe else set(weights.values())
    return sum(weight.nbytes for weight in stored)


def write_weights(weights: Weights, folder: Path, safe: bool, limit: int, progress: Progress) -> None:
    shards = _shards(weights, limit, copies=safe)
    stem, suffix = ("model", ".safetensors") if safe else ("pytorch_model", ".bin")
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = stem + (f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else "") + suffix
        (_write_safetensors if safe else _write_pickle)(shard, folder / name, progress)
        places |= dict.fromkeys(shard, name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total_bytes(weights, safe)}, "weight_map": places}
        (folder / f"{stem}{suffix}.index.json").write_text(json.dumps(index, indent=2) + "\n", "utf-8")


def with_dtype(config: str, weights: Mapping[str, Weight]) -> str:
    """A config.json that states the dtype of most of the weights, since `from_pretrained` loads in that dtype."""
    try:
        found = json.loads(config)
    except ValueError as error:
        raise CheckpointError(f"The model's config is not JSON ({error}). Give its config.json.") from None
    if not isinstance(found, dict):
        raise CheckpointError("The model's config is not a JSON object. Give its config.json.")
    sizes: dict[torch.dtype, int] = {}
    for weight in weights.values():
        if weight.dtype.is_floating_point:
            sizes[weight.dtype] = sizes.get(weight.dtype, 0) + weight.shape.numel()
    name = str(max(sizes, key=sizes.__getitem__, default=torch.float32)).removeprefix("torch.")
    found.setdefault("dtype", name)
    for part in (
        found,
        *(value for key, value in found.items() if key.endswith("_config") and isinstance(value, dict)),
    ):
        part |= {key: name for key in ("dtype", "torch_dtype") if key in part}
    return json.dumps(found, indent=2) + "\n"


def _shards(weights: Weights, limit: int, copies: bool) -> list[Weights]:
    """All names of a tied weight go in one shard, where a pickle keeps them tied."""
    names: dict[Weight, list[str]] = {}
    for key, weight in weights.items():
        names.setdefault(weight, []).append(key)
    shards: list[Weights] = [{}]
    used = 0
    for weight, keys in names.items():
        size = weight.nbytes * (len(keys) if copies else 1)
        if shards[-1] and used + size > limit:
            shards.append({})
            used = 0
        shards[-1] |= dict.fromkeys(keys, weight)
        used += size
    return shards


def _write_safetensors(shard: Weights, path: Path, progress: Progress) -> None:
    # The widest come first, so that every tensor is aligned without the gaps that the format forbids.
    ordered = sorted(shard.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, weight in ordered:
        if weight.dtype not in _CODES:
            raise CheckpointError(f"{key} is {weight.dtype}, which safetensors cannot hold. Choose another format.")
        offsets = [end, end := end + weight.nbytes]
        header[key] = {"dtype": _CODES[weight.dtype], "shape": list(weight.shape), "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _, weight in ordered:
            for window in weight.windows():
                progress(file.write(window.view(torch.uint8).numpy().data))


def _write_pickle(shard: Weights, path: Path, progress: Progress) -> None:
    tensors = {weight: weight.contiguous() for weight in dict.fromkeys(shard.values())}
    with path.open("wb") as file:
        torch.save({key: tensors[weight] for key, weight in shard.items()}, file)
    progress(sum(weight.nbytes for weight in tensors))
