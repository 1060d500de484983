"""Send what autograd saves to a store during forward, and bring it back ahead of backward."""

from __future__ import annotations

import collections
import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _torch_private
from ._mover import Mover
from ._offloaded_activation import OffloadedActivation
from ._stores import HostStore, Store, place_of

_ALIGNMENT = 256  # A tensor comes back as aligned as it left, since kernels are chosen by that.


class _SharedCopy:
    """The offloaded bytes of one storage, which all saved views of those bytes share."""

    def __init__(self, source: Tensor, tensor: Tensor, store: Store, mover: Mover) -> None:
        self._activation = OffloadedActivation.send(source, store, mover)
        self.source = weakref.ref(source.untyped_storage())
        self.version = _Version(tensor)
        self.earlier: tuple[weakref.ref[_SharedCopy], ...] = ()
        self.savers = 0
        self._readers = 0
        self._is_leaving = True

    def finish_leaving(self) -> None:
        """Let go of the source, once the device has waited for its copy."""
        if not self._is_leaving:
            return
        self._is_leaving = False
        try:
            self._activation.wait_on_device()
        except RuntimeError:
            if not self.version.changed():  # An edit is reported if backward needs the tensor, as autograd does.
                raise

    def prefetch(self) -> None:
        self.finish_leaving()
        self._activation.prefetch()

    def fetch(self) -> Tensor:
        """The copy on the device is dropped after its last reader, so a graph that is retained fetches it again."""
        self._readers = (self._readers + 1) % self.savers
        return self._activation.fetch(keep=self._readers > 0)


class _Version:
    """Notices edits in place without keeping the tensor's memory. Autograd leaves that check to the hooks."""

    def __init__(self, tensor: Tensor) -> None:
        self._counter = tensor.detach()
        _torch_private.set_data(self._counter, tensor.new_empty(0))
        self.saved = _torch_private.version(tensor)

    def changed(self) -> bool:
        return _torch_private.version(self._counter) != self.saved


class _Offloaded(NamedTuple):
    copy: _SharedCopy
    version: _Version
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


class _Kept(NamedTuple):
    tensor: Tensor
    version: int


class _Delegated(NamedTuple):
    hooks: _torch_private.SavedHooks
    packed: Any


@functools.cache
def _default_store() -> Store:
    """Shared, so that a context that is made for each step does not pin its pages anew."""
    return HostStore(pin_memory=True)


class OffloadActivations:
    """A context in which tensors saved for backward go to `store`, by default pinned host memory.

    Copies run beside computation, and when backward reads a tensor, the `prefetch` that were saved before it start to
    come back. That order continues from one use of the context to the next, so one object can serve many layers.

    Parameters and their views, tensors under `min_bytes`, tensor subclasses and tensors that are not on the mover's
    kind of device stay where they are, under any saved-tensor hooks that were already active.

    Args:
        store: Where the tensors go.
        mover: What copies them. By default it serves CUDA if that is available, and else the CPU.
        prefetch: How many tensors come back ahead of the one that backward reads.
        min_bytes: The size below which a tensor stays on the device.

    Raises:
        ValueError: `prefetch` or `min_bytes` is negative.
    """

    def __init__(
        self, store: Store | None = None, *, mover: Mover | None = None, prefetch: int = 2, min_bytes: int = 1 << 16
    ) -> None:
        if prefetch < 0 or min_bytes < 0:
            raise ValueError(f"prefetch is {prefetch} and min_bytes is {min_bytes}, but both must be at least 0.")
        self._store = store or _default_store()
        self._mover = mover or Mover("cuda" if torch.cuda.is_available() else "cpu")
        self._min_bytes = max(min_bytes, 1)
        self._prefetch = prefetch
        self._latest: collections.deque[weakref.ref[_SharedCopy]] = collections.deque(maxlen=prefetch)
        self._leaving: collections.deque[_SharedCopy] = collections.deque()
        self._known: weakref.WeakValueDictionary[tuple[int, int], _SharedCopy] = weakref.WeakValueDictionary()
        self._entered: list[torch.autograd.graph.saved_tensors_hooks] = []

    @_torch_private.untraced
    def __enter__(self) -> OffloadActivations:
        outer = _torch_private.top_saved_hooks()
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: self._pack(tensor, outer), self._unpack)
        hooks.__enter__()
        self._entered.append(hooks)
        return self

    @_torch_private.untraced
    def __exit__(self, *error: object) -> None:
        self._entered.pop().__exit__(*error)
        self._known.clear()
        while self._leaving:
            self._leaving.popleft().finish_leaving()

    @_torch_private.untraced
    def _pack(self, tensor: Tensor, outer: _torch_private.SavedHooks | None) -> _Offloaded | _Kept | _Delegated:
        with _torch_private.bookkeeping():
            if self._should_send(tensor):
                return self._send(tensor)
        if outer is not None:  # Only the top hooks run, and those beneath may keep weights by address.
            return _Delegated(outer, outer[0](tensor))
        return _Kept(tensor.detach(), _torch_private.version(tensor))  # Detached, or an output would keep itself alive.

    def _should_send(self, tensor: Tensor) -> bool:
        if type(tensor) is not Tensor or tensor.layout != torch.strided or not _torch_private.has_storage(tensor):
            return False
        if tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
            return False
        base = _torch_private.base(tensor)
        root = tensor if base is None else base
        if isinstance(root, torch.nn.Parameter) or (root.is_leaf and root.requires_grad):
            return False
        on_device = tensor.device.type == self._mover.device.type and place_of(tensor) is None
        return on_device and tensor.nbytes >= self._min_bytes

    def _send(self, tensor: Tensor) -> _Offloaded:
        storage = tensor.untyped_storage()
        start, stop = _span(tensor)
        key = (storage.data_ptr() + start, stop - start)
        copy = self._known.get(key)
        version = _Version(tensor)
        if copy is None or copy.source() is not storage or copy.version.saved != version.saved:
            source = tensor.new_empty(0, dtype=torch.uint8).set_(storage, start, (stop - start,), (1,))
            copy = self._known[key] = _SharedCopy(source, tensor, self._store, self._mover)
            copy.earlier = tuple(reversed(self._latest))
            self._latest.append(weakref.ref(copy))
            self._leaving.append(copy)
            if len(self._leaving) > self._prefetch + 1:  # A copy holds its source, so only a few may be under way.
                self._leaving.popleft().finish_leaving()
        copy.savers += 1
        offset = int(tensor.storage_offset()) - start // tensor.element_size()
        return _Offloaded(copy, version, tensor.dtype, tensor.shape, tensor.stride(), offset)

    @_torch_private.untraced
    def _unpack(self, packed: _Offloaded | _Kept | _Delegated) -> Tensor:
        if isinstance(packed, _Delegated):
            return packed.hooks[1](packed.packed)
        if isinstance(packed, _Kept):
            if _torch_private.version(packed.tensor) != packed.version:
                raise _edited(packed.tensor.dtype, packed.tensor.shape)
            return packed.tensor
        if packed.version.changed():
            raise _edited(packed.dtype, packed.shape)
        with _torch_private.bookkeeping():
            packed.copy.prefetch()
            for reference in packed.copy.earlier:
                if (copy := reference()) is not None:
                    copy.prefetch()
            back = packed.copy.fetch()
            tensor = back.new_empty(0, dtype=packed.dtype)
            return tensor.set_(back.untyped_storage(), packed.offset, packed.shape, packed.stride)


def _span(tensor: Tensor) -> tuple[int, int]:
    """The bytes of its storage to send. All of them if it spans most, so that views such as q, k and v share a copy."""
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = first * tensor.element_size()
    stop = (last + 1) * tensor.element_size()
    total = tensor.untyped_storage().nbytes()
    if 2 * (stop - start) > total:
        return 0, total
    return start - start % _ALIGNMENT, stop


def _edited(dtype: torch.dtype, shape: torch.Size) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        f"a {dtype} tensor of shape {tuple(shape)}. Use the out-of-place form."
    )
