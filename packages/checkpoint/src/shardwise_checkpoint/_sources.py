"""What one rank hands to a save: checked, described for the plan, and read out in windows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor

from ._manifest import check_spec
from ._memory import WINDOW, bytes_of, is_plain, plain
from ._objects import encode
from ._plan import Holding, Task
from ._types import CheckpointError, Range, Spec

Entry = tuple[str, torch.dtype, int]  # A tensor in a data file: its key, dtype and length.


class Sources:
    def __init__(self, ranges: Iterable[Range], aliases: Mapping[str, str], objects: Mapping[str, Any]) -> None:
        specs: dict[str, Spec] = {}
        tidy: dict[Spec, Spec] = {}  # Equal specs become one object, which is checked and sent once.
        self._sources: list[Range] = []
        for item in ranges:
            try:
                spec = tidy.get(item.spec) or tidy.setdefault(item.spec, _tidied(item.spec))
                if specs.setdefault(item.name, spec) != spec:
                    raise ValueError(f"it is both {specs[item.name]} and {spec}")
                if not 0 <= item.start <= item.stop <= spec.length:
                    raise ValueError(f"{item.start} to {item.stop} is no range of its {spec.length} elements")
                if item.start < item.stop:
                    data = item.data if callable(item.data) else _flat(item.data, spec, item.stop - item.start)
                    self._sources.append(Range(item.name, spec, int(item.start), int(item.stop), data))
            except (TypeError, ValueError) as error:
                raise CheckpointError(f"The tensor {item.name!r} cannot be saved: {error}.") from error
        for name in (*specs, *aliases, *objects):
            if not isinstance(name, str):
                raise CheckpointError(f"Tensors, aliases and objects are named by strings, and {name!r} is none.")
        self.holding = Holding(specs, [(s.name, s.start, s.stop) for s in self._sources], [], dict(aliases))
        for name, value in objects.items():
            blob = encode(name, value)
            self.holding.objects.append((name, xxhash.xxh3_128_hexdigest(blob), len(blob)))
            data = torch.frombuffer(blob, dtype=torch.uint8)
            self._sources.append(Range(name, Spec((len(blob),), torch.uint8), 0, len(blob), data))

    def entries(self, tasks: list[Task]) -> list[Entry]:
        found = []
        for index, start, stop in tasks:
            source = self._sources[index]
            key = f"{source.name}[{start}:{stop}]" if index < len(self.holding.ranges) else f"{source.name}[object]"
            found.append((key, source.spec.flat_dtype, stop - start))
        return found

    def stream(self, tasks: list[Task]) -> Iterator[memoryview]:
        """The bytes of these tasks. Each part lasts until the next."""
        for part, _ in self._parts(tasks):
            if is_plain(part):
                yield bytes_of(part)
            else:
                for window in part.split(WINDOW // part.itemsize):
                    yield bytes_of(plain(window))

    def copy(
        self, tasks: list[Task], buffer: Tensor | None, allocate_pinned: Callable[[int], Tensor] | None
    ) -> tuple[Tensor, memoryview]:
        """Copy the bytes of these tasks into the buffer, or a new one if it will not do. Gives it, and those bytes."""
        size = sum((stop - start) * self._sources[i].spec.flat_dtype.itemsize for i, start, stop in tasks)
        devices = {s.data.device for s in self._sources if isinstance(s.data, Tensor) and s.data.is_cuda}
        if buffer is None or len(buffer) < size or (devices and not buffer.is_pinned()):
            # With room to spare, because objects grow by a few bytes from one save to the next.
            room = size + size // 64 + 4096
            if devices and allocate_pinned is not None:
                buffer = allocate_pinned(room)
            else:
                buffer = torch.empty(room, dtype=torch.uint8, device="cpu", pin_memory=bool(devices))
        target = bytes_of(buffer)
        offset = 0
        for part, lasting in self._parts(tasks):
            end = offset + part.nbytes
            if is_plain(part) and part.nbytes < WINDOW:
                target[offset:end] = bytes_of(part)  # A fraction of torch's cost for each call.
            else:
                buffer[offset:end].view(part.dtype).copy_(part, non_blocking=lasting and part.is_cuda)
            offset = end
        for device in devices:
            torch.cuda.current_stream(device).synchronize()
        return buffer, target[:size]

    def _parts(self, tasks: list[Task]) -> Iterator[tuple[Tensor, bool]]:
        """Flat tensors, and whether each outlasts the next."""
        for index, start, stop in tasks:
            source = self._sources[index]
            if isinstance(source.data, Tensor):
                whole = (start, stop) == (source.start, source.stop)
                yield source.data if whole else source.data[start - source.start : stop - source.start], True
                continue
            step = WINDOW // source.spec.flat_dtype.itemsize
            for low in range(start, stop, step):
                high = min(low + step, stop)
                try:
                    window = _flat(source.data(low, high), source.spec, high - low)
                except ValueError as error:
                    raise CheckpointError(f"The tensor {source.name!r} cannot be saved: {error}.") from error
                yield window, False


def _tidied(spec: Spec) -> Spec:
    order = tuple(spec.order)
    tidy = Spec(tuple(spec.shape), spec.dtype, () if order == tuple(range(len(spec.shape))) else order)
    check_spec(tidy)
    return tidy


def _flat(data: Tensor, spec: Spec, length: int) -> Tensor:
    if not isinstance(data, Tensor) or data.layout != torch.strided or data.is_meta or data.is_quantized:
        raise ValueError("its data must be a dense tensor that holds values")
    if data.requires_grad:
        data = data.detach()
    if data.is_complex():
        data = torch.view_as_real(data.resolve_conj())
    if data.dtype != spec.flat_dtype or data.numel() != length:
        raise ValueError(f"{length} elements of {spec.flat_dtype} are due, not {data.numel()} of {data.dtype}")
    return data if data.dim() == 1 else data.reshape(-1)
