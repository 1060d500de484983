"""Work that runs beside computation: on a CUDA side stream, on the host, or on a twin that exposes missing waits."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardwise_comm._events import UNTIMED, Event, Events, Span

# A job starts on (tensors that it reads, tensors that it writes) and returns the function that completes it.
Job = Callable[[Sequence[Tensor], Sequence[Tensor]], Callable[[], None]]


class Work:
    """Something in flight. It keeps its buffers alive until it is waited on.

    Args:
        finish: What the first `wait` calls. None for work that is done already.

    Attributes:
        event: If a GPU does all of the work, its end. Another stream may wait for that, but `wait` must still follow.
    """

    event: torch.cuda.Event | None = None

    def __init__(self, finish: Callable[[], None] | None = None) -> None:
        self._finish = finish

    def wait(self) -> None:
        """Order all later computation after this work. Waiting again costs nothing."""
        finish = self._finish
        self._finish = None
        if finish is not None:
            finish()


def work_until(finish: Callable[[], None], span: Span) -> Work:
    """Work that the host completes in its wait, which ends the span."""
    if span is UNTIMED:
        return Work(finish)

    def finish_and_end() -> None:
        with span:
            finish()

    return Work(finish_and_end)


class Streams(ABC):
    def __init__(self, events: Events) -> None:
        self._events = events

    @abstractmethod
    def launch(self, job: Job, reads: Sequence[Tensor], writes: Sequence[Tensor], event: Event) -> Work:
        """Start the job as this event. Until the wait, the caller must not change `reads` or look at `writes`."""

    def chain(self, start: Callable[[], Work]) -> Work:
        """See `Group.chain`."""
        return start()

    def is_idle(self) -> bool:
        """Whether no device has work of ours left. Any thread may ask."""
        return True


class HostStreams(Streams):
    """The job proceeds on the transport's own threads, and is completed by whoever waits."""

    def launch(self, job: Job, reads: Sequence[Tensor], writes: Sequence[Tensor], event: Event) -> Work:
        span = self._events.begin(event)
        return work_until(job(reads, writes), span)


class CudaStreams(Streams):
    """The job runs on a side stream, and waiting makes the current stream wait, not the host.

    Hazard: memory reuse. Buffers come from the compute stream's allocator, so the side stream first waits for that
    stream, and the buffers are held until it has waited in turn. That makes `record_stream` unnecessary.
    """

    def __init__(self, device: torch.device, events: Events) -> None:
        super().__init__(events)
        self._side = torch.cuda.Stream(device, priority=-1)
        self._index = self._side.device_index

    def launch(self, job: Job, reads: Sequence[Tensor], writes: Sequence[Tensor], event: Event) -> Work:
        def run() -> None:
            with self._events.begin(event):
                job(reads, writes)()

        return self._on_side(run, event.unit)

    def chain(self, start: Callable[[], Work]) -> Work:
        return self._on_side(lambda: start().wait(), self._events.unit)

    def _on_side(self, run: Callable[[], None], unit: str) -> Work:
        """`run` refers to all buffers that must be held."""
        compute = torch.cuda.current_stream(self._index)
        self._side.wait_stream(compute)
        # `torch.cuda.stream` does the same, but looks the device up twice, which takes as long as a launch of NCCL.
        with torch.cuda.device(self._index):
            torch.cuda.set_stream(self._side)
            try:
                run()
            finally:
                torch.cuda.set_stream(compute)
        done = self._side.record_event()

        def finish() -> None:
            with self._events.begin(Event("device_wait", unit)):
                torch.cuda.current_stream(self._index).wait_event(done)
            holder.detach()

        holder = weakref.finalize(finish, _wait_before_freeing, compute, done, run)
        holder.atexit = False
        work = Work(finish)
        work.event = done
        return work

    def is_idle(self) -> bool:
        """Whether the side stream and the default one have finished their work. Any thread may ask."""
        try:
            return bool(self._side.query() and torch.cuda.default_stream(self._index).query())
        except RuntimeError:  # The device is in error.
            return False


class DeferredStreams(Streams):
    """The twin of `CudaStreams` for tests: the least convenient timing that a side stream could have.

    Results appear only at the wait, and NaN stands in their place until then. Inputs must stay as they were.
    """

    def launch(self, job: Job, reads: Sequence[Tensor], writes: Sequence[Tensor], event: Event) -> Work:
        span = self._events.begin(event)
        inputs = [tensor.clone() for tensor in reads]
        outputs = [tensor.clone() for tensor in writes]
        for target in writes:
            _bytes(target).fill_(0xFF)
        launched = [_bytes(t).clone() for t in (*reads, *writes)]
        complete = job(inputs, outputs)

        def finish() -> None:
            complete()
            if not all(torch.equal(_bytes(t), before) for t, before in zip((*reads, *writes), launched, strict=True)):
                raise RuntimeError("A buffer changed while a transfer was using it: a wait is missing.")
            for target, output in zip(writes, outputs, strict=True):
                target.data.copy_(output)

        return work_until(finish, span)


def _wait_before_freeing(compute: torch.cuda.Stream, done: torch.cuda.Event, held: object) -> None:
    """For work that nobody is going to wait on, as when a model is dropped after an error."""
    compute.wait_event(done)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.data.view(torch.uint8)  # `.data`, because a side stream does not count as an edit either.
