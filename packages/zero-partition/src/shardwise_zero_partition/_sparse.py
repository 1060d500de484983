"""Average a table's gradient by sending only the rows that each rank touched."""

from __future__ import annotations

import torch
from torch import Tensor

from shardwise_comm import Transport


def average_rows(table: Tensor, transport: Transport, wire_dtype: torch.dtype) -> bool:
    """In place. False, with nothing done, if so many rows were touched that the dense way is cheaper."""
    touched = table.any(dim=1).nonzero().flatten()
    (most,) = transport.vote([len(touched)])
    if most * transport.world >= len(table):
        return False
    # Ranks pad to one length with zeros for row 0.
    rows, values = touched.new_zeros(most + 1), table.new_zeros((most + 1, table.shape[1]), dtype=wire_dtype)
    rows[: len(touched)], values[: len(touched)] = touched, table[touched].to(wire_dtype)
    all_rows, all_values = (part.new_empty((transport.world, *part.shape)) for part in (rows, values))
    for work in [transport.gather(all_rows.view(-1), rows), transport.gather(all_values.view(-1), values.view(-1))]:
        work.wait()
    table[touched] = 0
    for their_rows, their_values in zip(all_rows, all_values, strict=True):
        table.index_add_(0, their_rows, their_values.to(table.dtype), alpha=1 / transport.world)
    return True
