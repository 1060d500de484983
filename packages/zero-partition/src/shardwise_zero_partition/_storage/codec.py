"""Between a parameter and its flat form. Units, collectives, optimizers and checkpoints see only the flat form."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Codec:
    """For a dense tensor of real numbers: its elements in the order of its memory. Other kinds subclass it.

    A codec also serves whatever is laid out like its parameter, such as a gradient or a moment, in any dtype.
    """

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype  # The parameter's.

    @property
    def flat_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def width(self) -> int:
        """The flat elements for each element of the parameter."""
        return 1

    @property
    def flat_numel(self) -> int:
        return self.shape.numel() * self.width

    @property
    def order(self) -> tuple[int, ...]:
        """The dimensions in the order of memory, outermost first. Empty for row-major."""
        order = sorted(range(len(self.shape)), key=lambda dim: -self.stride[dim])
        significant = [dim for dim in order if self.shape[dim] > 1]
        if significant == sorted(significant) or not self.flat_numel:
            return ()
        return tuple(order)

    def decode(self, buffer: Tensor, offset: int = 0) -> Tensor:
        """A view, in the parameter's shape, of the flat form that begins at `offset` in `buffer`."""
        return buffer.as_strided(self.shape, self.stride, buffer.storage_offset() + offset)

    def encode(self, value: Tensor, device: torch.device) -> Tensor:
        """A new flat form of a tensor of the parameter's shape."""
        flat = torch.empty(self.flat_numel, dtype=value.dtype.to_real(), device=device)
        self.decode(flat).copy_(value.detach())
        return flat


class ComplexCodec(Codec):
    """Each number is stored as two real ones."""

    @property
    def flat_dtype(self) -> torch.dtype:
        return self.dtype.to_real()

    @property
    def width(self) -> int:
        return 2

    def decode(self, buffer: Tensor, offset: int = 0) -> Tensor:
        pairs = buffer[offset : offset + self.flat_numel].view(-1, 2)
        return torch.view_as_complex(pairs).as_strided(self.shape, self.stride)


def has_codec(param: Tensor) -> bool:
    return param.layout == torch.strided and type(param).__torch_dispatch__ is Tensor.__torch_dispatch__


def codec_for(param: Tensor, dtype: torch.dtype, earlier: Codec | None) -> Codec:
    """For `param`, cast to `dtype`. A dense memory format, such as channels_last, is kept.

    `earlier` is its codec if it is in a unit already, where its own strides may be those of a placeholder.
    """
    stride = earlier.stride if earlier else torch.empty_like(param, device="meta").stride()
    kind = ComplexCodec if dtype.is_complex else Codec
    return kind(param.shape, stride, dtype)
