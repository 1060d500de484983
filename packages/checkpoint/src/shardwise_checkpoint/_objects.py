"""Python values as one line of JSON, followed by the raw bytes of the arrays in them. See the format's page."""

from __future__ import annotations

import argparse
import json
import math
import pickle
from collections import Counter, OrderedDict, defaultdict
from pathlib import Path, PurePath, PurePosixPath
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from ._memory import bytes_of, dtype_name, dtype_named, plain
from ._types import CheckpointError

_SEQUENCES = MappingProxyType({"tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size})
_MAPPINGS = MappingProxyType({"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter})
_FACTORIES = MappingProxyType({kind.__name__: kind for kind in (bool, dict, float, int, list, set, str, tuple)})


def encode(name: str, value: Any) -> bytearray:
    encoder = _Encoder()
    try:
        text = json.dumps(encoder.node(value), separators=(",", ":"), allow_nan=False)
    except Exception as error:
        raise CheckpointError(f"The object {name!r} cannot be saved: {error}. Put plain data in it.") from error
    return bytearray(text.encode() + b"\n") + encoder.raw


def decode(name: str, data: bytearray, allow_pickle: bool) -> Any:
    end = data.index(b"\n")
    return _Decoder(name, memoryview(data)[end + 1 :], allow_pickle).value(json.loads(data[:end]))


class _Encoder:
    """Types are matched exactly: a subclass would come back as its base, so it is pickled."""

    def __init__(self) -> None:
        self.raw = bytearray()

    def node(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind is list:
            return [self.node(item) for item in value]
        if kind is dict and "$" not in value and all(type(key) is str for key in value):
            return {key: self.node(item) for key, item in value.items()}
        tag, *arguments = self._container(value) or self._leaf(value) or self._pickled(value)
        return {"$": tag, "of": arguments}

    def _container(self, value: Any) -> tuple[Any, ...] | None:
        kind = type(value)
        if kind in _SEQUENCES.values():
            # Sorted, so that equal sets on different ranks are equal bytes.
            return kind.__name__, self.node(sorted(value, key=repr) if kind in (set, frozenset) else list(value))
        if kind in _MAPPINGS.values():
            return kind.__name__, self._pairs(value)
        if kind is defaultdict and value.default_factory in (None, *_FACTORIES.values()):
            return "defaultdict", self._pairs(value), getattr(value.default_factory, "__name__", None)
        if kind is argparse.Namespace:
            return "Namespace", self.node(vars(value))
        return None

    def _leaf(self, value: Any) -> tuple[Any, ...] | None:
        kind = type(value)
        if kind is float:
            return "float", repr(value)
        if kind is complex:
            return "complex", repr(value)
        if kind in (bytes, bytearray):
            return kind.__name__, self._attach(value)
        if kind in (torch.Tensor, torch.nn.Parameter) and _is_dense(value):
            data = self._attach(bytes_of(plain(value.detach())))
            return kind.__name__, data, dtype_name(value.dtype), list(value.shape), value.requires_grad
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSUmM" and value.itemsize:
            tag = "ndarray" if kind is np.ndarray else "numpy_scalar"
            return tag, self._attach(value.tobytes()), value.dtype.str, list(value.shape)
        if kind is torch.dtype:
            return "dtype", dtype_name(value)
        if kind is torch.device:
            return "device", str(value)
        if isinstance(value, PurePath) and (isinstance(value, Path) or kind is PurePosixPath):
            return "Path" if isinstance(value, Path) else "PurePosixPath", str(value)
        return None

    def _pickled(self, value: Any) -> tuple[Any, ...]:
        return "pickle", self._attach(pickle.dumps(value, 4)), f"{type(value).__module__}.{type(value).__qualname__}"

    def _pairs(self, mapping: Any) -> list[Any]:
        return [[self.node(key), self.node(item)] for key, item in mapping.items()]

    def _attach(self, data: bytes | memoryview) -> list[int]:
        start = len(self.raw)
        self.raw += data
        return [start, len(self.raw)]


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)


class _Decoder:
    def __init__(self, name: str, raw: memoryview, allow_pickle: bool) -> None:
        self._name = name
        self._raw = raw
        self._allow_pickle = allow_pickle

    def value(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.value(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$" not in node:
            return {key: self.value(item) for key, item in node.items()}
        tag = node["$"]
        first, *rest = node["of"]
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](self.value(first))
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(self.value(first)))
        if tag == "defaultdict":
            return defaultdict(rest[0] and _FACTORIES[rest[0]], self.value(first))
        if tag == "Namespace":
            return argparse.Namespace(**self.value(first))
        from_text = {"float": float, "complex": complex, "dtype": dtype_named, "device": torch.device}
        from_text |= {"Path": Path, "PurePosixPath": PurePosixPath}
        if tag in from_text:
            return from_text[tag](first)  # type: ignore[operator]
        return self._binary(tag, self._raw[first[0] : first[1]], *rest)

    def _binary(self, tag: str, data: memoryview, *rest: Any) -> Any:
        if tag in ("bytes", "bytearray"):
            return bytes(data) if tag == "bytes" else bytearray(data)
        if tag in ("Tensor", "Parameter"):
            dtype = dtype_named(rest[0])
            shape = rest[1]
            if math.prod(shape) * dtype.itemsize != len(data):
                raise ValueError("a tensor's shape does not match its bytes")
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
            bytes_of(tensor)[:] = data
            return tensor.requires_grad_(rest[2]) if tag == "Tensor" else torch.nn.Parameter(tensor, rest[2])
        if tag in ("ndarray", "numpy_scalar"):
            array = np.frombuffer(data, dtype=np.dtype(rest[0])).reshape(rest[1]).copy()  # It refuses object dtypes.
            return array if tag == "ndarray" else array[()]
        if tag != "pickle":
            raise ValueError(f"it has the unknown tag {tag!r}")
        if not self._allow_pickle:
            raise CheckpointError(
                f"The object {self._name!r} holds a {rest[0]}, which only pickle can load, and pickle can run any "
                "code. If you trust this checkpoint, pass allow_pickle=True."
            )
        return pickle.loads(data)
