"""Whether a forward or a backward pass is running. All models of a group share this, as one may call another."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

import torch

from shardwise_comm import Group, Phase
from shardwise_zero_partition import _torch_private
from shardwise_zero_partition._params import streams
from shardwise_zero_partition._params.threads import TrainingThread


class Listener(Protocol):
    def pass_begins(self, phase: Phase) -> None: ...

    def pass_ends(self, phase: Phase) -> None:
        """This rank has run its code, and may still ask for operations."""

    def pass_is_over(self, phase: Phase) -> None:
        """No rank needs anything more."""


class Passes:
    def __init__(self, group: Group) -> None:
        self._sequencer = group.sequencer
        self._device = group.device
        self._home: torch.Stream | None = None
        self._listeners: weakref.WeakValueDictionary[int, Listener] = weakref.WeakValueDictionary()
        self._count = 0
        self._phase = Phase.OUTSIDE
        # In a backward pass that we only noticed: what autograd calls at its end, and drops if the pass fails.
        self._implicit: weakref.ref[Callable[[], None]] | None = None
        self.thread = TrainingThread()
        self.training = False  # Whether gradients were on when the pass began.
        self.serve = False  # Whether other ranks may need this one before the pass is over.
        self.loss_factor: float | None = None  # What the loss of this backward pass was multiplied by, if we know.
        self.driver: object = None  # The reducer of the model whose `backward` multiplied it.

    def listen(self, listener: Listener) -> None:
        self._count += 1
        self._listeners[self._count] = listener

    @property
    def is_running(self) -> bool:
        """Whether a pass is known to run. Unlike `phase`, any thread may ask."""
        return self._phase != Phase.OUTSIDE

    def phase(self) -> Phase:
        """The current phase. It notices a backward pass that was started without us."""
        if self._implicit is not None:
            is_over = self._implicit() is None if _torch_private.in_backward() else not self.thread.is_other()
            if is_over:
                self.end(failed=True)
        if self._phase == Phase.OUTSIDE and _torch_private.in_backward():
            self.begin(Phase.BACKWARD)
            end = functools.partial(self.end)
            self._implicit = weakref.ref(end)
            _torch_private.after_backward(end)
        return self._phase

    def begin(self, phase: Phase) -> None:
        self.thread.take_over()
        self.training = phase == Phase.BACKWARD or torch.is_grad_enabled()
        with _torch_private.bookkeeping():
            for listener in list(self._listeners.values()):
                listener.pass_begins(phase)
        self._phase = phase
        self.serve = False
        self._home = streams.current_stream(self._device)

    def on_home_stream(self, *, in_order: bool = True) -> contextlib.AbstractContextManager[None]:
        """Around our own work within a pass. Leave out `in_order` if it uses nothing that the model computed."""
        return streams.switch_to(self._home, in_order=in_order)

    @_torch_private.never_compile
    def end(self, failed: bool = False) -> None:
        """After a failure other ranks are not waited for, so that the error shows at once."""
        phase = self._phase
        self._implicit = None
        try:
            if not failed:
                with _torch_private.bookkeeping(), self.on_home_stream():
                    listeners = list(self._listeners.values())
                    for listener in listeners:
                        listener.pass_ends(phase)
                    if self.serve:
                        self._sequencer.finish(phase, is_training=self.training)
                    for listener in listeners:
                        listener.pass_is_over(phase)
        finally:
            self._phase = Phase.OUTSIDE
            self._home = None
            if phase == Phase.BACKWARD:
                self.loss_factor = None
                self.driver = None

    @contextlib.contextmanager
    def running(self, phase: Phase) -> Iterator[None]:
        """Be inside a pass: a new one of this phase, unless one is running."""
        if self.phase() != Phase.OUTSIDE:
            yield
            return
        self.begin(phase)
        try:
            yield
        except BaseException:
            self.end(failed=True)
            raise
        self.end()
