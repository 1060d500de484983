"""Ranks that communicate, with their transport and their sequencer."""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from shardwise_comm._collectives.butterfly import gather_bytes
from shardwise_comm._collectives.courier import Courier
from shardwise_comm._collectives.transport import Transport
from shardwise_comm._mesh.process import Process
from shardwise_comm._ordering.sequencer import Sequencer
from shardwise_comm._released import ReleasedGroup
from shardwise_comm._streams import Work
from shardwise_comm._watchdog.errors import RankError

T = TypeVar("T")


class Group(ReleasedGroup):
    """Ranks that communicate. Get one from `connect`, from a `Mesh`, or from another's `parts`.

    Attributes:
        ranks: The members' global ranks, in ascending order.
        rank: This rank's place among them.
        world_size: How many they are.
        device: This rank's device.
        transport: The members' collectives.
        sequencer: What puts these in one order.
        events: This process's stream of events, which all its groups write to.
        pool: This process's short-lived buffers.
    """

    def __init__(
        self, process: Process, ranks: tuple[int, ...], transport: Transport, host: Any, everyone: Group | None = None
    ) -> None:
        self.ranks = ranks
        self.rank = transport.rank
        self.world_size = transport.world_size
        self.device = process.device
        self.transport = transport
        self.sequencer = Sequencer(transport, process.watchdog, process.device)
        self.events = process.events
        self.pool = process.pool
        self._process = process
        self._waited = process.waited
        self._host = host
        self._everyone = everyone or self
        self._parts: dict[tuple[int, ...], Group] = {ranks: self}  # Only the group of all ranks adds to it.
        self._companions: dict[Any, Any] = {}

    @property
    def everyone(self) -> Group:
        """The group of all ranks, of which this may be a part."""
        return self._everyone

    @property
    def host_group(self) -> Any:
        """The gloo group of these ranks, if there are several. Any thread may `send` and `recv` on it, and no more."""
        return self._host

    @functools.cached_property
    def hosts(self) -> list[list[int]]:
        """The members' global ranks, in one list for each host. It does not depend on the transport."""
        members = set(self.ranks)
        return [some for host in self._process.hosts if (some := [rank for rank in host if rank in members])]

    @property
    def local_world_size(self) -> int:
        """How many ranks of the job share this host, members or not. If no launcher says, as many as there could be."""
        if from_launcher := os.environ.get("LOCAL_WORLD_SIZE"):
            return int(from_launcher)
        if self.device.type == "cuda":
            return min(self.everyone.world_size, torch.cuda.device_count())
        return self.everyone.world_size

    def failure(self) -> str | None:
        """The first death or error of any rank of the job, in words, once this rank has heard of it."""
        return self._process.watchdog.peers.failure()

    def give_up(self, cause: BaseException) -> None:
        """From now on a wait for other ranks raises a RankError with this cause. Any thread may call it."""
        self._process.watchdog.peers.report(cause)

    def chain(self, start: Callable[[], Work]) -> Work:
        """Run collectives that wait for each other, without holding up a GPU's current stream.

        Args:
            start: It starts them, on any groups, and returns the last. On a GPU it runs on the side stream, with its
                kernels and its buffers. On a CPU its waits block.

        Returns:
            All of that work. It keeps `start` alive for as long as a GPU may use the tensors that this refers to.
        """
        return self._process.streams.chain(start)

    def parts(self, wanted: Sequence[Sequence[int]]) -> list[Group]:
        """Get or make groups. Every process of the job must call this, if only with an empty list.

        Args:
            wanted: Lists of global ranks, each of which includes this rank.

        Returns:
            A group for each list. The same ranks always give the same object.

        Raises:
            RankError: A rank does not ask for a group in which others put it.
        """
        if self.everyone is not self:
            return self.everyone.parts(wanted)
        mine = [tuple(sorted(ranks)) for ranks in wanted]
        self.sequencer.meet("the creation of process groups")
        requests = self.all_gather_object([ranks for ranks in mine if ranks not in self._parts])
        for ranks in sorted(set(itertools.chain(*requests))):
            if missing := [rank for rank in ranks if ranks not in requests[rank]]:
                raise RankError(f"Rank {missing[0]} does not ask for the group {list(ranks)}, in which others put it.")
            if links := self._process.new_transport(ranks):
                self._parts[ranks] = Group(self._process, ranks, *links, everyone=self)
        self.transport.vote([0])  # The rank that serves the store must stay until others have connected.
        return [self._parts[ranks] for ranks in mine]

    def new_model_group(self, lines: Sequence[Sequence[int]]) -> Any:
        """Make a torch process group for a model's own collectives. Every process of the job must call this.

        It has the job's backend and time limit, and is aborted with the transports when a rank is lost.

        Args:
            lines: Lists of global ranks, the same on every process. Each rank is in one of them.

        Returns:
            The group of this rank's list.
        """
        return self._process.new_model_group(lines)

    def agree(self, what: str, lines: Sequence[str]) -> None:
        """Check that all members give the same lines. It is a meeting.

        Args:
            what: What the lines describe, in the plural, for the message.
            lines: This rank's description.

        Raises:
            RankError: On every member, with the first line that differs.
        """
        self.sequencer.meet(f"the comparison of {what}")
        digest = int.from_bytes(hashlib.sha256("\n".join(lines).encode()).digest()[:7], "big")
        high, low = self.transport.vote([digest, -digest])
        if high == -low:
            return
        for column in itertools.zip_longest(*self.all_gather_object(list(lines)), fillvalue="nothing more"):
            for rank, line in zip(self.ranks, column, strict=True):
                if line != column[0]:
                    raise RankError(
                        f"Ranks have different {what}: rank {self.ranks[0]} has {column[0]}, "
                        f"but rank {rank} has {line}. Give every rank the same."
                    )

    def companion(self, kind: Callable[[Group], T]) -> T:
        """This group's one `kind(self)`: state that all users of the group have in common."""
        if kind not in self._companions:
            self._companions[kind] = kind(self)
        companion: T = self._companions[kind]
        return companion

    def all_gather_object(self, value: T) -> list[T]:
        """Exchange a value on the host. All members must call this, after a meeting of the sequencer.

        Args:
            value: Anything that pickles.

        Returns:
            Every member's value, in the order of `ranks`.

        Raises:
            RankError: A member died or did not come. torch's call of this name would wait on.
        """
        if self.world_size == 1:
            return [value]
        packed = pickle.dumps(value)
        (size,) = self.transport.vote([len(packed)])
        everyone = self._courier.run(functools.partial(gather_bytes, self._host, packed.ljust(size, b"\0")))
        return [pickle.loads(each) for each in everyone]

    @functools.cached_property
    def _courier(self) -> Courier:
        return Courier("shardwise objects", self._process.watchdog)
