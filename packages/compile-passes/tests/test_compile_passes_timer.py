"""Where a profiler gets its times."""

import contextlib
from unittest import mock

from shardwise_compile_passes import MemoryProbe, Op, Plan, Profiler


class LateTimer:
    """Like a GPU's, it reports only when it is flushed."""

    def __init__(self, seconds):
        self.seconds, self.reports = seconds, []

    @contextlib.contextmanager
    def span(self, name, report):
        yield
        self.reports.append(report)

    def flush(self):
        for report, seconds in zip(self.reports, self.seconds, strict=True):
            report(seconds)


def times_of_two_micro_batches(profiler):
    for _ in range(2):
        for graph in ("forward", "backward"):
            with profiler.measure(Op("compute", (), graph), held=0):
                pass
        profiler.end_micro_batch(held=0)
    return [(op.graph, op.seconds) for op in profiler.result(Plan((), {})).ops]


def test_a_timer_may_report_late_and_then_nothing_waits_for_the_device():
    with mock.patch.object(MemoryProbe, "clock", None):
        profiler = Profiler(MemoryProbe("cpu"), LateTimer([5, 2, 3, 7]))
        assert times_of_two_micro_batches(profiler) == [("forward", 3), ("backward", 2)]


def test_without_a_timer_the_probes_clock_serves():
    with mock.patch.object(MemoryProbe, "clock", side_effect=[0, 5, 10, 12, 20, 23, 30, 37]):
        assert times_of_two_micro_batches(Profiler(MemoryProbe("cpu"))) == [("forward", 3), ("backward", 2)]
