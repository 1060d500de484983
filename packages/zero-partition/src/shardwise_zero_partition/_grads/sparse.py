"""Average a table's gradient by sending only the rows that each rank touched."""

from __future__ import annotations

import torch
from torch import Tensor

from shardwise_comm import Transport


def mean_rows(
    table: Tensor, transport: Transport, wire_dtype: torch.dtype, predivide: float
) -> tuple[Tensor, Tensor] | None:
    """The rows that any rank touched, and their means in at least fp32. None if the dense way is cheaper."""
    touched = table.any(dim=1).nonzero().flatten()
    (most,) = transport.vote([len(touched)])
    if most * transport.world_size >= len(table):
        return None
    # Ranks pad to one length with zeros for row 0.
    rows = touched.new_zeros(most + 1)
    rows[: len(touched)] = touched
    values = table.new_zeros((most + 1, table.shape[1]), dtype=wire_dtype)
    values[: len(touched)] = (table[touched] / predivide).to(wire_dtype)
    all_rows = rows.new_empty((transport.world_size, *rows.shape))
    all_values = values.new_empty((transport.world_size, *values.shape))
    works = [transport.all_gather(all_rows.view(-1), rows), transport.all_gather(all_values.view(-1), values.view(-1))]
    for work in works:
        work.wait()
    rows, places = all_rows.unique(return_inverse=True)
    means = table.new_zeros((len(rows), table.shape[1]), dtype=torch.promote_types(table.dtype, torch.float32))
    for their_places, their_values in zip(places, all_values, strict=True):  # In rank order, so all get the same bits.
        means.index_add_(0, their_places, their_values.to(means.dtype), alpha=predivide / transport.world_size)
    return rows, means


def add_rows(shard: Tensor, first: int, table: Tensor, rows: Tensor, values: Tensor) -> None:
    """Add rows of `table` to a flat range of its memory that begins at element `first`."""
    columns = torch.arange(table.shape[1], device=rows.device)
    places = rows[:, None] * table.stride(0) + columns * table.stride(1) - first
    own = (places >= 0) & (places < len(shard))
    shard[places[own]] = (shard[places[own]] + values[own]).to(shard.dtype)
