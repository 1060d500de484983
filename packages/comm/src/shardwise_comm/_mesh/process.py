"""What all groups of this process have in common."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardwise_comm import _torch_private
from shardwise_comm._collectives.gloo import GlooTransport
from shardwise_comm._collectives.nccl import NcclTransport
from shardwise_comm._collectives.transport import LocalTransport, Transport
from shardwise_comm._environment import streams_are_deferred, torch_transport_is_forced
from shardwise_comm._events import Events
from shardwise_comm._memory import Pool
from shardwise_comm._mesh.bootstrap import DEFAULT_TIMEOUT, store_of_this_attempt
from shardwise_comm._mesh.device import local_device, make_current
from shardwise_comm._mesh.hosts import find_hosts, open_shared_memory
from shardwise_comm._mesh.launch_order import launch_order_warning
from shardwise_comm._mesh.network import choose_interface, reserve_sockets
from shardwise_comm._released import WaitedSeconds
from shardwise_comm._streams import CudaStreams, DeferredStreams, HostStreams, Streams
from shardwise_comm._watchdog.watchdog import Watchdog

_log = logging.getLogger("shardwise")


@dataclass(eq=False)
class Process:
    device: torch.device
    events: Events
    streams: Streams
    pool: Pool
    watchdog: Watchdog
    uses_nccl: bool = False
    forces_torch: bool = False  # Whether to go through torch.distributed even where there is a faster way.
    hosts: Sequence[Sequence[int]] = ((0,),)  # The global ranks of each.
    waited: WaitedSeconds = field(init=False)

    def __post_init__(self) -> None:
        self.waited = WaitedSeconds(self.events)

    @classmethod
    def start(cls) -> Process:
        """Take this rank's device and link to the other ranks. Every rank must call it, once torch.distributed runs."""
        deferred = streams_are_deferred()
        forces_torch = torch_transport_is_forced()
        device = local_device()
        if device.type == "cuda":
            make_current(device)
        events = Events(device)
        timeout = _torch_private.timeout_seconds(dist.group.WORLD, device) or DEFAULT_TIMEOUT.total_seconds()
        watchdog = Watchdog(dist.get_rank(), dist.get_world_size(), timeout, events)
        streams: Streams = HostStreams(events)
        if deferred:
            streams = DeferredStreams(events)
        elif device.type == "cuda":
            streams = CudaStreams(device, events)
        uses_nccl = device.type == "cuda" and "nccl" in dist.get_backend_config()
        process = cls(device, events, streams, Pool(device, poison=deferred), watchdog, uses_nccl, forces_torch)
        if dist.get_world_size() > 1:
            process._connect_watchdog()
        return process

    def new_transport(self, ranks: tuple[int, ...]) -> tuple[Transport, Any] | None:
        """The transport of these ranks and their gloo group, or None if this rank is not one of them.

        Every process must call this, member or not, as torch requires.
        """
        is_member = dist.get_rank() in ranks
        if len(ranks) == 1 and not self.forces_torch:
            return (LocalTransport(self.events), None) if is_member else None
        if is_member:
            reserve_sockets(len(ranks))
        gloo, data = self._new_process_groups(list(ranks))
        if not is_member:
            return None
        self.watchdog.process_groups.gloo.append(gloo)
        transport: Transport
        if self.uses_nccl:
            self.watchdog.process_groups.nccl.append(data)
            transport = NcclTransport(data, gloo, self.streams, self.pool, self.watchdog)
        else:
            if data is not gloo:
                self.watchdog.process_groups.gloo.append(data)
            transport = GlooTransport(data, gloo, self.streams, self.pool, self.watchdog)
        if 1 < len(ranks) == dist.get_world_size():
            self.hosts = find_hosts(transport)
        (any_needs_torch,) = transport.vote([int(self.forces_torch or self.device.type != "cpu")])
        if not any_needs_torch:
            transport = open_shared_memory(transport, gloo, self.watchdog) or transport
        return transport, gloo

    def new_model_group(self, lines: Sequence[Sequence[int]]) -> Any:
        """This rank's, of process groups for these lists of ranks. Every process must call this."""
        with self.watchdog.waiting():
            group, _ = dist.new_subgroups_by_enumeration(lines, timedelta(seconds=self.watchdog.timeout))
        if self.uses_nccl:
            self.watchdog.process_groups.nccl.append(group)
        if "cpu:gloo" in dist.get_backend_config():
            self.watchdog.process_groups.gloo.append(group)
        return group

    def _new_process_groups(self, ranks: list[int]) -> tuple[Any, Any]:
        """One for gloo's sends and receives, and one for collectives, which may be the same.

        Process groups of our own keep our order of collectives independent of the model's and the script's.
        """
        timeout = timedelta(seconds=self.watchdog.timeout)
        # At this level torch numbers a group's calls, and takes ranks that send more messages for a mismatch.
        is_checked = dist.get_debug_level() == dist.DebugLevel.DETAIL  # type: ignore[attr-defined]
        with self.watchdog.waiting():
            with _torch_private.default_group_unbound():
                gloo = data = dist.new_group(ranks, timeout, "gloo")
                if is_checked and not self.uses_nccl:
                    data = dist.new_group(ranks, timeout, "gloo")
            if self.uses_nccl:
                data = dist.new_group(ranks, timeout, "nccl", _torch_private.high_priority_nccl(timeout))
        return gloo, data

    def _connect_watchdog(self) -> None:
        rank = dist.get_rank()
        world_size = dist.get_world_size()
        address = choose_interface(_torch_private.store_host() or os.environ.get("MASTER_ADDR"), world_size)
        reserve_sockets(2 * world_size.bit_length())
        store = dist.PrefixStore("shardwise", _torch_private.default_store())  # type: ignore[attr-defined]
        store = store_of_this_attempt(store, rank, world_size, self.watchdog.timeout)
        self.watchdog.connect(store, address, self.streams.is_idle)
        if self.uses_nccl and rank == 0 and (warning := launch_order_warning()):
            _log.warning("%s", warning)
