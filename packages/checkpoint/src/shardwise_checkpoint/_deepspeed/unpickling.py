"""Read a pickle without importing or calling anything that it names."""

from __future__ import annotations

import argparse
import pickle
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import IO, Any

import torch

_FACTORIES = MappingProxyType({f"builtins.{kind.__name__}": kind for kind in (list, dict, set, int, float, str)})
_VALUES: MappingProxyType[str, Callable[..., Any]] = MappingProxyType(
    {
        "builtins.set": set,
        "builtins.frozenset": frozenset,
        "builtins.complex": complex,
        "builtins.bytes": lambda: b"",
        "_codecs.encode": lambda text, _: text.encode("latin-1"),
        "collections.OrderedDict": OrderedDict,
        "collections.Counter": Counter,
        "collections.defaultdict": lambda kind=None: defaultdict(_FACTORIES.get(getattr(kind, "named", ""))),
        "pathlib.PosixPath": Path,
        "pathlib._local.PosixPath": Path,
        "torch.Size": torch.Size,
        "torch.device": torch.device,
        "torch._utils._rebuild_parameter": lambda data, *_: data,
        "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
        # A tensor with attributes of its own, which DeepSpeed likes to add.
        "torch._tensor._rebuild_from_type_v2": lambda build, _kind, arguments, _state: build(*arguments),
    }
)


class Inert:
    """Stands in for any class or function that a pickle names, and only keeps what it is given."""

    named = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> Inert:
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *_: Any) -> Inert:
        return self

    def __setitem__(self, *_: Any) -> None:
        pass

    append = extend = add = __setitem__


class Foreign(Exception):
    """A value cannot be had without running code. The argument names its class."""


class Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], builders: dict[str, Callable[..., Any]]) -> None:
        super().__init__(file)
        self._builders = {**_VALUES, **builders}

    def persistent_load(self, saved: Any) -> Any:
        return saved

    def find_class(self, module: str, name: str) -> Any:
        named = f"{'builtins' if module == '__builtin__' else module}.{'int' if name == 'long' else name}"
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if (builder := self._builders.get(named)) is None:
            return type("Inert", (Inert,), {"named": named})

        # A pickle can set attributes on whatever it gets, so it gets nothing that others use.
        def build(*arguments: Any) -> Any:
            return builder(*arguments)

        vars(build)["named"] = named
        return build


def trusting() -> ModuleType:
    """A `pickle_module` for torch.load that does run code, yet needs no DeepSpeed."""

    class Trusting(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module.partition(".")[0] == "deepspeed":
                return type("Inert", (Inert,), {"named": f"{module}.{name}"})
            return super().find_class(module, name)

    module = ModuleType("trusting_pickle")
    vars(module)["Unpickler"] = Trusting
    return module


def plain(value: Any, leaf: Callable[[Any], Any]) -> Any:
    """A copy without stand-ins, or else Foreign. `leaf` converts whatever is no container."""
    if isinstance(value, dict):
        copy = value.copy()
        copy.clear()
        for key, item in value.items():
            copy[plain(key, leaf)] = plain(item, leaf)
        return copy
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(plain(item, leaf) for item in value)
    if isinstance(value, Inert):
        if value.named == "argparse.Namespace":
            return argparse.Namespace(**plain(value.state or {}, leaf))
        if value.named.startswith("numpy.") and value.named.endswith((".scalar", "._reconstruct")):
            return _from_numpy(value)
        raise Foreign(value.named)
    if callable(value):
        raise Foreign(getattr(value, "named", "a function"))
    return leaf(value)


def _from_numpy(value: Inert) -> Any:
    scalar = value.named.endswith(".scalar")
    try:
        import numpy

        shape, kind, fortran, data = ((), value.arguments[0], False, value.arguments[1]) if scalar else value.state[1:]
        dtype = numpy.dtype(str(kind.arguments[0])).newbyteorder(kind.state[1])
        if dtype.kind not in "biufc":
            raise Foreign(f"a NumPy array of {dtype}")
        array = numpy.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C").copy()
    except (ImportError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise Foreign(value.named) from error
    return array[()] if scalar else array
