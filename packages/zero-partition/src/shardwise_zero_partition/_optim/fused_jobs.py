"""Kernel calls on units, as jobs that stores can run on staged tensors."""

from __future__ import annotations

from collections.abc import Callable

from shardwise_precision import KernelCall
from shardwise_zero_partition._storage.stores import Job, Staged


def job_of(call: KernelCall, run: Callable[[KernelCall], None]) -> Job:
    """`run` on this call, with its tensors wherever the stores bring them."""

    def staged(find: Staged) -> None:
        master = None if call.master is None else find(call.master)
        state = list(map(find, call.state))
        run(call._replace(weights=find(call.weights), gradient=find(call.gradient), state=state, master=master))

    masters = [] if call.master is None else [call.master]
    return Job([call.gradient], [call.weights, *call.state, *masters], staged)
