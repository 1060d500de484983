"""Collectives for CPU ranks on several hosts: shared memory within a host, and gloo's sends and receives between hosts.

For each rank of another host, one rank of this host is the *proxy*. It receives that rank's shard and passes it on, and
it sums this host's values for that rank's range and sends the sum. So a range crosses the link once for each host.

A thread makes the transfers, in the order of their start. They go on during computation, and no rank depends on when
another waits. Votes have a second thread, so that they do not queue behind transfers, and so that a caller that is
interrupted does not leave one between its parts.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import shardwise_kernels as kernels
from shardwise_comm._collectives.butterfly import exchange, rounds_among
from shardwise_comm._collectives.courier import TRANSFER_TAG, Courier
from shardwise_comm._collectives.ring import Ring
from shardwise_comm._collectives.shared import longest_between, split_bytes
from shardwise_comm._collectives.transport import Transport
from shardwise_comm._events import UNTIMED, Event
from shardwise_comm._memory import allocate
from shardwise_comm._streams import Work, work_until
from shardwise_comm._watchdog.watchdog import Watchdog

_SCRATCH_BYTES = 1 << 24  # For partial sums. A longer reduction goes through it in several passes.
_LEAST_ROW_BYTES = 1 << 18  # On very many hosts the scratch grows, so that messages do not shrink.


class HierarchicalTransport(Transport):
    """See the module's text.

    Args:
        group: The gloo group of all its ranks.
        hosts: The ranks of each host, as places in that group.
        new_ring: Gives a thread access to this host's shared memory.
        watchdog: Every wait goes through it.
        name: For people.
    """

    takes_pieces = True

    def __init__(
        self, group: Any, hosts: list[list[int]], new_ring: Callable[[], Ring], watchdog: Watchdog, name: str
    ) -> None:
        super().__init__(group.rank(), group.size(), watchdog.events)
        self.name = name
        self._group = group
        self._hosts = hosts
        self._ring = new_ring()
        self._ballots = new_ring()
        self._courier = Courier("shardwise transfers", watchdog)
        self._teller = Courier("shardwise votes", watchdog)
        self._place = self._ring.rank
        self._local = next(host for host in hosts if self.rank in host)
        # The first rank of each host speaks for it in a vote.
        self._rounds = rounds_among([host[0] for host in hosts], self.rank) if self._place == 0 else []
        # The ranks of other hosts are dealt out in turns: the rank at place i is the proxy of each turn's i-th.
        self._remote = [rank for host in hosts if host is not self._local for rank in host]
        count = len(self._local)
        self._turns = [self._remote[first : first + count] for first in range(0, len(self._remote), count)]
        position = list(itertools.chain(*hosts)).index(self.rank)
        self._proxies = [host[position % len(host)] for host in hosts]  # This rank's, on each other host.
        self._proxies[hosts.index(self._local)] = self.rank
        most_rows = len(hosts) + (self.world_size - 1) // min(map(len, hosts))
        row_bytes = max(_SCRATCH_BYTES // most_rows // 64 * 64, _LEAST_ROW_BYTES)
        rows = len(hosts) + len(self._turns)
        self._scratch = allocate(rows * row_bytes, torch.uint8, torch.device("cpu")).view(rows, -1)

    def all_gather(self, output: Tensor, shard: Tensor) -> Work:
        job = functools.partial(self._gather, output.data.view(torch.uint8), shard.view(torch.uint8))
        return self._start(job, self._new_event("all_gather", output.nbytes))

    def reduce_scatter(
        self, shard: Tensor, input: Tensor, *, accumulate: bool, sumsq: Tensor, scale: float = 1.0
    ) -> Work:
        return self._reduce_scatter(shard, [input], accumulate, sumsq, scale)

    def reduce_scatter_pieces(
        self, shard: Tensor, pieces: Sequence[Tensor], *, accumulate: bool, sumsq: Tensor
    ) -> Work:
        return self._reduce_scatter(shard, list(pieces), accumulate, sumsq, 1.0)

    def all_to_all(self, output: Tensor, input: Tensor, sizes: Sequence[Sequence[int]] | None = None) -> Work:
        table = self._size_table(input, sizes)
        received, sent = split_bytes(output, input, table, self.rank)
        longest = longest_between(self._local, table) * input.itemsize

        def job() -> None:
            messages = [self._receive(received[rank], rank) for rank in self._remote if len(received[rank])]
            messages += [self._send(sent[rank], rank) for rank in self._remote if len(sent[rank])]
            self._ring.trade([received[rank] for rank in self._local], [sent[rank] for rank in self._local], longest)
            self._complete(messages)

        return self._start(job, self._all_to_all_event(input, sizes))

    def all_reduce_mean(self, tensor: Tensor) -> Work:
        flat = tensor.data.view(-1)
        even, rest = flat.tensor_split([len(flat) - len(flat) % self.world_size])

        def job() -> None:
            if len(even):
                self._mean(even)
            if len(rest):  # Too few elements to give each rank one.
                padded = torch.cat([rest, rest.new_zeros(self.world_size - len(rest))])
                self._mean(padded)
                rest.copy_(padded[: len(rest)])

        return self._start(job, self._new_event("all_reduce_mean", tensor.nbytes))

    def broadcast(self, buffer: Tensor, source: int) -> None:
        if buffer.numel():
            self._start(functools.partial(self._broadcast, buffer.view(torch.uint8), source), None).wait()

    def vote(self, values: Sequence[int]) -> list[int]:
        with self.events.begin(self._new_event("vote", 8 * len(values))):
            return self._teller.run(functools.partial(self._vote, list(values)))

    def all_reduce_sum(self, values: Tensor) -> None:
        with self.events.begin(self._new_event("all_reduce_sum", values.nbytes)):
            totals = self._teller.run(functools.partial(self._sum, values.flatten().tolist()))
            values.copy_(values.new_tensor(totals).view_as(values))

    def _reduce_scatter(
        self, shard: Tensor, pieces: Sequence[Tensor], accumulate: bool, sumsq: Tensor, scale: float
    ) -> Work:
        # Other transfers add to the caller's `sumsq` too, so only the thread that waits may touch it.
        squares = torch.zeros_like(sumsq)
        total = shard.data

        def job() -> None:
            self._reduce(total, pieces, scale=scale, accumulate=accumulate, sumsq=squares)

        work = self._start(job, self._new_event("reduce_scatter", sum(piece.nbytes for piece in pieces)))

        def finish() -> None:
            work.wait()
            kernels.reduce(sumsq, [squares], accumulate=True)

        return Work(finish)

    def _start(self, job: Callable[[], None], event: Event | None) -> Work:
        span = UNTIMED if event is None else self.events.begin(event)
        # The caller may be in inference mode, and only in that mode can its tensors be written.
        result = self._courier.start(functools.partial(_in_inference_mode, job))
        return work_until(functools.partial(self._courier.wait, result), span)

    # The rest runs on the couriers' threads.

    def _vote(self, values: list[int]) -> list[int]:
        greatest = self._ballots.vote(values)
        if self._rounds:
            ballot = torch.tensor(greatest, dtype=torch.int64, device="cpu")
            greatest = exchange(self._group, self._rounds, ballot, torch.maximum).tolist()
        return self._ballots.vote(greatest)

    def _sum(self, values: list[float]) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64, device="cpu")
        self._ballots.sum(totals)
        totals = exchange(self._group, self._rounds, totals, torch.add) if self._rounds else totals.zero_()
        self._ballots.sum(totals)
        return totals.tolist()

    def _gather(self, output: Tensor, shard: Tensor) -> None:
        ranges = output.view(self.world_size, -1).unbind()
        arrivals = {rank: self._receive(ranges[rank], rank) for rank in self._remote[self._place :: len(self._local)]}
        sends = [self._send(shard, proxy) for proxy in self._proxies if proxy != self.rank]
        if ranges[self.rank].data_ptr() != shard.data_ptr():
            ranges[self.rank].copy_(shard)
        for turn in (self._local, *self._turns):
            if self._place < len(turn) and turn[self._place] != self.rank:
                arrivals[turn[self._place]].wait()
            self._ring.gather({place: ranges[rank] for place, rank in enumerate(turn)})
        self._complete(sends)

    def _reduce(self, shard: Tensor, pieces: Sequence[Tensor], *, scale: float = 1.0, **options: Any) -> None:
        """Each host adds up its values, and the owner takes the mean from these sums, in the order of hosts.

        Sums are made in float32 or wider. They travel in the values' dtype, scaled by a power of two that keeps them
        in range.
        """
        scratch = self._scratch.view(pieces[0].dtype)
        factor = 0.5 ** (max(map(len, self._hosts)) - 1).bit_length()
        size = len(shard)
        step = scratch.shape[1]
        home = self._proxies.index(self.rank)
        for start in range(0, size, step):
            target = shard[start : start + step]
            rows = scratch[:, : len(target)].unbind()
            sums = rows[: len(self._hosts)]
            arrivals = zip(sums, self._proxies, strict=True)
            messages = [self._receive(row, proxy) for row, proxy in arrivals if proxy != self.rank]
            for turn, row in zip(self._turns, rows[len(sums) :], strict=True):
                self._ring.reduce(row, pieces, [rank * size + start for rank in turn], scale=factor)
                self._ring.finish()
                if self._place < len(turn):
                    messages.append(self._send(row, turn[self._place]))
            self._ring.reduce(sums[home], pieces, [rank * size + start for rank in self._local], scale=factor)
            self._complete(messages)
            kernels.reduce(target, sums, scale=scale / factor / self.world_size, **options)

    def _mean(self, flat: Tensor) -> None:
        shard = self.shard_of(flat)
        self._reduce(shard, [flat])
        self._gather(flat.view(torch.uint8), shard.view(torch.uint8))

    def _broadcast(self, buffer: Tensor, source: int) -> None:
        """Down a binomial tree of one rank for each host."""
        tree = [source, *(host[0] for host in self._hosts if source not in host)]
        holder = source if source in self._local else self._local[0]
        sends = []
        if holder == self.rank:
            node = tree.index(holder)
            if node:
                self._receive(buffer, tree[node - (1 << node.bit_length() - 1)]).wait()
            children = [node + (1 << bit) for bit in range(node.bit_length(), len(tree).bit_length())]
            sends = [self._send(buffer, tree[child]) for child in children if child < len(tree)]
        self._ring.gather({self._local.index(holder): buffer})
        self._complete(sends)

    def _send(self, tensor: Tensor, rank: int) -> Any:
        return self._group.send([tensor], rank, TRANSFER_TAG)

    def _receive(self, tensor: Tensor, rank: int) -> Any:
        return self._group.recv([tensor], rank, TRANSFER_TAG)

    def _complete(self, messages: Sequence[Any]) -> None:
        self._ring.finish()
        for message in messages:
            message.wait()


def _in_inference_mode(job: Callable[[], None]) -> None:
    with torch.inference_mode():
        job()
