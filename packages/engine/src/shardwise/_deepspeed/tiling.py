"""A linear layer in tiles, so that stage 3 need never hold its whole matrix."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise_zero_partition import gathered, keep_apart


class TiledLinear(nn.Module):
    """Computes what `nn.Linear` does. Stage 3 gathers each tile, `linears[row][column]`, by itself.

    A subclass for other inputs or results overrides `_split_global_input`, `_reduce_local_output` and
    `_combine_output_splits`.

    Args:
        in_features: As for `nn.Linear`, like `out_features` and `bias`. The last tile of each row has the bias.
        in_splits: The columns of tiles.
        out_splits: The rows of tiles.
        input_is_already_split: The input is a sequence with one tensor for each column, if there are several.
        combine_out_splits: If not, the result is a list with one tensor for each row.
        linear_cls: The class of the tiles. It also gets `kwargs`.
        init_linear: A layer whose weights to start from.

    Raises:
        RuntimeError: A number of splits is below 1, or above the number of features.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        in_splits: int = 1,
        out_splits: int = 1,
        input_is_already_split: bool = False,
        combine_out_splits: bool = True,
        linear_cls: Callable[..., nn.Module] = nn.Linear,
        init_linear: nn.Module | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        for side, splits, features in (("in", in_splits, in_features), ("out", out_splits, out_features)):
            if not 1 <= splits <= features:
                raise RuntimeError(f"TiledLinear: {side}_splits is {splits}. Choose from 1 to {features}.")
        self.in_features = in_features
        self.out_features = out_features
        self.use_bias = bias
        self.in_splits = in_splits
        self.out_splits = out_splits
        self.input_is_already_split = input_is_already_split
        self.combine_out_splits = combine_out_splits
        widths = _even_sizes(in_features, in_splits)
        heights = _even_sizes(out_features, out_splits)
        self.in_parts = [0, *itertools.accumulate(widths)]
        self.out_parts = [0, *itertools.accumulate(heights)]
        self.linears: Any = nn.ModuleList(
            nn.ModuleList(
                linear_cls(width, height, bias=bias and column == in_splits - 1, **kwargs)
                for column, width in enumerate(widths)
            )
            for height in heights
        )
        keep_apart(self)
        if init_linear is not None:
            self.copy_params_from(init_linear)

    def forward(self, input_: Any) -> Any:
        if self.in_splits == 1:
            inputs = [input_]
        elif not self.input_is_already_split:
            # Not from `in_features`: a row-parallel tile takes only this rank's part of its input.
            inputs = list(self._split_global_input(input_, _even_sizes(input_.shape[-1], self.in_splits)))
        elif len(input_) == self.in_splits:
            inputs = input_
        else:
            raise ValueError(f"TiledLinear got an input in {len(input_)} parts. Split it into {self.in_splits}.")
        outputs = []
        for out_id, row in enumerate(self.linears):
            total = None
            for in_id, tile in enumerate(row):
                part = tile(inputs[in_id])
                total = self._reduce_local_output(in_id=in_id, out_id=out_id, current_out=total, new_out=part)
            outputs.append(total)
        return self._combine_output_splits(outputs) if self.combine_out_splits else outputs

    @torch.no_grad()
    def copy_params_from(self, other: Any) -> None:
        """Take a linear layer's weight and bias. If the tiles are sharded, all ranks must call, and rank 0's count.

        Raises:
            ValueError: Its shape differs, or only one of the two has a bias.
        """
        found = (tuple(other.weight.shape), other.bias is not None)
        wanted = ((self.out_features, self.in_features), bool(self.use_bias))
        if found != wanted:
            raise ValueError(f"TiledLinear needs a layer whose (shape, has a bias) is {wanted}, and got {found}.")
        with gathered([other.weight, other.bias] if self.use_bias else [other.weight]):
            for row, (top, bottom) in zip(self.linears, itertools.pairwise(self.out_parts), strict=True):
                for tile, (left, right) in zip(row, itertools.pairwise(self.in_parts), strict=True):
                    with gathered(tile.parameters(), source=0):
                        tile.weight.copy_(other.weight[top:bottom, left:right])
                        if tile.bias is not None:
                            tile.bias.copy_(other.bias[top:bottom])

    def _split_global_input(self, input: Any, split_sizes: list[int]) -> Sequence[Any]:
        return torch.split(input, split_sizes, dim=-1)

    def _reduce_local_output(self, in_id: int, out_id: int, current_out: Any, new_out: Any) -> Any:
        return new_out if current_out is None else current_out + new_out

    def _combine_output_splits(self, outputs: list[Any]) -> Any:
        return torch.cat(outputs, dim=-1)


class TiledLinearReturnBias(TiledLinear):
    """For tiles that, like Megatron's layers, return their product and their bias apart. So does this."""

    def _reduce_local_output(self, in_id: int, out_id: int, current_out: Any, new_out: Any) -> Any:
        if current_out is None:
            return new_out
        (total, earlier_bias), (product, bias) = current_out, new_out
        return total + product, earlier_bias if bias is None else bias

    def _combine_output_splits(self, outputs: list[Any]) -> tuple[Tensor, Tensor | None]:
        biases = [bias for _, bias in outputs if bias is not None]
        return torch.cat([product for product, _ in outputs], dim=-1), torch.cat(biases, dim=-1) if biases else None


def _even_sizes(total: int, parts: int) -> list[int]:
    size, larger = divmod(total, parts)
    return [size + (index < larger) for index in range(parts)]
