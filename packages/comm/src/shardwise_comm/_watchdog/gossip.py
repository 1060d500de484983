"""Spread each rank's latest status to all ranks, over a few TCP links that also show a rank's death.

A rank links to those 1, 2, 4, ... places after it: 20 sockets at 1,024 ranks, and a way around any rank that is stuck
or gone. The store only serves to exchange addresses, so nothing here depends on the rank that hosts it.

Death is judged by the kernel, never by silence. It closes a dead process's sockets, and it answers keep-alive probes
for a process that is slow, suspended or holding the GIL. Idle links cost Python nothing.
"""

from __future__ import annotations

import contextlib
import enum
import json
import logging
import math
import os
import secrets
import selectors
import socket
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_log = logging.getLogger("shardwise")
_DIAL_SECONDS = 20.0
_ANSWER_INTERVAL = 0.5  # Seconds. Roll calls that many ranks begin within it share one answer.
_HELLO_BYTES = 256
_HOST_SECONDS = 10  # By default, a host that has acknowledged nothing for this long is down.


class State(enum.IntEnum):
    RUNNING = 0
    EXITED = 1
    FAILED = 2
    DIED = 3


class Status(NamedTuple):
    """A running rank's answer to roll call number `call`, or a rank's end. The first end that is heard of stands."""

    rank: int
    state: int
    call: int = 0
    text: str = ""


@dataclass
class _Link:
    peer: int | None  # None until the caller has shown the token.
    received: bytearray = field(default_factory=bytearray)
    unsent: bytearray = field(default_factory=bytearray)


class Gossip:
    """One thread does all the talking. `statuses` and `failure` may be read from any other."""

    def __init__(self, rank: int, world_size: int, describe: Callable[[], str]) -> None:
        self.statuses: dict[int, Status] = {}
        self.failure: tuple[Status, float] | None = None  # The first death or error, and when it was heard of.
        self._rank = rank
        self._world_size = world_size
        self._describe = describe
        self._pid = os.getpid()
        self._token = secrets.token_hex(16)
        self._distances = [1 << power for power in range((world_size - 1).bit_length())]
        self._callers = len(self._distances)  # How many ranks have yet to link to this one.
        self._lock = threading.RLock()
        self._tcp_options = _tcp_options()
        self._links: dict[socket.socket, _Link] = {}
        self._listener: socket.socket | None = None
        self._news: dict[int, Status] = {}
        self._latest_call = self._answered_call = 0
        self._answered_at = 0.0
        self._closing = False
        self._thread: threading.Thread | None = None

    def connect(self, store: Any, address: str) -> None:
        """Listen at this host's `address`, and link to the others. Every rank must call it, once."""
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        place = socket.getaddrinfo(address, 0, family, socket.SOCK_STREAM)[0][4]
        self._listener = socket.create_server(place, family=family)
        self._listener.setblocking(False)
        port = self._listener.getsockname()[1]
        _connected.add(self)
        self._thread = threading.Thread(target=self._serve, name="shardwise-gossip", daemon=True)
        self._thread.start()
        start = store.add(f"starts/{self._rank}", 1)  # A store may outlive a process group.
        store.set(f"address/{start}/{self._rank}", json.dumps([address, port, self._token]))
        for distance in self._distances:
            peer = (self._rank + distance) % self._world_size
            self._dial(peer, *json.loads(store.get(f"address/{start}/{peer}")))

    def call_roll(self) -> int:
        """Ask all ranks for their status. An answer has at least the number that this returns."""
        with self._lock:
            self._latest_call = call = self._latest_call + 1
        self._wake()
        return call

    def end(self, state: State, text: str = "") -> None:
        """Tell all ranks that this one takes no further part."""
        if os.getpid() == self._pid:
            self._hear(Status(self._rank, state, text=text))
            self._wake()

    def close(self) -> None:
        """Leave in good order, so that the closing of the links is not taken for a death."""
        if self._thread is not None and os.getpid() == self._pid:
            self.end(State.EXITED)
            self._closing = True
            self._wake()
            if self._thread is not threading.current_thread():  # The garbage collector may call this on any thread.
                self._thread.join(2.0)

    def _dial(self, peer: int, address: str, port: int, token: str) -> None:
        try:
            connection = socket.create_connection((address, port), _DIAL_SECONDS)
            connection.sendall(f"{token} {self._rank}\n".encode())
        except OSError as error:
            message = "Rank %d cannot reach rank %d at %s (%s). Set GLOO_SOCKET_IFNAME to a network that all share."
            _log.warning(message, self._rank, peer, address, error)
            return
        self._add(connection, peer)
        self._wake()

    def _add(self, connection: socket.socket, peer: int | None) -> None:
        connection.setblocking(False)
        with contextlib.suppress(OSError):  # Some systems refuse these once the peer has gone.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in self._tcp_options.items():
                if hasattr(socket, name):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        with self._lock:
            self._links[connection] = _Link(peer)
            self._news.update(self.statuses)

    def _wake(self) -> None:
        if self._thread is not None:
            with contextlib.suppress(OSError):  # It is awake already, or has ended.
                self._ringer.send(b"\0")

    def _hear(self, status: Status) -> None:
        with self._lock:
            known = self.statuses.get(status.rank)
            if known and known.state != State.RUNNING:
                return
            if known and status.state == State.RUNNING and status.call <= known.call:
                return
            self.statuses[status.rank] = self._news[status.rank] = status
            self._latest_call = max(self._latest_call, status.call)
            if status.state in (State.FAILED, State.DIED) and self.failure is None:
                self.failure = status, time.monotonic()

    def _serve(self) -> None:
        while True:
            closing = self._closing
            self._answer()
            self._send()
            if closing:
                break
            for ready in self._select():
                if ready is self._bell:
                    ready.recv(4096)
                elif ready in self._links:
                    self._receive(ready)
                else:
                    with contextlib.suppress(OSError):  # The listener may have closed meanwhile.
                        self._add(ready.accept()[0], None)
        self.close_sockets()

    def _select(self) -> list[Any]:
        with selectors.PollSelector() as selector:
            selector.register(self._bell, selectors.EVENT_READ)
            if self._listener is not None:
                selector.register(self._listener, selectors.EVENT_READ)
            for connection, link in self._links.copy().items():
                selector.register(connection, selectors.EVENT_READ | (selectors.EVENT_WRITE if link.unsent else 0))
            owes_answer = self._latest_call > self._answered_call
            events = selector.select(_ANSWER_INTERVAL / 5 if owes_answer else None)
        return [key.fileobj for key, event in events if event & selectors.EVENT_READ]

    def _answer(self) -> None:
        with self._lock:
            if self._latest_call == self._answered_call or time.monotonic() < self._answered_at + _ANSWER_INTERVAL:
                return
            self._answered_call = self._latest_call
            self._answered_at = time.monotonic()
        self._hear(Status(self._rank, State.RUNNING, self._answered_call, self._describe()))

    def _send(self) -> None:
        with self._lock:
            news = self._news
            self._news = {}
            links = self._links.copy()
        line = json.dumps(list(news.values())).encode() + b"\n" if news else b""
        for connection, link in links.items():
            if link.peer is not None:
                link.unsent += line
            if link.unsent:
                # Only reading judges a broken link: the peer's last status may still wait there.
                with contextlib.suppress(OSError):
                    del link.unsent[: connection.send(link.unsent)]

    def _receive(self, connection: socket.socket) -> None:
        link = self._links[connection]
        try:
            data = connection.recv(1 << 20)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        *lines, link.received = (link.received + data).split(b"\n")
        if link.peer is None and lines:
            self._admit(link, lines.pop(0))
            stranger = link.peer is None
        else:
            stranger = link.peer is None and len(link.received) > _HELLO_BYTES
        if data and not stranger:
            for line in lines:
                for values in json.loads(line):
                    self._hear(Status(*values))
            return
        del self._links[connection]
        connection.close()
        if link.peer is not None:
            self._hear(Status(link.peer, State.DIED))

    def _admit(self, link: _Link, hello: bytearray) -> None:
        token, _, peer = hello.partition(b" ")
        if not secrets.compare_digest(token, self._token.encode()):
            return
        link.peer = int(peer)
        with self._lock:
            self._news.update(self.statuses)
        self._callers -= 1
        if self._callers == 0 and self._listener is not None:
            self._listener.close()
            self._listener = None

    def close_sockets(self) -> None:
        """Drop the links without a word."""
        for each in (*self._links, self._listener, self._bell, self._ringer):
            if each is not None:
                each.close()


def _tcp_options() -> dict[str, int]:
    """Probes notice a silent host on an idle link, and the last option does so on one with data in flight."""
    text = os.environ.get("SHARDWISE_HOST_TIMEOUT", "").strip() or str(_HOST_SECONDS)
    if not text.isdecimal() or not 3 <= int(text) <= 86_400:
        raise ValueError(f"SHARDWISE_HOST_TIMEOUT is '{text}'. Set it to a whole number of seconds, from 3 to 86400.")
    seconds = int(text)
    idle = 2
    probes = 8
    return {
        "TCP_KEEPIDLE": idle,
        "TCP_KEEPINTVL": math.ceil((seconds - idle) / probes),
        "TCP_KEEPCNT": probes,
        "TCP_USER_TIMEOUT": 1000 * seconds,
    }


_connected: weakref.WeakSet[Gossip] = weakref.WeakSet()


def _leave_links_to_parent() -> None:
    """A forked child, such as a data loader's worker, would hold a dead rank's links open."""
    for gossip in _connected:
        gossip.close_sockets()


os.register_at_fork(after_in_child=_leave_links_to_parent)
