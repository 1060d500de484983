"""The stream of events, and the released names that read it."""

import contextlib
import gc
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import simulated_cuda
from shardwise_comm import Event, Events, Phase, SharedRange, Transport, Work, connect
from together import Together

ranks = Together([("shared", 2), ("torch", 2), ("deferred", 2), ("cuda", 2)])
TRANSFERS = ("all_gather", "reduce_scatter")


@pytest.fixture
def gpu(monkeypatch):
    """A GPU that has reached `gpu.passed` milliseconds, and whose next mark is at `gpu.now`."""
    gpu = SimpleNamespace(now=0.0, passed=-1.0, marks=0, events=Events(torch.device("cuda")))

    class Mark:
        def __init__(self, enable_timing):
            gpu.marks += 1

        def record(self, stream):
            self.at = gpu.now

        def query(self):
            return self.at <= gpu.passed

        def synchronize(self):
            gpu.passed = max(gpu.passed, self.at)

        def elapsed_time(self, end):
            assert self.query()
            assert end.query()
            return torch.tensor(end.at - self.at, dtype=torch.float32).item()

    monkeypatch.setattr(torch.cuda, "Event", Mark)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    return gpu


def run_on(gpu, kind, milliseconds):
    with gpu.events.begin(Event(kind)):
        gpu.now += milliseconds


def test_gpu_times_come_when_the_device_has_passed_them_and_only_a_flush_waits(gpu):
    seen = []
    gpu.events.subscribe(seen.append)
    run_on(gpu, "forward", 1000)
    run_on(gpu, "backward", 2000)
    assert (seen, gpu.passed) == ([], -1)
    gpu.passed = 1000
    run_on(gpu, "step", 500)
    assert ([event.kind for event in seen], gpu.passed) == (["forward"], 1000)
    gpu.events.flush()
    times = [moment - seen[0].start for event in seen for moment in (event.start, event.end)]
    assert times == pytest.approx([0, 1, 1, 3, 3, 3.5])


def test_gpu_times_keep_their_precision_for_a_day(gpu):
    seen = []
    gpu.events.subscribe(seen.append)
    for milliseconds in (86_400_000, 0.01, 0.01):
        run_on(gpu, "step", milliseconds)
    gpu.events.flush()
    assert seen[2].start - seen[1].start == pytest.approx(1e-5, rel=1e-3)


def test_only_the_kinds_that_someone_times_cost_the_device_anything(gpu):
    counted, timed = [], []
    gpu.events.subscribe(counted.append, timed=False)
    unsubscribe = gpu.events.subscribe(timed.append, ["step"])
    run_on(gpu, "forward", 1)
    run_on(gpu, "step", 1)
    unsubscribe()
    run_on(gpu, "step", 1)
    gpu.events.flush()
    assert (len(counted), len(timed), gpu.marks) == (3, 1, 2)
    with pytest.raises(ValueError, match="timed=True"):
        _ = counted[0].seconds
    with pytest.raises(TypeError, match=r"Pass \['step'\]"):
        gpu.events.subscribe(timed.append, "step")


def test_a_transport_may_still_be_written_with_the_released_names():
    class Doubling(Transport):
        reduce = average = broadcast = vote = mock.Mock()

        def gather(self, whole, own):
            whole.copy_(own.repeat(2))
            return Work()

        def sum(self, values):
            values.mul_(2)

    transport, output = Doubling(rank=0, world=2), torch.zeros(2)
    transport.all_gather(output, torch.ones(1)).wait()
    assert (output.tolist(), transport.total(torch.ones(1)), transport.world) == ([1, 1], 2, 2)
    shared = SharedRange(own=output[:1], whole=output, discard_edits=print)
    assert shared.shard is shared.own
    assert shared.unsharded is output


class Layer:
    """An operation that gathers 8 floats and reduces them again."""

    label, useful = "layer 3", False

    def __init__(self):
        self.group = connect()
        self._registration = self.group.sequencer.register()
        self._number = self._registration.add(self)

    def start(self):
        shard = torch.ones(4, device=self.group.device)
        unsharded, sumsq = shard.new_empty(8), shard.new_zeros(1, dtype=torch.float64)
        self.group.transport.all_gather(unsharded, shard).wait()
        self.group.transport.reduce_scatter(shard, unsharded, accumulate=False, sumsq=sumsq).wait()
        return self

    def play(self):
        self.group.sequencer.need(self._number, Phase.FORWARD)
        self.group.sequencer.finish(Phase.FORWARD)


@ranks.case()
def collectives_are_timed_under_their_label_without_a_wait_for_the_device():
    layer, seen = Layer(), []
    on_gpu = layer.group.device.type == "cuda"
    unsubscribe = layer.group.events.subscribe(seen.append)
    with simulated_cuda.counting() if on_gpu else contextlib.nullcontext({"host waits": 0}) as counts:
        layer.play()
    assert counts["host waits"] == 0
    layer.group.events.flush()
    unsubscribe()
    transfers = [(event.kind, event.unit, event.bytes, event.world_size) for event in seen if event.kind in TRANSFERS]
    assert transfers == [(kind, "layer 3", 32, 2) for kind in TRANSFERS]
    assert all(event.seconds > 0 for event in seen)
    assert [event.unit for event in seen if event.kind == "vote"] == ["", ""]
    assert [event.unit for event in seen if event.kind == "device_wait"] == ["layer 3"] * 2 * on_gpu


@ranks.case()
def nothing_is_kept_while_nobody_listens():
    layer = Layer()
    before = sum(type(each) is Event for each in gc.get_objects())
    for _ in range(5):
        layer.play()
    assert sum(type(each) is Event for each in gc.get_objects()) <= before


@ranks.case()
def the_released_calls_give_the_same_results_and_counts():
    group = connect()
    transport = group.transport
    transport.traffic.clear()
    whole = torch.full((8,), group.rank + 1.0, device=group.device)
    own, sumsq = whole.new_zeros(4), whole.new_zeros(1, dtype=torch.float64)
    transport.reduce(own, whole, accumulate=False, sumsq=sumsq, scale=2.0).wait()
    transport.reduce_pieces(own, whole.split(3), accumulate=True, sumsq=sumsq.zero_()).wait()
    transport.gather(whole=whole, own=own).wait()
    assert (transport.own(whole).tolist(), transport.total(sumsq), group.world) == ([4.5] * 4, 162, 2)
    assert transport.traffic == {"reduce": 2, "reduce bytes": 64, "gather": 1, "gather bytes": 32, "total": 1}
    transport.average(whole.mul_(group.rank)).wait()
    transport.sum(sumsq)
    assert (whole.tolist(), sumsq.item()) == ([2.25] * 8, 162)


@ranks.case()
def the_waited_seconds_are_the_sum_of_the_waits():
    layer, seen = Layer(), []
    group = layer.group
    group.time_waits(True)
    unsubscribe = group.events.subscribe(seen.append, ["host_wait", "device_wait"])
    time.sleep(0.2 * group.rank)
    layer.play()
    waited = group.take_waited_seconds()
    assert waited == pytest.approx(sum(event.seconds for event in seen))
    assert waited > 0 or group.rank == 1
    assert group.take_waited_seconds() == 0
    unsubscribe()
    group.time_waits(False)


@ranks.case()
def only_nccl_gathers_through_symmetric_memory():
    group = connect()
    shard = torch.ones(2, device=group.device)
    (alone,) = group.parts([[group.rank]])
    copy, work = alone.transport.all_gather_symmetric(shard)
    work.wait()
    shard.zero_()
    assert copy.tolist() == [1, 1]
    if group.device.type == "cpu":
        with pytest.raises(NotImplementedError, match="needs NCCL"):
            group.transport.all_gather_symmetric(shard)


test_on_two_ranks = ranks.test()
